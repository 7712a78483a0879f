"""The gradient of softmax, from three numbers a query.

`prepare_kernel` works these out and saves them for the other kernels. In that buffer each sequence
starts on a multiple of `STEP` rows and is padded with zeros to the next, so that loads are wide and
need no bounds.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from fastattn.core.problem import Problem, ceil_div
from fastattn.kernels.dropout import keeps
from fastattn.kernels.primitives import LOG2_E, nan_unless
from fastattn.kernels.rows import keep_rows, load_rows, row_starts, scale_rows, store_rows
from fastattn.kernels.score_bounds import negligible_level
from fastattn.kernels.scores import Head, Indices, change_scores, hide_scores
from fastattn.kernels.sequence import Sequence, read_sequence
from fastattn.kernels.softmax import finite_or_zero
from fastattn.kernels.structs import CELL, Operands, View

STEP = tl.constexpr(128)  # no tile is larger
SAVED_WIDTH = tl.constexpr(4)  # the fields of `Saved`, in a 16-byte vector


class Saved(NamedTuple):
    row_max: Any  # 0 on an empty row
    log2_share: Any  # of the weight of a score at the maximum
    delta: Any  # sum(d_out * out) - d_lse


def padded_queries(problem: Problem) -> tuple[int, int, int]:
    """The shape of a buffer with the queries' rows, padded as above."""
    slots, heads, rows, _ = problem.q.shape
    steps = ceil_div(rows, STEP.value) + (problem.batch if problem.is_packed else 0)
    return slots, heads, steps * STEP.value


@triton.jit
def first_padded_row(seq: Sequence) -> tl.tensor:
    return (seq.q_start + (seq.b - seq.slot).to(tl.int64) * STEP) // STEP * STEP


@triton.jit
def prepare_kernel(
    p: Operands,
    out: View,
    stats: View,
    d_out: View,
    d_lse: View,
    saved: View,
    sink_sums: View,
    bounds: tl.tensor,
    negligible: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Writes each query's `Saved`. It also sums the sinks' gradient, and lowers `negligible`, (B,
    rows of cells), to the level below which these queries can skip a suppressed cell."""
    tiles = tl.cdiv(p.max_q, c.held)
    tile, head = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    b, h, first = head // p.heads, head % p.heads, tile * c.held
    seq = read_sequence(p, b)
    if first >= seq.q_extent:
        return
    i = first + tl.arange(0, c.held)[:, None]
    rows, real, owned = seq.q_start + i, i < seq.q_length, i < seq.q_extent
    d_o = load_rows(d_out, seq.slot, h, rows, real, c.value_dim)
    o = load_rows(out, seq.slot, h, rows, real, c.value_dim)
    delta = tl.full((c.held, 1), 0, tl.float32)
    for n in tl.static_range(len(o)):
        delta += tl.sum(o[n].to(tl.float32) * d_o[n].to(tl.float32), 1, keep_dims=True)
    if d_lse is not None:
        delta -= tl.load(row_starts(d_lse, seq.slot, h, rows, 1), owned, 0.0)
    pointers = row_starts(stats, seq.slot, h, rows, 1)
    row_max = tl.load(pointers, owned, 0.0)
    log2_share = tl.load(pointers + stats.column, owned, 0.0) * -LOG2_E
    mine = Saved(finite_or_zero(row_max), log2_share, delta)
    for n in tl.static_range(3):
        tl.store(_saved_rows(saved, seq, h) + i * SAVED_WIDTH + n, mine[n], real)
    if sink_sums is not None:
        d_sinks = weights_of(tl.load(p.sinks + h), mine) * delta
        tl.store(row_starts(sink_sums, b, h, tile, 1), -tl.sum(tl.where(owned, d_sinks, 0.0)))
    if negligible is not None:
        pointer = negligible + b * tl.cdiv(p.max_q, CELL) + first // CELL
        tl.atomic_min(pointer, negligible_level(p, bounds, b, h, row_max, real), sem="relaxed")


@triton.jit
def load_saved(
    saved: View,
    seq: Sequence,
    h: tl.tensor,
    first: tl.tensor,
    rows: tl.constexpr,
    axis: tl.constexpr,
    c: tl.constexpr,
) -> Saved:
    """Loads `Saved` for the queries from `first`, with a new `axis` for broadcasting."""
    # Triton repeats a load of fewer elements than threads in every thread that needs the result.
    # So the rows are read as many times as gives each thread an element, and one copy is kept.
    halvings: tl.constexpr = _halvings(32 * c.warps, rows * SAVED_WIDTH)
    index = tl.arange(0, (rows * SAVED_WIDTH) << halvings) % (rows * SAVED_WIDTH)
    values = tl.load(_saved_rows(saved, seq, h) + (first * SAVED_WIDTH + index))
    for _ in tl.static_range(halvings):
        values, _rest = tl.split(tl.trans(values.reshape(2, values.shape[0] // 2)))
    evens, odds = tl.split(values.reshape(rows, 2, 2))
    row_max, delta = tl.split(evens)
    log2_share, _unused = tl.split(odds)
    return Saved(
        tl.expand_dims(row_max, axis), tl.expand_dims(log2_share, axis), tl.expand_dims(delta, axis)
    )


@triton.constexpr_function
def _halvings(whole: int, part: int) -> int:
    return max(whole // part, 1).bit_length() - 1


@triton.jit
def _saved_rows(saved: View, seq: Sequence, h: tl.tensor) -> tl.tensor:
    offset = seq.slot.to(tl.int64) * saved.batch + h.to(tl.int64) * saved.head
    return saved.data + offset // STEP * STEP + first_padded_row(seq) * SAVED_WIDTH


@triton.jit
def weights_of(scores: tl.tensor, saved: Saved) -> tl.tensor:
    return tl.exp2(tl.fma(scores - saved.row_max, LOG2_E, saved.log2_share))


@triton.jit
def score_gradients(
    p: Operands,
    seq: Sequence,
    head: Head,
    saved: Saved,
    products: tl.tensor,
    d_weights: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    visible: tl.tensor,
    keys_come_first: tl.tensor,
    partial: tl.constexpr,
    c: tl.constexpr,
) -> tl.tuple:
    """The weights that dropout keeps, and the gradients of the scores after and before the hook.

    The first still lacks `keep_scale`, and the last `scale`.
    """
    scores = change_scores(p, seq, head, products, i, j, keys_come_first, partial, c)
    if partial:
        scores = hide_scores(p, seq, head, scores, i, j, visible, c)
    weights = weights_of(scores, saved)
    kept = weights
    if p.seed is not None:
        keep = keeps(p, head.first_key, head.second_key, i, j)
        kept = tl.where(keep, weights, 0.0)
        d_weights = tl.where(keep, d_weights * p.keep_scale, 0.0)
    d_scores = weights * (d_weights - saved.delta)
    d_products = d_scores
    if c.hook is not None:
        at = Indices(seq.b, head.h, i, j, seq.offset)
        d_products = c.hook.backward(p, products * p.scale, d_scores, at, c)
    return kept, d_scores, d_products


@triton.jit
def store_query_gradient(
    p: Operands,
    seq: Sequence,
    d_q: View,
    h: tl.tensor,
    i: tl.tensor,
    total: tl.tuple,
    c: tl.constexpr,
) -> None:
    """Scales and stores dQ. Rows of padding were computed like any other, and are dropped here."""
    total = keep_rows(scale_rows(total, p.scale), i < seq.q_length, nan_unless(seq.valid, 0.0))
    store_rows(d_q, seq.slot, h, seq.q_start + i, i < seq.q_extent, c.head_dim, total)
