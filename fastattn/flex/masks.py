"""`create_block_mask`, which looks at a few blocks at a time."""

import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastattn import _torch
from fastattn.core import checks, eager
from fastattn.core.mods import block_masks, bounds, cells, program, reuse, tables, tracing
from fastattn.core.mods.cells import BlockLists
from fastattn.core.mods.evaluation import Points
from fastattn.core.problem import MAX_LENGTH, ceil_div, is_recipe

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_UNDECIDED = -1
_BLOCKS_AT_A_TIME = 2**16


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> "BlockMask":
    """The `BlockMask` that torch's function of this name gives, never holding the dense mask.

    Args:
        mask_mod: `mask_mod(b, h, q_idx, kv_idx)` gives whether a query attends to a key.
        B: the batch size, or None if every sequence has the same mask.
        H: the number of query heads, or None likewise.
        Q_LEN: the number of queries.
        KV_LEN: the number of keys.
        device: by default the accelerator, if one is available, and else the CPU.
        BLOCK_SIZE: the queries and keys of a block.
        _compile: has no effect, since there is nothing to compile.
        separate_full_blocks: False lists full blocks as partial, so `mask_mod` applies to them too.
        compute_dq_write_order: adds the order in which torch's deterministic backward pass sums,
            from torch 2.13. Our kernels do not read it.
        dq_kv_order: whether that order is from the last key to the first.
    """
    from torch.nn.attention.flex_attention import BlockMask  # it loads torch's compiler

    sizes = {
        "B": 1 if B is None else B,
        "H": 1 if H is None else H,
        "Q_LEN": Q_LEN,
        "KV_LEN": KV_LEN,
    }
    shape = [checks.integer(name, size, 0, MAX_LENGTH) for name, size in sizes.items()]
    block_size = block_masks.checked_block_size("BLOCK_SIZE", BLOCK_SIZE)
    checks.flag("dq_kv_order", dq_kv_order)
    device = torch.device(_default_device() if device is None else device)
    device = torch.empty(0, device=device).device  # with its index
    function = block_masks.as_arguments(tracing.trace(mask_mod, device))
    counts = torch.ops.fastattn.count_visible(shape, block_size, device, *function)
    options: Any = {"BLOCK_SIZE": block_size, "mask_mod": mask_mod, "seq_lengths": (Q_LEN, KV_LEN)}
    is_full = counts == min(block_size[0] * block_size[1], 2**62)
    lists = _lists_of(counts > 0, is_full if separate_full_blocks else None)
    mask = BlockMask.from_kv_blocks(*lists, **options)
    if compute_dq_write_order:
        orders = _torch.dq_write_order(mask, dq_kv_order)
        mask.dq_write_order, mask.dq_write_order_full = orders
        mask.dq_kv_order_spt = dq_kv_order
    return mask


def _lists_of(is_seen: Tensor, is_full: Tensor | None) -> BlockLists:
    def make() -> BlockLists:
        if is_full is None:
            return BlockLists(*cells.as_list(is_seen), None, None)
        return BlockLists(*cells.as_list(is_seen & ~is_full), *cells.as_list(is_full))

    if eager.is_traced():
        return make()
    with torch.inference_mode(False):  # in which a tensor has no version
        lists = make()
    reuse.note_created(lists)
    return lists


@_torch.constant_when_compiled
def _default_device() -> str:
    return str(torch.accelerator.current_accelerator(check_available=True) or "cpu")


def _new_counts(shape: list[int], block_size: Any, device: torch.device, *_: Any) -> Tensor:
    blocks = map(ceil_div, shape[2:], block_size)
    return torch.empty((*shape[:2], *blocks), dtype=torch.int64, device=device)


def _count(
    function: cells.MaskFunction, counts: Tensor, places: Tensor, shape: list[int], block: list[int]
) -> Tensor:
    """Fills `counts`, at these flat places, with how many scores of each block are visible."""
    height, width = map(min, block, shape[2:])
    most = cells.scores_at_a_time(counts.device)
    strip = min(height, max(most // width, 1))  # the rows of a block that are evaluated at once
    across = torch.arange(width, device=counts.device)
    groups = places.split(max(most // (strip * width), 1))
    for own, top in itertools.product(groups, range(0, height, strip)):
        down = torch.arange(top, min(top + strip, height), device=counts.device)
        b, h, row, column = (x[:, None, None] for x in cells.unravel(own, counts.shape))
        i, j = row * height + down[:, None], column * width + across
        visible = function(Points(b, h, i.clamp(max=shape[2] - 1), j.clamp(max=shape[3] - 1)), True)
        if shape[2] % height or shape[3] % width:
            visible = visible & (i < shape[2]) & (j < shape[3])
        # Sums in bytes run several times faster, and 16 flags cannot overflow one.
        flags = visible.expand(len(own), len(down), width).view(torch.uint8)
        sums = flags.unflatten(1, (-1, math.gcd(len(down), 16))).sum(2, dtype=torch.uint8)
        counts.view(-1)[own] = sums.sum((1, 2)) + (counts.view(-1)[own] if top else 0)
    return counts


def _count_everywhere(
    function: cells.MaskFunction, shape: list[int], block: list[int], device: torch.device
) -> Tensor:
    counts = _new_counts(shape, block, device)
    places = torch.arange(counts.numel(), device=device)
    return _count(function, counts, places, shape, block) if len(places) else counts


def _count_visible(
    shape: list[int], block: list[int], device: torch.device, text: str, *captured: Any
) -> Tensor:
    function = block_masks.function_of(text, device, *captured)
    # Picking out the undecided blocks would wait for an accelerator.
    if device.type != "cpu" or 0 in shape or is_recipe(text):
        return _count_everywhere(function, shape, block, device)
    block = list(map(min, block, shape[2:]))
    tensors, integers, floats = captured
    read = tables.of(tensors, integers, floats, torch.float32, device)
    mask = program.forward_part(text)
    batch, heads = block_masks.distinct_sizes(text, shape, (1, 1))
    counts = _new_counts([batch, heads, *shape[2:]], block, device).fill_(_UNDECIDED)
    heights, widths = (
        (length - torch.arange(0, length, size, device=device)).clamp(max=size)
        for length, size in zip(shape[2:], block, strict=True)
    )
    step = max(_BLOCKS_AT_A_TIME // counts[:, :, 0].numel(), 1)
    for first in range(0, len(heights), step):
        queries = range(shape[2])[first * block[0] : (first + step) * block[0]]
        found = bounds.of_mask(mask, read, (batch, heads), queries, shape[3], block)
        if found is not None:
            decided = found.low * heights[first : first + step, None] * widths
            counts[:, :, first : first + step] = decided.where(found.low == found.high, _UNDECIDED)
    places = (counts == _UNDECIDED).flatten().nonzero()[:, 0]
    if len(places):
        _count(function, counts, places, shape, block)
    return counts.expand(*shape[:2], -1, -1).contiguous()


def _mapped_counts(info: Any, axes: Any, *arguments: Any) -> tuple[Tensor, int]:
    count = torch.ops.fastattn.count_visible
    return torch.stack(block_masks.for_each_sample(count, info.batch_size, axes, arguments)), 0


_library = torch.library.Library("fastattn", "FRAGMENT")
_library.define(
    "count_visible(SymInt[] shape, SymInt[] block_size, Device device, "
    f"{block_masks.FUNCTION_SCHEMA}) -> Tensor"
)
_library.impl("count_visible", _count_visible, "CompositeExplicitAutograd")
torch.library.register_fake("fastattn::count_visible", _new_counts, lib=_library)
torch.library.register_vmap("fastattn::count_visible", _mapped_counts, lib=_library)
