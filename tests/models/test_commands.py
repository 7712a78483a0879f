import io
import sys

import pytest

from fastattn.cli import main
from tests.models.toys import VERSION_1, train_command, write_lines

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
        (b"x" * 10**7, "line 1 of {} has 10000000 characters"),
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
