"""Writes new tokens into a cache on the CPU: for every sequence, or for none."""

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

    Args:
        caches: the tensors to write to, each (blocks,Hk,tokens,width).
        new: one (B,Hk,n,width) for each of them.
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
