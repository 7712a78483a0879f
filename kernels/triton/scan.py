"""Finds the tiles that a dense mask or bias leaves.

One pass reads the mask and sums up each cell. A second, tiny one turns the cells into a list of
full and edge tiles for each program, so one scan serves every tile shape, forward and backward.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from fastattn.core.problem import ceil_div
from fastattn.kernels.call import Call, broadcast_view
from fastattn.kernels.memory import load_per_score, row_starts
from fastattn.kernels.primitives import INF
from fastattn.kernels.schedule import LIST_HEADER, band_of, tile_list, tile_ranges
from fastattn.kernels.sequence import read_sequence
from fastattn.kernels.structs import (
    ALIGNED,
    CELL,
    SOME_CHANGED,
    SOME_VISIBLE,
    Operands,
    Tiles,
    View,
)

CHUNK = tl.constexpr(128)


@triton.jit
def scan_kernel(
    p: Operands, cells: View, heads: tl.tensor, cell_rows: tl.tensor, c: tl.constexpr
) -> None:
    strips = tl.cdiv(p.max_k, c.streamed)
    program = tl.program_id(0)
    strip, cell_row = program % strips, program // strips % cell_rows
    head = program // strips // cell_rows
    b, h = head // heads, head % heads
    i = tl.minimum(cell_row * CELL + tl.arange(0, CELL)[:, None], p.max_q - 1)
    if c.mask == ALIGNED and not c.bias_is_scanned:
        # Four keys at a time, to keep up with memory.
        words = strip * (c.streamed // 4) + tl.arange(0, c.streamed // 4)[None, :]
        rows = row_starts(p.mask, b, h, i, 16).to(tl.pointer_type(tl.int32))
        mask = tl.load(rows + words, words < tl.cdiv(p.max_k, 16) * 4, 0)
        visible, changed = mask != 0, mask != 0x01010101
    else:
        j = strip * c.streamed + tl.arange(0, c.streamed)[None, :]
        visible = j < p.max_k
        if c.mask:
            visible &= load_per_score(p, p.mask, c.mask, b, h, i, j) != 0
        changed = ~visible
        if c.bias_is_scanned:
            bias = load_per_score(p, p.bias, c.bias, b, h, i, j).to(tl.float32)
            visible &= bias != -INF
            changed |= ~(bias == 0)
    # Both counts ride in one integer.
    counts = tl.sum(visible.to(tl.int32) + (changed.to(tl.int32) << 16), 0)
    across: tl.constexpr = c.streamed // CELL
    counts = tl.sum(counts.reshape(across, counts.shape[0] // across), 1)
    flags = tl.where((counts & 0xFFFF) != 0, SOME_VISIBLE, 0)
    flags |= tl.where((counts >> 16) != 0, SOME_CHANGED, 0)
    columns = strip * across + tl.arange(0, across)
    pointers = row_starts(cells, b, h, cell_row, 1) + columns
    tl.store(pointers, flags.to(tl.int8), columns * CELL < p.max_k)


@triton.jit
def read_cells(
    p: Operands,
    cells: View,
    b: tl.tensor,
    h: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    queries: tl.constexpr,
    keys: tl.constexpr,
) -> tl.tensor:
    """The flags of the tiles of `queries` by `keys` that start at (i, j)."""
    flags = (i + j) * 0
    i, j = i + flags, j + flags  # one shape for both
    for down in tl.static_range(0, queries, CELL):
        for across in tl.static_range(0, keys, CELL):
            pointers = row_starts(cells, b, h, (i + down) // CELL, 1) + (j + across) // CELL
            inside = (i + down < p.max_q) & (j + across < p.max_k)
            flags |= tl.load(pointers, inside, 0).to(tl.int32)
    return flags


@triton.jit
def _list_tiles(
    p: Operands,
    cells: View,
    lists: View,
    heads: tl.tensor,
    holds_keys: tl.constexpr,
    c: tl.constexpr,
) -> None:
    tiles = tl.cdiv(p.max_k if holds_keys else p.max_q, c.held)
    held_tile, head = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    b, h, first = head // heads, head % heads, held_tile * c.held
    band = band_of(p, read_sequence(p, b), holds_keys)
    r = tile_ranges(p, band, first, first + c.held, c.streamed)
    entries = tile_list(lists, b, h, held_tile)
    full_count, edge_count = 0, 0
    for chunk in range(r.begin, r.end, CHUNK):
        tile = chunk + tl.arange(0, CHUNK)
        seen = tile < r.end
        full = (tile >= r.full_begin) & (tile < r.full_end)
        full &= (tile < r.near_begin) | (tile >= r.near_end)
        if cells is not None:
            if holds_keys:
                flags = read_cells(p, cells, b, h, tile * c.streamed, first, c.streamed, c.held)
            else:
                flags = read_cells(p, cells, b, h, first, tile * c.streamed, c.held, c.streamed)
            seen &= (flags & SOME_VISIBLE) != 0
            full &= flags == SOME_VISIBLE
        edge = seen & ~full
        full_rank = full_count + tl.cumsum(full.to(tl.int32))
        edge_rank = edge_count + tl.cumsum(edge.to(tl.int32))
        tl.store(entries + LIST_HEADER - 1 + full_rank, tile, full)
        tl.store(entries + lists.row - edge_rank, tile, edge)
        full_count, edge_count = tl.max(full_rank), tl.max(edge_rank)
    tl.store(entries, full_count)
    tl.store(entries + 1, edge_count)


@triton.jit
def list_keys_kernel(
    p: Operands, cells: View, lists: View, heads: tl.tensor, c: tl.constexpr
) -> None:
    _list_tiles(p, cells, lists, heads, False, c)


@triton.jit
def list_queries_kernel(
    p: Operands, cells: View, lists: View, heads: tl.tensor, c: tl.constexpr
) -> None:
    _list_tiles(p, cells, lists, heads, True, c)


def scan(call: Call, earlier: Tensor | None = None) -> Tensor | None:
    """The flags of each cell, or None with nothing to scan. `earlier` serves if it fits."""
    if not call.is_scanned:
        return None
    p, mask, bias = call.problem, call.operands.mask, call.operands.bias
    scanned = [x.data.shape for x in (mask, bias if call.bias_is_scanned else None) if x]
    batch, heads, queries, _ = map(max, scanned[0], scanned[-1])
    shape = (batch, heads, ceil_div(queries, CELL.value), ceil_div(p.max_k, CELL.value))
    if earlier is not None and earlier.dtype == torch.int8 and earlier.shape == shape:
        return earlier
    cells = p.q.new_empty(shape, dtype=torch.int8)
    strip = Tiles(CELL.value, 128 if call.bias_is_scanned else 512, 4, 1)
    programs = batch * heads * shape[2] * ceil_div(p.max_k, strip.streamed)
    call.launch(scan_kernel, programs, strip, broadcast_view(cells), heads, shape[2])
    return cells


def list_tiles(call: Call, cells: Tensor | None, shape: Tiles, holds_keys: bool = False) -> View:
    """(B, heads of the scan, held tiles, entries), laid out as `schedule` reads them."""
    p = call.problem
    held, streamed = (p.max_k, p.max_q) if holds_keys else (p.max_q, p.max_k)
    heads = 1 if cells is None else cells.shape[1]
    tiles, size = ceil_div(held, shape.held), LIST_HEADER.value + ceil_div(streamed, shape.streamed)
    entries = p.q.new_empty((p.batch, heads, tiles, size), dtype=torch.int32)
    lists = View(entries, heads * tiles * size, tiles * size if heads > 1 else 0, size, 1)
    call.launch(
        list_queries_kernel if holds_keys else list_keys_kernel,
        p.batch * heads * tiles,
        Tiles(shape.held, shape.streamed, 1, 1),
        None if cells is None else broadcast_view(cells),
        lists,
        heads,
    )
    return lists
