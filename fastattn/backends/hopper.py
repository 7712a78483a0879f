"""Launches the cuda back end's Hopper kernels, for the calls that they cover."""

from typing import Any

import torch
from torch import Tensor

from fastattn.backends import buffers, native
from fastattn.problem import Gradients, Problem, Result, Wanted

MAX_HEAD_DIM = 128
_SMALLEST_TILE = 64
# Times log2(e), a scale between these is a normal float.
_SCALES = (1e-30, 1e30)


def covers(p: Problem) -> bool:
    """Whether the scores are plain, in tensors that the copy engine reads as they lie."""
    return (
        p.mask is None
        and p.bias is None
        and p.relative_bias is None
        and p.alibi_slopes is None
        and p.seed is None
        and p.page_table is None
        and not p.softcap
        and _SCALES[0] < p.scale < _SCALES[1]
        and p.batch * p.heads * (max(p.max_q, p.max_k) // _SMALLEST_TILE + 1) < 2**30
        and all(t.shape[3] <= MAX_HEAD_DIM and _is_readable(t) for t in (p.q, p.k, p.v))
    )


def forward(kernels: Any, queue: tuple[int, ...], problem: Problem, with_stats: bool) -> Result:
    out = buffers.new_output(problem)
    stats = buffers.new_stats(problem) if with_stats else None
    counter = out.new_empty(1, dtype=torch.int32)
    kernels.hopper_forward(
        queue, native.describe(problem), native.view(out), native.view(stats), counter.data_ptr()
    )
    return Result(out, stats)


def backward(
    kernels: Any,
    queue: tuple[int, ...],
    problem: Problem,
    result: Result,
    d_out: Tensor,
    d_lse: Tensor | None,
    wanted: Wanted,
) -> Gradients:
    """dQ is summed with atomics, so it does not repeat bit for bit."""
    p, stats = problem, result.stats
    assert stats is not None
    description = native.describe(p)
    d_q, d_k, d_v = (buffers.new_like(p, t) for t in (p.q, p.k, p.v))
    delta = torch.zeros_like(stats[:1]) if wanted.sinks else None
    workspace = d_q.new_empty(kernels.workspace_bytes_on_hopper(description), dtype=torch.uint8)
    d_lse = None if d_lse is None else d_lse[None]
    tensors = (_readable(result.out), stats, _readable(d_out), d_lse, delta, d_q, d_k, d_v)
    views = tuple(map(native.view, tensors))
    kernels.hopper_backward(queue, description, views, workspace.data_ptr())
    d_sinks = None
    if delta is not None and p.sinks is not None:
        d_sinks = buffers.sink_gradient(stats, p.sinks, delta[0])
    return Gradients(d_q, d_k, d_v, None, None, d_sinks)


def _is_readable(tensor: Tensor) -> bool:
    """The copy engine wants contiguous rows that start at multiples of 16 bytes."""
    batch, heads, rows, columns = tensor.shape
    batch_stride, head_stride, row_stride, column_stride = tensor.stride()
    return (
        column_stride == 1
        and columns % 8 == 0
        and tensor.data_ptr() % 16 == 0
        and (batch == 1 or (batch_stride > 0 and batch_stride % 8 == 0))
        and (heads == 1 or (head_stride > 0 and head_stride % 8 == 0))
        and (rows == 1 or (row_stride > 0 and row_stride % 8 == 0))
    )


def _readable(tensor: Tensor) -> Tensor:
    return tensor if _is_readable(tensor) else tensor.clone(memory_format=torch.contiguous_format)
