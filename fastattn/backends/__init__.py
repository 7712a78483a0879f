"""The back ends. Each is imported when it is first needed."""

import functools
import importlib
from typing import cast

from fastattn.backends.interface import Backend
from fastattn.core.problem import BACKENDS

NAMES = BACKENDS


@functools.cache
def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


@functools.cache
def working(name: str) -> Backend:
    """Loads a back end, or raises if it can run nothing on this machine."""
    if reason := load(name).unavailable():
        raise RuntimeError(cannot_run(name, reason))
    return load(name)


def cannot_run(name: str, reason: str) -> str:
    return f"the {name} back end cannot run this call: {reason}"
