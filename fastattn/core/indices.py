"""Lengths, offsets and page tables. Values on the CPU are checked here, others in the kernels."""

from collections.abc import Sequence
from itertools import groupby
from operator import sub
from typing import Any, cast

import torch
from torch import Tensor

from fastattn.core import checks, eager
from fastattn.core.errors import ArgumentTypeError, ArgumentValueError
from fastattn.core.problem import INDICES, MAX_LENGTH, Problem, is_recipe

_WITHOUT_CONSTANTS = tuple(name for name in INDICES if name != "score_constants")


def as_tensor(name: str, values: Tensor | Sequence[int], q: Tensor, shape: checks.Shape) -> Tensor:
    """Checks a list or tensor of integers. Gives contiguous int64, on the CPU or with q."""
    if isinstance(values, (list, tuple)):
        bound = 2**63 - 1
        values = as_int64([checks.integer(f"each of {name}", x, -bound, bound) for x in values])
    if not isinstance(values, Tensor):
        raise ArgumentTypeError(f"{name} must be a tensor or a list, not {type(values).__name__}")
    checks.dense_tensor(name, values, values if values.is_cpu else q)
    if values.is_floating_point() or values.is_complex() or values.dtype == torch.bool:
        raise ArgumentTypeError(f"{name} must have an integer dtype, not {values.dtype}")
    checks.shape(name, values, [shape])
    if eager.is_dtensor(values):
        values = cast(Any, values).full_tensor()
    return as_int64(values)


def as_int64(values: Tensor | Sequence[int]) -> Tensor:
    if isinstance(values, Tensor):
        return values.long().contiguous()
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def sequence_count(cu_seqlens_q: Tensor) -> int:
    if cu_seqlens_q.shape[0] == 0:
        raise ArgumentValueError("cu_seqlens_q must start with 0, but it is empty")
    return cu_seqlens_q.shape[0] - 1


def longest(name: str, cu_seqlens: Tensor | Sequence[int], tokens: Tensor) -> int:
    """A bound on the lengths of the sequences in (1,H,T,D), found without waiting for a GPU."""
    edges, total = as_tensor(name, cu_seqlens, tokens, (None,)), tokens.shape[2]
    if not edges.is_cpu or eager.is_traced():
        return total
    return min(max([0, *_differences(edges.tolist())]), total)


def are_present(problem: Problem) -> bool:
    """Whether `with_checked_values` has anything to do."""
    return any([getattr(problem, name) is not None for name in _for_the_device(problem)])  # noqa: C419


def _for_the_device(problem: Problem) -> tuple[str, ...]:
    """The index fields that go to q's device. An unfused function's constants stay behind."""
    text = problem.score_program
    has_kernel = text is not None and not problem.q.is_cpu and not is_recipe(text)
    return INDICES if has_kernel else _WITHOUT_CONSTANTS


def with_checked_values(problem: Problem) -> Problem:
    """Check the values that are on the CPU, and move them to the device of q."""
    if not eager.is_traced():
        check_values(problem)
    if problem.q.is_cpu:
        return problem
    moved: dict[str, Any] = {
        name: to_device(tensor, problem.q.device)
        for name in _for_the_device(problem)
        if (tensor := getattr(problem, name)) is not None and tensor.is_cpu
    }
    return problem._replace(**moved) if moved else problem


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copies CPU values to the device, without waiting for it."""
    if not eager.is_traced() and eager.is_capturing(device):
        return _copy_by_fills(values, device)
    # A pinned source would be read after we return, when the caller may have changed it.
    return values.clone().to(device, non_blocking=True)


def _copy_by_fills(values: Tensor, device: torch.device) -> Tensor:
    """Builds a copy on the device from fills. A CUDA graph cannot copy from pageable memory, but it
    keeps the arguments of a fill."""
    copy, start = torch.empty_like(values, device=device), 0
    for value, run in groupby(values.flatten().tolist()):
        end = start + len(list(run))
        copy.view(-1)[start:end].fill_(value)
        start = end
    return copy


def check_values(p: Problem) -> None:
    q_extents = k_extents = None
    if p.cu_seqlens_q is not None:
        q_extents = _extents("q", p.cu_seqlens_q, p.q.shape[2], p.max_q)
        k_extents = _extents("k", p.cu_seqlens_k, p.k.shape[2], p.max_k)
    if p.q_lengths is not None:
        check_range("q_lengths", p.q_lengths, 0, q_extents or [p.max_q] * p.batch)
    if p.kv_lengths is not None:
        check_range("kv_lengths", p.kv_lengths, 0, k_extents or [p.max_k] * p.batch)
    if p.q_offsets is not None:
        check_range("q_offset", p.q_offsets, -MAX_LENGTH, [MAX_LENGTH] * p.batch)
    if p.page_table is not None and p.page_table.is_cpu:
        check_pages(p.page_table, (p.k.shape[0], p.k.shape[2]), p.kv_lengths)


def _extents(side: str, cu_seqlens: Tensor | None, total: int, bound: int) -> list[int] | None:
    if cu_seqlens is None or not cu_seqlens.is_cpu:
        return None
    edges = cu_seqlens.tolist()
    if edges[0] != 0 or edges[-1] != total:
        raise ArgumentValueError(
            f"cu_seqlens_{side} must run from 0 to the {total} tokens of {side}, "
            f"not from {edges[0]} to {edges[-1]}"
        )
    extents = _differences(edges)
    if extents and min(extents) < 0:
        raise ArgumentValueError(
            f"cu_seqlens_{side} falls after entry {extents.index(min(extents))}"
        )
    if extents and max(extents) > bound:
        raise ArgumentValueError(
            f"max_seqlen_{side} is {bound}, but a sequence has {max(extents)} tokens"
        )
    return extents


def _differences(edges: list[int]) -> list[int]:
    return list(map(sub, edges[1:], edges))


def check_range(name: str, values: Tensor | None, low: int, highs: list[int]) -> None:
    if values is not None and values.is_cpu:
        check_list(name, values.tolist(), low, highs)


def check_list(name: str, values: list[int], low: int, highs: list[int]) -> None:
    for b, (value, high) in enumerate(zip(values, highs, strict=True)):
        if not low <= value <= high:
            raise ArgumentValueError(f"{name}[{b}] is {value}, outside {low} to {high}")


def check_pages(table: Tensor, pool: Sequence[int], lengths: Tensor | None) -> None:
    """Checks the page numbers within the lengths. `pool` is (pages, page size)."""
    pages, page_size = pool
    if table.numel():
        lowest, highest = table.aminmax()
        if lowest.item() >= 0 and highest.item() < pages:
            return
    bad = (table < 0) | (table >= pages)
    if lengths is not None:
        if not lengths.is_cpu:
            return
        bad &= torch.arange(table.shape[1], device="cpu") * page_size < lengths[:, None]
    if bad.any():
        b, slot = bad.nonzero()[0].tolist()
        raise ArgumentValueError(
            f"page_table[{b}, {slot}] is {table[b, slot]}, outside 0 to {pages - 1}"
        )
