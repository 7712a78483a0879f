"""Prepares torch's `BlockMask` for the kernels, once for all the calls that share it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastattn import _torch
from fastattn.core import checks, indices
from fastattn.core.mods import cells, lowering, program, reuse, tracing
from fastattn.core.mods.cells import BlockLists, Cells, MaskFunction
from fastattn.core.mods.evaluation import Evaluation, Points
from fastattn.core.problem import Problem, ceil_div

# How an operator takes a mask function.
FUNCTION_SCHEMA = "str program, Tensor[] tensors, SymInt[] integers, float[] floats"
Shape = tuple[int, int, int, int]


def is_block_mask(value: Any) -> bool:
    # Importing the class would load torch's compiler.
    return not isinstance(value, Tensor) and hasattr(value, "kv_indices")


def added_to(p: Problem, name: str, mask: Any) -> Problem:
    """The problem under a `BlockMask`, which came as the argument `name`."""
    shape = p.batch, p.heads, p.max_q, p.max_k
    block_size = checked_block_size(f"{name}.BLOCK_SIZE", mask.BLOCK_SIZE)
    lists = _checked_lists(name, mask, p.q, shape)
    if p.is_empty:
        return p
    traced = tracing.trace(mask.mask_mod, p.q.device)
    text = lowering.lower(traced, is_mask=True).text
    if text is None:
        found = _prepare_unfused(lists, block_size, shape, traced)
    else:
        captured = [x.detach() for x in traced.tensors] if _is_traced() else traced.tensors
        run = _prepare_operator if _is_traced() else _prepare
        found = run(*lists, block_size, shape, text, captured, traced.integers, traced.floats)
    return p._replace(mask_cells=found[0], mask_bits=found[1])


def checked_block_size(name: str, size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, (tuple, list)) else (size, size)
    height, width = [checks.integer(name, side, 1) for side in sides]
    return height, width


def function_of(
    text: str, device: torch.device, tensors: list[Tensor], integers: list[int], floats: list[float]
) -> MaskFunction:
    tables = lowering.tables_of(tensors, integers, floats, torch.float32, device)
    if tables.constants is not None and device.type != "cpu":
        tables = tables._replace(constants=indices.to_device(tables.constants, device))

    def run(points: Points, counted: Tensor | bool) -> Tensor:
        found = Evaluation(program.forward_part(text), tables, points, torch.float32)
        found.refuse_faults("mask_mod", lambda: counted)
        return found.outputs["visible"]

    return run


def distinct_sizes(text: str, sizes: Sequence[int], otherwise: Sequence[int]) -> tuple[int, int]:
    """Of the batch and the heads: from `sizes` if the program reads that index."""
    mask = program.parse(text)
    batch = sizes[0] if program.uses(mask, "batch") else otherwise[0]
    return batch, sizes[1] if program.uses(mask, "head") else otherwise[1]


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or _torch.dispatch_modes() > 0


def _checked_lists(name: str, mask: Any, q: Tensor, shape: Shape) -> BlockLists:
    lists = [getattr(mask, field) for field in BlockLists._fields]
    for place, field in enumerate(BlockLists._fields):
        if lists[place] is not None:
            checks.dense_tensor(f"{name}.{field}", lists[place], q)
            missing_axes = 3 + place % 2 - lists[place].dim()
            if missing_axes > 0:
                lists[place] = lists[place][(None,) * missing_axes]
    batch, heads, rows = lists[0].shape[:3]
    fits = (batch == 1 or batch == shape[0]) and (heads == 1 or heads == shape[1])
    if not fits or mask.seq_lengths[0] != shape[2] or mask.seq_lengths[1] != shape[3]:
        raise ValueError(
            f"{name} was made for (batch, heads, queries, keys) = "
            f"{(batch, heads, *mask.seq_lengths)}, but the call has {shape}"
        )
    rows = ceil_div(shape[2], mask.BLOCK_SIZE[0])
    for field, tensor in zip(BlockLists._fields, lists, strict=True):
        if tensor is not None:
            sizes = (batch, heads, rows) if "num" in field else (batch, heads, rows, None)
            checks.shape(f"{name}.{field}", tensor, [sizes])
    return BlockLists(*lists)


def _prepare(*arguments: Any) -> Cells:
    block_size, shape, text, captured, integers, floats = arguments[4:]
    lists = BlockLists(*arguments[:4])
    settings = tuple(block_size), _own_shape(lists.kv_indices, shape, text)

    def make(room: int | None) -> Cells:
        function = None
        if text != _ALWAYS:
            function = function_of(text, lists.kv_indices.device, captured, integers, floats)
        return cells.from_blocks(lists, *settings, function, room)

    if not reuse.is_compared(lists):
        return reuse.without_waiting(make, lists, *settings, text != _ALWAYS)
    return reuse.remembered(make, (settings, text, list(integers), list(floats)), lists, captured)


def _own_shape(kv_indices: Tensor, shape: Shape, text: str) -> Shape:
    """A mask that was made for one sequence or head may have a function that tells them apart."""
    return *distinct_sizes(text, shape, kv_indices.shape), shape[2], shape[3]


@_torch.without_dynamo
def _prepare_unfused(
    lists: BlockLists, block_size: tuple[int, int], shape: Shape, traced: tracing.Trace
) -> Cells:
    def make(room: int | None) -> Cells:
        return cells.from_blocks(
            lists, block_size, shape, lambda points, _: tracing.replay(traced, *points), room
        )

    if not reuse.is_compared(lists):
        return reuse.without_waiting(make, lists, block_size, shape, True)
    if traced.opaque is not None:
        return make(None)
    description = block_size, shape, traced._replace(tensors=[])
    return reuse.remembered(make, description, lists, traced.tensors)


def _fake_prepare(*arguments: Any) -> tuple[Tensor, Tensor]:
    kv_indices = arguments[1]
    batch, heads, queries, keys = _own_shape(kv_indices, *arguments[5:7])
    sizes = batch, heads, ceil_div(queries, cells.SIDE), ceil_div(keys, cells.SIDE)
    partial = _torch.new_dynamic_size(1)
    return (
        kv_indices.new_empty(sizes, dtype=torch.int32),
        kv_indices.new_empty((partial, cells.SIDE, 2), dtype=torch.int32),
    )


_ALWAYS = "integer 0;equal 0 0;visible 1"  # the program of torch's `noop_mask`

_library = torch.library.Library("fastattn", "FRAGMENT")
_library.define(
    "prepare_block_mask(Tensor kv_num_blocks, Tensor kv_indices, Tensor? full_kv_num_blocks, "
    "Tensor? full_kv_indices, SymInt[] block_size, SymInt[] shape, "
    f"{FUNCTION_SCHEMA}) -> (Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe,),
)
# Copies, since compiled code reuses the memory of an operator's results.
_library.impl(
    "prepare_block_mask",
    lambda *arguments: tuple(x.clone() for x in _prepare(*arguments)),
    "CompositeExplicitAutograd",
)
torch.library.register_fake("fastattn::prepare_block_mask", _fake_prepare, lib=_library)
_prepare_operator = torch.ops.fastattn.prepare_block_mask.default
