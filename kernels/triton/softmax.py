"""Online softmax.

A score is subtracted from its row's maximum before anything multiplies it. A fused
s * factor - max * factor would leave a residue that overflows for huge scores, and
finfo.min * log2(e) is -inf.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from fastattn.kernels.dropout import keeps
from fastattn.kernels.memory import row_starts, store_rows
from fastattn.kernels.primitives import INF, LOG2_E, dot, nan_unless, narrow, padded
from fastattn.kernels.schedule import Band, in_band
from fastattn.kernels.scores import Head, change_scores, hide_scores
from fastattn.kernels.sequence import Sequence
from fastattn.kernels.structs import Operands, View


class Running(NamedTuple):
    """A softmax over the keys so far. With `only_scaled`, the maximum is not yet scaled."""

    row_max: Any
    row_sum: Any
    total: Any  # of the weighted values


@triton.jit
def start_softmax(rows: tl.constexpr, c: tl.constexpr) -> Running:
    return Running(
        tl.full((rows,), -INF, tl.float32),
        tl.full((rows,), 0, tl.float32),
        tl.full((rows, padded(c.value_dim)), 0, tl.float32),
    )


@triton.jit
def finite_or_zero(row_max: tl.tensor) -> tl.tensor:
    """What to subtract from a row: -inf - -inf would be NaN."""
    return tl.where(row_max == -INF, 0.0, row_max)


@triton.jit
def weigh(p: Operands, below_max: tl.tensor, c: tl.constexpr) -> tl.tensor:
    return tl.exp2(below_max * (p.scale * LOG2_E if c.only_scaled else LOG2_E))


@triton.jit
def attend_tile(
    p: Operands,
    seq: Sequence,
    head: Head,
    band: Band,
    running: Running,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    i: tl.tensor,
    first_key: tl.tensor,
    keys_come_first: tl.tensor,
    edge: tl.constexpr,
    c: tl.constexpr,
) -> Running:
    j = first_key + tl.arange(0, c.streamed)[None, :]
    scores = dot(q, tl.trans(k), None, c)
    if not c.only_scaled:
        scores, _ = change_scores(p, seq, head, scores, i, j, keys_come_first, edge, c)
    if edge:
        scores = hide_scores(p, seq, head, scores, i, j, in_band(band, i, first_key, c.streamed), c)
    row_max = tl.maximum(running.row_max, tl.max(scores, 1))
    shift = finite_or_zero(row_max)
    weights = weigh(p, scores - shift[:, None], c)
    decay = weigh(p, running.row_max - shift, c)
    row_sum = tl.fma(running.row_sum, decay, tl.sum(weights, 1))
    if p.seed is not None:
        weights = tl.where(keeps(p, head.first_key, head.second_key, i, j), weights, 0.0)
    total = dot(narrow(weights, v.dtype), v, running.total * decay[:, None], c)
    return Running(row_max, row_sum, total)


@triton.jit
def finish_softmax(
    p: Operands,
    seq: Sequence,
    running: Running,
    out: View,
    stats: View,
    h: tl.tensor,
    i: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Add the sinks, normalise, and store the output and stats of the queries i."""
    real = i < seq.q_length
    row_max = running.row_max[:, None] * (p.scale if c.only_scaled else 1.0)
    row_max = tl.where(real, row_max, -INF)
    row_sum = tl.where(real, running.row_sum[:, None], 0.0)
    saw_keys = row_sum != 0
    factor = p.keep_scale
    if p.sinks is not None:
        sink = tl.load(p.sinks + h)
        shift = finite_or_zero(tl.maximum(row_max, sink))
        decay = tl.exp(row_max - shift)
        row_max = tl.maximum(row_max, sink)
        row_sum = tl.fma(row_sum, decay, tl.exp(sink - shift))
        factor = factor * decay
    row_sum = nan_unless(seq.valid, tl.where(row_sum == 0, 1.0, row_sum))
    values = tl.where(saw_keys, running.total, 0.0) * (factor / row_sum)

    rows, owned = seq.q_start + i, i < seq.q_extent
    store_rows(out, seq.slot, h, rows, owned, c.value_dim, values)
    pointers = row_starts(stats, seq.slot, h, rows, 1)
    tl.store(pointers, nan_unless(seq.valid, row_max), owned)
    tl.store(pointers + stats.column, tl.log(row_sum), owned)
