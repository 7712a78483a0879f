"""A block mask as the kernels take it: square cells, with a bit for each score of a partial one."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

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
    """Those of a `BlockMask`, with axes for batch and heads."""

    kv_num_blocks: Tensor
    kv_indices: Tensor
    full_kv_num_blocks: Tensor | None
    full_kv_indices: Tensor | None


def from_blocks(
    lists: BlockLists,
    block_size: tuple[int, int],
    shape: tuple[int, int, int, int],
    function: MaskFunction | None,
) -> Cells:
    """`function` fills the partial blocks, and without one they are full. `shape` is (B,H,L,S)."""
    device = lists.kv_indices.device
    # A CUDA graph is replayed on other values, so no shape may depend on them.
    is_captured = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    columns = ceil_div(shape[3], block_size[1])
    states = _listed(*lists[:2], columns, is_captured) * (_PARTIAL if function else _SHOWN)
    if lists.full_kv_num_blocks is not None and lists.full_kv_indices is not None:
        full = _listed(lists.full_kv_num_blocks, lists.full_kv_indices, columns, is_captured)
        states = torch.maximum(states, full * _SHOWN)

    # Each cell is cut into parts that lie within one block.
    for axis, size in zip((3, 2), block_size[::-1], strict=True):
        part, length = math.gcd(size, SIDE), shape[axis]
        starts = torch.arange(0, ceil_div(length, SIDE) * SIDE, part, device=device)
        blocks = starts.clamp(max=length - 1) // size
        states = states.index_select(axis, blocks).unflatten(axis, (-1, SIDE // part))
    states = states.expand(*shape[:2], -1, -1, -1, -1).transpose(3, 4)
    is_shown, is_seen = states.amin((4, 5)) == _SHOWN, states.amax((4, 5)) != _HIDDEN
    cells = torch.where(is_shown, FULL, EMPTY).to(torch.int32).contiguous()
    if is_captured:
        places = torch.arange(cells.numel(), device=device)
    else:
        places = (is_seen & ~is_shown).flatten().nonzero()[:, 0]

    bits = torch.zeros((max(len(places), 1), SIDE, 2), dtype=torch.int32, device=device)
    step = scores_at_a_time(device) // SIDE**2
    for first in range(0, len(places), step):
        own = places[first : first + step]
        visible = _visible(states, unravel(own, cells.shape), shape, function)
        words = ((visible.view(torch.int64) * _GATHER_BITS) >> 56).to(torch.uint8).view(torch.int32)
        bits[first : first + step] = words
        found = torch.arange(first, first + len(own), dtype=torch.int32, device=device)
        found = torch.where((words == -1).flatten(1).all(1), FULL, found)
        cells.view(-1)[own] = torch.where((words == 0).flatten(1).all(1), EMPTY, found)
    return Cells(cells, bits)


def look_up(mask: Cells, points: Points) -> Tensor:
    """Whether each of the points is visible."""
    b, h, i, j = points
    batch, heads = mask.cells.shape[:2]
    b, h = (x if size > 1 else x.new_zeros((1,) * x.dim()) for x, size in ((b, batch), (h, heads)))
    cells = mask.cells[b, h, i // SIDE, j // SIDE]
    words = mask.bits[cells.clamp(0, len(mask.bits) - 1), i % SIDE, j // 32 % 2]
    return (cells == FULL) | ((cells >= 0) & ((words >> j % 32) & 1 == 1))


def scores_at_a_time(device: torch.device) -> int:
    return SCORES_AT_A_TIME if device.type == "cpu" else _SCORES_AT_A_TIME_ON_AN_ACCELERATOR


def _listed(counts: Tensor, indices: Tensor, columns: int, is_captured: bool) -> Tensor:
    """1 for each block that a row of the lists names, and 0 elsewhere."""
    is_used = torch.arange(indices.shape[3], device=indices.device) < counts[..., None]
    is_inside = (indices >= 0) & (indices < columns)
    if not is_captured and (is_used & ~is_inside).any():
        bad = indices[is_used & ~is_inside][0]
        raise ValueError(f"the block mask lists block {bad}, but the keys have {columns} blocks")
    listed = indices.new_zeros((*indices.shape[:3], columns + 1), dtype=torch.uint8)
    return listed.scatter_(3, torch.where(is_used & is_inside, indices, columns).long(), 1)[
        ..., :-1
    ]


def unravel(places: Tensor, shape: torch.Size) -> list[Tensor]:
    """As `torch.unravel_index`, which copies the shape from the host."""
    return [places // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _visible(
    states: Tensor, cells: list[Tensor], shape: tuple[int, ...], function: MaskFunction | None
) -> Tensor:
    """(cells,SIDE,SIDE) flags. Past the last query or key, they repeat its own."""
    b, h, row, column = (x[:, None, None] for x in cells)
    within = torch.arange(SIDE, device=b.device)
    parts = states[tuple(cells)]
    if parts.shape[1:] != (1, 1):
        parts = parts[:, within * parts.shape[1] // SIDE][:, :, within * parts.shape[2] // SIDE]
    visible = parts == _SHOWN
    if function is not None:
        i = (row * SIDE + within[:, None]).clamp(max=shape[2] - 1)
        j = (column * SIDE + within).clamp(max=shape[3] - 1)
        is_partial = parts == _PARTIAL
        visible = visible | (is_partial & function(Points(b, h, i, j), is_partial))
    return visible.expand(-1, SIDE, SIDE).contiguous()
