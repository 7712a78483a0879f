"""Reads a dense mask or bias once, for every tile shape, forward and backward.

The scan gives each cell a level, from which `tile_lists` sorts the tiles, and packs the mask into
bits, which are all that partial tiles read of it. A block mask has its cells and bits already.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from fastattn.core.problem import ceil_div
from fastattn.kernels.call import KernelLaunch, broadcast_view
from fastattn.kernels.memory import load_per_score
from fastattn.kernels.primitives import INF
from fastattn.kernels.rows import row_starts
from fastattn.kernels.score_bounds import BOUNDS_PER_HEAD, bound_kernel
from fastattn.kernels.structs import (
    ALIGNED,
    CELL,
    FULL,
    MASKING_BIAS,
    PARTIAL,
    Bits,
    BlockBits,
    Operands,
    Tiles,
    View,
)

_MASK_STRIP = Tiles(CELL.value, 512, 4, 1)
_BIAS_STRIP = Tiles(CELL.value, 128, 4, 1)
_TRANSPOSED_SQUARE = Tiles(128, 128, 4, 1)
_TRANSPOSED_CELL = Tiles(CELL.value, CELL.value, 2, 1)
_BOUND_SPAN = 512


class Scan(NamedTuple):
    """The results of a scan. All are None where there is nothing to scan."""

    storage: Tensor | None = None  # holds the rest, for the backward pass
    cells: View | None = None
    bits: Bits | BlockBits | None = None  # with a mask: a row for each query
    bounds: Tensor | None = None  # with a bias: see `score_bounds`
    heads: int = 1  # that the cells tell apart

    @property
    def needs_lists(self) -> bool:
        return self.cells is not None or self.bits is not None


NOTHING = Scan()


@triton.jit
def scan_kernel(
    p: Operands,
    cells: View,
    bits: Bits,
    bounds: tl.tensor,
    heads: tl.tensor,
    cell_rows: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Gives the levels and bits of a strip of cells, `c.streamed` keys wide."""
    strips = tl.cdiv(p.max_k, c.streamed)
    program = tl.program_id(0)
    strip, cell_row = program % strips, program // strips % cell_rows
    head = program // strips // cell_rows
    b, h = head // heads, head % heads
    i = tl.minimum(cell_row * CELL + tl.arange(0, CELL)[:, None], p.max_q - 1)
    j = strip * c.streamed + tl.arange(0, c.streamed)[None, :]
    visible = j < p.max_k
    if c.mask == ALIGNED and not c.bias_is_scanned:
        words = _pack_aligned(p, b, h, i, strip, c)
    elif c.mask:
        visible &= load_per_score(p, p.mask, c.mask, b, h, i, j) != 0
        words = _sum_runs(visible.to(tl.int32) << (j & 31), 32)
    if c.mask:
        rows = cell_row * CELL + tl.arange(0, words.shape[0])[:, None]
        index = strip * (c.streamed // 32) + tl.arange(0, c.streamed // 32)[None, :]
        inside = (rows < p.max_q) & (index < bits.words)
        tl.store(row_starts(bits, b, h, rows, 1) + index, words, inside)

    if c.bias_is_scanned:
        bias = load_per_score(p, p.bias, c.bias, b, h, i, j).to(tl.float32)
        levels = tl.where(bias <= MASKING_BIAS, bias, tl.where(bias == 0, FULL, PARTIAL))
        levels = tl.where(visible, levels, -INF)
    else:
        levels = tl.where(words == 0, -INF, tl.where(words == -1, FULL, PARTIAL))
    across: tl.constexpr = c.streamed // CELL
    lowest = tl.min(tl.min(levels, 0).reshape(across, levels.shape[1] // across), 1)
    highest = tl.max(tl.max(levels, 0).reshape(across, levels.shape[1] // across), 1)
    level = tl.where(lowest == FULL, FULL, tl.minimum(highest, PARTIAL))
    columns = strip * across + tl.arange(0, across)
    tl.store(row_starts(cells, b, h, cell_row, 1) + columns, level, columns * CELL < p.max_k)
    if c.bias_is_scanned:
        is_suppressed = (level > -INF) & (level <= MASKING_BIAS)
        tl.store(bounds, 1.0, tl.max(is_suppressed.to(tl.int32)) != 0)


@triton.jit
def _pack_aligned(
    p: Operands, b: tl.tensor, h: tl.tensor, i: tl.tensor, strip: tl.tensor, c: tl.constexpr
) -> tl.tensor:
    """Packs an aligned mask into bits, four keys at a time, to keep up with memory."""
    index = strip * (c.streamed // 4) + tl.arange(0, c.streamed // 4)[None, :]
    rows = row_starts(p.mask, b, h, i, 16).to(tl.pointer_type(tl.int32))
    four = tl.load(rows + index, index < tl.cdiv(p.max_k, 16) * 4, 0)
    ones = ((((four & 0x7F7F7F7F) + 0x7F7F7F7F) | four) >> 7) & 0x01010101  # for bytes not 0
    nibbles = (ones * 0x01020408) >> 24
    return _sum_runs(nibbles << (index & 7) * 4, 8)


@triton.jit
def _sum_runs(x: tl.tensor, run: tl.constexpr) -> tl.tensor:
    return tl.sum(x.reshape(x.shape[0], x.shape[1] // run, run), 2)


@triton.jit
def transpose_kernel(
    p: Operands,
    by_query: Bits,
    by_key: Bits,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Transposes a mask's bits. Each program takes a square of `c.held` bits a side."""
    side: tl.constexpr = c.held // 32
    across, down = tl.cdiv(keys, c.held), tl.cdiv(by_key.words.to(tl.int32), side)
    program = tl.program_id(0)
    key, program = program % across * c.held, program // across
    query, head = program % down * c.held, program // down
    b, h = head // heads, head % heads
    i = query + tl.arange(0, c.held)[None, :]
    index = key // 32 + tl.arange(0, side)[:, None]
    inside = (i < queries) & (index < by_query.words)
    words = tl.load(row_starts(by_query, b, h, i, 1) + index, inside, 0)
    square = (words[:, None, :] >> tl.arange(0, 32)[None, :, None]) & 1
    turned = _sum_runs(square.reshape(c.held, c.held) << (i & 31), 32)
    j, index = key + tl.arange(0, c.held)[:, None], query // 32 + tl.arange(0, side)[None, :]
    inside = (j < keys) & (index < by_key.words)
    tl.store(row_starts(by_key, b, h, j, 1) + index, turned, inside)


def scan(call: KernelLaunch, earlier: Tensor | None = None) -> Scan:
    """Scans the mask and bias, or reuses `earlier`, the forward pass's storage, if it fits."""
    plan, p = call.plan, call.problem
    scanned = (
        _scan_dense(call, earlier) if plan.mask_is_scanned or plan.bias_is_scanned else NOTHING
    )
    if p.mask_cells is None or p.mask_bits is None:
        return scanned
    heads = p.mask_cells.shape[1]
    if plan.few_queries:
        heads = min(heads, p.kv_heads)  # a group's heads share their tiles
    bits = _block_bits(p.mask_cells, p.mask_bits)
    return scanned._replace(bits=bits, heads=heads)


def _block_bits(cells: Tensor, bits: Tensor) -> BlockBits:
    return BlockBits(broadcast_view(cells), cells.shape[3], bits, len(bits))


def _scan_dense(call: KernelLaunch, earlier: Tensor | None) -> Scan:
    plan = call.plan
    p, mask, bias = call.problem, call.operands.mask, call.operands.bias
    scanned = [x.data.shape for x in (mask, bias if plan.bias_is_scanned else None) if x]
    batch, heads, queries, _ = map(max, scanned[0], scanned[-1])
    cells_shape = batch, heads, ceil_div(queries, CELL.value), ceil_div(p.max_k, CELL.value)
    bits_shape = (*mask.data.shape[:3], ceil_div(p.max_k, 32)) if mask else (0,)
    bounds_size = 1 + p.batch * p.heads * BOUNDS_PER_HEAD.value if plan.bias_is_scanned else 0
    # Each part starts on 16 bytes.
    sizes = [ceil_div(n, 4) * 4 for n in (math.prod(cells_shape), math.prod(bits_shape))]
    size = sum(sizes) + bounds_size
    if earlier is not None and (earlier.dtype != torch.float32 or earlier.shape != (size,)):
        earlier = None
    storage = p.q.new_empty(size, dtype=torch.float32) if earlier is None else earlier
    cells, bits, bounds = View(storage, *_broadcast_strides(cells_shape), 1), None, None
    if mask:
        data = storage[sizes[0] :].view(torch.int32)
        bits = Bits(data, *_broadcast_strides(bits_shape), bits_shape[3])
    if bounds_size:
        bounds = storage[sum(sizes) :]
    if earlier is None:
        strip = _BIAS_STRIP if bounds_size else _MASK_STRIP
        programs = math.prod(cells_shape[:3]) * ceil_div(p.max_k, strip.streamed)
        if bounds is not None:
            bounds.zero_()
        call.launch(scan_kernel, programs, strip, cells, bits, bounds, heads, cells_shape[2])
        if bounds is not None:
            programs = p.batch * p.heads * ceil_div(max(p.max_q, p.max_k), _BOUND_SPAN)
            call.launch(bound_kernel, programs, Tiles(_BOUND_SPAN, plan.copy_rows, 4, 1), bounds)
    return Scan(storage, cells, bits, bounds, heads)


def bits_by_key(call: KernelLaunch, by_query: Bits | BlockBits) -> Bits | BlockBits:
    """The mask's bits with a row for each key, for programs that hold keys."""
    p, side = call.problem, _TRANSPOSED_SQUARE.held
    if isinstance(by_query, BlockBits):
        # Each cell is transposed as a mask of its own.
        turned, cell = torch.empty_like(by_query.data), CELL.value
        masks = (Bits(data, 2 * cell, 0, 2, 2) for data in (by_query.data, turned))
        call.launch(transpose_kernel, by_query.count, _TRANSPOSED_CELL, *masks, 1, cell, cell)
        return _block_bits(by_query.cells.data.mT.contiguous(), turned)
    batch, heads, queries, _ = call.operands.mask.data.shape
    shape = batch, heads, p.max_k, ceil_div(queries, 32)
    by_key = Bits(by_query.data.new_empty(shape), *_broadcast_strides(shape), shape[3])
    programs = batch * heads * ceil_div(p.max_k, side) * ceil_div(queries, side)
    call.launch(
        transpose_kernel, programs, _TRANSPOSED_SQUARE, by_query, by_key, heads, p.max_q, p.max_k
    )
    return by_key


def _broadcast_strides(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """The first three strides of a contiguous tensor, with 0 for the axes of size 1."""
    batch, heads, rows, columns = shape
    return (
        heads * rows * columns if batch > 1 else 0,
        rows * columns if heads > 1 else 0,
        columns if rows > 1 else 0,
    )
