"""Packed and paged problems as dense ones, for the formula. The kernels need none of this."""

import torch
from torch import Tensor

from fastattn.problem import Problem


def to_dense(p: Problem) -> Problem:
    """The same problem with its sequences gathered into padded tensors, differentiably."""
    if p.page_table is not None:
        # Entries past a sequence's length may hold anything.
        pages = p.page_table.clamp(0, p.k.shape[0] - 1)
        k, v = (pool[pages].transpose(1, 2).flatten(2, 3) for pool in (p.k, p.v))
        return p._replace(k=k, v=v, page_table=None)
    if p.cu_seqlens_q is None or p.cu_seqlens_k is None:
        return p
    return p._replace(
        q=pad(p.q, p.cu_seqlens_q, p.max_q),
        k=pad(p.k, p.cu_seqlens_k, p.max_k),
        v=pad(p.v, p.cu_seqlens_k, p.max_k),
        q_lengths=p.cu_seqlens_q.diff() if p.q_lengths is None else p.q_lengths,
        kv_lengths=p.cu_seqlens_k.diff() if p.kv_lengths is None else p.kv_lengths,
        cu_seqlens_q=None,
        cu_seqlens_k=None,
    )


def pad(packed: Tensor, cu_seqlens: Tensor | None, longest: int) -> Tensor:
    """(1,H,T,D) as (B,H,longest,D), with zeros for padding."""
    if cu_seqlens is None:
        return packed
    tokens = cu_seqlens[:-1, None] + torch.arange(longest, device=packed.device)
    with_zero_row = torch.nn.functional.pad(packed[0], (0, 0, 0, 1))
    tokens = torch.where(tokens < cu_seqlens[1:, None], tokens, packed.shape[2])
    return with_zero_row[:, tokens].transpose(0, 1)


def pack(padded: Tensor, cu_seqlens: Tensor | None, total: int) -> Tensor:
    """The inverse of `pad`."""
    if cu_seqlens is None:
        return padded
    tokens = torch.arange(total, device=padded.device)
    owner = torch.searchsorted(cu_seqlens, tokens, right=True) - 1
    return padded.transpose(0, 1)[:, owner, tokens - cu_seqlens[owner]][None]


def pack_stats(problem: Problem, stats: Tensor) -> Tensor:
    rows_last = pack(stats.movedim(0, -1), problem.cu_seqlens_q, problem.q.shape[2])
    return rows_last.movedim(-1, 0)


def pad_stats(problem: Problem, stats: Tensor) -> Tensor:
    return pad(stats.movedim(0, -1), problem.cu_seqlens_q, problem.max_q).movedim(-1, 0)
