"""Makes the kernels' block masks for the patterns that a window and padding cannot express.

They pass from layer to layer as `Cells`, which are tensors, so compiled layers can take them.
Whatever a layer makes for itself has a fixed size, since a size that depends on values would
break the graph inside the model's loop over its layers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastattn import _torch
from fastattn.core import eager
from fastattn.core.mods import block_masks, tracing
from fastattn.core.mods.cells import EMPTY, FULL, SIDE, BlockLists, Cells, as_list, from_blocks
from fastattn.core.problem import Problem, ceil_div
from fastattn.host.dense_cells import bit_values, words_of

WORD = 32  # keys to an int32 of `Cells.bits`
# Below either of these, a bool mask is small and is quicker to make.
FEWEST_QUERIES, FEWEST_SCORES = 2 * SIDE, 2**22


def pays_off(queries: int, keys: int, device: torch.device) -> bool:
    can_run = device.type in ("cpu", "cuda") and (
        torch.compiler.is_compiling() or not eager.is_traced()
    )
    return can_run and queries >= FEWEST_QUERIES and queries * keys >= FEWEST_SCORES


def from_function(
    function: Callable[..., Any], batch: int, queries: int, keys: int, device: torch.device
) -> Cells | None:
    """The cells of a mask function, or None for one that is better left to transformers."""
    try:
        traced = tracing.trace(function, device)
    except (TypeError, ValueError):
        return None
    shape, arguments = [batch, 1, queries, keys], block_masks.as_arguments(traced)
    return Cells(*torch.ops.fastattn.cells_of_program(shape, device, *arguments))


def from_block_mask(mask: Any, q: Tensor, queries: int, keys: int) -> Cells:
    """The cells of torch's `BlockMask`, for the batch, heads and device of `q`."""
    sizes = Problem(q, q, q, batch=q.shape[0], max_q=queries, max_k=keys)
    found = block_masks.added_to(sizes, "attention_mask", mask)
    if found.mask_cells is None or found.mask_bits is None:
        raise ValueError(f"attention_mask is a BlockMask for {queries} queries and {keys} keys")
    return Cells(found.mask_cells, found.mask_bits)


def from_selected_blocks(selected: Tensor, block_size: int, visible_keys: Tensor) -> Cells:
    """The cells of `selected`, bool (B,H,L,blocks) for blocks of whole words, less the keys that
    `visible_keys` (B,S) hides."""
    key_words = _packed(_in_cells(visible_keys, 1))
    first_keys = torch.arange(key_words.shape[1] * 2, device=selected.device) * WORD
    blocks = (first_keys // block_size).clamp(max=selected.shape[3] - 1)
    by_word = _in_cells(selected[..., blocks], 2).unflatten(4, (-1, 2)).transpose(3, 4)
    words = torch.where(by_word, key_words[:, None, None, :, None], 0).contiguous()
    places = torch.arange(words.shape[:4].numel(), dtype=torch.int32, device=words.device)
    cells = torch.where((words == -1).flatten(4).all(4), FULL, places.view(words.shape[:4]))
    return Cells(torch.where(words.flatten(4).any(4), cells, EMPTY), words.flatten(0, 3))


def within_sequences(mask: Cells, of_queries: Tensor, of_keys: Tensor) -> Cells:
    """Also hides other sequences' keys, by (B,L) and (B,S) sequence numbers that never fall."""
    rows, columns = _in_cells(of_queries, 1), _in_cells(of_keys, 1)
    first_row, last_row = rows[:, :, None, 0], rows[:, :, None, -1]
    first_column, last_column = columns[:, None, :, 0], columns[:, None, :, -1]
    share_a_sequence = (first_row <= last_column) & (last_row >= first_column)
    is_cut = share_a_sequence & ((first_row != last_column) | (last_row != first_column))

    # Sorted ranges overlap little: a boundary cuts at most this many cells of each batch row.
    batch, height, width = is_cut.shape
    most = batch * 3 * (height + width)
    b, row, column = torch.nonzero_static(is_cut, size=most, fill_value=0).unbind(1)
    cells = mask.cells.expand(batch, -1, -1, -1)
    same = _packed(rows[b, row][:, :, None] == columns[b, column][:, None])
    words = words_of(cells[b, :, row, column], mask.bits) & same[:, None]

    heads = torch.arange(cells.shape[1], device=cells.device)[:, None, None]
    order = is_cut.flatten().cumsum(0).view(batch, 1, height, width) - 1
    places = (order * cells.shape[1] + heads + mask.bits.shape[0]).to(torch.int32)
    cells = torch.where(is_cut[:, None] & (cells != EMPTY), places, cells)
    cells = torch.where(share_a_sequence[:, None], cells, EMPTY)
    return Cells(cells.contiguous(), torch.cat([mask.bits, words.flatten(0, 1)]))


def _in_cells(tensor: Tensor, axis: int) -> Tensor:
    """Splits an axis into cells. The last cell is filled up with the last entry."""
    length = tensor.shape[axis]
    index = torch.arange(ceil_div(length, SIDE) * SIDE, device=tensor.device).clamp(max=length - 1)
    return tensor.index_select(axis, index).unflatten(axis, (-1, SIDE))


def _packed(flags: Tensor) -> Tensor:
    """Packs a last axis of `SIDE` flags into two words."""
    bits = flags.unflatten(-1, (-1, 8)) * bit_values(flags.device)
    return bits.sum(-1, dtype=torch.uint8).contiguous().view(torch.int32)


def _cells_of_program(shape: Any, device: torch.device, text: str, *captured: Any) -> Any:
    counts = torch.ops.fastattn.count_visible(shape, (SIDE, SIDE), device, text, *captured)
    is_full = counts == SIDE * SIDE
    lists = BlockLists(*as_list((counts > 0) & ~is_full), *as_list(is_full))
    function = block_masks.function_of(text, device, *captured)
    return tuple(from_blocks(lists, (SIDE, SIDE), shape, function))


def _fake_cells(shape: list[int], device: torch.device, *_: Any) -> tuple[Tensor, Tensor]:
    sides = ceil_div(shape[2], SIDE), ceil_div(shape[3], SIDE)
    cells = torch.empty((*shape[:2], *sides), dtype=torch.int32, device=device)
    return cells, cells.new_empty((_torch.new_dynamic_size(1), SIDE, 2))


# One operator, so that the compiler neither traces these steps nor breaks the graph at them.
_library = torch.library.Library("fastattn", "FRAGMENT")
_library.define(
    f"cells_of_program(SymInt[] shape, Device device, {block_masks.FUNCTION_SCHEMA}) "
    "-> (Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_library.impl("cells_of_program", _cells_of_program, "CompositeExplicitAutograd")
torch.library.register_fake("fastattn::cells_of_program", _fake_cells, lib=_library)
