"""Lays a function's captured tensors and numbers out as a program's `Tables`.

The constants are the floats, the integers, and then for each tensor: where it starts, how much
further its bits lie in the integers if it is held as doubles, whether it may be trained, and each
axis's size and stride.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastattn import _torch
from fastattn.core import eager
from fastattn.core.buffers import unexpanded
from fastattn.core.mods.program import Tables
from fastattn.core.mods.steps import Recipe, TensorType, Trace

START, SHIFT, FIRST_AXIS = 0, 1, 3  # within a tensor's constants


def layouts(first: int, kinds: Sequence[TensorType]) -> list[int]:
    """Where the constants of each tensor begin, if those of the first begin at `first`."""
    places = [first]
    for rank, dtype in kinds:
        places.append(places[-1] + FIRST_AXIS + 2 * (rank + dtype.is_complex))
    return places


def of(
    tensors: list[Tensor], integers: list[int], floats: list[float], dtype: torch.dtype, device: Any
) -> Tables:
    """Builds the tables: the constants on the CPU, and the floats differentiably."""
    layout, float_table, integer_table = joined(tensors, dtype, device)
    numbers = torch.tensor([*integers, *layout], dtype=torch.int64, device="cpu")
    if floats:
        bits = torch.tensor(floats, dtype=torch.float64, device="cpu").view(torch.int64)
        numbers = torch.cat([bits, numbers])
    return Tables(numbers if integers or floats or layout else None, float_table, integer_table)


def joined(
    tensors: list[Tensor], dtype: torch.dtype, device: Any
) -> tuple[list[int], Tensor | None, Tensor | None]:
    """Joins the tensors end to end. Gives their layout, the floats and the integers."""
    layout: list[int] = []
    floats: list[Tensor] = []
    integers: list[Tensor] = []
    for tensor in tensors:
        tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        flat, strides = _flattened(tensor.to(device))
        ends = [sum([part.shape[0] for part in parts]) for parts in (floats, integers)]
        is_float = tensor.is_floating_point()
        layout += [ends[0], ends[1] - ends[0]] if is_float else [ends[1], 0]
        may_hide_it = eager.is_traced() or _torch.is_dual_level_open()
        layout.append(1 if tensor.requires_grad or may_hide_it else 0)
        for size, stride in zip(tensor.shape, strides, strict=True):
            layout += [size, stride]
        (floats if is_float else integers).append(flat)
        if tensor.dtype == torch.float64 != dtype:
            integers.append(flat.detach().view(torch.int64))
    return layout, _end_to_end(floats, dtype), _end_to_end(integers, _widest(integers))


def to_trace(recipe: Recipe, tables: Tables) -> Trace:
    """The inverse of `of`, for a function that has no program."""
    constants = torch.zeros(0, dtype=torch.int64) if tables.constants is None else tables.constants
    floats, numbers = constants.view(torch.float64).tolist(), constants.tolist()
    first = recipe.float_count + recipe.integer_count
    places, tensors = layouts(first, recipe.tensors), []
    for (_, dtype), begin, end in zip(recipe.tensors, places, places[1:], strict=False):
        start, shift, is_trained, *axes = numbers[begin:end]
        sizes, strides, real = axes[::2], axes[1::2], dtype.to_real()
        span = _span(sizes, strides)
        table: Any = tables.floats if real.is_floating_point else tables.integers
        flat = table[start : start + span]
        if real == torch.float64 != flat.dtype:
            assert tables.integers is not None
            flat = with_bits(flat, tables.integers[start + shift : start + shift + span])
        tensor = (flat if is_trained else flat.detach()).to(real).as_strided(sizes, strides)
        tensors.append(torch.complex(*tensor.unbind(-1)) if dtype.is_complex else tensor)
    return Trace(recipe, tensors, numbers[recipe.float_count : first], floats[: recipe.float_count])


def with_bits(rounded: Tensor, bits: Tensor) -> Tensor:
    """The doubles of these bits. Their gradient goes to `rounded`."""
    zeros = (rounded.detach() - rounded).nan_to_num(0.0)
    return bits.long().view(torch.float64) - zeros


def _flattened(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """The tensor flattened with no element twice, and the strides at which it is then read."""
    # A gradient has an element for every index, and an exported program takes any strides.
    is_trained = tensor.requires_grad and torch.is_grad_enabled()
    if not (is_trained or tensor.is_contiguous() or eager.is_exporting()):
        span = _span(tensor.shape, tensor.stride())
        distinct = unexpanded(tensor)
        if span <= distinct.numel() and not eager.is_traced():
            return tensor.as_strided((span,), (1,)), list(tensor.stride())
    else:
        distinct = tensor
    strides, step = [], 1
    for size, stored in reversed(list(zip(tensor.shape, distinct.shape, strict=True))):
        strides.append(step if stored == size else 0)
        step *= stored
    return distinct.flatten().contiguous(), strides[::-1]


def _span(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from the first to the last, gaps included."""
    if 0 in sizes:
        return 0
    return 1 + sum([(size - 1) * stride for size, stride in zip(sizes, strides, strict=True)])


def _widest(parts: list[Tensor]) -> torch.dtype:
    dtypes = [part.dtype for part in parts if part.dtype not in (torch.bool, torch.uint8)]
    if any([x not in (torch.int8, torch.int16, torch.int32) for x in dtypes]):  # noqa: C419
        return torch.int64
    return torch.int32 if dtypes else torch.uint8


def _end_to_end(parts: list[Tensor], dtype: torch.dtype) -> Tensor | None:
    if len(parts) == 1:
        return parts[0].to(dtype)
    return torch.cat([part.to(dtype) for part in parts]) if parts else None
