"""Lengths, offsets and page tables. Values on the CPU are checked here, others in the kernels."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_compiling

from fastattn.autograd import dtensor
from fastattn.core import checks
from fastattn.core.problem import MAX_LENGTH, Problem

FIELDS = ("q_lengths", "kv_lengths", "q_offsets", "cu_seqlens_q", "cu_seqlens_k", "page_table")


def values_are_hidden() -> bool:
    """Whether a tracer or transform stands between us and the tensors' values and strides."""
    return (
        is_compiling()
        or _are_functorch_transforms_active()
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
    )


def as_tensor(name: str, values: Tensor | Sequence[int], q: Tensor, shape: checks.Shape) -> Tensor:
    """Contiguous int64, on the CPU or the device of q."""
    if type(values) is Tensor and values.dtype is torch.int64 and not values.is_nested:
        checks.tensor_beside(name, values, values if values.is_cpu else q)
        if values.shape == shape:  # the usual case, in a third of the time
            return values.contiguous()
    if isinstance(values, (list, tuple)):
        bound = 2**63 - 1
        items = [checks.integer(f"each of {name}", item, -bound, bound) for item in values]
        values = torch.tensor(items, dtype=torch.int64, device="cpu")
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor or a list, not {type(values).__name__}")
    checks.tensor_beside(name, values, values if values.is_cpu else q)
    if values.is_floating_point() or values.is_complex() or values.dtype == torch.bool:
        raise TypeError(f"{name} must have an integer dtype, not {values.dtype}")
    checks.shape(name, values, [shape])
    if dtensor.is_dtensor(values):
        values = cast(Any, values).full_tensor()
    return values.long().contiguous()


def sequence_count(cu_seqlens_q: Tensor) -> int:
    if cu_seqlens_q.shape[0] == 0:
        raise ValueError("cu_seqlens_q must start with 0, but it is empty")
    return cu_seqlens_q.shape[0] - 1


def longest(name: str, stated: int | None, cu_seqlens: Tensor, total: int) -> int:
    """A bound on the sequences' lengths, found without waiting for a GPU."""
    if stated is not None:
        return checks.integer(name, stated, 0, MAX_LENGTH)
    if not cu_seqlens.is_cpu or values_are_hidden():
        return total
    return min(max([0, *cu_seqlens.diff().tolist()]), total)


def moved_beside_q(problem: Problem) -> Problem:
    device = problem.q.device
    # A pinned source would be read after we return, when the caller may have changed it.
    moved = {
        name: tensor.clone().to(device, non_blocking=True)
        for name in FIELDS
        if (tensor := getattr(problem, name)) is not None and tensor.is_cpu
    }
    return problem._replace(**moved) if moved else problem


def check_values(p: Problem) -> None:
    q_extents = _extents("q", p.cu_seqlens_q, p.q.shape[2], p.max_q)
    k_extents = _extents("k", p.cu_seqlens_k, p.k.shape[2], p.max_k)
    check_range("q_lengths", p.q_lengths, 0, q_extents or [p.max_q] * p.batch)
    check_range("kv_lengths", p.kv_lengths, 0, k_extents or [p.max_k] * p.batch)
    check_range("q_offset", p.q_offsets, -MAX_LENGTH, [MAX_LENGTH] * p.batch)
    if p.page_table is not None and p.page_table.is_cpu:
        _check_pages(p, p.page_table)


def _extents(side: str, cu_seqlens: Tensor | None, total: int, bound: int) -> list[int] | None:
    if cu_seqlens is None or not cu_seqlens.is_cpu:
        return None
    edges = cu_seqlens.tolist()
    if edges[0] != 0 or edges[-1] != total:
        raise ValueError(
            f"cu_seqlens_{side} must run from 0 to the {total} tokens of {side}, "
            f"not from {edges[0]} to {edges[-1]}"
        )
    extents = [end - begin for begin, end in pairwise(edges)]
    if min(extents, default=0) < 0:
        raise ValueError(f"cu_seqlens_{side} falls after entry {extents.index(min(extents))}")
    if max(extents, default=0) > bound:
        raise ValueError(f"max_seqlen_{side} is {bound}, but a sequence has {max(extents)} tokens")
    return extents


def check_range(name: str, values: Tensor | None, low: int, highs: list[int]) -> None:
    if values is not None and values.is_cpu:
        check_list(name, values.tolist(), low, highs)


def check_list(name: str, values: list[int], low: int, highs: list[int]) -> None:
    for b, (value, high) in enumerate(zip(values, highs, strict=True)):
        if not low <= value <= high:
            raise ValueError(f"{name}[{b}] is {value}, outside {low} to {high}")


def _check_pages(p: Problem, table: Tensor) -> None:
    pages, _, page_size, _ = p.k.shape
    if table.numel() and table.min().item() >= 0 and table.max().item() < pages:
        return
    bad = (table < 0) | (table >= pages)
    if p.kv_lengths is not None:
        if not p.kv_lengths.is_cpu:
            return
        bad &= torch.arange(table.shape[1], device="cpu") * page_size < p.kv_lengths[:, None]
    if bad.any():
        b, slot = bad.nonzero()[0].tolist()
        raise ValueError(f"page_table[{b}, {slot}] is {table[b, slot]}, outside 0 to {pages - 1}")
