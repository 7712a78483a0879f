"""Builds, tests, tunes and times the GPU back ends, offline, with the installed torch.

The whole run has one deadline, and each stage takes a share of the time that is left. The folder
gets a log of each stage, gpu-check.json with the outcomes so far, tuning.json and gpu.json.
"""

import argparse
import contextlib
import importlib.machinery
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
# Each stage's share of the time. Nothing can run without the build, so it takes what it needs.
SHARES = {"build": 0, "tests": 4, "sanitizer": 2, "tune": 2, "bench": 2}
SECONDS = 530  # which leaves ten of nine minutes for starting and ending
FEW_ROWS = ["causal-4096", "dense-4096-d128", "window-8192-d128", "decode-32768"]
_SUMMARY_SECONDS = 3  # of the tests' stage, kept for counting what did not run
_REQUIRE_BACKENDS = """
import sys
from fastattn import backends, cli
cli.main(["info"])
reasons = {name: backends.load(name).unavailable() for name in sys.argv[1:]}
sys.exit("\\n".join(f"{n} is unavailable: {why}" for n, why in reasons.items() if why) or 0)
"""


class Step(NamedTuple):
    """A command. The steps of a stage run side by side."""

    name: str
    command: list[str]
    environment: tuple[tuple[str, str], ...] = ()


def steps(stage: str, args: argparse.Namespace, seconds: float) -> list[Step]:
    python = sys.executable
    fastattn, on_device = [python, "-m", "fastattn"], ["--device", args.device]
    if stage == "build":
        return [Step("extensions", [python, "setup.py", "--quiet", "build_ext", "--inplace"])]
    if stage == "backends":
        return [Step("info", [python, "-c", _REQUIRE_BACKENDS, *args.backend])]
    if stage == "sanitizer":
        return sanitizer_steps(args)
    if stage == "tune":
        command = [*fastattn, "tune", *on_device, "--json", str(args.out / "tuning.json")]
        return [Step("tune", command if args.full else [*command, "--no-tiles"])]
    if stage == "bench":
        rows = args.rows or ([] if args.full else FEW_ROWS)
        command = [*fastattn, "bench", *rows, *on_device, "--json", str(args.out / "gpu.json")]
        return [Step("bench", [*command, "--backend", *args.backend])]
    if missing := [name for name in ("pytest", "hypothesis") if not importlib.util.find_spec(name)]:
        print(f"gpu-check: without {' and '.join(missing)}, fastattn check stands for the tests")
        command = [*fastattn, "check", *on_device, *(["--full"] if args.full else [])]
        return [Step(f"check-{name}", [*command, "--backend", name]) for name in args.backend]
    command = [python, "-m", "benchmarks.gpu_tests", f"--seconds={seconds - _SUMMARY_SECONDS}"]
    command += [f"--workers={min(os.cpu_count() or 1, 12)}"]
    command += [f"--require={name}-gpu" for name in args.backend]
    command += ["-m", "gpu and not hub", "-q", "--tb=short", "-rs"]
    return [Step("pytest", [*command, *["--full"] * args.full], (("OMP_NUM_THREADS", "1"),))]


def sanitizer_steps(args: argparse.Namespace) -> list[Step]:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", "compute-sanitizer")
    sanitizer = [shutil.which(toolkit.name) or str(toolkit), "--error-exitcode", "1"]
    sanitizer += ["--report-api-errors", "no"]
    small_set = [sys.executable, str(ROOT / "benchmarks" / "small_set.py"), args.device]
    # Inside one of torch's large cached blocks, an access out of bounds would pass unseen.
    uncached = (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),)
    found = []
    for name in args.backend:
        # Triton compiles for each call, so the cores share them.
        parts = max(1, min((os.cpu_count() or 1) - 3, 10)) if name == "triton" else 1
        for part in range(parts):
            command = [*sanitizer, "--tool", "memcheck", *small_set, name]
            command += ["--part", str(part), str(parts)]
            found.append(Step(f"memcheck-{name}-{part}", command, uncached))
    # Only the CUDA C++ kernels place their own barriers.
    for tool in ("synccheck", "racecheck") if "cuda" in args.backend else ():
        ours = ["--kernel-name", "kns=fastattn"]
        found.append(Step(tool, [*sanitizer, "--tool", tool, *ours, *small_set, "cuda"]))
    return found


def run_steps(stage: list[Step], log: IO[str], seconds: float) -> dict[str, str]:
    """How each ended: passed, failed or timed out. Their lines are shown as they come."""
    deadline, lock = time.monotonic() + seconds, threading.Lock()
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}

    def show(step: Step, lines: Any) -> None:
        for line in lines:
            with lock:
                for output in (log, sys.stdout):
                    output.write(f"{step.name}: {line}" if len(stage) > 1 else line)
                    output.flush()

    def end(process: subprocess.Popen[str], reader: threading.Thread) -> None:
        # With its workers, which would otherwise keep the card busy during the next stage.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        reader.join(2)

    outcomes, running = dict.fromkeys((step.name for step in stage), "failed"), {}
    with contextlib.ExitStack() as stack:
        for step in stage:
            try:
                running[step.name] = process = subprocess.Popen(
                    step.command,
                    cwd=ROOT,
                    env=environment | dict(step.environment),
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    errors="replace",
                    start_new_session=True,
                )
            except OSError as error:
                show(step, [f"{step.command[0]} could not be started: {error.strerror}\n"])
                continue
            reader = threading.Thread(target=show, args=(step, process.stdout), daemon=True)
            reader.start()
            stack.callback(end, process, reader)
        for name, process in running.items():
            try:
                status = process.wait(max(0, deadline - time.monotonic()))
                outcomes[name] = "failed" if status else "passed"
            except subprocess.TimeoutExpired:
                outcomes[name] = "timed out"
    return outcomes


def run_stage(stage: str, args: argparse.Namespace, seconds: float) -> bool:
    # The question which back ends there are belongs with the build, and shares its log.
    name, mode = ("build", "a") if stage == "backends" else (stage, "w")
    began, found = time.monotonic(), steps(stage, args, seconds)
    entry: dict[str, Any] = {"status": "running", "log": f"{name}.log"}
    record(args.out, stage, entry)
    print(f"== {stage}, for up to {seconds:.0f} s", flush=True)
    with (args.out / entry["log"]).open(mode, encoding="utf-8") as log:
        outcomes = run_steps(found, log, seconds)
    status = min(outcomes.values(), key=["failed", "timed out", "passed"].index)
    entry |= {"status": status, "seconds": round(time.monotonic() - began, 1)}
    entry["steps"] = {s.name: {"status": outcomes[s.name], "command": s.command} for s in found}
    record(args.out, stage, entry)
    print(f"== {stage}: {status} in {entry['seconds']} s", flush=True)
    return status == "passed"


def record(folder: Path, stage: str, entry: dict[str, Any]) -> None:
    path = folder / "gpu-check.json"
    stages = json.loads(path.read_text()) if path.exists() else {}
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(stages | {stage: entry}, indent=2) + "\n")
    draft.replace(path)


def is_built(backends: Sequence[str]) -> bool:
    """Whether this Python's extensions are there, and newer than their source."""
    suffix = importlib.machinery.EXTENSION_SUFFIXES[0]
    for name in ("plans", "cpu", *(["cuda"] if "cuda" in backends else [])):
        path = ROOT / "fastattn" / f"_{name}{suffix}"
        sources = [p for folder in (name, "common") for p in (ROOT / "csrc" / folder).rglob("*.*")]
        if not path.exists() or any(p.stat().st_mtime > path.stat().st_mtime for p in sources):
            return False
    return True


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


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(SHARES)} (default: all)")
    add("--out", type=lambda path: Path(path).resolve(), default=ROOT / "results" / "gpu-check")
    add("--device", default="cuda", help="for every stage but the tests")
    add("--backend", nargs="+", default=["triton", "cuda"], help="those that must work here")
    add("--rows", nargs="+", default=[], help="the benchmark's workloads")
    add("--full", action="store_true", help="every GPU test and workload, and Triton's tiles")
    add("--seconds", type=float, default=SECONDS, help="the limit of the whole run")
    args = parser.parse_args(argv)
    if unknown := set(args.stages) - set(SHARES):
        parser.error(f"no stage {', '.join(sorted(unknown))}: there are {', '.join(SHARES)}")
    if args.device != "cpu" and args.stages != ["build"] and not has_gpu():
        parser.exit(1, "gpu-check: torch sees no GPU here\n")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    began = time.monotonic()
    args = parse(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    # Steps have sessions of their own, so being terminated must also end them.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))

    def left() -> float:
        return max(0.0, began + args.seconds - time.monotonic())

    stages = [stage for stage in SHARES if stage != "build" and stage in (args.stages or SHARES)]
    with kernels_in_place(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        # Every kernel is checked anew, and the user's own tuning is neither used nor replaced.
        os.environ["FASTATTN_CACHE_DIR"] = cache
        must_build = "build" in args.stages or not is_built(args.backend)
        if must_build and not run_stage("build", args, left()):
            return 1
        passed = {"backends": run_stage("backends", args, left())} if stages else {}
        for index, stage in enumerate(stages):
            share = SHARES[stage] / sum(SHARES[later] for later in stages[index:])
            passed[stage] = run_stage(stage, args, share * left())
    if failed := [stage for stage, is_passed in passed.items() if not is_passed]:
        print(f"gpu-check: {', '.join(failed)} did not pass. The logs are in {args.out}")
    return int(bool(failed))


def has_gpu() -> bool:
    """Without one the tests would all be skipped, and so pass."""
    import torch

    return torch.cuda.device_count() > 0


if __name__ == "__main__":
    sys.exit(main())
