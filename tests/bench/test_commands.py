"""`fastattn info`, `check` and `bench`, as a user types them."""

import json
import shlex
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import fastattn
from fastattn.bench import machine, peers, tables, workloads
from fastattn.bench.results import BenchReport
from fastattn.cli import main
from fastattn.cli.check import choose_cases

QUICK = "--max-length 32 --rounds 1"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        capsys.readouterr()
        found, streams = main(shlex.split(command)), capsys.readouterr()
        assert found == status, streams
        return streams.out or streams.err

    return run


def kernel():
    q = torch.zeros(1, 1, 128, 64)
    return fastattn.explain(q, q, q).kernel


def test_info_through_the_module():
    out = subprocess.check_output([sys.executable, "-m", "fastattn", "info"], text=True)
    assert torch.__version__ in out
    assert f"ready; {kernel()} kernel for float32" in out


def test_check_passes(run):
    line = next(n for n in run("check --device cpu --cases 10").splitlines() if n.startswith("cpu"))
    assert line.split()[:5] == ["cpu", "cpu", "10", "0", "0"]


def test_check_finds_a_wrong_kernel(run, cpu, monkeypatch):
    forward = cpu.forward
    monkeypatch.setattr(cpu, "forward", lambda p, stats: forward(p._replace(scale=0.1), stats))
    assert "out is off by" in run("check --device cpu --cases 1", status=1)


def test_check_fails_when_nothing_could_run(run, cpu, monkeypatch):
    monkeypatch.setattr(cpu, "unavailable", lambda: "it was not built")
    assert "cpu is unavailable: it was not built" in run("check --device cpu", status=1)
    assert "it was not built" in run("bench", status=1)


@pytest.mark.parametrize("count", [1, 8, 9, 120])
def test_check_takes_as_many_cases_as_asked(count):
    assert len(set(choose_cases(count))) == count
    assert choose_cases(10**6) == choose_cases(None)


def test_bench_prints_saves_and_draws(run, tmp_path):
    out = run(
        f"bench dense decode-short --dtype fp32 {QUICK} --json new/run.json --plot length.svg"
    )
    assert "fp32, forward+backward" in out
    assert kernel() in out
    report, growing = BenchReport.load(tmp_path / "new" / "run.json").split()
    assert [row.name for row in report.rows] == ["dense", "dense", "decode-short"]
    assert all(row.timed == ["torch", "cpu", "naive"] for row in report.rows + growing)
    assert report.peak_flops > 1e8
    assert "<svg" in (tmp_path / "length.svg").read_text()


@pytest.mark.parametrize(
    "options", ["", "--causal", "--causal --mask padding", "--mask documents --dropout 0.2"]
)
@pytest.mark.parametrize("shape", ["2,3,40,70,16", "2,3,70,40,16"])
def test_bench_times_your_own_case(run, tmp_path, shape, options):
    assert shape in run(f"bench --shape {shape} {options} --dtype fp32 --rounds 1 --json run.json")
    rows = BenchReport.load(tmp_path / "run.json").rows
    assert [row.timed for row in rows] == [["torch", "cpu", "naive"]] * 2
    w = rows[0].workload
    flags = {"--causal": w.causal, "--mask": w.mask, "--dropout": w.dropout}
    assert all(bool(value) == (flag in options) for flag, value in flags.items())


@pytest.mark.parametrize("shape", ["2,8(2),40,70,16", "1,4(1),9,9,24/8"])
def test_bench_times_grouped_heads_and_narrow_values(run, tmp_path, shape):
    assert shape in run(f"bench --shape '{shape}' --dtype fp32 --rounds 1 --json run.json")
    rows = BenchReport.load(tmp_path / "run.json").rows
    assert [row.timed for row in rows] == [["torch", "cpu", "naive"]] * 2


def test_bench_takes_every_shape_that_its_tables_print(run):
    for shape in {w.shape for w in (*workloads.CPU, *workloads.GPU, *workloads.SWEEP)}:
        assert run(f"bench --shape '{shape}' --dtype fp32 --list").split()[-1] == shape


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("1,8,64,64", "not five sizes"),
        ("1,8,64 64,64,64", "not five sizes"),
        ("1,8(3),1,64,64", "8 heads do not divide among 3"),
        ("1,8(0),1,64,64", "'0'"),
        ("1,8,1,64,64/2000", "at most 1024, not 2000"),
    ],
)
def test_a_bad_shape_is_named(capsys, shape, message):
    with pytest.raises(SystemExit):
        main(["bench", "--shape", shape])
    assert message in capsys.readouterr().err


def test_bench_shows_a_precision_only_where_it_ran(run, tmp_path):
    out = run("bench --shape 1,1,256,256,64 --dtype fp32 bf16 --rounds 1 --json run.json")
    assert "gain" in out
    for row in BenchReport.load(tmp_path / "run.json").rows:
        q = torch.ones(1, 1, 256, 64, dtype=getattr(torch, row.dtype))
        assert row.ours == "cpu"
        for name in ("high", "int8"):
            runs = fastattn.explain(q, q, q, precision=name).precision == name
            assert (name in row.timed) == (
                runs and (name, row.step) != ("int8", "forward+backward")
            )
            assert name not in row.timed or row.cells[name].error > 1e-5


@pytest.mark.parametrize(("flags", "dtypes"), [({"avx512_bf16": True}, 2), ({"avx512_f": True}, 1)])
def test_bf16_rows_need_native_bf16(run, flags, dtypes):
    with mock.patch.object(torch.cpu, "get_capabilities", return_value=flags):
        assert len(run("bench dense --list").splitlines()) == dtypes


@pytest.mark.parametrize("readings", [(1e11, 2e11), (2e11, 1e11)])
def test_one_slow_reading_does_not_set_the_peak(run, tmp_path, readings):
    with mock.patch.object(machine, "peak_flops", side_effect=readings):
        run(f"bench decode-short --dtype fp32 {QUICK} --json run.json")
    assert BenchReport.load(tmp_path / "run.json").peak_flops == 2e11


@pytest.mark.full
def test_bench_in_workers(run, tmp_path):
    run(f"bench dense short window --dtype fp32 --forward {QUICK} --processes 2 --json run.json")
    rows = BenchReport.load(tmp_path / "run.json").rows
    assert [(row.name, row.ours) for row in rows] == [
        (n, "cpu") for n in ("dense", "short", "window")
    ]


def test_bench_fails_when_our_kernel_does(run, cpu, monkeypatch):
    monkeypatch.setattr(cpu, "forward", lambda *_: 1 / 0)
    assert "FAILED" in run(f"bench short {QUICK}", status=1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench nonesuch", "no workload matches 'nonesuch'"),
        ("bench --causal", "--causal needs --shape"),
        ("bench dense --shape 1,1,1,1,1", "--shape does not go with"),
        ("bench --shape 99999,999,99999,99999,64", "GB, and"),
        ("bench --device tpu", "--device must be"),
        ("check --device cuda:99", "GPUs"),
        ("bench --json .", "is a folder"),
        ("bench --plot picture.doc", "picture format"),
        ("bench --text words.txt", "--text needs --model"),
        ("bench --model x --sweep", "--sweep does not go with --model"),
        ("bench --model x --text missing.txt", "missing.txt: No such file"),
        ("bench --model x --text blank.txt", "blank.txt holds no text"),
        ("bench --model x --text blank.txt --json blank.txt", "would overwrite the input"),
        ("bench --model x --text old.txt", "old.txt is not UTF-8"),
    ],
)
def test_a_mistake_gets_one_line(run, tmp_path, command, message):
    (tmp_path / "blank.txt").write_text(" \n\n")
    (tmp_path / "old.txt").write_bytes("Grüße".encode("latin-1"))
    (line,) = run(command, status=1).splitlines()
    assert line.startswith("fastattn: ")
    assert message in line


QUERY, DECODING = ["int8 weights"], ["int8 weights", "int8 cache"]
BATCH, TRAINING = ["unpad", "int8 weights"], ["unpad"]


def save_model(folder, kind):
    """Under a name that rich would take for markup."""
    (folder / "words.txt").write_text("a b c a\n\nb c\n")
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<unk>", "a", "b", "c"])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")
    fast.save_pretrained(folder / "[bold]")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 8}
    sizes |= {"intermediate_size": 8, "d_ff": 8, "max_position_embeddings": 64, "pad_token_id": 0}
    if kind == "whisper":
        sizes |= {"decoder_attention_heads": 2, "decoder_layers": 1, "max_source_positions": 20}
    if kind == "vit":
        sizes |= {"image_size": 8, "patch_size": 4}
    if kind == "mistral":
        sizes |= {"sliding_window": 3, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(folder / "[bold]")


def rows_of(run, folder, options, name="[bold]"):
    run.out = run(f"bench --model {name} --text words.txt --rounds 1 --json j {options}")
    assert max(map(len, run.out.splitlines())) <= 100
    return BenchReport.load(folder / "j").rows


@pytest.mark.parametrize(
    ("kind", "options", "steps"),
    [
        ("bert", "", [("1 x 4", QUERY), ("2 x 4", BATCH), ("2 x 4", TRAINING)]),
        ("t5", "--length 40 --batch 2", [("1 x 16", QUERY), ("2 x 40", QUERY), ("2 x 40", [])]),
        ("llama", "--forward", [("1 x 4", QUERY), ("2 x 4", BATCH), ("2 x 4", DECODING)]),
        ("llama", "--length 60 --forward", [("1 x 16", QUERY), ("1 x 60", BATCH)]),
        ("llama", "--steps training --backend cpu", [("2 x 4", TRAINING)]),
        ("mistral", "--steps decoding", [("2 x 4", DECODING)]),
        ("whisper", "--forward", [("1 x 20", QUERY)]),
        ("vit", "--batch 3 --forward", [("1 x 8 x 8 pixels", QUERY), ("3 x 8 x 8 pixels", QUERY)]),
    ],
)
def test_a_whole_model(run, tmp_path, kind, options, steps):
    save_model(tmp_path, kind)
    rows = rows_of(run, tmp_path, f"{options} --peers")
    assert "[bold]" in run.out
    for row, (shape, extra) in zip(rows, steps, strict=True):
        assert (row.shape, row.timed) == (shape, ["eager", "sdpa", "fastattn", *extra])
        note = row.cells["fastattn"].note
        assert note.startswith(kernel())
        assert kind == "t5" or ("fused" in note) == (row.step != "training")


def test_each_column_has_its_own_options(run, tmp_path):
    save_model(tmp_path, "bert")
    with mock.patch.object(fastattn, "patch", wraps=fastattn.patch) as patch:
        rows_of(run, tmp_path, "--steps inference --peers")
    options = [call.kwargs for call in patch.call_args_list]
    assert options == [{}, {"unpad": True}, {"weights": "int8"}]


def test_a_model_that_only_fusing_converts_under_a_long_name(run, tmp_path):
    save_model(tmp_path, "mpnet")
    (tmp_path / "[bold]").rename(tmp_path / (name := "long" * 40))
    rows = rows_of(run, tmp_path, "--peers", name)
    notes = [f"{kernel()}, fused"] * 2 + ["the model's own attention"]
    assert [row.cells["fastattn"].note for row in rows] == notes
    assert "vs eager" in run.out


def test_a_patched_model_that_is_wrong_is_not_timed(run, tmp_path, monkeypatch):
    save_model(tmp_path, "bert")
    monkeypatch.setattr(fastattn, "patch", lambda model, **_: model.encoder.layer.pop(0))
    out = run("bench --model [bold] --text words.txt --steps query --rounds 1 --peers", status=1)
    assert "WRONG" in out


@pytest.mark.parametrize(
    ("kind", "step"),
    [
        ("llama", "decoding"),
        *(
            pytest.param(kind, step, marks=pytest.mark.full)
            for kind, step in [("bert", "inference"), ("t5", "query"), ("vit", "query")]
        ),
    ],
)
def test_onnx_runtime_stands_beside_a_model(run, tmp_path, kind, step):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    save_model(tmp_path, kind)
    served, trained = rows_of(run, tmp_path, f"--steps {step} training")
    assert "onnx" in served.timed, served.cells["onnx"]
    assert "vs onnx" in run.out
    assert trained.cells["onnx"].note == "it runs inference only"


def test_a_model_is_timed_without_onnx_runtime(run, tmp_path, monkeypatch):
    save_model(tmp_path, "bert")
    monkeypatch.delitem(sys.modules, "fastattn.bench.peers.onnx_model", raising=False)
    monkeypatch.delattr(peers, "onnx_model", raising=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    rows_of(run, tmp_path, "--steps query")
    assert "onnx: onnx is not installed" in run.out


def test_a_models_results_from_an_earlier_release_are_shown(tmp_path):
    seconds = {"sdpa": 3.0, "fastattn": 2.0, "cache": 1.0}
    row = {"name": "m", "shape": "1 x 9", "dtype": "float32", "step": "decoding", "workload": None}
    row["cells"] = {name: {"samples": [time]} for name, time in seconds.items()}
    row["attention_share"] = {"sdpa": 0.5}
    (tmp_path / "j").write_text(
        json.dumps({"device": "cpu", "environment": {}, "rows": [row], "arguments": ""})
    )
    (table,) = tables.tables(BenchReport.load(tmp_path / "j"))
    assert table.lines[1:-1] == [["vs sdpa", "~1.00x", "~1.50x", "~3.00x"]]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("bert", "", "give it some with --text"),
        ("bert", "--text words.txt --length 65", "takes at most 64 tokens"),
        ("bert", "--text words.txt --steps decoding", "needs a decoder-only model"),
        ("llama", "--text words.txt --length 60 --steps decoding", "would reach 76 tokens"),
    ],
)
def test_a_model_that_cannot_be_measured(run, tmp_path, kind, options, message):
    save_model(tmp_path, kind)
    assert message in run(f"bench --model [bold] {options}", status=1)
