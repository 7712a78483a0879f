"""`create_block_mask`, which looks at a few blocks at a time."""

from collections.abc import Callable
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastattn import _torch
from fastattn.core import checks
from fastattn.core.mods import block_masks, cells, lowering, tracing
from fastattn.core.mods.evaluation import Points
from fastattn.core.problem import MAX_LENGTH, ceil_div

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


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
) -> "BlockMask":
    """The `BlockMask` that torch's function of this name gives, without ever holding the dense mask.

    Args:
        mask_mod: `mask_mod(b, h, q_idx, kv_idx)` gives whether a query attends to a key.
        B: the batch size, or None if every sequence has the same mask.
        H: the number of query heads, or None likewise.
        Q_LEN: the number of queries.
        KV_LEN: the number of keys.
        device: by default the accelerator, if one is available, and else the CPU.
        BLOCK_SIZE: the queries and keys of a block, each a multiple of 16.
        _compile: has no effect, since there is nothing to compile.
        separate_full_blocks: False lists full blocks as partial, so `mask_mod` applies to them too.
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
    device = torch.device(_default_device() if device is None else device)
    device = torch.empty(0, device=device).device  # with its index
    traced = tracing.trace(mask_mod, device)
    text = lowering.lower(traced, is_mask=True).text
    if text is None:
        counts = _count_unfused(traced, shape, block_size, device)
    else:
        captured = [x.detach() for x in traced.tensors], traced.integers, traced.floats
        counts = torch.ops.fastattn.count_visible(shape, block_size, device, text, *captured)
    options: Any = {"BLOCK_SIZE": block_size, "mask_mod": mask_mod, "seq_lengths": (Q_LEN, KV_LEN)}
    lists: Any
    if separate_full_blocks:
        is_full = counts == block_size[0] * block_size[1]
        lists = *_ordered((counts > 0) & ~is_full), *_ordered(is_full)
    else:
        lists = *_ordered(counts > 0), None, None
    return BlockMask.from_kv_blocks(*lists, **options)


@_torch.constant_when_compiled
def _default_device() -> str:
    return str(torch.accelerator.current_accelerator(check_available=True) or "cpu")


def _ordered(is_listed: Tensor) -> tuple[Tensor, Tensor]:
    flags = is_listed.to(torch.int32)
    order = torch.argsort(flags, dim=-1, descending=True, stable=True)
    return flags.sum(-1, dtype=torch.int32), order.to(torch.int32)


def _new_counts(shape: list[int], block_size: Any, device: torch.device, *_: Any) -> Tensor:
    blocks = map(ceil_div, shape[2:], block_size)
    return torch.empty((*shape[:2], *blocks), dtype=torch.int64, device=device)


def _count(
    function: cells.MaskFunction, shape: list[int], block_size: Any, device: torch.device
) -> Tensor:
    """How many scores of each block are visible."""
    counts = _new_counts(shape, block_size, device)
    height, width = map(min, block_size, shape[2:])
    # As many blocks as fit the budget, taken along the keys first, then the queries, and so on.
    budget = cells.scores_at_a_time(device) // max(height * width, 1)
    steps: list[int] = []
    for size in reversed(counts.shape):
        steps.insert(0, max(min(budget, size), 1))
        budget //= steps[0]
    numbers = [torch.arange(size, device=device) for size in shape]
    units = 1, 1, height, width
    for firsts in product(*map(range, [0] * 4, counts.shape, steps)):
        blocks = [slice(first, first + step) for first, step in zip(firsts, steps, strict=True)]
        b, h, i, j = (
            own[part.start * unit : part.stop * unit]
            for own, part, unit in zip(numbers, blocks, units, strict=True)
        )
        visible = function(Points(b[:, None, None, None], h[:, None, None], i[:, None], j), True)
        visible = visible[(None,) * (4 - visible.dim())].expand(-1, -1, len(i), len(j))
        if len(i) % height or len(j) % width:
            visible = torch.nn.functional.pad(visible, (0, -len(j) % width, 0, -len(i) % height))
        # Sums in bytes run several times faster, and 16 flags cannot overflow one.
        rows = 16 if height % 16 == 0 else 1
        sums = visible.view(torch.uint8).unflatten(2, (-1, rows)).sum(3, dtype=torch.uint8)
        sums = sums.unflatten(3, (-1, width)).unflatten(2, (-1, height // rows))
        counts[tuple(blocks)] = sums.sum((3, 5))
    return counts


def _count_fused(
    shape: list[int], block_size: Any, device: Any, text: str, *captured: Any
) -> Tensor:
    return _count(block_masks.function_of(text, device, *captured), shape, block_size, device)


@_torch.without_dynamo
def _count_unfused(traced: tracing.Trace, *arguments: Any) -> Tensor:
    return _count(lambda points, _: tracing.replay(traced, *points), *arguments)


_library = torch.library.Library("fastattn", "FRAGMENT")
_library.define(
    f"count_visible(SymInt[] shape, SymInt[] block_size, Device device, {block_masks.FUNCTION_SCHEMA})"
    " -> Tensor"
)
_library.impl("count_visible", _count_fused, "CompositeExplicitAutograd")
torch.library.register_fake("fastattn::count_visible", _new_counts, lib=_library)
