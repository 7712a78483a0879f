"""Runs the GPU tests against time, in workers that are replaced when a test spoils them.

A test that crashes, hangs or leaves the GPU unusable fails alone. Other arguments go to pytest.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_LAST_TEST_SHARE = 0.85  # of the time, after which no test starts


def records(queue: Path) -> list[dict[str, Any]]:
    found = []
    for path in queue.glob("*.test"):
        with contextlib.suppress(ValueError):  # its worker is writing it
            found.append(json.loads(path.read_text()))
    return found


def work(command: list[str], queue: Path, end: float) -> list[str]:
    """Keeps one worker going. Gives the tests that ended one, or why one could not start."""
    fatal: list[str] = []
    while time.time() < end:
        with subprocess.Popen(command) as worker:
            try:
                status = worker.wait(end - time.time())
            except subprocess.TimeoutExpired:
                worker.kill()
                break
        own = [record for record in records(queue) if record["pid"] == worker.pid]
        unfinished = [record["test"] for record in own if record["outcome"] == "running"]
        if not unfinished:
            return fatal if own or status == 0 else [*fatal, f"pytest, with status {status}"]
        print(f"\nFAILED {unfinished[0]}, whose worker is replaced", flush=True)
        fatal += unfinished
    return fatal


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--require", action="append", default=[], help="a target that must pass")
    args, for_pytest = parser.parse_known_args(argv)
    end, until = (time.time() + share * args.seconds for share in (1, _LAST_TEST_SHARE))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.workers) as pool:
        queue = Path(folder)
        command = [sys.executable, "-m", "pytest", "-p", "benchmarks.gpu_test_worker"]
        command += ["-p", "no:cacheprovider", f"--queue={queue}", f"--until={until}", *for_pytest]
        workers = [pool.submit(work, command, queue, end) for _ in range(args.workers)]
        fatal = [test for worker in workers for test in worker.result()]
        found, totals = records(queue), [int(path.stem) for path in queue.glob("*.total")]

    counts, total = Counter(record["outcome"] for record in found), max(totals, default=0)
    failed = [*fatal, *(record["test"] for record in found if record["outcome"] == "failed")]
    passed = [record["test"] for record in found if record["outcome"] == "passed"]
    by_target = {target: sum(target in test for test in passed) for target in args.require}
    not_run = max(0, total - len(passed) - len(failed) - counts["skipped"])
    print("", *(f"FAILED {test}" for test in failed), sep="\n")
    print(*(f"{target} passed {count} tests" for target, count in by_target.items()), sep="\n")
    print(
        f"Of {total} tests, {len(passed)} passed, {len(failed)} failed, {counts['skipped']} were "
        f"skipped and {not_run} did not run" + ": run this stage alone for more" * bool(not_run)
    )
    return int(bool(failed) or not all(by_target.values()))


if __name__ == "__main__":
    sys.exit(main())
