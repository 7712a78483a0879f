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
    faults = []
    q_extents: Tensor | int = p.max_q
    k_extents: Tensor | int = p.max_k
    if p.page_table is not None:
        pages = p.page_table.clamp(0, p.k.shape[0] - 1)
        wrong = pages != p.page_table
        if p.kv_lengths is not None:
            first_keys = torch.arange(pages.shape[1], device=pages.device) * p.k.shape[2]
            wrong = wrong & (first_keys < p.kv_lengths[:, None])
        faults.append(wrong.any(1))
        k, v = (pool[pages].transpose(1, 2).flatten(2, 3) for pool in (p.k, p.v))
        p = p._replace(k=k, v=v, page_table=None)
    elif p.cu_seqlens_q is not None and p.cu_seqlens_k is not None:
        q_extents, k_extents = p.cu_seqlens_q.diff(), p.cu_seqlens_k.diff()
        faults += [
            (edges[:-1] < 0) | (edges[1:] > tokens.shape[2]) | _outside(edges.diff(), 0, longest)
            for edges, tokens, longest in (
                (p.cu_seqlens_q, p.q, p.max_q),
                (p.cu_seqlens_k, p.k, p.max_k),
            )
        ]
        p = p._replace(
            q=pad(p.q, p.cu_seqlens_q, p.max_q),
            k=pad(p.k, p.cu_seqlens_k, p.max_k),
            v=pad(p.v, p.cu_seqlens_k, p.max_k),
            q_lengths=q_extents if p.q_lengths is None else p.q_lengths,
            kv_lengths=k_extents if p.kv_lengths is None else p.kv_lengths,
            cu_seqlens_q=None,
            cu_seqlens_k=None,
        )
    bounds = {
        "q_lengths": (0, q_extents),
        "kv_lengths": (0, k_extents),
        "q_offsets": (-MAX_LENGTH, MAX_LENGTH),
    }
    given = {name: getattr(p, name) for name in bounds if getattr(p, name) is not None}
    faults += [_outside(values, *bounds[name]) for name, values in given.items()]
    if not faults:
        return p
    bad = functools.reduce(torch.logical_or, faults)
    poison = torch.where(bad, math.nan, 1.0).to(p.q.dtype)[:, None, None, None]
    harmless = {name: values.masked_fill(bad, MAX_LENGTH) for name, values in given.items()}
    return p._replace(q=p.q * poison, k=p.k * poison, v=p.v * poison, **harmless)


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
    batch, _, longest, _ = padded.shape
    tokens = torch.arange(total, device=padded.device)
    owner = torch.searchsorted(cu_seqlens[1:], tokens, right=True).clamp(max=batch - 1)
    rows = tokens - cu_seqlens[owner]
    unowned = _outside(rows, 0, longest - 1) | (tokens >= cu_seqlens[owner + 1])
    packed = padded.transpose(0, 1)[:, owner, rows.masked_fill(unowned, 0)]
    return packed.masked_fill(unowned[:, None], math.nan)[None]


def pack_stats(problem: Problem, stats: Tensor) -> Tensor:
    rows_last = pack(stats.movedim(0, -1), problem.cu_seqlens_q, problem.q.shape[2])
    return rows_last.movedim(-1, 0)


def pad_stats(problem: Problem, stats: Tensor) -> Tensor:
    return pad(stats.movedim(0, -1), problem.cu_seqlens_q, problem.max_q).movedim(-1, 0)


def _outside(values: Tensor, low: int, high: Tensor | int) -> Tensor:
    return (values < low) | (values > high)
