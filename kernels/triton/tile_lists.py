"""Turns the cells of a scan and of a block mask into a list of tiles for each program."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from fastattn.core.problem import ceil_div
from fastattn.kernels.call import KernelLaunch
from fastattn.kernels.primitives import INF
from fastattn.kernels.rows import row_starts
from fastattn.kernels.scan import Scan
from fastattn.kernels.schedule import (
    FULL_COUNT,
    LIST_HEADER,
    PARTIAL_COUNT,
    SUPPRESSED_COUNT,
    SUPPRESSED_LEVEL,
    band_of,
    tile_list,
    tile_ranges,
)
from fastattn.kernels.sequence import read_sequence
from fastattn.kernels.structs import (
    CELL,
    FULL,
    MASKING_BIAS,
    PARTIAL,
    VISIBLE_CELL,
    Operands,
    TileLists,
    Tiles,
    View,
)

CHUNK = tl.constexpr(128)


@triton.jit
def read_levels(
    p: Operands,
    cells: View,
    negligible: tl.tensor,
    b: tl.tensor,
    h: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    queries: tl.constexpr,
    keys: tl.constexpr,
    c: tl.constexpr,
) -> tl.tuple:
    """The lowest and highest level in each tile of `queries` by `keys` that starts at (i, j).

    A suppressed cell below its row's `negligible` level counts as hidden.
    """
    zeros = (i + j) * 0
    i, j = i + zeros, j + zeros  # one shape for both
    lowest, highest = zeros + INF, zeros - INF
    for down in tl.static_range(0, queries, CELL):
        for across in tl.static_range(0, keys, CELL):
            row, inside = (i + down) // CELL, (i + down < p.max_q) & (j + across < p.max_k)
            column = (j + across) // CELL
            if cells is not None:
                level = tl.load(row_starts(cells, b, h, row, 1) + column, inside, -INF)
            if c.block_mask:
                shown = _block_level(p, b, h, row, column, inside, c)
                level = shown if cells is None else tl.minimum(level, shown)
            if negligible is not None:
                limit = tl.load(negligible + b * tl.cdiv(p.max_q, CELL) + row, inside, -INF)
                level = tl.where((level <= MASKING_BIAS) & (level < limit), -INF, level)
            lowest = tl.where(inside, tl.minimum(lowest, level), lowest)
            highest = tl.maximum(highest, level)
    return lowest, highest


@triton.jit
def _block_level(
    p: Operands,
    b: tl.tensor,
    h: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    c: tl.constexpr,
) -> tl.tensor:
    """The level of a block mask's cell. In decode, `h` is a key head, whose tiles are partial if
    any head of its group sees them."""
    if c.few_queries:
        level = column * 0 - INF
        for member in range(p.group):
            head = h * p.group + member
            cell = tl.load(row_starts(p.mask_cells, b, head, row, 1) + column, inside, -1)
            level = tl.where((cell == VISIBLE_CELL) | (cell >= 0), PARTIAL, level)
    else:
        cell = tl.load(row_starts(p.mask_cells, b, h, row, 1) + column, inside, -1)
        level = tl.where(cell == VISIBLE_CELL, FULL, tl.where(cell >= 0, PARTIAL, -INF))
    return level


@triton.jit
def _list_tiles(
    p: Operands,
    cells: View,
    negligible: tl.tensor,
    lists: TileLists,
    heads: tl.tensor,
    holds_keys: tl.constexpr,
    c: tl.constexpr,
) -> None:
    tiles = tl.cdiv(p.max_k if holds_keys else p.max_q, c.held)
    held_tile, head = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    b, h, first = head // heads, head % heads, held_tile * c.held
    band = band_of(p, read_sequence(p, b), holds_keys)
    r = tile_ranges(p, band, first, first + c.held, c.streamed, holds_keys)
    entries = tile_list(lists, b, h, held_tile)
    full_count, partial_count, suppressed_count = 0, 0, 0
    suppressed_level = tl.full((), -INF, tl.float32)
    for chunk in range(r.begin, r.end, CHUNK):
        tile = chunk + tl.arange(0, CHUNK)
        seen = tile < r.end
        full = (tile >= r.full_begin) & (tile < r.full_end)
        full &= (tile < r.near_begin) | (tile >= r.near_end)
        if cells is not None or c.block_mask:
            if holds_keys:
                lowest, highest = read_levels(
                    p, cells, negligible, b, h, tile * c.streamed, first, c.streamed, c.held, c
                )
            else:
                lowest, highest = read_levels(
                    p, cells, negligible, b, h, first, tile * c.streamed, c.held, c.streamed, c
                )
            seen &= highest > -INF
            full &= lowest == FULL
            if c.bias_is_scanned and negligible is None:
                suppressed = seen & (highest <= MASKING_BIAS)
                seen &= ~suppressed
                suppressed_count = _append(
                    entries + lists.middle, 1, suppressed_count, tile, suppressed
                )
                level = tl.max(tl.where(suppressed, highest, -INF))
                suppressed_level = tl.maximum(suppressed_level, level)
        full_count = _append(entries + LIST_HEADER, 1, full_count, tile, full)
        partial_count = _append(entries + lists.middle - 1, -1, partial_count, tile, seen & ~full)
    tl.store(entries + FULL_COUNT, full_count)
    tl.store(entries + PARTIAL_COUNT, partial_count)
    tl.store(entries + SUPPRESSED_COUNT, suppressed_count)
    tl.store(entries + SUPPRESSED_LEVEL, suppressed_level.to(tl.int32, bitcast=True))


@triton.jit
def _append(
    start: tl.tensor, step: tl.constexpr, count: tl.tensor, tiles: tl.tensor, chosen: tl.tensor
) -> tl.tensor:
    """Adds the chosen tiles to a list of `count`, and gives its new length."""
    rank = count + tl.cumsum(chosen.to(tl.int32))
    tl.store(start + step * (rank - 1), tiles, chosen)
    return tl.max(rank)


@triton.jit
def list_keys_kernel(
    p: Operands,
    cells: View,
    negligible: tl.tensor,
    lists: TileLists,
    heads: tl.tensor,
    c: tl.constexpr,
) -> None:
    _list_tiles(p, cells, negligible, lists, heads, False, c)


@triton.jit
def list_queries_kernel(
    p: Operands,
    cells: View,
    negligible: tl.tensor,
    lists: TileLists,
    heads: tl.tensor,
    c: tl.constexpr,
) -> None:
    _list_tiles(p, cells, negligible, lists, heads, True, c)


def list_tiles(
    call: KernelLaunch,
    scanned: Scan,
    shape: Tiles,
    holds_keys: bool = False,
    negligible: Tensor | None = None,
) -> TileLists:
    """Lists the tiles that each program streams, as (B, heads of the scan, held tiles, entries).

    The backward pass knows from `negligible` which suppressed tiles it needs, and lists those as
    partial. The forward pass lists them all apart, and decides when it has each row's maximum.
    """
    p, heads = call.problem, scanned.heads
    held, streamed = (p.max_k, p.max_q) if holds_keys else (p.max_q, p.max_k)
    tiles, most = ceil_div(held, shape.held), ceil_div(streamed, shape.streamed)
    middle = LIST_HEADER.value + most
    size = middle + most if scanned.bounds is not None and negligible is None else middle
    entries = p.q.new_empty((p.batch, heads, tiles, size), dtype=torch.int32)
    lists = TileLists(entries, heads * tiles * size, tiles * size if heads > 1 else 0, size, middle)
    call.launch(
        list_queries_kernel if holds_keys else list_keys_kernel,
        p.batch * heads * tiles,
        Tiles(shape.held, shape.streamed, 1, 1),
        scanned.cells,
        negligible,
        lists,
        heads,
    )
    return lists
