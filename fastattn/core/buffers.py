"""Allocates outputs and gradients, in one layout for every back end."""

import math

import torch
from torch import Tensor

from fastattn.core.problem import Problem, score_dtype


def new_like(problem: Problem, tensor: Tensor, width: int | None = None) -> Tensor:
    """Allocates a result with `tensor`'s rows, `width` columns and a last stride of 1.

    The axes keep their order in memory, so a (B,L,H,D) or (L,B,H,D) model copies nothing.
    """
    buffer = None
    if width is None or width == tensor.shape[3]:
        buffer = torch.empty_like(tensor)  # as torch's own kernels do
    if buffer is None or buffer.stride(3) != 1:
        buffer = _with_unit_stride(tensor, width or tensor.shape[3])
    return buffer if problem.cu_seqlens_q is None else _poison_gaps(problem, buffer)


def new_output(problem: Problem) -> Tensor:
    return new_like(problem, problem.q, problem.v.shape[3])


def new_stats(problem: Problem) -> Tensor:
    q = problem.q
    batch, heads, rows, _ = q.shape
    buffer = q.new_empty((2, batch, heads, rows), dtype=score_dtype(q.dtype))
    return _poison_gaps(problem, buffer)


def with_listed_pages(p: Problem) -> Problem:
    """The problem with only the table's pages in its pools, for a back end that must copy them."""
    table = p.page_table
    assert table is not None
    if table.numel() >= p.k.shape[0]:
        return p
    pages = table.clamp(0, p.k.shape[0] - 1)
    places = torch.arange(table.numel(), device=table.device).view(table.shape)
    k, v = p.k[pages.flatten()], p.v[pages.flatten()]
    return p._replace(k=k, v=v, page_table=torch.where(pages == table, places, -1))


def unexpanded(tensor: Tensor) -> Tensor:
    """A view with size 1 along each axis of stride 0, which undoes `expand`."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def sink_gradient(stats: Tensor, sinks: Tensor, delta: Tensor) -> Tensor:
    """The gradient of the sinks. `delta` is each row's sum(d_out * out) - d_lse, and must be finite
    on rows past `q_lengths`."""
    row_max, log_sum = stats
    share = torch.exp(sinks[:, None] - row_max.nan_to_num(math.nan, math.inf, 0.0) - log_sum)
    return -(share * delta).sum((0, 2))


def _with_unit_stride(tensor: Tensor, width: int) -> Tensor:
    batch, heads, rows, _ = tensor.shape
    batch_step, head_step, row_step, _ = tensor.stride()
    if 0 < head_step < batch_step < row_step:
        layout = (heads * width, width, batch * heads * width, 1)
    elif 0 < head_step < row_step:
        layout = (rows * heads * width, width, heads * width, 1)
    else:
        layout = (heads * rows * width, rows * width, width, 1)
    return tensor.new_empty_strided((batch, heads, rows, width), layout)


def _poison_gaps(problem: Problem, buffer: Tensor) -> Tensor:
    # Unchecked offsets on a GPU can leave rows that no sequence owns.
    if problem.cu_seqlens_q is not None and not buffer.is_cpu:
        buffer.fill_(math.nan)
    return buffer
