"""The sizes of a problem's sequences, and groups of them that need little padding."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastattn import _torch
from fastattn.core import eager
from fastattn.core.mods.steps import Trace
from fastattn.core.problem import Problem, first_positions, is_recipe
from fastattn.reference import densify, formula


class Group(NamedTuple):
    """Sequences that are padded to one size."""

    members: range | list[int]
    queries: int
    keys: int
    offsets: tuple[int, int] | None  # the least and the greatest, if they are known
    has_padded_queries: bool
    has_padded_keys: bool


class _Sizes(NamedTuple):
    rows: int  # the queries that the sequence owns, valid or not
    keys: int
    valid_rows: int
    offset: int
    is_bad: int


class SequenceSizes:
    """Each sequence's lengths and offset, as tensors and, where they can be read, as numbers.

    A sequence with a bad index is given no tokens, and `poison` turns its results into NaN.
    """

    def __init__(self, problem: Problem) -> None:
        p = self.problem = densify.with_lengths(problem)
        self.offsets = first_positions(p)
        self.q_lengths, self.kv_lengths = p.q_lengths, p.kv_lengths
        self.q_extents = None if p.cu_seqlens_q is None else p.cu_seqlens_q.diff()
        self._bad = bad = densify.bad_sequences(p)
        self._sizes: list[_Sizes] | None = None
        if bad is None or not p.batch:
            return

        def per_sequence(values: Tensor | int | None, default: int) -> Tensor:
            return torch.where(bad, 0, default if values is None else values)

        columns = (
            per_sequence(self.q_extents, p.max_q),
            per_sequence(p.kv_lengths, p.max_k),
            per_sequence(p.q_lengths, p.max_q),
            per_sequence(self.offsets, 0),
        )
        self.q_extents, self.kv_lengths, self.q_lengths, self.offsets = columns
        if (table := _read(torch.stack([*columns, bad], 1))) is not None:
            self._sizes = [_Sizes._make(row) for row in table.tolist()]

    @functools.cached_property
    def cells(self) -> Tensor | None:
        """The block mask's cells on the CPU, if there is one and they can be read."""
        return None if self.problem.mask_cells is None else _read(self.problem.mask_cells)

    @functools.cached_property
    def trace(self) -> Trace | None:
        """The score function's trace, if it has no program."""
        text = self.problem.score_program
        return formula.trace_of(self.problem) if text and is_recipe(text) else None

    def groups(self, most_members: Callable[[int, int], int]) -> Iterator[Group]:
        """Groups the sequences, with at most `most_members(queries, keys)` in each group."""
        if self._sizes is None:
            yield from self._groups_of_full_size(most_members)
            return
        sizes, queries, keys = self._sizes, 0, 0
        members: list[int] = []
        limit = self.problem.batch
        for b in sorted(range(len(sizes)), key=lambda b: sizes[b][:2]):
            own = sizes[b]
            if own.rows > queries or own.keys > keys:
                limit = most_members(max(queries, own.rows), max(keys, own.keys))
            if len(members) >= limit:
                yield _group(sizes, members, queries, keys)
                members, queries, keys, limit = [], 0, 0, most_members(own.rows, own.keys)
            members.append(b)
            queries, keys = max(queries, own.rows), max(keys, own.keys)
        yield _group(sizes, members, queries, keys)

    def poison(self, result: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        """`result`, which has the rows of q or of k, with NaN where no sound sequence owns them."""
        bad = self._bad
        if bad is None or not self.problem.batch:
            return result
        if cu_seqlens is not None:
            owner, _, unowned = densify.owners(cu_seqlens, result.shape[2])
            return result.masked_fill((bad[owner] | unowned)[:, None], math.nan)
        if self._sizes is not None and not any(size.is_bad for size in self._sizes):
            return result
        return result.masked_fill(bad[:, None, None, None], math.nan)

    def _groups_of_full_size(self, most_members: Callable[[int, int], int]) -> Iterator[Group]:
        p = self.problem
        queries, keys = p.max_q, p.max_k if p.k.numel() else 0
        if p.is_packed:
            queries, keys = min(queries, p.q.shape[2]), min(keys, p.k.shape[2])
        step = most_members(queries, keys)
        offset = self.offsets
        for first in range(0, p.batch, step):
            yield Group(
                members=range(first, min(first + step, p.batch)),
                queries=queries,
                keys=keys,
                offsets=None if isinstance(offset, Tensor) else (offset, offset),
                has_padded_queries=p.q_lengths is not None,
                has_padded_keys=p.kv_lengths is not None,
            )


def _group(sizes: list[_Sizes], members: list[int], queries: int, keys: int) -> Group:
    members, own = sorted(members), [sizes[b] for b in members]
    is_a_run = members[-1] - members[0] + 1 == len(members)
    return Group(
        members=range(members[0], members[-1] + 1) if is_a_run else members,
        queries=queries,
        keys=keys,
        offsets=(min(size.offset for size in own), max(size.offset for size in own)),
        has_padded_queries=any(size.valid_rows < queries for size in own),
        has_padded_keys=any(size.keys < keys for size in own),
    )


def _read(table: Tensor) -> Tensor | None:
    """A CPU copy, or None if vmap varies the values or a tracer or CUDA graph would fix them."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or _torch.dispatch_modes():
        return None
    values = torch.func.debug_unwrap(table)
    if type(values) is not Tensor or values.dim() != table.dim() or values.is_meta:
        return None
    if eager.is_capturing(values.device):
        return None
    return values.cpu()
