"""The scripts in benchmarks/."""

import subprocess
import sys
from unittest import mock

import pytest
import torch

from benchmarks import gpu_check, growth, publish, random_shapes
from fastattn.bench import machine
from fastattn.bench.results import Cell, Report, Row
from fastattn.bench.workloads import GPU


def pages(folder):
    return {page.relative_to(folder).as_posix(): page.read_text() for page in folder.rglob("*.md")}


def test_each_machine_gets_a_page_that_other_runs_leave_alone(tmp_path, cpu, monkeypatch):
    seconds = {"torch": 3.0, "cudnn": 1.0, "triton": 4.0, "cuda": 2.0}
    cells = {name: Cell(samples=[time]) for name, time in seconds.items()}
    cells["flex"] = Cell("failed", "a | <b>")
    row = Row("dense", "1", "bfloat16", "forward", cells, "cuda", 1e12, 0, GPU[0])
    Report("cuda", {"gpu": "Some Card"}, 1e12, 1e12, [row]).save(tmp_path / "made-up.json")
    page = tmp_path / "page.md"
    assert publish.main(["--gpu-json", str(tmp_path / "made-up.json"), "--page", str(page)]) == 0
    assert "cpu-fp32" in page.read_text().partition("Not measured: ")[2]

    quick = "--extra=dense short --max-length 16 --rounds 1"
    monkeypatch.setitem(publish.RUNS, "cpu-fp32", "fastattn bench")
    with mock.patch.object(machine, "_processor", return_value="A Chip"):
        assert publish.main(["cpu-fp32", quick, "--page", str(page)]) == 0
    assert "[Some Card](page/some-card/index.md)" in page.read_text()
    assert "| short | 2,8,16,16,64 |" in page.read_text()
    card = pages(tmp_path)["page/some-card/index.md"]
    assert "| 0.25x | 0.50x | cuda | 0.50x |" in card
    assert "- dense (bf16, forward): 0.50 of cudnn" in card
    assert r"flex: a \| &lt;b&gt;" in card
    (chip,) = tmp_path.glob("page/a-chip-*")
    first = (chip / "index.md").read_text()
    assert "fastattn bench dense short --max-length 16 --rounds 1" in first
    assert (chip / "cpu-fp32.png").exists()
    assert (tmp_path / "page/gains.png").exists()

    assert publish.main(["cpu-fp32", quick, "--page", str(page)]) == 0
    written = pages(tmp_path)
    assert sum("| short | 2,8,16,16,64 |" in text for text in written.values()) == 3
    assert (chip / "index.md").read_text() == first

    monkeypatch.setattr(cpu, "forward", lambda *_: 1 / 0)
    assert publish.main(["cpu-fp32", quick, "--page", str(page)]) == 1
    assert pages(tmp_path) == written


def test_a_scripts_rows_reach_the_summary_and_the_full_tables(tmp_path):
    page = tmp_path / "page.md"
    assert publish.main(["calls", "--extra=weights --rounds 1", "--page", str(page)]) == 0
    (file,) = tmp_path.glob("page/*/calls.json")
    ratios = [row.ratio("peer", "fastattn") for row in Report.load(file).rows]
    summary = page.read_text()
    assert f"| `attention_weights` | 3 | {min(ratios):.2f}x | {max(ratios):.2f}x |" in summary
    full = file.with_name("index.md").read_text()
    assert "python -m benchmarks.calls weights --rounds 1" in full
    assert f"| {ratios[0]:.2f}x | 1, 4, 16, 16, 32 |" in full


def test_the_summary_gives_each_job_and_the_worst_small_call(tmp_path):
    def keep(job, **seconds):
        report = Report("cpu", machine.environment(torch.device("cpu")))
        for name, time in seconds.items():
            cells = {"baseline": Cell(samples=[6.0]), "fastattn": Cell(samples=[time])}
            report.rows.append(Row(name, "", "float32", job, cells))
        report.save(tmp_path / f"page/chip/job-{job}.json")

    (tmp_path / "page/chip").mkdir(parents=True)
    keep("rerank", pairs=2.0)
    keep("small", won=5.0, lost=8.0)
    assert publish.main(["--render", "--page", str(tmp_path / "page.md")]) == 0
    text = (tmp_path / "page.md").read_text()
    assert "| pairs | 3.00x |\n| the worst of 2 very small calls | 0.75x |" in text
    assert "## Where fastattn loses\n\n- lost: 0.75\n" in text


def test_random_shapes_all_agree_with_torch_and_are_counted(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["random_shapes", "--count", "16"])
    monkeypatch.setattr(random_shapes, "LENGTHS", (1, 20))
    random_shapes.main()
    lines = capsys.readouterr().out.splitlines()
    assert sum(int(line.split()[3]) for line in lines if line.startswith("forward")) == 16


def test_growth_has_a_row_for_each_length_and_window(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["growth", "--lengths", "64", "1100"])
    growth.main()
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[1:]]
    assert rows == [["64", "64"], ["1100", "1024"], ["1100", "1100"]]


@pytest.mark.full
def test_the_pytest_benchmark_suite():
    command = [sys.executable, "-m", "pytest", "benchmarks", "-k", "cpu-decode-short-float32"]
    assert "3 passed" in subprocess.check_output(command, cwd=gpu_check.ROOT, text=True)
