"""Reorders a matrix product to the order in which tensor cores leave it in the threads' registers.

In that order, neighbouring threads hold neighbouring elements, so atomics on global memory are
coalesced with no trip through shared memory. Only speed depends on predicting the compiler's
layout: where it differs, the compiler adds that trip.

A warp holds blocks of 16 x 8. In each, lane 4g + t has rows g and g + 8, and columns 2t and 2t + 1.
"""

import triton
import triton.language as tl
from fastattn.kernels.rows import piece_width
from fastattn.kernels.structs import Config


@triton.jit
def to_fragments(product: tl.tensor, c: tl.constexpr) -> tl.tensor:
    rows: tl.constexpr = product.shape[0]
    columns: tl.constexpr = product.shape[1]
    return _reorder(product, _sizes(rows, columns, c, False), _order(c, False)).reshape(
        rows * columns
    )


@triton.jit
def from_fragments(fragments: tl.tensor, rows: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    columns: tl.constexpr = fragments.shape[0] // rows
    return _reorder(fragments, _sizes(rows, columns, c, True), _order(c, True)).reshape(
        rows, columns
    )


@triton.jit
def _reorder(x: tl.tensor, s: tl.constexpr, to: tl.constexpr) -> tl.tensor:
    # Triton 3.6 cannot unpack a constant tuple.
    axes = x.reshape(s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7])
    return axes.permute(to[0], to[1], to[2], to[3], to[4], to[5], to[6], to[7])


@triton.constexpr_function
def is_transposed(width: int, queries: int) -> bool:
    """Whether a piece of dQ is computed with its columns for rows, of which wgmma needs 64."""
    return width >= max(queries, 64)


@triton.constexpr_function
def divides_by_rows(c: Config) -> bool:
    """Whether the warps can divide the products that give dQ by rows, as they do the others.

    wgmma divides the columns too when it runs out of rows.
    """
    narrowest = piece_width(c.head_dim, 1) or piece_width(c.head_dim, 0)
    rows = narrowest if is_transposed(narrowest, c.streamed) else c.streamed
    return c.wgmma or rows >= 16 * c.warps


@triton.constexpr_function
def _axes(c: Config, of_fragments: bool) -> tuple[str, ...]:
    """The digits of an element's index in the matrix, or among the fragments, highest first."""
    if not of_fragments:
        across = ("warps across", "blocks across") if c.wgmma else ("blocks across", "warps across")
        return "blocks down", "warps down", "row half", "g", *across, "t", "column half"
    warps = ("warps across", "warps down") if c.wgmma else ("warps down", "warps across")
    threads, four = (*warps, "g", "t"), ("row half", "column half")
    within = (*threads, *four) if c.vector_atomics else (*four, *threads)
    return "blocks down", "blocks across", *within


@triton.constexpr_function
def _order(c: Config, of_fragments: bool) -> tuple[int, ...]:
    """The permutation that leads from these axes to the others."""
    return tuple(map(_axes(c, of_fragments).index, _axes(c, not of_fragments)))


@triton.constexpr_function
def _sizes(rows: int, columns: int, c: Config, of_fragments: bool) -> tuple[int, ...]:
    """The sizes of `_axes`, with the product divided among the warps as Triton does it."""
    high, wide, down, across = rows // 16, columns // 8, 1, 1
    while down * across < c.warps and high * wide > 1:
        if high > 1 and (divides_by_rows(c) or high >= wide):
            high, down = high // 2, down * 2
        else:
            wide, across = wide // 2, across * 2
    sizes = {"blocks down": high, "blocks across": wide, "warps down": down, "warps across": across}
    sizes |= {"g": 8, "t": 4, "row half": 2, "column half": 2}
    return tuple([sizes[axis] for axis in _axes(c, of_fragments)])
