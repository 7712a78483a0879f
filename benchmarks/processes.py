"""Gives a contender a process of its own.

OpenMP's threads stop spinning once a process has more of them than there are cores, so two
libraries in one process slow each other.
"""

import contextlib
import multiprocessing
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import transformers

_contender: list[Callable[..., Any]] = []  # in its process


@contextlib.contextmanager
def in_own_process(make: Callable[[], Callable[..., Any]]) -> Iterator[Callable[..., Any]]:
    """Stands for the function that `make` gives there."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (make,)) as pool:
        yield lambda *arguments: pool.submit(_call, *arguments).result()


def _start(make: Callable[[], Callable[..., Any]]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "the limit on new tokens|`past_key_values` is deprecated")
    _contender.append(make())


def _call(*arguments: Any) -> Any:
    return _contender[0](*arguments)
