"""Builds, tests and times the GPU back ends, offline, with the installed torch.

Every stage runs alone, too, and ends within eight minutes. gpu-check.json is brought up to date
as each step starts and ends, with the step's log beside it.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
STAGES = ("build", "tests", "sanitizer", "bench")
STAGE_SECONDS = 470


class Step(NamedTuple):
    name: str
    command: list[str]
    environment: tuple[tuple[str, str], ...] = ()


def steps(stage: str, args: argparse.Namespace) -> list[Step]:
    python = sys.executable
    if stage == "build":
        build = [python, "setup.py", "build_ext", "--inplace"]
        return [Step("extensions", build), Step("info", [python, "-m", "fastattn", "info"])]
    if stage == "tests":
        command = [python, "-m", "pytest", "-q", "-m", "gpu and not hub", "--tb=short"]
        if importlib.util.find_spec("xdist"):
            command += ["-n", str(min(os.cpu_count() or 1, 12))]
        command += ["--full"] if args.full else []
        return [Step("pytest", command, (("OMP_NUM_THREADS", "1"),))]
    if stage == "sanitizer":
        return sanitizer_steps(args.device)
    bench = [python, "-m", "fastattn", "bench", *args.rows, "--device", args.device]
    return [Step("workloads", [*bench, "--json", str(args.out / "gpu.json")])]


def sanitizer_steps(device: str) -> list[Step]:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", "compute-sanitizer")
    sanitizer = [shutil.which(toolkit.name) or str(toolkit), "--error-exitcode", "1"]
    sanitizer += ["--report-api-errors", "no"]
    small_set = [sys.executable, str(ROOT / "benchmarks" / "small_set.py"), device]
    # Inside one of torch's large cached blocks, an access out of bounds would pass unseen.
    uncached = (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),)
    # Only the CUDA C++ kernels place their own barriers.
    own_barriers = ["--kernel-name", "kns=fastattn", *small_set, "cuda"]
    return [
        Step("memcheck", [*sanitizer, "--tool", "memcheck", *small_set], uncached),
        Step("synccheck", [*sanitizer, "--tool", "synccheck", *own_barriers]),
        Step("racecheck", [*sanitizer, "--tool", "racecheck", *own_barriers]),
    ]


def run_step(step: Step, log: Path, seconds: float) -> str:
    """How it ended: passed, failed or timed out."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    with log.open("w") as output:
        try:
            process = subprocess.Popen(
                step.command,
                cwd=ROOT,
                env=environment | dict(step.environment),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            print(f"{step.command[0]} could not be started: {error.strerror}", file=output)
            return "failed"
    try:
        return "passed" if process.wait(seconds) == 0 else "failed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        # With its workers, which would otherwise keep the card busy during the next step.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_stage(stage: str, args: argparse.Namespace) -> bool:
    deadline = time.monotonic() + args.seconds
    found: dict[str, Any] = {}
    for step in steps(stage, args):
        log, began = args.out / f"{stage}-{step.name}.log", time.monotonic()
        found[step.name] = entry = {"status": "running", "command": step.command, "log": log.name}
        record(args.out, stage, found)
        entry["status"] = run_step(step, log, max(0, deadline - began))
        entry["seconds"] = round(time.monotonic() - began, 1)
        record(args.out, stage, found)
        lines = log.read_text(errors="replace").splitlines()
        print(*(lines if stage == "bench" else lines[-15:]), sep="\n")
        print(f"== {stage}, {step.name}: {entry['status']} in {entry['seconds']} s", flush=True)
    return all(entry["status"] == "passed" for entry in found.values())


def record(folder: Path, stage: str, found: dict[str, Any]) -> None:
    path = folder / "gpu-check.json"
    stages = json.loads(path.read_text()) if path.exists() else {}
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(stages | {stage: found}, indent=2) + "\n")
    draft.replace(path)


@contextlib.contextmanager
def kernels_in_place() -> Iterator[None]:
    """An install maps kernels/triton to fastattn.kernels. A link does so without one."""
    link = ROOT / "fastattn" / "kernels"
    if link.exists():
        yield
        return
    link.symlink_to(Path("..", "kernels", "triton"))
    try:
        yield
    finally:
        link.unlink()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)} (default: all)")
    add("--out", type=lambda path: Path(path).resolve(), default=ROOT / "results" / "gpu-check")
    add("--device", default="cuda", help="for the sanitizer and the benchmark")
    add("--rows", nargs="+", default=[], help="the benchmark's workloads (default: all)")
    add("--full", action="store_true", help="every GPU test, not the seeded sample")
    add("--seconds", type=float, default=STAGE_SECONDS, help="the limit of each stage")
    args = parser.parse_args(argv)
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"no stage {', '.join(sorted(unknown))}: there are {', '.join(STAGES)}")
    if args.device != "cpu" and set(args.stages) != {"build"} and not has_gpu():
        parser.exit(1, "gpu-check: torch sees no GPU here\n")
    args.out.mkdir(parents=True, exist_ok=True)
    # Steps have sessions of their own, so being terminated must also end them.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    passed = True
    with kernels_in_place():
        for stage in [stage for stage in STAGES if stage in (args.stages or STAGES)]:
            passed &= run_stage(stage, args)
            if stage == "build" and not passed:
                break
    return int(not passed)


def has_gpu() -> bool:
    """Without one the tests would all be skipped, and so pass."""
    import torch

    return torch.cuda.device_count() > 0


if __name__ == "__main__":
    sys.exit(main())
