"""Packed and paged problems as dense ones, for the formula. The kernels need none of this."""

import functools
import math

import torch
from torch import Tensor

from fastattn.core.problem import MAX_LENGTH, Problem


def to_dense(p: Problem) -> Problem:
    """The same problem with its sequences gathered into padded tensors, differentiably.

    A sequence with a bad index, which nobody could check on its device, becomes all NaN.
    """
    bad, p = bad_sequences(p), dequantized(p)
    if bad is None:
        return p
    if p.page_table is not None:
        pages = p.page_table.clamp(0, p.k.shape[0] - 1)
        k, v = (pool[pages].transpose(1, 2).flatten(2, 3) for pool in (p.k, p.v))
        p = p._replace(k=k, v=v, page_table=None)
    elif p.cu_seqlens_q is not None and p.cu_seqlens_k is not None:
        p = with_lengths(p)._replace(
            q=pad(p.q, p.cu_seqlens_q, p.max_q),
            k=pad(p.k, p.cu_seqlens_k, p.max_k),
            v=pad(p.v, p.cu_seqlens_k, p.max_k),
            cu_seqlens_q=None,
            cu_seqlens_k=None,
        )
    poison = torch.where(bad, math.nan, 1.0).to(p.q.dtype)[:, None, None, None]
    harmless = {
        name: values.masked_fill(bad, MAX_LENGTH)
        for name in ("q_lengths", "kv_lengths", "q_offsets")
        if (values := getattr(p, name)) is not None
    }
    return p._replace(q=p.q * poison, k=p.k * poison, v=p.v * poison, **harmless)


def dequantized(p: Problem) -> Problem:
    """The same problem with int8 keys and values as the floats that they stand for."""
    if p.k_scales is None or p.v_scales is None:
        return p
    k, v = p.k.to(p.score_dtype) * p.k_scales, p.v.to(p.score_dtype) * p.v_scales
    return p._replace(k=k, v=v, k_scales=None, v_scales=None)


def with_lengths(p: Problem) -> Problem:
    """A packed problem with both of its lengths stated. Any other is left as it is."""
    if p.cu_seqlens_q is None or p.cu_seqlens_k is None:
        return p
    return p._replace(
        q_lengths=p.cu_seqlens_q.diff() if p.q_lengths is None else p.q_lengths,
        kv_lengths=p.cu_seqlens_k.diff() if p.kv_lengths is None else p.kv_lengths,
    )


def bad_sequences(p: Problem) -> Tensor | None:
    """Which sequences have an index out of range, or None for a problem that has no indices."""
    faults = []
    q_extents: Tensor | int = p.max_q
    k_extents: Tensor | int = p.max_k
    if p.page_table is not None:
        wrong = _outside(p.page_table, 0, p.k.shape[0] - 1)
        if p.kv_lengths is not None:
            first_keys = torch.arange(wrong.shape[1], device=wrong.device) * p.k.shape[2]
            wrong = wrong & (first_keys < p.kv_lengths[:, None])
        faults.append(wrong.any(1))
    elif p.cu_seqlens_q is not None and p.cu_seqlens_k is not None:
        q_extents, k_extents = p.cu_seqlens_q.diff(), p.cu_seqlens_k.diff()
        faults += [
            (edges[:-1] < 0) | (edges[1:] > tokens.shape[2]) | _outside(extents, 0, longest)
            for edges, extents, tokens, longest in (
                (p.cu_seqlens_q, q_extents, p.q, p.max_q),
                (p.cu_seqlens_k, k_extents, p.k, p.max_k),
            )
        ]
    bounds = (
        (p.q_lengths, 0, q_extents),
        (p.kv_lengths, 0, k_extents),
        (p.q_offsets, -MAX_LENGTH, MAX_LENGTH),
    )
    faults += [_outside(values, low, high) for values, low, high in bounds if values is not None]
    return functools.reduce(torch.logical_or, faults) if faults else None


def pad(packed: Tensor, cu_seqlens: Tensor | None, longest: int) -> Tensor:
    """(1,H,T,D) as (B,H,longest,D), with zeros for padding."""
    if cu_seqlens is None:
        return packed
    total = packed.shape[2]
    tokens = cu_seqlens[:-1, None] + torch.arange(longest, device=packed.device)
    tokens = torch.where(tokens < cu_seqlens[1:, None], tokens.clamp(0, total), total)
    with_zero_row = torch.nn.functional.pad(packed[0], (0, 0, 0, 1))
    return with_zero_row[:, tokens].transpose(0, 1)


def pack(padded: Tensor, cu_seqlens: Tensor | None, total: int) -> Tensor:
    """The inverse of `pad`. A token that no sequence owns is NaN."""
    if cu_seqlens is None:
        return padded
    owner, rows, unowned = owners(cu_seqlens, total)
    unowned = unowned | (rows >= padded.shape[2])
    packed = padded.transpose(0, 1)[:, owner, rows.masked_fill(unowned, 0)]
    return packed.masked_fill(unowned[:, None], math.nan)[None]


def owners(cu_seqlens: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each packed token: its sequence, its row there, and whether it lies outside them all."""
    tokens = torch.arange(total, device=cu_seqlens.device)
    owner = torch.searchsorted(cu_seqlens[1:], tokens, right=True)
    owner = owner.clamp(max=cu_seqlens.shape[0] - 2)
    rows = tokens - cu_seqlens[owner]
    return owner, rows, (rows < 0) | (tokens >= cu_seqlens[owner + 1])


def pack_stats(problem: Problem, stats: Tensor) -> Tensor:
    rows_last = pack(stats.movedim(0, -1), problem.cu_seqlens_q, problem.q.shape[2])
    return rows_last.movedim(-1, 0)


def _outside(values: Tensor, low: int, high: Tensor | int) -> Tensor:
    return (values < low) | (values > high)
