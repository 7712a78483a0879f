"""The scripts in benchmarks/, with the CPU standing in for a GPU."""

import json
import subprocess
import sys
import time
from unittest import mock

import pytest

from benchmarks import gpu_check, growth, publish, random_shapes, small_set
from benchmarks.gpu_check import Step
from fastattn.bench import machine
from fastattn.bench.results import Cell, Report, Row
from fastattn.bench.workloads import GPU


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs gpu_check in an empty checkout, where each stage is a line of Python."""
    (tmp_path / "fastattn").mkdir()
    (tmp_path / "kernels" / "triton").mkdir(parents=True)
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *_: None)

    def check(*arguments, **scripts):
        def steps(stage, args):
            return [Step("only", [sys.executable, "-S", "-c", scripts.get(stage, "")])]

        monkeypatch.setattr(gpu_check, "steps", steps)
        status = gpu_check.main([*arguments, "--device", "cpu", "--out", str(tmp_path)])
        stages = json.loads((tmp_path / "gpu-check.json").read_text())
        return status, {stage: found["only"]["status"] for stage, found in stages.items()}

    return check


def test_a_failure_ends_only_its_stage_and_a_rerun_keeps_the_rest(check):
    passed = dict.fromkeys(gpu_check.STAGES, "passed")
    assert check(tests="raise SystemExit(1)") == (1, passed | {"tests": "failed"})
    assert check("tests", bench="raise SystemExit(1)") == (0, passed)


def test_nothing_runs_after_a_failed_build(check):
    assert check(build="raise SystemExit(1)") == (1, {"build": "failed"})


def test_a_step_finds_the_kernels_and_the_record_so_far(check, tmp_path):
    script = "import os; print(os.path.isdir('fastattn/kernels'), open('gpu-check.json').read())"
    check("bench", bench=script)
    log = (tmp_path / "bench-only.log").read_text()
    assert log.startswith("True")
    assert '"running"' in log
    assert not (tmp_path / "fastattn" / "kernels").is_symlink()


def test_a_stage_past_its_limit_is_ended_with_its_children(check, tmp_path):
    script = (
        "import os, time; child = os.fork() == 0; time.sleep(1 if child else 60); open('late', 'w')"
    )
    assert check("tests", "--seconds", "0.5", tests=script) == (1, {"tests": "timed out"})
    time.sleep(1)
    assert not (tmp_path / "late").exists()


def test_a_missing_tool_is_named(tmp_path):
    log = tmp_path / "log"
    assert gpu_check.run_step(Step("memcheck", [str(tmp_path / "sanitizer")]), log, 5) == "failed"
    assert "sanitizer could not be started" in log.read_text()


def test_it_refuses_to_pass_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "has_gpu", lambda: False)
    with pytest.raises(SystemExit, match="1"):
        gpu_check.main(["tests"])
    assert "no GPU" in capsys.readouterr().err


def test_the_small_set_launches_kernels(capsys):
    assert small_set.main("cpu") == 0
    assert "cpu ran 10 of 10 calls" in capsys.readouterr().out


@pytest.mark.full
def test_the_real_sanitizer_and_bench_commands(tmp_path, monkeypatch):
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text(
        f'#!/bin/sh\nwhile [ "$1" != "{sys.executable}" ]; do shift; done\nexec "$@"\n'
    )
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    options = ["--device", "cpu", "--rows", "decode-short", "--out", str(tmp_path)]
    subprocess.run([sys.executable, gpu_check.__file__, "sanitizer", "bench", *options], check=True)
    assert "cpu ran 10 of 10" in (tmp_path / "sanitizer-memcheck.log").read_text()
    assert Report.load(tmp_path / "gpu.json").rows[0].ours == "cpu"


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
