"""Which tile a program holds, and which tiles it streams.

One set of rules serves programs that hold queries and programs that hold keys. A streamed tile is
*full* when every score in it is visible and needs no look-up, and an *edge* otherwise.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from fastattn.kernels.primitives import look_up
from fastattn.kernels.sequence import Sequence
from fastattn.kernels.structs import Operands, View

# A tile list: the counts of full and edge tiles, the full tiles, then from its end the edges.
LIST_HEADER = tl.constexpr(2)


class Band(NamedTuple):
    """Held row r sees the streamed rows from r + centre - before to r + centre + after."""

    held_length: Any
    streamed_length: Any
    centre: Any
    before: Any
    after: Any


class Ranges(NamedTuple):
    """Tile numbers in rising order. From `near_begin` to `near_end` a relative bias varies."""

    begin: Any
    full_begin: Any
    near_begin: Any
    near_end: Any
    full_end: Any
    end: Any


@triton.jit
def place_program(heads: tl.tensor, tiles: tl.tensor, section: tl.tensor) -> tl.tuple:
    """This program's (b, h, rank among the head's tiles).

    Heads go in sections that fit the L2 cache. Within one, all tiles of rank 0 go first, so that
    the longest can start early. There is one grid axis because the others end at 65535.
    """
    program = tl.program_id(0)
    first = program // (section * tiles) * section
    within = program - first * tiles
    size = tl.minimum(section, tl.num_programs(0) // tiles - first)
    head = first + within % size
    return head // heads, head % heads, within // size


@triton.jit
def band_of(p: Operands, seq: Sequence, holds_keys: tl.constexpr) -> Band:
    if holds_keys:
        band = Band(seq.k_length, seq.q_length, -seq.offset, p.right, p.left)
    else:
        band = Band(seq.q_length, seq.k_length, seq.offset, p.left, p.right)
    return band


@triton.jit
def in_band(band: Band, held: tl.tensor, first: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Which of the `size` streamed rows from `first` each held row sees by position.

    Held rows past their length are left for the caller to discard.
    """
    begin = tl.maximum(held + band.centre - band.before, 0)
    end = tl.minimum(held + band.centre + band.after + 1, band.streamed_length)
    # Only a column's low bits differ among threads. Apart, the rest costs no registers.
    columns = tl.arange(0, size)[None, :]
    past_begin = ((columns & 7) + (first - begin)) + (columns & -8)
    # One unsigned comparison tests both ends.
    return past_begin.to(tl.uint32) < tl.maximum(end - begin, 0).to(tl.uint32)


@triton.jit
def tile_ranges(
    p: Operands, band: Band, first: tl.tensor, stop: tl.tensor, size: tl.constexpr
) -> Ranges:
    """The streamed tiles, of `size` rows, that the held rows [first, stop) see by position."""
    stop = tl.minimum(stop, band.held_length)
    length = tl.where(first < stop, band.streamed_length, 0)
    low, high = first + band.centre, stop - 1 + band.centre
    any_begin = _clamp(low - band.before, 0, length)
    any_end = _clamp(high + band.after + 1, 0, length)
    begin = any_begin // size
    end = tl.where(any_begin < any_end, tl.cdiv(any_end, size), begin)
    full_begin = _clamp(tl.cdiv(_clamp(high - band.before, 0, length), size), begin, end)
    full_end = _clamp(_clamp(low + band.after + 1, 0, length) // size, full_begin, end)
    near_begin, near_end = full_end, full_end
    if p.relative_bias is not None:
        near_begin = _clamp(tl.maximum(low - p.radius, 0) // size, full_begin, full_end)
        near_end = tl.cdiv(tl.maximum(high + p.radius + 1, 0), size)
        near_end = _clamp(near_end, near_begin, full_end)
    return Ranges(begin, full_begin, near_begin, near_end, full_end, end)


@triton.jit
def tile_list(lists: View, b: tl.tensor, h: tl.tensor, held_tile: tl.tensor) -> tl.tensor:
    return lists.data + b.to(tl.int64) * lists.batch + h * lists.head + held_tile * lists.row


@triton.jit
def count_tiles(
    r: Ranges, lists: View, b: tl.tensor, h: tl.tensor, held_tile: tl.tensor, edge: tl.constexpr
) -> tl.tensor:
    if lists is not None:
        count = tl.load(tile_list(lists, b, h, held_tile) + edge)
    else:
        count = (r.near_begin - r.full_begin) + (r.full_end - r.near_end)
        if edge:
            count = r.end - r.begin - count
    return count


@triton.jit
def nth_tile(
    n: tl.tensor,
    r: Ranges,
    lists: View,
    b: tl.tensor,
    h: tl.tensor,
    held_tile: tl.tensor,
    edge: tl.constexpr,
    c: tl.constexpr,
) -> tl.tensor:
    """The first row of the nth full or edge tile."""
    if lists is not None:
        size = lists.row.to(tl.int32)
        index = size - 1 - n if edge else LIST_HEADER + n
        tile = look_up(tile_list(lists, b, h, held_tile), index, size, c)
    elif edge:
        tile = r.begin + n
        tile += tl.where(tile >= r.full_begin, r.near_begin - r.full_begin, 0)
        tile += tl.where(tile >= r.near_end, r.full_end - r.near_end, 0)
    else:
        tile = r.full_begin + n
        tile += tl.where(tile >= r.near_begin, r.near_end - r.near_begin, 0)
    return tile * c.streamed


@triton.jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)
