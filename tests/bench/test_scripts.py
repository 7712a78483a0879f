"""The scripts in benchmarks/, and the published pages."""

import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch

import fastattn
from benchmarks import __main__ as suites
from benchmarks import gpu_check, publish, random_shapes
from benchmarks.contest import EFFORT, OURS, Contest
from benchmarks.suites import SUITES
from fastattn.bench import machine, runner, timing
from fastattn.bench.results import BenchReport, Cell, Row
from fastattn.bench.workloads import GPU

DOCS = gpu_check.ROOT / "docs"


def pages(folder):
    return {page.relative_to(folder).as_posix(): page.read_text() for page in folder.rglob("*.md")}


def report_of(processor, **seconds):
    with mock.patch.object(machine, "_processor", return_value=processor):
        environment = machine.environment(torch.device("cpu"))
    cells = {name: Cell(samples=[time] * 7) for name, time in seconds.items()}
    return BenchReport("cpu", environment, rows=[Row("a query", "", "float32", "query", cells)])


def test_each_machine_gets_a_page_that_other_runs_leave_alone(tmp_path, monkeypatch):
    page = tmp_path / "page.md"

    def run(report):
        monkeypatch.setattr(publish, "measure", lambda *_: report)
        return publish.main(["embedding", "--data", str(tmp_path), "--page", str(page)])

    for name in ("val.en", "test_2016.en", "test_2016.de"):
        (tmp_path / name).touch()
    assert run(report_of("A Chip", **{"stock": 6.0, "ONNX Runtime": 1.5, OURS: 2.0})) == 0
    assert "| a query | 3.00x | 0.75x ONNX Runtime |" in page.read_text()
    assert (tmp_path / "page/gains.png").exists()
    (chip,) = tmp_path.glob("page/a-chip-*/index.md")
    first = chip.read_text()
    assert "| a query | stock | 6000 | 2000 | 3.00x | 0% | 7 |" in first
    assert "## Where fastattn loses\n\n- a query: 0.75x of ONNX Runtime\n" in first

    assert run(report_of("B Chip", **{"stock": 8.0, "ONNX Runtime": 4.0, OURS: 2.0})) == 0
    assert re.search(r"\[A Chip.* 3.00x \| 0.75x .*\n.*\[B Chip.* 4.00x \| 2.00x", page.read_text())
    assert chip.read_text() == first
    written = pages(tmp_path)
    assert run(None) == 1
    assert pages(tmp_path) == written

    monkeypatch.setattr(fastattn, "__version__", "9")
    assert publish.main(["--render", "--page", str(page)]) == 0
    assert "Chip" not in page.read_text()


def test_a_cards_results_get_a_page(tmp_path):
    seconds = {"torch": 3.0, "cudnn": 1.0, "triton": 4.0, "cuda": 2.0}
    cells = {name: Cell(samples=[time] * 7) for name, time in seconds.items()}
    cells["flex"] = Cell("failed", "a | <b>")
    row = Row("dense", "1", "bfloat16", "forward", cells, "cuda", 1e12, 0, GPU[0])
    environment = {"gpu": "Some Card", "fastattn": fastattn.__version__}
    BenchReport("cuda", environment, 1e12, 1e12, [row]).save(tmp_path / "made-up.json")
    page = tmp_path / "page.md"
    assert publish.main(["--gpu-json", str(tmp_path / "made-up.json"), "--page", str(page)]) == 0
    assert "[Some Card](page/some-card/index.md)" in page.read_text()
    card = pages(tmp_path)["page/some-card/index.md"]
    assert "| 0.25x | 0.50x | cuda | 0.50x |" in card
    assert "- dense (1), forward: 0.50x of cudnn" in card
    assert r"flex: a \| &lt;b&gt;" in card


def test_a_suite_that_reads_text_is_refused_without_it(capsys):
    for main in (publish.main, suites.main):
        with pytest.raises(SystemExit):
            main(["calls", "decoding"])
        assert "decoding needs --data" in capsys.readouterr().err


def test_a_part_of_a_suite_is_measured_and_a_wrong_result_fails_it(tmp_path, monkeypatch, capsys):
    command = ["calls.weights", "--rounds", "1", "--json", str(tmp_path / "run.json")]
    assert suites.main(command) == 0
    rows = BenchReport.load(tmp_path / "run.json").rows
    assert [row.timed for row in rows] == [["the naive formula", OURS]] * 3
    weights = fastattn.attention_weights
    monkeypatch.setattr(fastattn, "attention_weights", lambda *x, **y: 1.001 * weights(*x, **y))
    assert suites.main(command) == 1
    assert "disagrees: its result is 0.001 of its norm from" in capsys.readouterr().out


@pytest.mark.parametrize(("runs", "kept"), [([0.0, 0.5], 0), ([0.5, 0.0], 1), ([0.3, 0.5], 0)])
def test_a_row_that_is_not_steady_is_measured_again(monkeypatch, runs, kept):
    samples = [[1 + spread * turn for turn in range(7)] for spread in runs]
    waiting = iter(samples)

    def run(contenders, check, cells, device, effort):
        cells["peer"].samples, cells[OURS].samples = [1.0] * 7, next(waiting)

    monkeypatch.setattr(runner, "run", run)
    (row,) = suites.measured(Contest("row", {"peer": None, OURS: None}), "part", EFFORT)
    assert row.cells[OURS].samples == samples[kept]
    assert len(list(waiting)) == (runs[0] == 0)


def test_the_published_pages_follow_from_this_releases_samples(tmp_path):
    files = list(DOCS.glob("benchmarks/*/*.json"))
    assert {file.stem for file in files} >= set(SUITES) - {"gpu"}
    for file in files:
        report = BenchReport.load(file)
        assert report.environment["fastattn"] == fastattn.__version__
        for row in report.rows if report.device == "cpu" else ():
            assert not any(cell.is_fault for cell in row.cells.values())
            assert all(len(row.cells[name].samples) >= timing.ENOUGH_ROUNDS for name in row.timed)
    shutil.copytree(DOCS / "benchmarks", tmp_path / "benchmarks")
    assert publish.main(["--render", "--page", str(tmp_path / "benchmarks.md")]) == 0
    for name, text in pages(tmp_path).items():
        assert text == (DOCS / name).read_text(), "run `python -m benchmarks.publish --render`"


def test_random_shapes_all_agree_with_torch_and_are_counted(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["random_shapes", "--count", "16"])
    monkeypatch.setattr(random_shapes, "LENGTHS", (1, 20))
    random_shapes.main()
    lines = capsys.readouterr().out.splitlines()
    assert sum(int(line.split()[3]) for line in lines if line.startswith("forward")) == 16


@pytest.mark.full
def test_the_pytest_benchmark_suite():
    command = [sys.executable, "-m", "pytest", "benchmarks", "-k", "cpu-decode-short-float32"]
    assert "3 passed" in subprocess.check_output(command, cwd=gpu_check.ROOT, text=True)
