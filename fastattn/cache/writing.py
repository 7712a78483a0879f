"""Writes new tokens into a cache: natively on the CPU, and in tensor operations elsewhere."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fastattn.autograd.operators import library
from fastattn.backends import cpu
from fastattn.core import checks, indices
from fastattn.core.problem import ceil_div


class CacheFullError(ValueError):
    """The cache has no room for a request, and is as it was before."""


def append(
    caches: Sequence[Tensor],
    new: Sequence[Tensor],
    lengths: Tensor,
    counts: Tensor | None,
    page_table: Tensor | None,
    rows: Tensor | None,
    capacity: int,
    has_tokens_before_heads: bool,
) -> int | None:
    """Write after each sequence's length, and advance it. The tensors must be ordinary and valid.

    It serves every sequence or none.

    Args:
        caches: the tensors to write to, each (blocks,Hk,tokens,width).
        new: one (B,Hk,n,width) for each of them. Or half as many, with dense rows of fp32: these
            are quantized into the first half of `caches`, with their scales in the second.
        lengths: (B,). This and the next three are contiguous int64.
        counts: (B,) how many of the n tokens each sequence takes. None for all.
        page_table: (B,slots) each sequence's blocks, if they are pages.
        rows: (B,) each sequence's one block, if that is not block b.
        capacity: the most tokens that a sequence may hold.
        has_tokens_before_heads: whether axes 1 and 2 of `caches` and `new` are swapped.

    Returns:
        None, or with nothing written, the first sequence that has no room or a bad index.
    """
    arguments = caches, new, lengths, counts, page_table, rows, capacity, has_tokens_before_heads
    refused = cpu.append(*arguments)
    if refused >= 0:
        return refused
    increment_version(caches)
    return None


def scatter(
    caches: Sequence[Tensor],
    new: Sequence[Tensor],
    lengths: Tensor,
    counts: Tensor | None,
    page_table: Tensor | None,
    rows: Tensor | None,
    capacity: int,
) -> Tensor:
    """As `append`, on any device and with nothing read back from it.

    Returns:
        The new lengths. A sequence that cannot be served is left alone, and its length n becomes
        -1 - n. A length that is negative already stays.
    """
    count, _, size, _ = caches[0].shape
    tokens = new[0].shape[2]
    ends = lengths + (tokens if counts is None else counts)
    fits = (lengths >= 0) & (ends >= lengths) & (ends <= lengths + tokens) & (ends <= capacity)
    if new[0].numel() and not caches[0].numel():
        fits &= ends == lengths
    elif new[0].numel():
        positions = lengths[:, None] + torch.arange(tokens, device=lengths.device)
        if page_table is not None:
            blocks = page_table.gather(1, (positions // size).clamp(0, page_table.shape[1] - 1))
        else:
            rows = torch.arange(len(lengths), device=lengths.device) if rows is None else rows
            blocks = rows[:, None].expand_as(positions)
        is_real = positions < ends[:, None]
        fits &= ((blocks >= 0) & (blocks < count) | ~is_real).all(1)
        # Any other write repeats a good one, or if there is none, puts back what was there.
        is_good = (fits[:, None] & is_real).flatten()
        every = torch.arange(len(is_good), device=is_good.device)
        picked, has_good = torch.where(is_good, every, is_good.byte().argmax()), is_good.any()
        sources = picked // tokens, slice(None), picked % tokens
        blocks, positions = blocks.flatten()[picked], positions.flatten()[picked]
        where = blocks.clamp(0, count - 1), slice(None), positions % size
        for cache, tensor in zip(caches, new, strict=True):
            cache[where] = torch.where(has_good, tensor[sources], cache[where])
    return torch.where(fits, ends, torch.minimum(lengths, ~lengths))


def refuse_overflow(lengths: list[int], capacity: int) -> None:
    if max(lengths, default=0) > capacity:
        raise CacheFullError(
            f"the cache is full: sequence {lengths.index(max(lengths))} would hold "
            f"{max(lengths)} tokens, but capacity is {capacity}"
        )


def _append_or_raise(*arguments: Any) -> None:
    caches, new, lengths, counts, page_table, rows, capacity, has_tokens_before_heads = arguments
    for tensor in (*caches, *new):
        checks.storage("a cache or its new tokens", tensor)
    counts, page_table, rows = (
        x if x is None else x.contiguous() for x in (counts, page_table, rows)
    )
    b = append(caches, new, lengths, counts, page_table, rows, capacity, has_tokens_before_heads)
    if b is None:
        return
    token_axis = 1 if has_tokens_before_heads else 2
    batch, tokens = len(lengths), new[0].shape[token_axis]
    indices.check_range("lengths", counts, 0, [tokens] * batch)
    ends = (lengths + (tokens if counts is None else counts)).tolist()
    refuse_overflow(ends, capacity)
    assert page_table is not None  # a sequence that has room can lack only pages
    pages = page_table[b, : ceil_div(ends[b], caches[0].shape[token_axis])].tolist()
    raise CacheFullError(
        f"sequence {b} would hold {ends[b]} tokens, but not all of its pages {pages} are in the "
        "pool. A compiled append cannot take pages: call reserve before it"
    )


library.define(
    "append(Tensor(a!)[] caches, Tensor[] new, Tensor(b!) lengths, Tensor? counts, "
    "Tensor? page_table, Tensor? rows, SymInt capacity, bool has_tokens_before_heads) -> ()"
)
library.impl("append", _append_or_raise, "CPU")
torch.library.register_fake("fastattn::append", lambda *arguments: None, lib=library)
# As `append`, for tracers and for tensors that are not ordinary. It raises where that refuses.
traced_append = torch.ops.fastattn.append.default
