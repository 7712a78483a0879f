"""The proof that tiles under a huge finite bias, such as finfo.min or -1e9, can be skipped.

Such a *suppressed* tile hides nothing by itself: a row with no other key attends to it. It is
skipped only where a bound on its scores lies so far below each row's maximum that every weight
would be exactly 0. An infinity or NaN in q, k or v makes the bound infinite, since it would reach
the output through a weight of 0.

`bounds` is a vector of zeroed floats. The scan sets the first if any cell is suppressed. Then each
head has three: the largest 1-norm of a query, the largest element of a key, and the most that
ALiBi and the relative bias add.
"""

import triton
import triton.language as tl
from fastattn.kernels.memory import load_keys, real_keys
from fastattn.kernels.primitives import FLOAT_MAX, INF
from fastattn.kernels.rows import load_rows
from fastattn.kernels.scores import read_head, relative_row
from fastattn.kernels.sequence import Sequence, read_sequence
from fastattn.kernels.structs import Operands

BOUNDS_PER_HEAD = tl.constexpr(3)
UNDERFLOW = tl.constexpr(-110.0)  # exp of it is 0 in fp32, with subnormals too


@triton.jit
def bound_kernel(p: Operands, bounds: tl.tensor, c: tl.constexpr) -> None:
    """Updates one head's bounds from `c.held` of its queries and keys."""
    if tl.load(bounds) == 0:
        return
    spans = tl.cdiv(tl.maximum(p.max_q, p.max_k), c.held)
    first, head = tl.program_id(0) % spans * c.held, tl.program_id(0) // spans
    b, h = head // p.heads, head % p.heads
    seq = read_sequence(p, b)
    query_norm, key_size = 0.0, 0.0
    for start in range(first, tl.minimum(first + c.held, seq.q_length), c.streamed):
        i = start + tl.arange(0, c.streamed)[:, None]
        q = load_rows(p.q, seq.slot, h, seq.q_start + i, i < seq.q_length, c.head_dim)
        norms = tl.full((c.streamed,), 0, tl.float32)
        for n in tl.static_range(len(q)):
            norms += tl.sum(_size(q[n]), 1)
        query_norm = tl.maximum(query_norm, tl.max(norms))
    # The first head of a group stands for its keys.
    k_length = tl.where(h % p.group == 0, seq.k_length, 0)
    for start in range(first, tl.minimum(first + c.held, k_length), c.streamed):
        j = start + tl.arange(0, c.streamed)[:, None]
        k, v = load_keys(p, seq, h // p.group, j, real_keys(p, seq, j, c), c)
        for n in tl.static_range(len(k)):
            key_size = tl.maximum(key_size, tl.max(_size(k[n])))
        for n in tl.static_range(len(v)):
            key_size = tl.where(tl.max(_size(v[n])) < INF, key_size, INF)
    mine = _bounds_of(p, bounds, b, h)
    tl.atomic_max(mine, query_norm, sem="relaxed")
    tl.atomic_max(mine + 1, key_size, sem="relaxed")
    if first == 0:
        tl.store(mine + 2, _position_bound(p, seq, h))


@triton.jit
def negligible_level(
    p: Operands, bounds: tl.tensor, b: tl.tensor, h: tl.tensor, row_max: tl.tensor, real: tl.tensor
) -> tl.tensor:
    """The level below which a suppressed cell adds nothing to the `real` rows.

    `row_max` is each row's largest score, or a lower bound on it.
    """
    mine = _bounds_of(p, bounds, b, h)
    product = tl.load(mine) * tl.load(_bounds_of(p, bounds, b, h - h % p.group) + 1)
    bound = tl.where(product < FLOAT_MAX / 2, product * tl.abs(p.scale), INF) + tl.load(mine + 2)
    # The factors leave room for rounding.
    levels = (row_max - 1.001 * bound + UNDERFLOW) * 1.001
    return tl.min(tl.where(real, tl.where(levels == levels, levels, -INF), INF))


@triton.jit
def _position_bound(p: Operands, seq: Sequence, h: tl.tensor) -> tl.tensor:
    bound = 0.0
    if p.relative_bias is not None:
        for first in range(0, 2 * p.radius + 1, 1024):
            index = first + tl.arange(0, 1024)
            table = tl.load(relative_row(p, h) + index, index <= 2 * p.radius, 0.0)
            bound = tl.maximum(bound, tl.max(_size(tl.where(table < 0, 0.0, table))))
    if p.alibi_slopes is not None:
        slope = read_head(p, seq.b, h).slope
        farthest = seq.q_length + seq.k_length + tl.abs(seq.offset)
        bound += tl.where((slope >= 0) & (slope < INF), 0.0, _size(slope * farthest))
    return bound


@triton.jit
def _bounds_of(p: Operands, bounds: tl.tensor, b: tl.tensor, h: tl.tensor) -> tl.tensor:
    return bounds + 1 + (b.to(tl.int64) * p.heads + h) * BOUNDS_PER_HEAD


@triton.jit
def _size(x: tl.tensor) -> tl.tensor:
    """|x|, and infinity for NaN."""
    size = tl.abs(x.to(tl.float32))
    return tl.where(size < INF, size, INF)
