"""A contender's function as the runner calls it: in this process, or in one of its own.

A library with threads of its own needs the second. OpenMP's threads stop spinning once a process
has more threads than cores, so two such libraries in one process slow each other.
"""

import contextlib
import multiprocessing
import pickle
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fastattn.bench import machine, timing
from fastattn.bench.timing import Function

# A first call this slow is not repeated for a cleaner reading of its memory.
_SLOW_SECONDS = 0.1
# Idle threads spin for a while before they sleep, and would do so into the next turn.
_SPIN_SECONDS = 0.05


class WarmUp(NamedTuple):
    results: Any
    memory: int | None  # the most bytes that the call added
    seconds: float


@dataclass(frozen=True)
class Local:
    function: Function
    device: torch.device

    def warm_up(self) -> WarmUp:
        def call() -> tuple[Any, float]:
            results = []
            seconds = timing.seconds_a_call(lambda: results.append(self.function()), self.device)
            return results[0], seconds

        (results, seconds), memory = machine.with_peak_memory(call, self.device)
        if seconds < _SLOW_SECONDS:
            (results, seconds), memory = machine.with_peak_memory(call, self.device)
        return WarmUp(results, memory, seconds)

    def seconds_a_call(self, calls: int) -> float:
        return timing.seconds_a_call(self.function, self.device, calls)


@dataclass(frozen=True)
class Remote:
    """A function on the CPU that lives in another process, and times itself there."""

    process: ProcessPoolExecutor
    key: object

    def __call__(self) -> Any:
        return self._ask("function")

    def warm_up(self) -> WarmUp:
        return self._ask("warm_up")

    def seconds_a_call(self, calls: int) -> float:
        time.sleep(_SPIN_SECONDS)
        seconds = self._ask("seconds_a_call", calls)
        time.sleep(_SPIN_SECONDS)
        return seconds

    def _ask(self, method: str, *arguments: Any) -> Any:
        return pickle.loads(self.process.submit(_answer, self.key, method, *arguments).result())


_processes: dict[str, ProcessPoolExecutor] = {}
_hosted: dict[object, Local] = {}  # in each of those processes


def remote(
    process: str, make: Callable[..., Function], *arguments: Any, key: object = None
) -> Remote:
    """Calls `make(*arguments)` in the process of this name, which starts at its first use.

    The function that it gives replaces the last one that the process holds under this `key`.
    """
    if process not in _processes:
        _processes[process] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    request = pickle.dumps((make, arguments))
    _processes[process].submit(_host, key, request, torch.get_num_threads()).result()
    return Remote(_processes[process], key)


@contextlib.contextmanager
def ending_processes() -> Iterator[None]:
    """Ends the processes that `remote` has started, at the end of the block."""
    try:
        yield
    finally:
        while _processes:
            _processes.popitem()[1].shutdown(cancel_futures=True)


# Both directions go through `pickle` itself, since torch would put tensors in shared memory.
def _host(key: object, request: bytes, threads: int) -> None:
    _hosted.pop(key, None)
    torch.set_num_threads(threads)
    make, arguments = pickle.loads(request)
    _hosted[key] = Local(make(*arguments), torch.device("cpu"))


def _answer(key: object, method: str, *arguments: Any) -> bytes:
    return pickle.dumps(getattr(_hosted[key], method)(*arguments))
