"""Runs a function apart from its caller's state: in another thread, or in another process."""

import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

MOST_SECONDS = 300
# It imports none of the caller's program, and keeps stdout for the result alone.
_CHILD = """
import os, pickle, sys
results = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = pickle.load(sys.stdin.buffer)
function, args = pickle.load(sys.stdin.buffer)
with results:
    pickle.dump(function(*args), results)
"""


class ProcessFailed(Exception):
    """The other process gave no result."""


class Stuck(Exception):
    """The function hung, or crashed its process."""


def in_new_thread(function: Callable[..., T], *args: Any, limited: bool = True) -> T:
    """Runs a function free of the caller's modes, transforms, autocast, hooks and profiler."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function(*args))
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="fastattn self-check", daemon=True)
    thread.start()
    thread.join(MOST_SECONDS if limited else None)
    if thread.is_alive():
        raise Stuck(f"it took over {MOST_SECONDS} s")
    return outcome.result()


def in_new_process(function: Callable[..., T], *args: Any) -> T:
    """Runs a function in a new CUDA context. It and its arguments are pickled."""
    if not sys.executable or getattr(sys, "frozen", False):
        raise ProcessFailed("this program has no Python to start")
    try:
        done = subprocess.run(
            [sys.executable, "-c", _CHILD],
            input=pickle.dumps(sys.path) + pickle.dumps((function, args)),
            capture_output=True,
            timeout=MOST_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise Stuck(f"it took over {MOST_SECONDS} s") from None
    except OSError as error:
        raise ProcessFailed(str(error)) from error
    try:
        return pickle.loads(done.stdout)
    except Exception:
        if -done.returncode in (signal.SIGSEGV, signal.SIGABRT):
            raise Stuck(f"it crashed with {signal.Signals(-done.returncode).name}") from None
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        # The last line that is not advice or part of a traceback.
        errors = [line for line in lines if "Error" in line and not line.startswith(" ")]
        last = errors[-1][:400] if errors else f"it ended with status {done.returncode}"
        raise ProcessFailed(last) from None
