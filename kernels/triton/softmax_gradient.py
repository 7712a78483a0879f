"""The gradient of softmax, from three numbers a query.

The kernel that holds the queries works these out and saves them for the others. In that buffer
each sequence starts on a multiple of `STEP` rows and is padded with zeros to the next, so that
loads are wide and need no bounds.
"""

from typing import Any, NamedTuple

from torch import Tensor

import triton
import triton.language as tl
from fastattn.core.problem import Problem, ceil_div
from fastattn.kernels.call import planes_view
from fastattn.kernels.dropout import keeps
from fastattn.kernels.memory import row_starts
from fastattn.kernels.primitives import LOG2_E
from fastattn.kernels.scores import Head, change_scores, hide_scores
from fastattn.kernels.sequence import Sequence
from fastattn.kernels.softmax import finite_or_zero
from fastattn.kernels.structs import Operands, View

STEP = tl.constexpr(128)  # no tile is larger


class Saved(NamedTuple):
    row_max: Any  # 0 on an empty row
    log2_share: Any  # of the weight of a score at the maximum
    delta: Any  # sum(d_out * out) - d_lse


def new_saved(problem: Problem, stats: Tensor) -> View:
    _, slots, heads, rows = stats.shape
    steps = ceil_div(rows, STEP.value) + (problem.batch if problem.is_packed else 0)
    return planes_view(stats.new_zeros((3, slots, heads, steps * STEP.value)))


@triton.jit
def save_rows(
    seq: Sequence,
    stats: View,
    d_lse: View,
    saved: View,
    h: tl.tensor,
    i: tl.tensor,
    delta: tl.tensor,
) -> Saved:
    """`i` has rank 1, and so does `delta`, which still lacks `d_lse`. The results are columns."""
    rows, owned = seq.q_start + i, i < seq.q_extent
    if d_lse is not None:
        delta -= tl.load(row_starts(d_lse, seq.slot, h, rows, 1), owned, 0.0)
    pointers = row_starts(stats, seq.slot, h, rows, 1)
    row_max = finite_or_zero(tl.load(pointers, owned, 0.0))
    log2_share = tl.load(pointers + stats.column, owned, 0.0) * -LOG2_E
    tl.store(_plane(saved, seq, h, 0) + i, row_max, i < seq.q_length)
    tl.store(_plane(saved, seq, h, 1) + i, log2_share, i < seq.q_length)
    tl.store(_plane(saved, seq, h, 2) + i, delta, i < seq.q_length)
    return Saved(row_max[:, None], log2_share[:, None], delta[:, None])


@triton.jit
def load_saved(
    saved: View,
    seq: Sequence,
    h: tl.tensor,
    first: tl.tensor,
    rows: tl.constexpr,
    axis: tl.constexpr,
) -> Saved:
    """Of the queries from `first`, with `axis` for broadcasting."""
    i = tl.arange(0, rows)
    return Saved(
        tl.expand_dims(tl.load(_plane(saved, seq, h, 0) + first + i), axis),
        tl.expand_dims(tl.load(_plane(saved, seq, h, 1) + first + i), axis),
        tl.expand_dims(tl.load(_plane(saved, seq, h, 2) + first + i), axis),
    )


@triton.jit
def _plane(saved: View, seq: Sequence, h: tl.tensor, plane: tl.constexpr) -> tl.tensor:
    offset = plane * saved.column + seq.slot.to(tl.int64) * saved.batch
    offset += h.to(tl.int64) * saved.head + seq.q_start + (seq.b - seq.slot).to(tl.int64) * STEP
    return saved.data + offset // STEP * STEP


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
    edge: tl.constexpr,
    c: tl.constexpr,
) -> tl.tuple:
    """The weights that dropout keeps, and the gradients of the scores after and before the cap.

    The first still lacks `keep_scale`, and the last `scale`.
    """
    scores, cap_slope = change_scores(p, seq, head, products, i, j, keys_come_first, edge, c)
    if edge:
        scores = hide_scores(p, seq, head, scores, i, j, visible, c)
    weights = weights_of(scores, saved)
    kept = weights
    if p.seed is not None:
        keep = keeps(p, head.first_key, head.second_key, i, j)
        kept = tl.where(keep, weights, 0.0)
        d_weights = tl.where(keep, d_weights * p.keep_scale, 0.0)
    d_scores = weights * (d_weights - saved.delta)
    return kept, d_scores, d_scores * cap_slope if c.softcap else d_scores
