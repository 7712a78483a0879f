"""Which tile a program holds, and which tiles it streams.

One set of rules serves programs that hold queries and programs that hold keys. A streamed tile is
*full* when every score in it is visible and needs no look-up, and *partial* otherwise.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from fastattn.kernels.primitives import look_up
from fastattn.kernels.rows import row_starts
from fastattn.kernels.sequence import Sequence
from fastattn.kernels.structs import CELL, VISIBLE_CELL, Bits, BlockBits, Operands, TileLists

# A tile list starts with these four entries, and the full tiles follow. From its middle, the
# partial tiles run backward and the suppressed tiles forward.
FULL_COUNT = tl.constexpr(0)
PARTIAL_COUNT = tl.constexpr(1)
SUPPRESSED_COUNT = tl.constexpr(2)
SUPPRESSED_LEVEL = tl.constexpr(3)  # the highest, as the bits of a float
LIST_HEADER = tl.constexpr(4)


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
def visible_scores(
    band: Band,
    bits: Bits,
    b: tl.tensor,
    h: tl.tensor,
    held: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    size: tl.constexpr,
    c: tl.constexpr,
) -> tl.tensor:
    """Which of the `size` streamed rows from `first` each held row sees, by position and by `bits`.

    The result is 0 for a hidden score. A held row that is not `real` sees none. The work is done on
    words of 32 scores, which leaves one test of a bit for each score.
    """
    begin = tl.maximum(held + band.centre - band.before, 0)
    end = tl.where(real, tl.minimum(held + band.centre + band.after + 1, band.streamed_length), 0)
    columns, words = tl.arange(0, size)[None, :], 0
    if c.block_mask:
        cells = row_starts(bits.cells, b, h, tl.where(real, held, 0) // CELL, 1)
    elif bits is not None:
        rows = tl.where(real, held, 0).to(tl.int64) * bits.row
        rows += b.to(tl.int64) * bits.batch + h.to(tl.int64) * bits.head
    for start in tl.static_range(0, size, 32):
        word = _bits_from(begin - (first + start), c) & ~_bits_from(end - (first + start), c)
        if bits is not None:
            if c.block_mask:
                mask = _block_word(bits, cells, held, first, start, size, c)
            else:
                mask = look_up(bits.data + rows, (first + start) >> 5, bits.words.to(tl.int32), c)
            word &= mask >> (first & 31) if size < 32 else mask
        # Only these two bits of a column differ among the threads of a tensor-core product.
        word >>= columns & 6
        words = tl.where((columns & -32) == start, word, words) if start else word
    return words & (1 << (columns & 25))


@triton.jit
def _block_word(
    bits: BlockBits,
    cells: tl.tensor,
    held: tl.tensor,
    first: tl.tensor,
    start: tl.constexpr,
    size: tl.constexpr,
    c: tl.constexpr,
) -> tl.tensor:
    """Each held row's word for the streamed row `first + start`. `cells` is that row's cells."""
    # A tile starts on a multiple of its size. In this form, a cell's two words share its look-up.
    cell = look_up(cells, (first >> 6) + start // CELL, bits.across, c)
    half = (first >> 5) & 1 if size < CELL else start // 32 % 2
    place = tl.minimum(tl.maximum(cell, 0), bits.count - 1).to(tl.int64)
    word = look_up(bits.data + (place * CELL + (held & (CELL - 1))) * 2, half, 2, c)
    return tl.where(cell >= 0, word, tl.where(cell == VISIBLE_CELL, -1, 0))


@triton.jit
def _bits_from(first: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """A word whose bits are set from bit `first` up, for any integer."""
    first = tl.maximum(first, 0)
    if c.ptx:
        # PTX defines a shift by 32 or more, and Triton does not.
        word = tl.inline_asm_elementwise("shl.b32 $0, -1, $1;", "=r,r", [first], tl.int32, True, 1)
    else:
        word = tl.where(first < 32, -1 << (first & 31), 0)
    return word


@triton.jit
def tile_ranges(
    p: Operands,
    band: Band,
    first: tl.tensor,
    stop: tl.tensor,
    size: tl.constexpr,
    holds_keys: tl.constexpr = False,
) -> Ranges:
    """The streamed tiles, of `size` rows, that the held rows [first, stop) see by position.

    Queries past their length are computed and discarded. Keys past theirs must be hidden, since
    they would add to dQ.
    """
    has_padding = stop > band.held_length
    stop = tl.minimum(stop, band.held_length)
    length = tl.where(first < stop, band.streamed_length, 0)
    low, high = first + band.centre, stop - 1 + band.centre
    any_begin = _clamp(low - band.before, 0, length)
    any_end = _clamp(high + band.after + 1, 0, length)
    begin = any_begin // size
    end = tl.where(any_begin < any_end, tl.cdiv(any_end, size), begin)
    full_begin = _clamp(tl.cdiv(_clamp(high - band.before, 0, length), size), begin, end)
    full_end = _clamp(_clamp(low + band.after + 1, 0, length) // size, full_begin, end)
    if holds_keys:
        full_end = tl.where(has_padding, full_begin, full_end)
    near_begin, near_end = full_end, full_end
    if p.relative_bias is not None:
        near_begin = _clamp(tl.maximum(low - p.radius, 0) // size, full_begin, full_end)
        near_end = tl.cdiv(tl.maximum(high + p.radius + 1, 0), size)
        near_end = _clamp(near_end, near_begin, full_end)
    return Ranges(begin, full_begin, near_begin, near_end, full_end, end)


@triton.jit
def tile_list(lists: TileLists, b: tl.tensor, h: tl.tensor, held_tile: tl.tensor) -> tl.tensor:
    return lists.data + b.to(tl.int64) * lists.batch + h * lists.head + held_tile * lists.row


@triton.jit
def count_tiles(
    r: Ranges,
    lists: TileLists,
    b: tl.tensor,
    h: tl.tensor,
    held_tile: tl.tensor,
    partial: tl.constexpr,
) -> tl.tensor:
    if lists is not None:
        count = tl.load(
            tile_list(lists, b, h, held_tile) + (PARTIAL_COUNT if partial else FULL_COUNT)
        )
    else:
        count = (r.near_begin - r.full_begin) + (r.full_end - r.near_end)
        if partial:
            count = r.end - r.begin - count
    return count


@triton.jit
def nth_tile(
    n: tl.tensor,
    r: Ranges,
    lists: TileLists,
    b: tl.tensor,
    h: tl.tensor,
    held_tile: tl.tensor,
    partial: tl.constexpr,
    c: tl.constexpr,
) -> tl.tensor:
    """The first row of the nth full or partial tile. Below 0, n counts the suppressed tiles."""
    if lists is not None:
        index = lists.middle.to(tl.int32) - 1 - n if partial else LIST_HEADER + n
        tile = look_up(tile_list(lists, b, h, held_tile), index, lists.row.to(tl.int32), c)
    elif partial:
        tile = r.begin + n
        tile += tl.where(tile >= r.full_begin, r.near_begin - r.full_begin, 0)
        tile += tl.where(tile >= r.near_end, r.full_end - r.near_end, 0)
    else:
        tile = r.full_begin + n
        if c.relative_bias:
            tile += tl.where(tile >= r.near_begin, r.near_end - r.near_begin, 0)
    return tile * c.streamed


@triton.jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)
