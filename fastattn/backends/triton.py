"""The Triton kernels of `fastattn.kernels`, which are imported when they are first needed."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastattn.core.problem import (
    MAX_GPU_HEAD_DIM,
    Gradients,
    KernelDescription,
    Problem,
    Result,
    Wanted,
    ceil_div,
)
from fastattn.core.variants import FEW_QUERIES

_OLDEST_TRITON = (3, 6)
_SMALLEST_TILE = 4
_MAX_PROGRAMS = 2**31 - 1
_STAY = contextlib.nullcontext()
_T = TypeVar("_T")


@functools.cache
def unavailable() -> str | None:
    try:
        triton = importlib.import_module("triton")
    except ImportError:
        return "Triton is not installed"
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        return f"it needs Triton 3.6 or newer, not {triton.__version__}"
    if not (torch.cuda.is_available() or _is_interpreted()):
        return "there is no GPU (TRITON_INTERPRET=1 runs the kernels on the CPU, slowly)"
    return None


def unsupported(problem: Problem) -> str | None:
    p = problem
    refusal = unavailable() or _unsupported_inputs(p.q.device, p.q.dtype)
    if refusal is None and max(p.q.shape[3], p.v.shape[3]) > MAX_GPU_HEAD_DIM:
        return f"it takes head dims to {MAX_GPU_HEAD_DIM}, not {p.q.shape[3]} and {p.v.shape[3]}"
    longest = max(p.max_q, p.max_k) if p.is_packed else p.max_q
    if refusal is None and p.batch * p.heads * ceil_div(longest, _SMALLEST_TILE) > _MAX_PROGRAMS:
        return (
            f"{p.batch} sequences of {p.heads} heads and up to {longest} tokens are "
            "too many for one launch (for a packed batch, give max_seqlen_q and max_seqlen_k)"
        )
    return refusal


def describe(problem: Problem) -> KernelDescription:
    return _on_device(_kernels("description").describe, problem)


def forward(problem: Problem, with_stats: bool) -> Result:
    has_few_queries = problem.max_q <= FEW_QUERIES
    run = _kernels("decode").decode if has_few_queries else _kernels("forward").forward
    return _on_device(run, problem)


def backward(
    problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None, wanted: Wanted
) -> Gradients:
    return _on_device(_kernels("backward").backward, problem, result, d_out, d_lse, wanted)


@functools.cache
def _kernels(module: str) -> Any:
    return importlib.import_module(f"fastattn.kernels.{module}")


def _is_interpreted() -> bool:
    return bool(_kernels("primitives").INTERPRETED)


@functools.cache
def _unsupported_inputs(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype == torch.float64:
        return "it has no float64 kernels"
    if device.type == "cpu":
        return None if _is_interpreted() else "it takes CPU tensors only with TRITON_INTERPRET=1"
    if device.type != "cuda":
        return f"it has no kernels for {device.type} tensors"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs compute capability 8.0 (Ampere) or newer"
    return None


def _on_device(run: Callable[..., _T], problem: Problem, *args: Any) -> _T:
    index = problem.q.get_device()
    if index < 0:
        return run(problem, *args)
    is_current = index == torch.cuda.current_device()
    with _STAY if is_current else torch.cuda.device(index):
        # A new thread has no driver context yet, and making a tensor descriptor needs one.
        torch.cuda.set_device(index)
        return run(problem, *args)
