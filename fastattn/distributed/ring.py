"""Ring attention. Queries stay where they are, and keys and values visit every rank in turn."""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fastattn import _torch
from fastattn.backends import choice
from fastattn.core import buffers, checks, eager, indices
from fastattn.core.arguments import build_problem, fields_in_use
from fastattn.core.problem import (
    MAX_LENGTH,
    UNBOUNDED,
    Problem,
    Result,
    Wanted,
    differentiable_of,
    joined,
    scalars_of,
    tensors_of,
)
from fastattn.distributed import blocks, zigzag
from fastattn.distributed.blocks import WholeCall
from fastattn.distributed.peers import Group, Transfer, agreement, rank_and_size

_KEYS_TAG, _GRADIENTS_TAG = 0, 2
# The fields of `Problem` that the blocks serve, beside the lengths and the offset.
_SERVED = {"left", "right", "scale", "softcap", "alibi_slopes", "relative_bias", "sinks"}
_SERVED |= {"dropout_p", "backend", "deterministic", "precision"}


class _Ring(NamedTuple):
    group: Group
    whole: WholeCall

    def rows_at(self, step: int) -> int:
        """How many keys this rank holds at a step."""
        return zigzag.shard_length(self.whole.keys, self.owner_at(step), self.whole.ranks)

    def owner_at(self, step: int) -> int:
        return (self.whole.rank - step) % self.whole.ranks

    def steps(self, local: Problem) -> Iterator[Iterator[blocks.RingBlock]]:
        """The blocks of each step. While they are computed, the next step's keys are arriving."""
        k, v = local.k, local.v
        for step in range(self.whole.ranks - 1):
            transfer = Transfer(self.group, (k, v), self.rows_at(step + 1), _KEYS_TAG)
            yield self.whole.blocks(local, k, v, self.owner_at(step))
            k, v = transfer.wait()
        yield self.whole.blocks(local, k, v, self.owner_at(self.whole.ranks - 1))


@_torch.without_dynamo
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """`fastattn.attention` over a sequence that `shard` has split among the ranks of `group`.

    Every rank calls it, with its own part of q, k and v, and gets its own part of the output. The
    options are the same on all ranks, and lengths and offsets count in the whole sequence. `mask`
    and `bias` are refused. As with any weight that every rank holds, the gradient of
    `relative_bias` or `sinks` is this rank's share, and the shares add up to the whole.
    """
    rank, ranks = rank_and_size(group)
    with agreement(group, getattr(q, "device", torch.device("cpu"))) as statement:
        checks.flag("return_lse", return_lse)
        local, extents = _local_problem(q, k, v, group, options)
        statement.common = _description(local) | extents
        statement.own = (local.max_q, local.max_k, None if local.seed is None else int(local.seed))
    q_shares, k_shares, seeds = zip(*statement.everyone, strict=True)
    queries, keys = zigzag.whole_length("q", [*q_shares]), zigzag.whole_length("k", [*k_shares])
    if local.seed is not None:
        local.seed.fill_(seeds[0])  # every rank draws the same mask
    whole = WholeCall(queries, keys, *_checked(local.batch, queries, keys, **extents), rank, ranks)
    out, lse = _RingAttention.apply(_Ring(group, whole), local, *differentiable_of(local))
    return (out, lse) if return_lse else out


def _local_problem(
    q: Tensor, k: Tensor, v: Tensor, group: Group, options: dict[str, Any]
) -> tuple[Problem, dict[str, list[int] | None]]:
    """The problem on this rank's tensors, and separately the options that count tokens."""
    given = {name: options.pop(name, None) for name in ("q_lengths", "kv_lengths", "q_offset")}
    if unserved := fields_in_use(q, k, v, options) - _SERVED:
        names = ", ".join(sorted(unserved))
        raise ValueError(
            f"ring_attention takes no {names}, which its blocks do not serve. In place of a mask "
            "or bias, use causal, window, the lengths, alibi_slopes or relative_bias"
        )
    local = build_problem(q, k, v, **options)
    if not eager.extension.hold_their_values(tensors_of(local)):
        raise TypeError("ring_attention takes no DTensor, meta tensor or transformed tensor")
    if q.is_cuda and dist.get_backend(group) == "gloo":
        raise ValueError("gloo cannot pass GPU tensors round a ring: give an NCCL group")
    choice.choose(local)
    if given["q_offset"] is not None and not isinstance(given["q_offset"], (Tensor, list, tuple)):
        given["q_offset"] = [given["q_offset"]] * local.batch
    return local, {
        name: None if x is None else indices.as_tensor(name, x, q, (local.batch,)).tolist()
        for name, x in given.items()
    }


def _description(p: Problem) -> dict[str, Any]:
    trained = [name for name in Wanted._fields if getattr(getattr(p, name), "requires_grad", False)]
    return {
        "(batch, heads, key heads)": (p.batch, p.heads, p.kv_heads),
        "the head dims of q and v": (p.q.shape[3], p.v.shape[3]),
        "dtype and device": (p.q.dtype, p.q.device.type),
        "causal or window": tuple(
            None if side == UNBOUNDED else side for side in (p.left, p.right)
        ),
        "what requires a gradient": trained if torch.is_grad_enabled() else [],
        **{name: getattr(p, name) for name in ("scale", "softcap", "dropout_p")},
        **{name: _digest(getattr(p, name)) for name in ("alibi_slopes", "relative_bias", "sinks")},
    }


def _digest(table: Tensor | None) -> str | None:
    if table is None:
        return None
    digest = hashlib.sha256(table.numpy(force=True).tobytes()).hexdigest()
    return f"a {tuple(table.shape)} table with checksum {digest[:16]}"


def _checked(
    batch: int,
    queries: int,
    keys: int,
    q_lengths: list[int] | None,
    kv_lengths: list[int] | None,
    q_offset: list[int] | None,
) -> tuple[list[int], list[int], list[int]]:
    """Checks lengths and offsets, and fills in defaults. All ranks raise, or none."""
    checks.integer("the whole length", max(queries, keys), 0, MAX_LENGTH)
    is_padded_alike = queries == keys and (q_lengths is None) != (kv_lengths is None)
    q_lengths, kv_lengths = q_lengths or [queries] * batch, kv_lengths or [keys] * batch
    if q_offset is None:
        ends = zip(q_lengths, kv_lengths, strict=True)
        q_offset = [0 if is_padded_alike else k_end - q_end for q_end, k_end in ends]
    indices.check_list("q_lengths", q_lengths, 0, [queries] * batch)
    indices.check_list("kv_lengths", kv_lengths, 0, [keys] * batch)
    # A block's own offset lies up to a whole length further out.
    indices.check_list("q_offset", q_offset, keys - MAX_LENGTH, [MAX_LENGTH - queries] * batch)
    return q_lengths, kv_lengths, q_offset


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: _Ring, local: Problem, *tensors: Any) -> tuple[Tensor, Tensor]:
        total = blocks.before_any_key(local)
        for step in ring.steps(local):
            for queries, _, problem in step:
                part = choice.forward(problem, with_stats=True)
                blocks.merge(blocks.rows_of(total, queries), part)
        assert total.stats is not None
        out = total.out.to(local.q.dtype)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors_of(local), out, total.stats)
        ctx.ring, ctx.scalars = ring, scalars_of(local)
        return out, total.stats.sum(0)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("ring_attention has no double backward: leave create_graph off")
        saved = ctx.saved_tensors
        local, (out, stats) = joined(ctx.scalars, saved), saved[-2:]
        wanted = Wanted(*ctx.needs_input_grad[2:])
        d_out = torch.zeros_like(out) if d_out is None else d_out
        found = _gradients(ctx.ring, local, Result(out, stats), d_out, d_lse, wanted)
        if wanted.sinks and local.sinks is not None:
            delta = (d_out.to(stats.dtype) * out).sum(-1)
            delta = torch.where(ctx.ring.whole.valid_rows(out.device), delta, 0)
            delta = delta if d_lse is None else delta - d_lse
            found["sinks"] = buffers.sink_gradient(stats, local.sinks, delta)
        return None, None, *map(found.get, Wanted._fields)


def _gradients(
    ring: _Ring, local: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None, wanted: Wanted
) -> dict[str, Tensor]:
    """Runs the backward ring. A rank keeps the sums for its own keys, and the others' follow those
    keys a step behind."""
    names = [name for name in ("q", "k", "v", "relative_bias") if getattr(wanted, name)]
    travelling = [name for name in names if name in ("k", "v")]
    home = {name: torch.zeros_like(getattr(local, name), dtype=local.score_dtype) for name in names}

    def add_block(totals: dict[str, Tensor], block: blocks.RingBlock) -> None:
        queries, keys, problem = block
        out, stats, _ = blocks.rows_of(result, queries)
        assert stats is not None
        part = choice.backward(
            problem,
            Result(out, stats.contiguous()),
            queries.of(d_out),
            None if d_lse is None else queries.of(d_lse),
            wanted._replace(sinks=False),
        )
        for name, total in totals.items():
            chunk = {"q": queries, "k": keys, "v": keys}.get(name)
            (total if chunk is None else chunk.of(total)).add_(getattr(part, name))

    def zeros(name: str, rows: int) -> Tensor:
        batch, heads, _, width = home[name].shape
        return home[name].new_zeros(batch, heads, rows, width)

    def add_arrivals(totals: dict[str, Tensor], transfer: Transfer | None) -> None:
        if transfer is not None:
            for name, earlier in zip(travelling, transfer.wait(), strict=True):
                totals[name] += earlier

    arriving = None
    for index, step in enumerate(ring.steps(local)):
        totals = home | {name: zeros(name, ring.rows_at(index)) for name in travelling if index}
        for block in step:
            add_block(totals, block)
        if index:
            add_arrivals(totals, arriving)
            sums = [totals[name] for name in travelling]
            arriving = Transfer(ring.group, sums, ring.rows_at(index + 1), _GRADIENTS_TAG)
    add_arrivals(home, arriving)
    return {name: total.to(getattr(local, name).dtype) for name, total in home.items()}
