"""One rank's arithmetic: which blocks it computes, and how their results add up."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastattn.core import buffers
from fastattn.core.problem import Problem, Result
from fastattn.distributed.zigzag import Chunk, chunks


class RingBlock(NamedTuple):
    queries: Chunk
    keys: Chunk
    problem: Problem


@dataclass(frozen=True)
class WholeCall:
    """The call over the whole sequence, which no rank holds. Each list has B entries."""

    queries: int
    keys: int
    q_lengths: list[int]
    kv_lengths: list[int]
    offsets: list[int]
    rank: int
    ranks: int

    def blocks(self, local: Problem, k: Tensor, v: Tensor, owner: int) -> Iterator[RingBlock]:
        """This rank's queries against the keys of `owner`, less the blocks that it cannot see."""
        for queries in chunks(self.queries, self.rank, self.ranks):
            for keys in chunks(self.keys, owner, self.ranks):
                problem = self._block(local, queries, keys, k, v)
                if problem is not None:
                    yield RingBlock(queries, keys, problem)

    def valid_rows(self, device: torch.device) -> Tensor:
        """Which of this rank's queries are within `q_lengths`, as (B,1,rows)."""
        mine = chunks(self.queries, self.rank, self.ranks)
        rows = torch.cat([torch.arange(c.start, c.start + c.size, device=device) for c in mine])
        return rows < _on(device, self.q_lengths)[:, None, None]

    def _block(
        self, p: Problem, queries: Chunk, keys: Chunk, k: Tensor, v: Tensor
    ) -> Problem | None:
        q_lengths, kv_lengths = _within(queries, self.q_lengths), _within(keys, self.kv_lengths)
        offsets = [offset + queries.start - keys.start for offset in self.offsets]
        if not any(
            rows and columns and offset - p.left < columns and rows + offset + p.right > 0
            for rows, columns, offset in zip(q_lengths, kv_lengths, offsets, strict=True)
        ):
            return None
        device, one_offset = p.q.device, min(offsets) == max(offsets)
        return p._replace(
            q=queries.of(p.q),
            k=keys.of(k),
            v=keys.of(v),
            sinks=None,
            q_lengths=None if min(q_lengths) == queries.size else _on(device, q_lengths),
            kv_lengths=None if min(kv_lengths) == keys.size else _on(device, kv_lengths),
            q_offsets=None if one_offset else _on(device, offsets),
            q_offset=offsets[0] if one_offset else None,
            max_q=queries.size,
            max_k=keys.size,
            dropout_q_origin=queries.start,
            dropout_k_origin=keys.start,
        )


def before_any_key(local: Problem) -> Result:
    """The running result before any key, in the dtype of scores. Sinks enter only here."""
    out = buffers.new_output(local).to(local.score_dtype).zero_()
    stats = buffers.new_stats(local).zero_()
    stats[0] = -math.inf if local.sinks is None else local.sinks[:, None]
    return Result(out, stats)


def rows_of(result: Result, queries: Chunk) -> Result:
    assert result.stats is not None
    return Result(queries.of(result.out), queries.of(result.stats, 3))


def merge(total: Result, part: Result) -> None:
    """Add the result over further keys, in place. Maxima and log-sums stay apart throughout."""
    assert total.stats is not None
    assert part.stats is not None
    row_max = torch.maximum(total.stats[0], part.stats[0])
    empty = row_max == -math.inf
    origin = row_max.masked_fill(empty, 0)
    old, new = (torch.exp(stats[0] - origin + stats[1]) for stats in (total.stats, part.stats))
    both = (old + new).masked_fill(empty, 1)
    total.out.mul_((old / both)[..., None]).addcmul_(part.out, (new / both)[..., None])
    total.stats[0], total.stats[1] = row_max, both.log()


def _within(chunk: Chunk, lengths: list[int]) -> list[int]:
    return [min(max(length - chunk.start, 0), chunk.size) for length in lengths]


def _on(device: torch.device, values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
