"""A block mask as the kernels take it: square cells, with a bit for each score of a partial one."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastattn import _torch
from fastattn.core.mods.evaluation import Points
from fastattn.core.problem import ceil_div

SIDE = 64
EMPTY, FULL = -1, -2  # any other cell holds its place in `bits`
_HIDDEN, _PARTIAL, _SHOWN = 0, 1, 2  # of a block
SCORES_AT_A_TIME = 2**19  # few enough for a CPU's cache
_SCORES_AT_A_TIME_ON_AN_ACCELERATOR = 2**24
# Times eight bytes of 0 or 1, this gathers them in the top byte.
_GATHER_BITS = 0x0102040810204080

# Gives whether each point is visible. A fault counts only where its second argument is true.
MaskFunction = Callable[[Points, Tensor | bool], Tensor]


class Cells(NamedTuple):
    """`mask_cells` and `mask_bits` of a `Problem`."""

    cells: Tensor
    bits: Tensor


class BlockLists(NamedTuple):
    """The block lists of a `BlockMask`, with axes for batch and heads."""

    kv_num_blocks: Tensor
    kv_indices: Tensor
    full_kv_num_blocks: Tensor | None
    full_kv_indices: Tensor | None


def as_list(is_listed: Tensor) -> tuple[Tensor, Tensor]:
    """The counts and indices of `BlockLists`, from a flag for each block."""
    flags = is_listed.to(torch.int32)
    order = torch.argsort(flags, dim=-1, descending=True, stable=True)
    return flags.sum(-1, dtype=torch.int32), order.to(torch.int32)


def from_blocks(
    lists: BlockLists,
    block_size: tuple[int, int],
    shape: tuple[int, int, int, int],
    function: MaskFunction | None,
    room: int | None = None,
) -> Cells:
    """Builds a (B,H,L,S) mask's cells. `function` fills the partial blocks, or they are full.

    `room` is a bound on the cells that need bits. Given one, nothing waits for the device.
    """
    device, columns = lists.kv_indices.device, ceil_div(shape[3], block_size[1])
    states = _listed(*lists[:2], columns, room is None) * (_PARTIAL if function else _SHOWN)
    if lists.full_kv_num_blocks is not None and lists.full_kv_indices is not None:
        full = _listed(lists.full_kv_num_blocks, lists.full_kv_indices, columns, room is None)
        states = torch.maximum(states, full * _SHOWN)

    least = most = states
    for axis, size in zip((2, 3), block_size, strict=True):
        blocks = _blocks_of_cells(size, shape[axis], device)
        least, most = (x[(slice(None),) * axis + (blocks,)] for x in (least, most))
        least, most = least.amin(axis + 1), most.amax(axis + 1)
    least, most = (x.expand(*shape[:2], -1, -1) for x in (least, most))
    cells = torch.where(least == _SHOWN, FULL, EMPTY).to(torch.int32).contiguous()
    places = _places_of(((most != _HIDDEN) & (least != _SHOWN)).flatten(), room)

    bits = torch.zeros((max(len(places), 1), SIDE, 2), dtype=torch.int32, device=device)
    states, step = states.expand(*shape[:2], -1, -1), scores_at_a_time(device) // SIDE**2
    for first in range(0, len(places), step):
        own = places[first : first + step]
        visible = _visible(states, block_size, unravel(own, cells.shape), shape, function)
        words = ((visible.view(torch.int64) * _GATHER_BITS) >> 56).to(torch.uint8).view(torch.int32)
        bits[first : first + step] = words
        found = torch.arange(first, first + len(own), dtype=torch.int32, device=device)
        found = torch.where((words == -1).flatten(1).all(1), FULL, found)
        cells.view(-1)[own] = torch.where((words == 0).flatten(1).all(1), EMPTY, found)
    return Cells(cells, bits)


def most_with_bits(block_size: tuple[int, int], shape: Sequence[int], has_function: bool) -> int:
    """A bound on the cells that need bits, whatever the lists hold."""
    if not has_function and block_size[0] % SIDE == block_size[1] % SIDE == 0:
        return 0
    return shape[0] * shape[1] * ceil_div(shape[2], SIDE) * ceil_div(shape[3], SIDE)


def look_up(mask: Cells, points: Points) -> Tensor:
    """Whether each of the points is visible. The keys lie along the last axis, and alone."""
    b, h, i, j = points
    batch, heads, _, columns = mask.cells.shape
    b, h = (x if size > 1 else x.new_zeros((1,) * x.dim()) for x, size in ((b, batch), (h, heads)))
    cells = mask.cells[b, h, i // SIDE, torch.arange(columns, device=j.device)][..., None]
    words = mask.bits[cells[..., 0].clamp(0, len(mask.bits) - 1), i % SIDE]
    words = torch.where(cells >= 0, words, -(cells == FULL).int()).flatten(-2)
    return words.index_select(-1, j // 32) & (1 << j % 32).int() != 0


def scores_at_a_time(device: torch.device) -> int:
    return SCORES_AT_A_TIME if device.type == "cpu" else _SCORES_AT_A_TIME_ON_AN_ACCELERATOR


def _listed(counts: Tensor, indices: Tensor, columns: int, is_checked: bool) -> Tensor:
    """1 for each block that a row of the lists names, and 0 elsewhere."""
    is_used = torch.arange(indices.shape[3], device=indices.device) < counts[..., None]
    is_inside = (indices >= 0) & (indices < columns)
    if is_checked and (is_used & ~is_inside).any():
        bad = indices[is_used & ~is_inside][0]
        raise ValueError(f"the block mask lists block {bad}, but the keys have {columns} blocks")
    listed = indices.new_zeros((*indices.shape[:3], columns + 1), dtype=torch.uint8)
    return listed.scatter_(3, torch.where(is_used & is_inside, indices, columns).long(), 1)[
        ..., :-1
    ]


def unravel(places: Tensor, shape: torch.Size) -> list[Tensor]:
    """Flat places as indices. `torch.unravel_index` would copy the shape from the host."""
    return [places // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _blocks_of_cells(size: int, length: int, device: torch.device) -> Tensor:
    """Along one axis, a row for each cell with the blocks that it meets. The last may repeat."""
    starts = torch.arange(0, length, SIDE, device=device)[:, None]
    lasts = (starts + SIDE).clamp(max=length) - 1
    return (starts // size + torch.arange(_most_blocks(size), device=device)).minimum(lasts // size)


def _most_blocks(size: int) -> int:
    """The most blocks of this size that one side of a cell can overlap."""
    return ceil_div(size - math.gcd(size, SIDE) + SIDE, size)


def _places_of(flags: Tensor, room: int | None) -> Tensor:
    """The indices of the set flags, padded to `room` with 0, a harmless repeat of cell 0."""
    if room is None:
        return flags.nonzero()[:, 0]
    numbers = torch.arange(len(flags), device=flags.device)
    if room >= len(flags):
        return numbers
    counts = flags.cumsum(0)
    _torch.assert_on_device(counts[-1] <= room, "a BlockMask's lists were rewritten behind torch")
    slots = torch.where(flags, counts - 1, room).clamp(max=room)
    return numbers.new_zeros(room + 1).scatter_(0, slots, numbers)[:room]


def _visible(
    states: Tensor,
    block_size: tuple[int, int],
    cells: list[Tensor],
    shape: tuple[int, ...],
    function: MaskFunction | None,
) -> Tensor:
    """The (cells,SIDE,SIDE) visibility flags. Those of the last query and key repeat."""
    b, h, row, column = (x[:, None, None] for x in cells)
    within, (height, width) = torch.arange(SIDE, device=b.device), block_size
    i = (row * SIDE + within[:, None]).clamp(max=shape[2] - 1)
    j = (column * SIDE + within).clamp(max=shape[3] - 1)
    rows, first = (i if height % SIDE else i[:, :1]) // height, column * SIDE // width
    columns = (first + within[: _most_blocks(width)]).clamp(max=states.shape[3] - 1)
    parts = states[b, h, rows, columns]
    if width % SIDE:
        parts = parts.gather(2, (j // width - first).expand(-1, parts.shape[1], -1))
    visible = parts == _SHOWN
    if function is not None:
        is_partial = parts == _PARTIAL
        visible = visible | (is_partial & function(Points(b, h, i, j), is_partial))
    return visible.expand(-1, SIDE, SIDE).contiguous()
