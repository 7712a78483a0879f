"""The scripts in benchmarks/."""

import subprocess
import sys
from unittest import mock

import pytest

from benchmarks import gpu_check, growth, publish, random_shapes
from fastattn.bench import machine
from fastattn.bench.results import Cell, Report, Row
from fastattn.bench.workloads import GPU


def test_each_part_of_the_page_is_regenerated_without_the_other(tmp_path, cpu, monkeypatch):
    seconds = {"torch": 3.0, "cudnn": 1.0, "triton": 4.0, "cuda": 2.0}
    cells = {name: Cell(samples=[time]) for name, time in seconds.items()}
    cells["flex"] = Cell("failed", "a | <b>")
    row = Row("dense", "1", "bfloat16", "forward", cells, "cuda", 1e12, 0, GPU[0])
    Report("cuda", {"gpu": "Some Card"}, 1e12, 1e12, [row]).save(tmp_path / "made-up.json")
    page = tmp_path / "page.md"
    assert publish.main(["--gpu-json", str(tmp_path / "made-up.json"), "--page", str(page)]) == 0
    assert "Not measured: cpu-fp32." in page.read_text()

    quick = "--extra=dense short --max-length 16 --rounds 1"
    monkeypatch.setitem(publish.RUNS, "cpu-fp32", "")
    assert publish.main(["cpu-fp32", quick, "--page", str(page)]) == 0
    text = page.read_text()
    assert "Some Card" in text
    assert "fastattn bench dense short --max-length 16 --rounds 1" in text
    assert "| 0.25x | 0.50x | cuda | 0.50x |" in text
    assert "- dense (bf16, forward): 0.50 of cudnn" in text
    assert r"flex: a \| \<b\>" in text
    assert (short_rows := text.count("| short | 2,8,16,16,64 |"))
    assert len(list(tmp_path.glob("page/*/cpu-fp32.png"))) == 1

    with mock.patch.object(machine, "_processor", return_value="Another Chip"):
        assert publish.main(["cpu-fp32", quick, "--page", str(page)]) == 0
    text = page.read_text()
    assert "### Another Chip" in text
    assert text.count("| short | 2,8,16,16,64 |") == 2 * short_rows

    monkeypatch.setattr(cpu, "forward", lambda *_: 1 / 0)
    assert publish.main(["cpu-fp32", quick, "--page", str(page)]) == 1
    assert page.read_text() == text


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
