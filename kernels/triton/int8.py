"""`precision="int8"`: the products of queries and keys on integer tensor cores.

A pre-pass rounds the keys, and each forward program rounds its own queries. Every row has a scale
of its own, and a score that rounding would move too far is computed in floats. That choice depends
on its query and its key alone, so a hidden key changes no bit of a result. The rules are those of
csrc/cpu/matrices/rounding.h.
"""

from typing import Any, NamedTuple

import torch

import triton
import triton.language as tl
from fastattn.core.problem import ceil_div
from fastattn.kernels import tiles
from fastattn.kernels.call import KernelLaunch, view
from fastattn.kernels.memory import load_keys, real_keys, stream_keys
from fastattn.kernels.primitives import INF
from fastattn.kernels.rows import (
    keep_rows,
    load_rows,
    piece_columns,
    piece_count,
    piece_width,
    row_products,
    row_starts,
    store_rows,
)
from fastattn.kernels.sequence import Sequence, read_sequence
from fastattn.kernels.structs import Operands, Tiles, View

# Other calls stay exact. These limits are estimates: none has been timed.
MIN_LENGTH = 128
HEAD_DIMS = range(32, 257)
MAX_PADDING = 4  # each sequence of a packed batch takes the room of the longest
_ARCHITECTURES = (80, 86, 87, 89, 90, 120)

_DEPTH = tl.constexpr(32)  # the fewest columns that an integer product takes
# Rounding moves a product by about 0.41 * error * error, as a root mean square. It may move a score
# by 0.125.
_ERROR_LIMIT = tl.constexpr(0.125 / 0.41)
_SMALLEST, _LARGEST = tl.constexpr(2.0**-40), tl.constexpr(2.0**40)
# An integer under 2^22, added to the bits of this float, adds itself to its value. A subtraction
# then stands in for the conversion, which some cards run slowly.
_OFFSET, _OFFSET_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)


class RoundedKeys(NamedTuple):
    """What the pre-pass writes for each sequence and key head, in whole streamed tiles."""

    integers: View
    scales: View  # a row for each tile, like `errors`
    errors: View
    largest_errors: View  # one for each tile
    mean: View


class RoundedQueries(NamedTuple):
    integers: Any
    scales: Any
    errors: Any
    largest_error: Any
    mean_products: Any  # with the keys' mean


@triton.constexpr_function
def _integer_width(head_dim: int) -> int:
    return sum([max(piece_width(head_dim, n), _DEPTH.value) for n in range(piece_count(head_dim))])


@triton.jit
def _round_rows(rows: tl.tuple) -> tl.tuple:
    """Rounds rows to int8, with each one's scale and error: inf if integers cannot hold it."""
    squares = tl.full((rows[0].shape[0],), 0, tl.float32)
    top = squares
    for n in tl.static_range(len(rows)):
        x = rows[n].to(tl.float32)
        squares += tl.sum(x * x, 1)
        top = tl.maximum(top, tl.max(tl.abs(x), 1))
    norms, scales = tl.sqrt(squares), top * (1 / 127)
    fits = (norms < _LARGEST) & (top >= _SMALLEST)
    errors = tl.where(fits, tl.sqrt(scales * norms), tl.where(norms + top == 0, 0.0, INF))
    integers = ()  # type: tuple
    for n in tl.static_range(len(rows)):
        scaled = tl.where(fits[:, None], rows[n].to(tl.float32) * (1 / scales)[:, None], 0.0)
        piece = tl.floor(scaled + 0.5)
        if piece.shape[1] < _DEPTH:
            piece = tl.interleave(piece, piece * 0.0)  # zeros, in the same places for q and k
        integers += (piece.to(tl.int8),)
    return integers, tl.where(fits, scales, 0.0), errors


@triton.jit
def _has_mean(p: Operands, seq: Sequence, c: tl.constexpr) -> tl.tensor:
    """Whether the first tile's mean may be subtracted: a query that sees a later key always sees
    that whole tile, padding aside."""
    can_hide: tl.constexpr = (
        c.bias or c.relative_bias or c.block_mask or (c.mask and not c.key_mask)
    )
    return (seq.offset + seq.q_length - 1 <= p.left) & (not can_hide)


@triton.jit
def round_keys_kernel(p: Operands, rounded: RoundedKeys, c: tl.constexpr) -> None:
    """A program rounds one tile of keys, less the mean of the first tile. Padding becomes zeros."""
    count, kv_heads = tl.cdiv(p.max_k, c.streamed), p.heads // p.group
    tile, head = tl.program_id(0) % count, tl.program_id(0) // count
    b, h, first = head // kv_heads, head % kv_heads, tile * c.streamed
    seq = read_sequence(p, b)
    columns = tl.arange(0, c.streamed)
    j = first + columns[:, None]
    real, counted = real_keys(p, seq, j, c), real_keys(p, seq, columns[:, None], c)
    k, _ = load_keys(p, seq, h, j, real, c)
    sample, _ = load_keys(p, seq, h, columns[:, None], counted, c)
    share = 1 / tl.maximum(tl.sum(counted.to(tl.float32)), 1.0)
    has_mean = _has_mean(p, seq, c)
    centred = ()  # type: tuple
    for n in tl.static_range(len(k)):
        mean = tl.where(has_mean, tl.sum(sample[n].to(tl.float32), 0)[None, :] * share, 0.0)
        centred += (k[n].to(tl.float32) - mean,)
        if tile == 0:
            tl.store(row_starts(rounded.mean, b, h, tile, 1) + piece_columns(c.head_dim, n), mean)
    integers, scales, errors = _round_rows(keep_rows(centred, real, 0.0))
    # A query that sees only a part of the first tile must not feel the rest through the mean.
    is_cut = seq.offset + p.right < tl.minimum(seq.k_length, c.streamed) - 1
    errors = tl.where(has_mean & is_cut & (tile == 0), INF, errors)
    store_rows(rounded.integers, b, h, j, j >= 0, _integer_width(c.head_dim), integers)
    tl.store(row_starts(rounded.scales, b, h, tile, 4) + columns, scales)
    tl.store(row_starts(rounded.errors, b, h, tile, 4) + columns, errors)
    tl.store(row_starts(rounded.largest_errors, b, h, tile, 1), tl.max(errors))


@triton.jit
def round_queries(
    q: tl.tuple, keys: RoundedKeys, b: tl.tensor, kv_head: tl.tensor, c: tl.constexpr
) -> RoundedQueries:
    integers, scales, errors = _round_rows(q)
    mean_products = tl.full((c.held,), 0, tl.float32)
    for n in tl.static_range(len(q)):
        mean = tl.load(row_starts(keys.mean, b, kv_head, b * 0, 1) + piece_columns(c.head_dim, n))
        mean_products += tl.sum(q[n].to(tl.float32) * mean, 1)
    return RoundedQueries(integers, scales, errors, tl.max(errors), mean_products)


@triton.jit
def rounded_products(
    p: Operands,
    seq: Sequence,
    q: RoundedQueries,
    keys: RoundedKeys,
    h: tl.tensor,
    i: tl.tensor,
    first: tl.tensor,
    partial: tl.constexpr,
    c: tl.constexpr,
) -> tl.tensor:
    """The products of the queries i with the tile of keys at `first`."""
    b, kv_head, tile, columns = seq.b, h // p.group, first // c.streamed, tl.arange(0, c.streamed)
    j = first + columns[:, None]
    everything = tl.full((c.streamed, 1), 1, tl.int1)
    k = load_rows(keys.integers, b, kv_head, j, everything, _integer_width(c.head_dim))
    sums = tl.full((c.held, c.streamed), _OFFSET_BITS, tl.int32)
    for n in tl.static_range(len(k)):
        sums = tl.dot(q.integers[n], tl.trans(k[n]), sums, out_dtype=tl.int32)
    scales = tl.load(row_starts(keys.scales, b, kv_head, tile, 4) + columns)
    products = (sums.to(tl.float32, bitcast=True) - _OFFSET) * scales[None, :]
    products = tl.fma(products, q.scales[:, None], q.mean_products[:, None])

    limit = _ERROR_LIMIT / tl.abs(p.scale)
    largest_error = tl.load(row_starts(keys.largest_errors, b, kv_head, tile, 1))
    # The comparison is false for NaN, which is 0 * inf.
    if (q.largest_error * largest_error < limit) == 0:
        float_q = load_rows(p.q, seq.slot, h, seq.q_start + i, i < seq.q_length, c.head_dim)
        float_k, _ = stream_keys(p, None, None, None, None, seq, kv_head, first, partial, c)
        errors = tl.load(row_starts(keys.errors, b, kv_head, tile, 4) + columns)
        is_close = q.errors[:, None] * errors[None, :] < limit
        exact = row_products(_in_two_pieces(float_q, c), _in_two_pieces(float_k, c), c)
        products = tl.where(is_close, products, exact)
    return products


@triton.jit
def _in_two_pieces(rows: tl.tuple, c: tl.constexpr) -> tl.tuple:
    """Splits rows into two pieces. Triton gives each warp whole rows, as softmax needs, only in a
    chain of mma.sync products."""
    if len(rows) == 1 and rows[0].shape[1] > 16 and not (c.ptx and c.wgmma):
        whole = rows[0]
        halves = whole.reshape(whole.shape[0], 2, whole.shape[1] // 2).permute(0, 2, 1)
        left, right = tl.split(halves)
        rows = (left, right)
    return rows


def runs_in_int8(call: KernelLaunch) -> bool:
    """Whether the forward kernel rounds this call. The decode kernel never does."""
    p = call.problem
    return (
        p.precision == "int8"
        and call.device.target.arch in _ARCHITECTURES
        and not (p.is_paged or p.is_quantized)
        and min(p.max_q, p.max_k) >= MIN_LENGTH
        and p.q.shape[3] in HEAD_DIMS
        and p.v.shape[3] < HEAD_DIMS.stop
        and p.batch * p.max_k <= MAX_PADDING * p.k.shape[0] * p.k.shape[2]
    )


def int8_tiles(call: KernelLaunch) -> Tiles:
    """The forward tiles for int8. The scales and the fallback take registers, as options do."""
    return tiles.choose(call.slot("forward")._replace(with_options=True))


def round_keys(call: KernelLaunch, shape: Tiles) -> RoundedKeys:
    p = call.problem
    count, width = ceil_div(p.max_k, shape.streamed), _integer_width(p.q.shape[3])

    def new(rows: int, columns: int, dtype: torch.dtype = torch.float32) -> View:
        return view(p.q.new_empty((p.batch, p.kv_heads, rows, columns), dtype=dtype))

    rounded = RoundedKeys(
        integers=new(count * shape.streamed, width, torch.int8),
        scales=new(count, shape.streamed),
        errors=new(count, shape.streamed),
        largest_errors=new(count, 1),
        mean=new(1, width),
    )
    call.launch(round_keys_kernel, p.batch * p.kv_heads * count, shape, rounded)
    return rounded
