"""Tiles of the rows of q, k, v and their gradients.

Triton's shapes are powers of two. So a tile is a tuple of one or two pieces that lie side by side:
a head dim of 96 is 64 + 32 columns, and costs no more than that. Row indices are columns of shape
(rows, 1), and `h` may be one too.
"""

import functools
import math

import triton
import triton.language as tl
from fastattn.kernels.primitives import dot, narrow
from fastattn.kernels.structs import View


@triton.constexpr_function
def piece_width(width: int, n: int) -> int:
    """The columns of piece `n` of a tile that holds `width` of them, or 0 if it has none."""
    whole = max(16, 1 << (width - 1).bit_length())
    if whole < 128 or width > whole * 3 // 4:
        return 0 if n else whole
    return max(16, 1 << (width - whole // 2 - 1).bit_length()) if n else whole // 2


@triton.constexpr_function
def piece_count(width: int) -> int:
    return 2 if piece_width(width, 1) else 1


@triton.constexpr_function
def padded(width: int) -> int:
    return piece_width(width, 0) + piece_width(width, 1)


@functools.cache
def pieces_of(width: int) -> tuple[int, ...]:
    """The pieces' widths, for the launchers."""
    return tuple(piece_width.fn(width, n) for n in (0, 1) if piece_width.fn(width, n))


@triton.constexpr_function
def vector_width(width: int, element_bits: int) -> int:
    """What the strides of a tensor with `width` columns are multiples of: up to 16 bytes."""
    return math.gcd(width, 128 // element_bits)


@triton.jit
def piece_columns(width: tl.constexpr, n: tl.constexpr) -> tl.tensor:
    return n * piece_width(width, 0) + tl.arange(0, piece_width(width, n))[None, :]


@triton.jit
def row_starts(
    view: View, b: tl.tensor, h: tl.tensor, rows: tl.tensor, multiple: tl.constexpr
) -> tl.tensor:
    # The rounding changes nothing, but it lets the compiler use wide loads.
    return view.data + (
        b.to(tl.int64) * (view.batch // multiple * multiple)
        + h.to(tl.int64) * (view.head // multiple * multiple)
        + rows.to(tl.int64) * (view.row // multiple * multiple)
    )


@triton.jit
def load_rows(
    view: View, b: tl.tensor, h: tl.tensor, rows: tl.tensor, wanted: tl.tensor, width: tl.constexpr
) -> tl.tuple:
    """Loads a tile of rows, with zeros for the rows not wanted and past the last column."""
    multiple: tl.constexpr = vector_width(width, view.data.dtype.element_ty.primitive_bitwidth)
    starts = row_starts(view, b, h, rows, multiple)
    tile = ()  # type: tuple
    for n in tl.static_range(piece_count(width)):
        columns = piece_columns(width, n)
        inside = wanted & (columns < width) if width < padded(width) else wanted
        tile += (tl.load(starts + columns, inside, 0.0),)
    return tile


@triton.jit
def load_by_descriptors(
    descriptor: tl.tensor_descriptor,
    rest: tl.tensor_descriptor,
    b: tl.tensor,
    h: tl.tensor,
    first: tl.tensor,
) -> tl.tuple:
    """Loads a tile of rows by TMA. `rest` is the second piece's descriptor, or None."""
    piece = descriptor.load([b, h, first, 0])
    tile = (piece.reshape(piece.shape[2], piece.shape[3]),)  # type: tuple
    if rest is not None:
        second = rest.load([b, h, first, piece.shape[3]])
        tile += (second.reshape(second.shape[2], second.shape[3]),)
    return tile


@triton.jit
def store_rows(
    view: View,
    b: tl.tensor,
    h: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    width: tl.constexpr,
    tile: tl.tuple,
) -> None:
    dtype: tl.constexpr = view.data.dtype.element_ty
    starts = row_starts(view, b, h, rows, vector_width(width, dtype.primitive_bitwidth))
    for n in tl.static_range(len(tile)):
        columns = piece_columns(width, n)
        tl.store(starts + columns, narrow(tile[n], dtype), wanted & (columns < width))


@triton.jit
def zero_rows(rows: tl.constexpr, width: tl.constexpr) -> tl.tuple:
    tile = ()  # type: tuple
    for n in tl.static_range(piece_count(width)):
        tile += (tl.full((rows, piece_width(width, n)), 0, tl.float32),)
    return tile


@triton.jit
def scale_rows(tile: tl.tuple, factor: tl.tensor) -> tl.tuple:
    scaled = ()  # type: tuple
    for n in tl.static_range(len(tile)):
        scaled += (tile[n] * factor,)
    return scaled


@triton.jit
def keep_rows(tile: tl.tuple, kept: tl.tensor, other: tl.tensor) -> tl.tuple:
    chosen = ()  # type: tuple
    for n in tl.static_range(len(tile)):
        chosen += (tl.where(kept, tile[n], other),)
    return chosen


@triton.jit
def row_products(a: tl.tuple, b: tl.tuple, c: tl.constexpr) -> tl.tensor:
    """a @ b.T"""
    products = dot(a[0], tl.trans(b[0]), None, c)
    if len(a) > 1:
        products = dot(a[1], tl.trans(b[1]), products, c)
    return products


@triton.jit
def add_weighted_rows(
    total: tl.tuple, weights: tl.tensor, tile: tl.tuple, c: tl.constexpr
) -> tl.tuple:
    """total + weights @ tile, with the weights rounded to the tile's dtype."""
    rounded = narrow(weights, tile[0].dtype)
    sums = ()  # type: tuple
    for n in tl.static_range(len(tile)):
        sums += (dot(rounded, tile[n], total[n], c),)
    return sums
