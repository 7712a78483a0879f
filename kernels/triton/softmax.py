"""Online softmax.

A weight is exp2((score - row_max) * log2(e)). The subtraction comes first, because
finfo.min * log2(e) is -inf.

Where only a scale changes 16-bit inputs' scores, one fused multiply-add does it all:
exp2(product * factor - reference), with reference = row_max * factor. The rounding of the reference
multiplies all of a row's weights alike, and `end_softmax` divides it out. Past `HUGE` it could
overflow fp16. There a row takes a factor of 1, which rounds nothing. Its weights stay right to
2^-16, since with either factor a product one ulp below the maximum weighs less than that.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from fastattn.kernels.dropout import keeps
from fastattn.kernels.primitives import FLOAT_MAX, INF, LOG2_E, fma, nan_unless
from fastattn.kernels.rows import (
    add_weighted_rows,
    keep_rows,
    row_starts,
    scale_rows,
    store_rows,
    zero_rows,
)
from fastattn.kernels.schedule import Band, visible_scores
from fastattn.kernels.scores import Head, change_scores, hide_scores
from fastattn.kernels.sequence import Sequence
from fastattn.kernels.structs import Bits, Operands, View

HUGE = tl.constexpr(2.0**28)


class Running(NamedTuple):
    """A softmax over the keys so far. With `only_scaled`, the maximum is not yet scaled."""

    row_max: Any
    reference: Any  # what the exponents are taken against, with `only_scaled`
    row_sum: Any
    total: Any  # of the weighted values


@triton.jit
def start_softmax(rows: tl.constexpr, c: tl.constexpr) -> Running:
    return Running(
        tl.full((rows,), -INF, tl.float32),
        tl.full((rows,), -FLOAT_MAX, tl.float32),
        tl.full((rows,), 0, tl.float32),
        zero_rows(rows, c.value_dim),
    )


@triton.jit
def finite_or_zero(row_max: tl.tensor) -> tl.tensor:
    """The maximum to subtract from a row, with 0 for an empty one: -inf - -inf would be NaN."""
    return tl.where(row_max == -INF, 0.0, row_max)


@triton.jit
def weight_at(p: Operands, below_max: tl.tensor, c: tl.constexpr) -> tl.tensor:
    return tl.exp2(below_max * (p.scale * LOG2_E if c.only_scaled else LOG2_E))


@triton.jit
def _exponent_factor(p: Operands, row_max: tl.tensor) -> tl.tensor:
    factor = p.scale * LOG2_E
    # The interpreter of Triton 3.8 cannot take a constexpr divided by a tensor.
    return tl.where(tl.abs(row_max) < 1 / factor * HUGE, factor, 1.0)


@triton.jit
def attend_tile(
    p: Operands,
    seq: Sequence,
    head: Head,
    band: Band,
    bits: Bits,
    running: Running,
    scores: tl.tensor,
    v: tl.tuple,
    i: tl.tensor,
    first_key: tl.tensor,
    keys_come_first: tl.tensor,
    partial: tl.constexpr,
    c: tl.constexpr,
) -> Running:
    """Folds one tile of keys into the running softmax. `scores` come in as the bare products of the
    queries i with those keys."""
    j = first_key + tl.arange(0, c.streamed)[None, :]
    if not c.only_scaled:
        scores = change_scores(p, seq, head, scores, i, j, keys_come_first, partial, c)
    if partial:
        real = i < seq.q_length
        visible = visible_scores(band, bits, seq.b, head.h, i, real, first_key, c.streamed, c)
        scores = hide_scores(p, seq, head, scores, i, j, visible, c)
    row_max = tl.maximum(running.row_max, tl.max(scores, 1))
    if c.only_scaled:
        factor = _exponent_factor(p, row_max)
        reference = tl.maximum(row_max * factor, -FLOAT_MAX)
        weights = tl.exp2(fma(scores, factor[:, None], reference[:, None] * -1.0))
        decay = tl.exp2(running.reference - reference)
    else:
        reference, shift = running.reference, finite_or_zero(row_max)
        weights = weight_at(p, scores - shift[:, None], c)
        decay = weight_at(p, running.row_max - shift, c)
    row_sum = tl.fma(running.row_sum, decay, tl.sum(weights, 1))
    if p.seed is not None:
        weights = tl.where(keeps(p, head.first_key, head.second_key, i, j), weights, 0.0)
    total = add_weighted_rows(scale_rows(running.total, decay[:, None]), weights, v, c)
    return Running(row_max, reference, row_sum, total)


@triton.jit
def end_softmax(p: Operands, running: Running, c: tl.constexpr) -> Running:
    """Corrects the sums after the last tile, so that the maximum weighs exactly 1."""
    if c.only_scaled:
        row_max, reference = running.row_max, running.reference
        residue = fma(row_max, _exponent_factor(p, row_max), reference * -1.0)
        correction = tl.exp2(-finite_or_zero(residue))
        total = scale_rows(running.total, correction[:, None])
        running = Running(row_max, reference, running.row_sum * correction, total)
    return running


@triton.jit
def store_output(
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
    values = scale_rows(keep_rows(running.total, saw_keys, 0.0), factor / row_sum)

    rows, owned = seq.q_start + i, i < seq.q_extent
    store_rows(out, seq.slot, h, rows, owned, c.value_dim, values)
    pointers = row_starts(stats, seq.slot, h, rows, 1)
    tl.store(pointers, nan_unless(seq.valid, row_max), owned)
    tl.store(pointers + stats.column, tl.log(row_sum), owned)
