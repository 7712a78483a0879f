"""Shards a sequence in zigzag order, which balances causal work.

It is cut into two chunks a rank, and rank r takes the r-th from each end. Under a causal mask an
early chunk is cheap and a late one dear.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fastattn.core import checks
from fastattn.distributed.peers import Group, agreement, rank_and_size


class Chunk(NamedTuple):
    start: int  # in the whole sequence
    local_start: int  # in its rank's shard
    size: int

    def of(self, local: Tensor, dim: int = 2) -> Tensor:
        return local.narrow(dim, self.local_start, self.size)


def chunks(length: int, rank: int, ranks: int) -> tuple[Chunk, Chunk]:
    base, longer = divmod(length, 2 * ranks)
    early, late = (
        (i * base + min(i, longer), base + (i < longer)) for i in (rank, 2 * ranks - 1 - rank)
    )
    return Chunk(early[0], 0, early[1]), Chunk(late[0], early[1], late[1])


def shard_length(length: int, rank: int, ranks: int) -> int:
    return sum(chunk.size for chunk in chunks(length, rank, ranks))


def whole_length(name: str, shares: list[int]) -> int:
    length, ranks = sum(shares), len(shares)
    expected = [shard_length(length, rank, ranks) for rank in range(ranks)]
    if shares != expected:
        raise ValueError(
            f"the ranks hold {shares} tokens of {name}, but shard divides {length} as {expected}"
        )
    return length


def shard(x: Tensor, dim: int, group: Group = None) -> Tensor:
    """This rank's part of `x`, which is whole along `dim`. Nothing is communicated."""
    mine = chunks(x.size(dim), *rank_and_size(group))
    return torch.cat([x.narrow(dim, chunk.start, chunk.size) for chunk in mine], dim)


def positions(length: int, group: Group = None, device: torch.device | str | None = None) -> Tensor:
    """Where this rank's tokens stand in a sequence of `length`, for position embeddings."""
    mine = chunks(checks.integer("length", length, 0), *rank_and_size(group))
    return torch.cat([torch.arange(c.start, c.start + c.size, device=device) for c in mine])


def unshard(x: Tensor, dim: int, group: Group = None) -> Tensor:
    """The whole tensor, on every rank. A gradient reaches each rank's own part of it."""
    rank, ranks = rank_and_size(group)
    with agreement(group, getattr(x, "device", torch.device("cpu"))) as statement:
        checks.dense_tensor("x", x, x)
        dim = checks.integer("dim", dim, -x.dim(), x.dim() - 1) % x.dim()
        others = tuple(None if axis == dim else size for axis, size in enumerate(x.shape))
        statement.common = {"the shape of x": others, "the dtype of x": x.dtype}
        statement.own = x.shape[dim]
    length = whole_length("x", statement.everyone)

    padded = x.new_zeros(*x.shape[:dim], max(statement.everyone), *x.shape[dim + 1 :])
    padded.narrow(dim, 0, x.shape[dim]).copy_(x.detach())
    # As bytes, since a back end of torch.distributed knows only some dtypes.
    sent = padded.flatten().view(torch.uint8)
    received = [torch.empty_like(sent) for _ in range(ranks)]
    dist.all_gather(received, sent, group)
    shards = [part.view(x.dtype).view(padded.shape) for part in received]
    shards[rank] = x
    early, late = zip(
        *([chunk.of(shards[r], dim) for chunk in chunks(length, r, ranks)] for r in range(ranks)),
        strict=True,
    )
    return torch.cat([*early, *reversed(late)], dim)
