"""Tells a plain eager call, whose tensors a kernel may read directly, from a traced one."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch.compiler import is_compiling

from fastattn import _torch
from fastattn.core import closures


class _NotBuilt:
    """Stands in for a missing extension, so that `fastattn info` can still run."""

    def __init__(self, error: ImportError) -> None:
        self._error = error

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(
            f"fastattn's compiled extension did not load ({self._error}). "
            "Build it with `pip install .` in the checkout, or `pip install -e .` to work there"
        )


def is_traced() -> bool:
    """Whether a tracer or transform stands between us and the tensors' values and strides."""
    return (
        is_compiling()
        or _torch.are_transforms_active()
        or _torch.dispatch_modes() > 0
        or _torch.is_jit_tracing()
    )


@_torch.constant_when_compiled
def is_exporting() -> bool:
    """Whether `torch.export` is tracing. Inside torch 2.11's compiler it always says yes."""
    return torch.compiler.is_exporting()


def is_plain_eager(tensors: tuple[torch.Tensor | None, ...]) -> bool:
    """Whether kernels may read these tensors directly, with no tracer, mode or subclass between."""
    return not is_compiling() and extension.is_plain_eager(tensors)


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, which waiting for the device would end."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_dtensor(value: Any) -> bool:
    # Importing the class would slow every import of this package.
    return type(value) is not torch.Tensor and hasattr(value, "device_mesh")


def is_observed() -> bool:
    """Whether the profiler or a report wants to see each call pass through `backends.choice`."""
    return bool(_observers) or _torch.is_profiler_enabled()


@contextlib.contextmanager
def observed() -> Iterator[None]:
    """Makes every thread's calls pass through `backends.choice`, until the block ends."""
    _observers.append(None)
    try:
        yield
    finally:
        _observers.pop()


def has_autocast(device_type: str) -> bool:
    # The compiler of torch 2.11 cannot trace the question, so it is not asked of these two.
    return device_type in ("cpu", "cuda") or torch.amp.is_autocast_available(device_type)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype to which autocast casts on this kind of device, or None if it is off."""
    if has_autocast(device_type) and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def _autocast_state() -> tuple[str, str] | None:
    if not _torch.is_any_autocast_enabled():
        return None
    return str(autocast_dtype("cpu")), str(autocast_dtype("cuda"))


_observers: list[None] = []
_TRACERS = (
    _torch.are_transforms_active,
    _torch.dispatch_modes,
    _torch.is_function_mode_enabled,
    _torch.is_jit_tracing,
    _torch.is_dual_level_open,
)
_OBSERVERS = (_observers.__len__, _torch.is_profiler_enabled, _torch.is_context_parallel)
# All global state that the validator reads, or that decides how a call runs. It is part of each
# signature, so each function gives a number, a string or a tuple of them.
_SETTINGS = (torch.is_grad_enabled, _autocast_state)

extension: Any
try:
    extension = importlib.import_module("fastattn._plans")
except ImportError as error:
    extension = _NotBuilt(error)
else:
    extension.configure(_TRACERS, _OBSERVERS, _SETTINGS)
    extension.configure_closures(closures.names_in, closures.STATELESS_NAMES, closures.STATELESS)
