"""Prepares torch's `BlockMask` for the kernels, once for all the calls that share it."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn import _torch
from fastattn.core import checks, indices
from fastattn.core.mods import cells, lowering, program, tracing
from fastattn.core.mods.cells import BlockLists, Cells, MaskFunction
from fastattn.core.mods.evaluation import Evaluation, Points
from fastattn.core.problem import Problem, ceil_div

_SMALLEST_BLOCK = 16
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
    height, width = [checks.integer(name, side, _SMALLEST_BLOCK) for side in sides]
    if height % _SMALLEST_BLOCK or width % _SMALLEST_BLOCK:
        raise ValueError(f"{name} must be a multiple of {_SMALLEST_BLOCK}, not {size}")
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

    def make() -> Cells:
        function = None
        if text != _ALWAYS:
            function = function_of(text, lists.kv_indices.device, captured, integers, floats)
        return cells.from_blocks(lists, *settings, function)

    return _remembered(make, (settings, text, list(integers), list(floats)), lists, captured)


def _own_shape(kv_indices: Tensor, shape: Shape, text: str) -> Shape:
    """A mask that was made for one sequence or head may have a function that tells them apart."""
    return *distinct_sizes(text, shape, kv_indices.shape), shape[2], shape[3]


@_torch.without_dynamo
def _prepare_unfused(
    lists: BlockLists, block_size: tuple[int, int], shape: Shape, traced: tracing.Trace
) -> Cells:
    def make() -> Cells:
        return cells.from_blocks(
            lists, block_size, shape, lambda points, _: tracing.replay(traced, *points)
        )

    if traced.opaque is not None:
        return make()
    description = block_size, shape, traced._replace(tensors=[])
    return _remembered(make, description, lists, traced.tensors)


class _Snapshot:
    """Tells whether a tensor still holds what it held."""

    def __init__(self, tensor: Tensor) -> None:
        self._source = weakref.ref(tensor)
        # Comparing values would wait for a GPU. On the CPU it also sees a write through NumPy.
        self._version = self._version_of(tensor)
        self._copy = tensor.detach().clone()

    def matches(self, tensor: Tensor) -> bool:
        if self._version is not None and self._source() is tensor:
            return self._version == self._version_of(tensor)
        copy = self._copy
        is_alike = (copy.dtype, copy.device) == (tensor.dtype, tensor.device)
        return is_alike and torch.equal(copy, tensor)

    @staticmethod
    def _version_of(tensor: Tensor) -> int | None:
        return None if tensor.is_cpu or tensor.is_inference() else _torch.tensor_version(tensor)


class _Prepared(NamedTuple):
    description: Any
    snapshots: list[_Snapshot]
    cells: Cells


# By the memory of a mask's `kv_indices`, for as long as that lives.
_prepared: weakref.WeakKeyDictionary[torch.UntypedStorage, _Prepared] = weakref.WeakKeyDictionary()


def _remembered(make: Any, description: Any, lists: BlockLists, captured: list[Tensor]) -> Cells:
    tensors = [tensor for tensor in (*lists, *captured) if tensor is not None]
    is_captured = tensors[0].is_cuda and torch.cuda.is_current_stream_capturing()
    if is_captured or _torch.are_transforms_active():
        return make()
    key = lists.kv_indices.untyped_storage()
    known = _prepared.get(key)
    if (
        known is None
        or (known.description, len(known.snapshots)) != (description, len(tensors))
        or not all(map(_Snapshot.matches, known.snapshots, tensors))
    ):
        # Outside inference mode, so that a later call can keep the cells for its backward pass.
        with torch.inference_mode(False), torch.no_grad():
            known = _prepared[key] = _Prepared(description, list(map(_Snapshot, tensors)), make())
    return known.cells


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
