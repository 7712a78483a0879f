"""Prepares torch's `BlockMask` for the kernels, once for all the calls that share it."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastattn import _torch
from fastattn.core import checks, eager, indices
from fastattn.core.errors import ArgumentValueError
from fastattn.core.mods import (
    cells,
    evaluation,
    lowering,
    program,
    recipes,
    replay,
    reuse,
    tables,
    tracing,
)
from fastattn.core.mods.cells import BlockLists, Cells, MaskFunction
from fastattn.core.mods.evaluation import Evaluation, Points
from fastattn.core.mods.steps import Trace
from fastattn.core.problem import Problem, ceil_div, is_recipe

FIELDS = ("mask_cells", "mask_bits")
# How an operator takes a mask function: as the text of its program, or else of its recipe.
FUNCTION_SCHEMA = "str program, Tensor[] tensors, SymInt[] integers, float[] floats"
Shape = tuple[int, int, int, int]

_ONE_BLOCK = (2**30, 2**30)  # torch takes a mask with this `BLOCK_SIZE` for any lengths
_lists_of = operator.attrgetter(*BlockLists._fields)
_settings_of = operator.attrgetter("BLOCK_SIZE", "seq_lengths", "mask_mod")


def is_block_mask(value: Any) -> bool:
    # Importing the class would load torch's compiler.
    return not isinstance(value, Tensor) and hasattr(value, "kv_indices")


def added_to(p: Problem, name: str, mask: Any) -> Problem:
    """The problem under a `BlockMask`, which came as the argument `name`."""
    found = _checked_cells(p, name, mask, None) if _is_traced() else bind(name, p, mask, None)
    return p._replace(mask_cells=found[0], mask_bits=found[1])


def bind(name: str, p: Problem, mask: Any, _: Any) -> tuple[Tensor | None, Tensor | None]:
    """The values of `FIELDS` for an eager call. An unchanged mask is not checked again."""
    described = eager.extension.describe(_settings_of(mask)) if p.q.is_cpu else None
    if described is None:
        return _checked_cells(p, name, mask, None)
    key, tensors = (described[0], p.batch, p.q.shape[1], p.max_q, p.max_k), described[1]
    tensors += _lists_of(mask)
    return reuse.find(mask.kv_indices, key, tensors) or _checked_cells(
        p, name, mask, (key, tensors)
    )


def _checked_cells(p: Problem, name: str, mask: Any, known: Any) -> Any:
    shape = p.batch, p.heads, p.max_q, p.max_k
    block_size = checked_block_size(f"{name}.BLOCK_SIZE", mask.BLOCK_SIZE)
    lists = _checked_lists(name, mask, p.q, shape, block_size)
    if p.is_empty:
        return None, None
    traced, places = tracing.trace_with_places(mask.mask_mod, p.q.device)
    arguments = *lists, block_size, shape, *as_arguments(traced)
    if _is_traced():
        return _prepare_operator(*arguments)
    return _prepare(*arguments, known=None if places is None else known)


def as_arguments(traced: Trace) -> tuple[str, list[Tensor], list[int], list[float]]:
    """A traced mask function as the operator arguments of `FUNCTION_SCHEMA`."""
    tensors = [x.detach() if x.requires_grad else x for x in traced.tensors]
    return lowering.lower(traced).text, tensors, traced.integers, traced.floats


def checked_block_size(name: str, size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, (tuple, list)) else (size, size)
    height, width = [checks.integer(name, side, 1) for side in sides]
    return height, width


def function_of(
    text: str, device: torch.device, tensors: list[Tensor], integers: list[int], floats: list[float]
) -> MaskFunction:
    if is_recipe(text):
        traced = Trace(recipes.parse(text), tensors, integers, floats)

        def by_torch(points: Points, counted: Tensor | bool) -> Tensor:
            with _torch.with_transforms():
                visible, *faults = replay.run(traced, *points)
            met = [fault for fault in faults if evaluation.is_met(fault)]
            evaluation.refuse_faults("mask_mod", met, lambda: counted)
            return visible

        return by_torch
    read = tables.of(tensors, integers, floats, torch.float32, device)
    if read.constants is not None and device.type != "cpu":
        read = read._replace(constants=indices.to_device(read.constants, device))

    def by_program(points: Points, counted: Tensor | bool) -> Tensor:
        found = Evaluation(program.forward_part(text), read, points, torch.float32)
        found.refuse_faults("mask_mod", lambda: counted)
        return found.outputs["visible"]

    return by_program


def distinct_sizes(text: str, sizes: Sequence[int], otherwise: Sequence[int]) -> tuple[int, int]:
    """The batch and head counts: `sizes` if the function reads that index, else `otherwise`."""
    if is_recipe(text):
        read = [x for step in recipes.parse(text).steps for x in step.operands()]
        by_batch, by_head = (("value", number) in read for number in (0, 1))
    else:
        by_batch, by_head = (program.uses(program.parse(text), op) for op in ("batch", "head"))
    return sizes[0] if by_batch else otherwise[0], sizes[1] if by_head else otherwise[1]


def for_each_sample(op: Any, samples: int, axes: Any, arguments: Any) -> list[Any]:
    """Runs an operator once for each sample, as a vmap rule that cannot batch."""

    def sample(value: Any, axis: Any, index: int) -> Any:
        if isinstance(value, list) and isinstance(axis, list):
            return [sample(*pair, index) for pair in zip(value, axis, strict=True)]
        return value if axis is None else value.select(axis, index)

    return [op(*sample(list(arguments), list(axes), index)) for index in range(samples)]


def _is_traced() -> bool:
    return (
        torch.compiler.is_compiling()
        or _torch.dispatch_modes() > 0
        or _torch.are_transforms_active()
    )


def _checked_lists(
    name: str, mask: Any, q: Tensor, shape: Shape, block_size: tuple[int, int]
) -> BlockLists:
    lists = [getattr(mask, field) for field in BlockLists._fields]
    for place, field in enumerate(BlockLists._fields):
        if lists[place] is not None:
            checks.dense_tensor(f"{name}.{field}", lists[place], q)
            missing_axes = 3 + place % 2 - lists[place].dim()
            if missing_axes > 0:
                lists[place] = lists[place][(None,) * missing_axes]
    batch, heads, rows = lists[0].shape[:3]
    fits = (batch == 1 or batch == shape[0]) and (heads == 1 or heads == shape[1])
    has_lengths = block_size == _ONE_BLOCK or (
        mask.seq_lengths[0] == shape[2] and mask.seq_lengths[1] == shape[3]
    )
    if not (fits and has_lengths):
        raise ArgumentValueError(
            f"{name} was made for (batch, heads, queries, keys) = "
            f"{(batch, heads, *mask.seq_lengths)}, but the call has {shape}"
        )
    rows = ceil_div(shape[2], block_size[0])
    for field, tensor in zip(BlockLists._fields, lists, strict=True):
        if tensor is not None:
            sizes = (batch, heads, rows) if "num" in field else (batch, heads, rows, None)
            checks.shape(f"{name}.{field}", tensor, [sizes])
    return BlockLists(*lists)


def _prepare(*arguments: Any, known: Any = None) -> Cells:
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
    description = settings, text, list(integers), list(floats)
    key, tensors = known or (description, [*captured, *lists])
    return reuse.remembered(make, lists.kv_indices, key, tensors)


def _own_shape(kv_indices: Tensor, shape: Shape, text: str) -> Shape:
    """The shape of the cells, with batch and heads if the function tells those apart."""
    return *distinct_sizes(text, shape, kv_indices.shape), shape[2], shape[3]


def _mapped_prepare(info: Any, axes: Any, *arguments: Any) -> Any:
    """The vmap rule of `prepare_block_mask`. The samples share one list of bits."""
    all_cells, all_bits, first = [], [], 0
    for found, bits in for_each_sample(_prepare_operator, info.batch_size, axes, arguments):
        all_cells.append(torch.where(found >= 0, found + first, found))
        all_bits.append(bits)
        first += len(bits)
    return (torch.stack(all_cells), torch.cat(all_bits)), (0, None)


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
torch.library.register_vmap("fastattn::prepare_block_mask", _mapped_prepare, lib=_library)
_prepare_operator = torch.ops.fastattn.prepare_block_mask.default
