"""Tells `fastattn.report` about each call. With no listener, nothing here runs."""

import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class CallRecord:
    """One pass of attention."""

    backend: str  # "torch" for a call that stayed with torch
    kernel: str
    step: str  # "forward" or "backward"
    q_shape: tuple[int, ...]
    k_shape: tuple[int, ...]
    v_shape: tuple[int, ...]
    dtype: torch.dtype
    seconds: float
    skipped: float  # the share of tiles that were never computed
    why: str


@dataclass(frozen=True)
class LayerRecord:
    """Whether one call of a layer, or of a stack of layers, took a faster path."""

    module: Any
    feature: str  # as "unpadded"
    why_not: str | None  # None if it did


listeners: list[Callable[[CallRecord | LayerRecord], None]] = []
_is_muted = ContextVar("is_muted", default=False)


def timed(function: Callable[[], T], q: Tensor) -> tuple[T, float]:
    """The result, and the seconds from the call until q's device has finished it."""
    if q.is_cuda:
        torch.cuda.current_stream(q.device).synchronize()
    began = time.perf_counter()
    result = function()
    if q.is_cuda:
        torch.cuda.current_stream(q.device).synchronize()
    return result, time.perf_counter() - began


def publish(
    backend: str,
    kernel: str,
    step: str,
    qkv: tuple[Tensor, Tensor, Tensor],
    seconds: float,
    skipped: float,
    why: str,
) -> None:
    q, k, v = (tuple(tensor.shape) for tensor in qkv)
    tell(CallRecord(backend, kernel, step, q, k, v, qkv[0].dtype, seconds, skipped, why))


def tell(record: CallRecord | LayerRecord) -> None:
    for listener in () if _is_muted.get() else tuple(listeners):
        listener(record)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Keeps the block's calls out of reports, for checks that are ours and not the user's."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)
