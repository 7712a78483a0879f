"""benchmarks/gpu_check.py, with the CPU standing in for a GPU."""

import importlib.machinery
import json
import os
import re
import subprocess
import sys
import time

import pytest

from benchmarks import gpu_check, gpu_tests, small_set
from benchmarks.gpu_check import Step
from fastattn.backends.tuning import Tuning
from fastattn.bench.results import BenchReport

ROOT = gpu_check.ROOT
PASSED = dict.fromkeys(["backends", *gpu_check.SHARES], "passed")


def outcomes(folder):
    stages = json.loads((folder / "gpu-check.json").read_text())
    return {stage: found["status"] for stage, found in stages.items()}


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs gpu_check in an empty checkout, where each stage is a line of Python."""
    (tmp_path / "fastattn").mkdir()
    (tmp_path / "kernels" / "triton").mkdir(parents=True)
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *_: None)
    monkeypatch.setenv("FASTATTN_CACHE_DIR", "the user's")

    def check(*arguments, **scripts):
        def steps(stage, args, seconds):
            return [Step("only", [sys.executable, "-S", "-c", scripts.get(stage, "")])]

        monkeypatch.setattr(gpu_check, "steps", steps)
        status = gpu_check.main([*arguments, "--device", "cpu", "--out", str(tmp_path / "out")])
        return status, outcomes(tmp_path / "out")

    return check


@pytest.mark.parametrize("stage", ["backends", "tests"])
def test_a_failure_ends_only_its_stage_and_a_rerun_keeps_the_rest(check, stage):
    assert check(**{stage: "raise SystemExit(1)"}) == (1, PASSED | {stage: "failed"})
    assert check("tests", bench="raise SystemExit(1)") == (0, PASSED)


def test_it_builds_what_is_missing_or_stale_and_stops_if_that_fails(check, tmp_path):
    broken = {"build": "raise SystemExit(1)"}
    assert check("bench", **broken) == (1, {"build": "failed"})
    for name in ("plans", "cpu", "cuda"):
        (tmp_path / "fastattn" / f"_{name}{importlib.machinery.EXTENSION_SUFFIXES[0]}").touch()
    assert check(**broken)[0] == 0
    source = tmp_path / "csrc" / "cuda" / "new.cu"
    source.parent.mkdir(parents=True)
    source.touch()
    os.utime(source, (time.time() + 60,) * 2)
    assert check(**broken)[0] == 1


def test_a_step_finds_the_kernels_the_record_so_far_and_a_cache_of_its_own(check, tmp_path):
    script = """
import os
print(os.path.isdir('fastattn/kernels'), os.listdir(os.environ['FASTATTN_CACHE_DIR']))
print(open('out/gpu-check.json').read())
"""
    check("bench", bench=script)
    log = (tmp_path / "out" / "bench.log").read_text()
    assert log.startswith("True []")
    assert '"running"' in log
    assert not (tmp_path / "fastattn" / "kernels").is_symlink()


def test_a_stage_past_its_share_is_ended_with_its_children_and_the_rest_run(
    check, tmp_path, capsys
):
    script = """
import os, time
print('a failure, seen before the end')
time.sleep(4 if os.fork() == 0 else 60)
open('late', 'w')
"""
    expected = {"build": "passed", "backends": "passed", "tests": "timed out", "bench": "passed"}
    assert check("tests", "bench", "--seconds", "4", tests=script) == (1, expected)
    assert "a failure, seen before the end" in capsys.readouterr().out
    time.sleep(2)
    assert not (tmp_path / "late").exists()


def test_a_missing_tool_is_named(tmp_path):
    with (tmp_path / "log").open("w") as log:
        found = gpu_check.run_steps([Step("memcheck", [str(tmp_path / "sanitizer")])], log, 5)
    assert found == {"memcheck": "failed"}
    assert "sanitizer could not be started" in (tmp_path / "log").read_text()


def test_it_refuses_to_pass_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "has_gpu", lambda: False)
    with pytest.raises(SystemExit, match="1"):
        gpu_check.main(["tests"])
    assert "no GPU" in capsys.readouterr().err


def test_the_small_set_launches_kernels_or_fails(capsys):
    assert small_set.main(["cpu", "cpu"]) == 0
    assert "cpu ran 14 of 14 calls" in capsys.readouterr().out
    assert small_set.main(["cpu", "cuda", "--part", "1", "5"]) == 1
    assert "cuda ran 0 of 3 calls" in capsys.readouterr().out


def run_pytest(folder, *arguments, prelude="", plugin=True):
    script = f"{prelude}\nimport pytest, sys; sys.exit(pytest.main(sys.argv[1:]))"
    command = [
        sys.executable,
        "-c",
        script,
        "-q",
        "-rs",
        *["-p", "benchmarks.gpu_test_worker"] * plugin,
        *arguments,
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout


# In its workers, a flag stands for a CUDA context that an illegal access has spoiled.
CONFTEST = """
import os
from benchmarks import gpu_test_worker
gpu_test_worker.device_error = lambda: os.environ.get("SPOILED")
gpu_test_worker.HUNG_SECONDS = float(os.environ.get("HUNG_SECONDS", 600))
"""


@pytest.fixture
def run_tests(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "tests" / "hf").mkdir(parents=True)
    (tmp_path / "conftest.py").write_text(CONFTEST)

    def run_tests(source, *arguments):
        (tmp_path / "tests" / "test_kernels.py").write_text(f"import os, time, pytest{source}")
        status = gpu_tests.main(["--seconds=600", "-q", "-rs", "--rootdir=.", *arguments])
        return status, capfd.readouterr().out

    return run_tests


def test_what_did_not_run_is_counted(run_tests, tmp_path, monkeypatch):
    source = """
@pytest.mark.gpu
@pytest.mark.parametrize("target", ["triton-gpu", "cuda-gpu"])
def test(target):
    if target == "cuda-gpu":
        pytest.skip("not built")
"""
    (tmp_path / "tests" / "test_scores.py").write_text("import a_package_that_is_not_needed")
    (tmp_path / "tests" / "hf" / "test_models.py").write_text("import an_extra" + source)
    status, output = run_tests(source, "--require=triton-gpu")
    assert status == 0, output
    assert "No module named 'an_extra'" in output
    status, output = run_tests(source, "--require=cuda-gpu")
    assert (status, "cuda-gpu passed 0 tests" in output) == (1, True)
    status, output = run_tests(source + "import a_package_that_is_needed")
    assert (status, "FAILED pytest, with status 2" in output) == (1, True)
    monkeypatch.setattr(gpu_tests, "_LAST_TEST_SHARE", 0)
    status, output = run_tests(source, "--require=triton-gpu")
    assert (status, "and 2 did not run" in output) == (1, True)


@pytest.mark.parametrize(
    "fault",
    [
        'os.environ["SPOILED"] = "illegal access"',
        "os.abort()",
        pytest.param("time.sleep(600)", marks=pytest.mark.full),
    ],
)
def test_a_test_that_spoils_its_worker_fails_alone(run_tests, fault, monkeypatch):
    source = f"""
@pytest.mark.gpu
@pytest.mark.parametrize("n", range(40))
def test(n):
    assert "SPOILED" not in os.environ
    if n in (3, 4, 20):
        {fault}
"""
    if "sleep" in fault:
        monkeypatch.setenv("HUNG_SECONDS", "2")
    status, output = run_tests(source, "--workers=2")
    assert status == 1
    assert "37 passed, 3 failed, 0 were skipped and 0 did not run" in output
    assert "FAILED tests/test_kernels.py::test[20]" in output


def test_the_most_telling_tests_come_first_and_the_rest_take_turns(run_tests):
    source = """
each = pytest.mark.parametrize("target, n", [(t, n) for t in "TC" for n in (1, 2)])
@each
def test_a(target, n): print(f"<a{target}{n}>")
@each
def test_b(target, n): print(f"<b{target}{n}>")
@pytest.mark.gpu
def test_card(): print("<card>")
@pytest.mark.telling
def test_telling(): print("<telling>")
"""
    order = re.findall(r"<(\w+)>", run_tests(source, "-s", "--disable-warnings")[1])
    assert " ".join(order) == "telling card aT1 aC1 bT1 bC1 aT2 aC2 bT2 bC2"


def test_no_stage_needs_make_or_xdist():
    args = gpu_check.parse(["--device", "cpu"])
    commands = [s.command for stage in PASSED for s in gpu_check.steps(stage, args, 100)]
    assert all(sys.executable in command and "-n" not in command for command in commands)


@pytest.mark.full
def test_the_gpu_tests_are_collected_without_any_extra():
    extras = "transformers diffusers sentence_transformers rouge_score sacrebleu tokenizers"
    extras += " safetensors huggingface_hub matplotlib regex onnx onnxruntime"
    prelude = f"import sys; sys.modules.update(dict.fromkeys({extras.split()}))"
    status, output = run_pytest(ROOT, "--collect-only", "-m", "gpu and not hub", prelude=prelude)
    assert status == 0, output
    assert "triton-gpu" in output
    assert "cuda-gpu" in output


@pytest.mark.full
def test_the_plugin_overlooks_no_gpu_test():
    def collected(plugin):
        _, output = run_pytest(ROOT, "--collect-only", "--full", "-m", "gpu", plugin=plugin)
        return {line for line in output.splitlines() if "::" in line}

    found = collected(plugin=True)
    assert any(name.startswith("tests/flex/") for name in found)
    assert found == collected(plugin=False)


@pytest.mark.full
def test_the_real_commands_on_the_interpreter(tmp_path, monkeypatch):
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text(
        f'#!/bin/sh\nwhile [ "$1" != "{sys.executable}" ]; do shift; done\nexec "$@"\n'
    )
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    out = tmp_path / "out"
    options = ["--device", "cpu", "--backend", "cpu", "--rows", "decode-short", "--out", str(out)]
    stages = ["sanitizer", "tune", "bench"]
    subprocess.run([sys.executable, gpu_check.__file__, *stages, *options], check=True)
    assert "cpu ran 14 of 14" in (out / "sanitizer.log").read_text()
    assert Tuning.load(out / "tuning.json").timings
    assert BenchReport.load(out / "gpu.json").rows[0].ours == "cpu"
    assert len({path.name for path in out.iterdir()} | {"tests.log"}) == 8
