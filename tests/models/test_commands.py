import io
import os
import queue
import sys
import threading

import pytest

from fastattn import text
from fastattn.cli import main
from fastattn.models import TextModel
from tests.cli.test_files import disk_full_after
from tests.models.toys import VERSION_1, made_up_text, train_command, write_lines

GENERATE = ["generate", str(VERSION_1), "--device", "cpu"]


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*arguments, stdin=b"", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_generate_gives_a_line_for_each_line(run, mark, end):
    lines = ["cat", "", "red dog\u2028sees\fbird", "  ", "blue\x85cat"]
    shown = run(*GENERATE, stdin=(mark + end.join(lines)).encode())
    assert (shown.out, shown.err) == ("miko\n\npipße okul wufa rölo\n\nmiko blavi\n", "")


def test_generate_takes_files_a_prefix_and_no_lines_at_all(run, tmp_path):
    files = ["--input", write_lines(tmp_path / "in", ["cat", ""]), "--output", tmp_path / "out"]
    assert run(*GENERATE, *files, "--prefix", "red ", "--beams", 1).out == ""
    assert (tmp_path / "out").read_bytes() == "miko rölo\n\n".encode()
    assert run(*GENERATE).out == ""


def test_generate_names_the_outputs_that_it_cut(run):
    shown = run(*GENERATE, "--max-new-tokens", 2, stdin=b"cat\n\nred dog sees\n")
    assert shown.out == "miko\n\nokul wufa\n"
    assert "cut short the output for line 3 of standard input" in shown.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"cat\n" + b"dog " * 5000, "line 2 of {} has 5001 tokens, but the model takes 4096"),
        (b"x" * 10**7, "line 1 of {} is too long: over 262144 characters"),
        ("cat".encode("utf-16"), "{} is not UTF-8"),
        ("grün".encode("latin-1"), "{} is not UTF-8"),
    ],
    ids=["long", "huge", "utf-16", "latin-1"],
)
def test_generate_refuses_bad_input_and_keeps_the_old_output(run, tmp_path, content, message):
    source, output = tmp_path / "in", tmp_path / "out"
    source.write_bytes(content)
    output.write_text("earlier work")
    shown = run(*GENERATE, "--input", source, "--output", output, status=1)
    assert message.format(source) in shown.err
    assert output.read_text() == "earlier work"


def test_generate_keeps_its_input(run, tmp_path):
    path = write_lines(tmp_path / "in", ["cat"])
    assert "overwrite the input" in run(*GENERATE, "--input", path, "--output", path, status=1).err


@pytest.mark.parametrize(
    ("metric", "start"),
    [
        ("bleu", "BLEU 100.00"),
        ("chrf", "chrF2 100.00"),
        ("rouge", "ROUGE-1 100.00  ROUGE-2 100.00"),
    ],
)
def test_score(run, tmp_path, metric, start):
    clean = write_lines(tmp_path / "clean", ["the red cat sees", "a dog"])
    (tmp_path / "saved").write_bytes(b"\xef\xbb\xbfthe red cat sees\r\na dog")
    assert run("score", tmp_path / "saved", clean, "--metric", metric).out.startswith(start)


def test_blank_lines_at_the_end_count_only_opposite_text(run, tmp_path):
    padded = write_lines(tmp_path / "padded", ["a cat", "", " ", ""])
    for references, start in ((["a cat"], "100.00"), (["a cat", "a dog", ""], "50.00")):
        path = write_lines(tmp_path / "references", references)
        assert run("score", padded, path, "--metric", "rouge").out.startswith(f"ROUGE-1 {start}")


def test_unequal_line_counts_name_both_files(run, tmp_path):
    command, short = train_command(tmp_path), write_lines(tmp_path / "short", ["a"])
    message = f"{tmp_path / 'source'} has 200 lines, but {short} has 1"
    assert message in run("score", tmp_path / "source", short, status=1).err
    assert message in run(*command, "--target", short, status=1).err
    assert not (tmp_path / "run").exists()


def test_train_reports_validation_and_defaults_to_the_small_preset(run, tmp_path):
    shown = run(*train_command(tmp_path, "--steps", 1, count=5))
    assert "validation loss" in shown.err
    assert '"preset": "small"' in (tmp_path / "run" / "checkpoint.json").read_text()


def test_train_refuses_a_line_that_is_too_long(run, tmp_path):
    command = train_command(tmp_path, "--preset", "tiny", count=2)
    write_lines(tmp_path / "target", ["miko", "wufa " * 5000])
    assert f"line 2 of {tmp_path / 'target'} has 5001 tokens" in run(*command, status=1).err


def test_plot(run, tmp_path):
    command = ["plot", VERSION_1, "red $cat$", "--device", "cpu", "--out", tmp_path / "maps.png"]
    run(*command, "--max-new-tokens", 5)
    assert (tmp_path / "maps.png").read_bytes().startswith(b"\x89PNG")
    assert "no head 5: they run from 1 to 4" in run(*command, "--heads", 5, status=1).err


def test_a_missing_package_says_what_to_install(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    path = write_lines(tmp_path / "lines", ["a"])
    shown = run("score", path, path, status=1)
    assert "sacrebleu is not installed: run pip install sacrebleu" in shown.err


def test_generate_takes_a_text_before_or_after_its_options(run):
    assert run(*GENERATE, "red\ncat").out == "miko rölo\n"
    assert run("generate", VERSION_1, "red cat", "--stream").out == "miko rölo\n"
    assert "not both" in run(*GENERATE, "cat", "--input", "file", status=1).err


@pytest.mark.parametrize("command", [GENERATE, [*GENERATE, "--prefix"], ["plot", "m", "--out=a"]])
def test_an_undecodable_argument_is_named(command, capsys):
    with pytest.raises(SystemExit):
        main([*command, "caf\udce9"])
    assert "bytes that are not UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("more", "pieces"), [([], ["miko rölo\n"]), (["--stream"], ["miko", " rölo", "\n"])]
)
def test_each_line_of_a_pipe_is_answered_as_it_comes(monkeypatch, more, pieces):
    answers, (reader, writer) = queue.Queue(), os.pipe()

    class Screen(io.BytesIO):
        def write(self, content):
            answers.put(content.decode())

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(Screen()))
    with open(reader) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        command = threading.Thread(target=main, args=([*GENERATE, *more],))
        command.start()
        try:
            for _ in range(2):
                os.write(writer, b"red cat\n")
                assert [answers.get(timeout=60) for _ in pieces] == pieces
        finally:
            os.close(writer)
            command.join()


def test_a_file_is_worked_in_parts_that_change_no_answer_or_line_number(run, monkeypatch):
    lines, sizes, generate = b"cat\n\nred dog\n" * 9, [], TextModel.generate
    command = [*GENERATE, "--temperature", 3, "--seed", 1, "--max-new-tokens", 4]
    whole = run(*command, stdin=lines)
    monkeypatch.setattr(text, "_BYTES_AT_ONCE", 16)
    monkeypatch.setattr(
        TextModel, "generate", lambda m, x, **o: sizes.append(len(x)) or generate(m, x, **o)
    )
    assert run(*command, stdin=lines).out == run(*command, "--stream", stdin=lines).out == whole.out
    assert 0 < max(sizes) < 6
    shown = run(*command, stdin=lines + b"dog " * 5000, status=1)
    assert (shown.out, "line 28 of standard input has 5001" in shown.err) == ("", True)


def test_a_document_is_one_text_and_is_never_cut(run):
    assert run(*GENERATE, "--document", stdin=b"red\r\ncat\n\nsees\n").out == "okul miko rölo\n"
    for count, message in ((5000, "has 5001 tokens"), (10**5, "has over 262144 characters")):
        for end in b"\n", b" ":
            shown = run(*GENERATE, "--document", stdin=(b"dog" + end) * count, status=1)
            assert f"{message}: the model takes 4096 tokens, so add --split" in shown.err


def test_a_split_document_gives_a_line_for_each_part(run):
    parts = TextModel.from_pretrained(VERSION_1).split("red cat sees " * 3, 5, prefix="dog ")
    assert parts == ["red cat sees"] * 3
    expected = run(*GENERATE, "dog red cat sees").out * 3
    split = [*GENERATE, "--prefix", "dog ", "--split", 5]
    assert (
        run(*split, "--document", stdin=b"red\r\ncat sees red\n\ncat sees red cat sees").out
        == expected
    )
    assert run(*split, "red cat sees " * 3).out == expected
    assert run(*split, stdin=b" \n").out == ""
    assert "from 1 to 4096" in run(*GENERATE, "cat", "--split", 4097, status=1).err


def test_a_document_past_the_models_limit_can_be_split(run):
    options = ["--document", "--split", "--max-new-tokens", 1, "--beams", 1]
    assert len(run(*GENERATE, *options, stdin=b"dog " * 5000).out.splitlines()) == 10


def test_the_best_outputs_are_rows_of_line_score_and_text(run):
    shown = run(*GENERATE, "--n-best", 2, stdin=b"cat\n\nred dog\n")
    numbers, scores, texts = zip(*(row.split("\t") for row in shown.out.splitlines()), strict=True)
    assert (numbers, texts[::2]) == (("1", "1", "3", "3"), ("miko", "wufa rölo"))
    assert 0 > float(scores[0]) > float(scores[1])
    assert "at least 3 beams" in run(*GENERATE, "--n-best", 3, "--beams", 2, status=1).err


@pytest.mark.parametrize("command", [[*GENERATE, "--output"], ["plot", VERSION_1, "--out"]])
def test_a_full_disk_keeps_the_old_output(run, tmp_path, command):
    (path := tmp_path / "out.svg").write_text("precious")
    with disk_full_after(3):
        shown = run(*command, path, "red cat", status=1)
    assert (path.read_text(), shown.err) == ("precious", f"fastattn: {path}: File too large\n")


def test_generate_does_not_append_to_its_input(tmp_path, monkeypatch, capsys):
    with open(write_lines(tmp_path / "in", ["cat"]), "a") as appended:
        monkeypatch.setattr(sys, "stdout", appended)
        assert main([*GENERATE, "--input", appended.name]) == 1
    assert "standard output is the input file" in capsys.readouterr().err


def test_train_takes_one_file_holds_out_pairs_reports_at_once_and_logs(run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    made_up = made_up_text(100)
    pairs = write_lines(tmp_path / "pairs", map("{}\t{}".format, made_up.sources, made_up.targets))
    command = ["train", "--pairs", pairs, "--out", tmp_path / "run", "--preset", "tiny"]
    command += ["--tensorboard", tmp_path / "logs", "--device", "cpu"]
    first, second = run(*command, "--steps", 3).err, run(*command, "--resume", "--steps", 4).err
    assert "that are held out" in first.splitlines()[1] == second.splitlines()[1]
    assert "step 1  loss" in first.splitlines()[2]
    logs = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert [event.step for event in logs.Scalars("loss/training")] == [1, 2, 3, 4]
    assert f"validation loss {logs.Scalars('loss/validation')[-1].value:.3f}" in second


def test_train_names_what_is_missing_from_its_text(run, tmp_path):
    command = ["train", "--out", tmp_path / "run"]
    assert "or --pairs" in run(*command, status=1).err
    assert "both --source and --target" in run(*command, "--source", "a", status=1).err
    for line, columns in (("b c", "1 column"), ("b\tc\td", "3 columns")):
        path = write_lines(tmp_path / "pairs", ["a\tb\t", "", line])
        assert f"line 3 of {path} has {columns}:" in run(*command, "--pairs", path, status=1).err
