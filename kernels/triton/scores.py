"""From the products of queries and keys to the scores that softmax sees.

The indices i and j broadcast against each other, so either side may lie along a tile's rows.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from fastattn.kernels.dropout import head_keys
from fastattn.kernels.memory import load_per_score
from fastattn.kernels.primitives import INF, look_up
from fastattn.kernels.sequence import Sequence
from fastattn.kernels.structs import Operands


class Head(NamedTuple):
    """What a head's tiles share. Where a tile has several heads, each field is a column."""

    h: Any
    slope: Any
    bias_before: Any  # the two ends of the relative bias
    bias_after: Any
    first_key: Any  # of dropout
    second_key: Any


class Indices(NamedTuple):
    """The indices of a tile's scores, as a score hook takes them."""

    b: Any
    h: Any
    i: Any
    j: Any
    offset: Any


@triton.jit
def read_head(p: Operands, b: tl.tensor, h: tl.tensor) -> Head:
    slope, bias_before, bias_after, first_key, second_key = 0.0, 0.0, 0.0, 0, 0
    if p.alibi_slopes is not None:
        slope = tl.load(p.alibi_slopes + b * p.slopes_stride + h)
    if p.relative_bias is not None:
        bias_before = tl.load(relative_row(p, h))
        bias_after = tl.load(relative_row(p, h) + 2 * p.radius)
    if p.seed is not None:
        first_key, second_key = head_keys(tl.load(p.seed), b, h)
    return Head(h, slope, bias_before, bias_after, first_key, second_key)


@triton.jit
def change_scores(
    p: Operands,
    seq: Sequence,
    head: Head,
    products: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    keys_come_first: tl.tensor,
    partial: tl.constexpr,
    c: tl.constexpr,
) -> tl.tensor:
    """The scores, scaled, changed by the hook, and biased.

    A full tile lies wholly beyond the relative bias's radius, and `keys_come_first` says on which
    side. Every kernel must round alike here, or a huge score would differ from its saved maximum.
    """
    scores = products * p.scale
    if c.hook is not None:
        scores = c.hook.forward(p, scores, Indices(seq.b, head.h, i, j, seq.offset), c)
    if c.bias and (partial or not c.bias_is_scanned):
        scores += load_per_score(p, p.bias, c.bias, seq.b, head.h, i, j).to(tl.float32)
    if p.alibi_slopes is not None:
        scores -= head.slope * tl.abs(j - (i + seq.offset)).to(tl.float32)
    if p.relative_bias is not None:
        if partial:
            index = j - (i + seq.offset - p.radius)
            bits = look_up(relative_row(p, head.h), index, 2 * p.radius + 1, c)
            scores += bits.to(tl.float32, bitcast=True)
        else:
            scores += tl.where(keys_come_first, head.bias_before, head.bias_after)
    return scores


@triton.jit
def hide_scores(
    p: Operands,
    seq: Sequence,
    head: Head,
    scores: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    visible: tl.tensor,
    c: tl.constexpr,
) -> tl.tensor:
    """Sets hidden scores to -inf. `visible` already holds a block mask, or one that was scanned."""
    if c.mask and not c.mask_is_scanned:
        h = seq.b * 0 if c.key_mask else head.h
        visible = tl.where(load_per_score(p, p.mask, c.mask, seq.b, h, i, j) != 0, visible, 0)
    if c.ptx:
        # LLVM would gather the conditions into vectors, at three more instructions a score.
        select: tl.constexpr = (
            "{.reg .pred p; setp.ne.b32 p, $2, 0; selp.f32 $0, $1, 0fFF800000, p;}"
        )
        scores = tl.inline_asm_elementwise(select, "=f,f,r", [scores, visible], tl.float32, True, 1)
    else:
        scores = tl.where(visible != 0, scores, -INF)
    return scores


@triton.jit
def relative_row(p: Operands, h: tl.tensor) -> tl.tensor:
    return p.relative_bias + h.to(tl.int64) * (2 * p.radius + 1)
