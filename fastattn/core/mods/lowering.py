"""From a traced function to a program and its tables."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn import _torch
from fastattn.core.mods import gradients, operations, program
from fastattn.core.mods.builder import Builder, Value
from fastattn.core.mods.operations import CannotFuse
from fastattn.core.mods.program import BY_SCORE, Tables
from fastattn.core.mods.tracing import Form, Step, Trace

# The CPU kernels keep a tile for each instruction that varies by score.
MOST_INSTRUCTIONS, MOST_TILES = 1024, 128
_INDICES = ("batch", "head", "query", "key")


class Lowered(NamedTuple):
    text: str | None
    obstacle: str | None  # if there is no program: what cannot be fused


class _Part(NamedTuple):
    """A captured tensor with its first axes indexed."""

    form: Form
    axis: int
    address: Value


def lower(traced: Trace, is_mask: bool) -> Lowered:
    if traced.opaque is not None:
        return Lowered(None, "a gradient of its own, or a write to a tensor")
    counts = len(traced.integers), len(traced.floats)
    ranks = tuple([tensor.dim() for tensor in traced.tensors])
    steps = tuple([tuple(step) for step in traced.steps])
    return Lowered(*_constant_lowered(steps, traced.result, counts, ranks, is_mask))


def tables_of(
    tensors: list[Tensor], integers: list[int], floats: list[float], dtype: torch.dtype, device: Any
) -> Tables:
    """The constants stay on the CPU. Gradients of the floats flow back to the captured tensors."""
    constants = list(integers)
    parts: tuple[list[Tensor], list[Tensor]] = [], []  # the integers, and the floats
    for tensor in tensors:
        # The compiler of torch 2.11 cannot index a tuple with a bool.
        sizes, kind = tensor.shape, 1 if tensor.is_floating_point() else 0
        if not (tensor.requires_grad or torch.compiler.is_compiling()):
            tensor = tensor[tuple([slice(None if step else 1) for step in tensor.stride()])]
        constants.append(sum([part.numel() for part in parts[kind]]))
        step = tensor.numel()
        for size, stored in zip(sizes, tensor.shape, strict=True):
            step //= stored
            constants += [size, step if stored == size else 0]
        parts[kind].append(tensor.to(device).flatten())
    numbers = torch.tensor(constants, dtype=torch.int64, device="cpu")
    if floats:
        bits = torch.tensor(floats, dtype=torch.float64, device="cpu").view(torch.int64)
        numbers = torch.cat([bits, numbers])
    widest = max([_stored_size(part.dtype) for part in parts[0]], default=1)
    stored_dtype = {1: torch.uint8, 4: torch.int32, 8: torch.int64}[widest]
    return Tables(
        numbers if constants or floats else None,
        _joined(parts[1], dtype),
        _joined(parts[0], stored_dtype),
    )


def _stored_size(dtype: torch.dtype) -> int:
    if dtype in (torch.bool, torch.uint8):
        return 1
    return 4 if dtype in (torch.int8, torch.int16, torch.int32) else 8


def _joined(parts: list[Tensor], dtype: torch.dtype) -> Tensor | None:
    if len(parts) == 1:
        return parts[0].to(dtype).contiguous()
    return torch.cat([part.to(dtype) for part in parts]) if parts else None


@_torch.constant_when_compiled
def _constant_lowered(*description: Any) -> tuple[str | None, str | None]:
    return _lowered(*description)


@functools.lru_cache(256)
def _lowered(
    steps: tuple[Any, ...],
    result: Form,
    counts: tuple[int, int],
    ranks: tuple[int, ...],
    is_mask: bool,
) -> tuple[str | None, str | None]:
    lowering = _Lowering(counts, ranks, is_mask)
    try:
        for step in steps:
            lowering.take(Step(*step))
        made = lowering.finish(result)
    except CannotFuse as obstacle:
        return None, str(obstacle)
    if len(made) > MOST_INSTRUCTIONS or sum(x.varies == BY_SCORE for x in made) > MOST_TILES:
        return None, f"{len(steps)} operations, which are too many"
    return program.to_text(made), None


class _Lowering:
    def __init__(self, counts: tuple[int, int], ranks: tuple[int, ...], is_mask: bool) -> None:
        self.build, self.is_mask = Builder(), is_mask
        inputs = _INDICES if is_mask else ("score", *_INDICES)
        self.values: list[Value | _Part] = [self.build.emit(name) for name in inputs]
        # The constants are the floats, the integers, and for each tensor where it starts and the
        # size and stride of each axis, as `tables_of` lays them out.
        integers, self.first_integer = counts
        self.layouts = [self.first_integer + integers]
        for rank in ranks:
            self.layouts.append(self.layouts[-1] + 1 + 2 * rank)

    def take(self, step: Step) -> None:
        name = step.name.strip("_")
        if name == "getitem":
            table, index = step.arguments
            self.values.append(self._indexed(table, index[1:] if index[0] == "tuple" else (index,)))
        elif name == "unbind" and step.arguments[1:] in ((), (("fixed", 0),)) and not step.keywords:
            for row in range(len(step.results)):
                self.values.append(self._indexed(step.arguments[0], (("fixed", row),)))
        elif len(step.results) > 1 or step.results[0][0] > 0:
            raise CannotFuse(f"{name} on more than one number")
        else:
            dtype = self._checked(step.results[0][1])
            given = [self._operand(form, name) for form in step.arguments]
            keywords = {key: self._operand(form, name) for key, form in step.keywords}
            self.values.append(operations.lower(self.build, step.name, dtype, given, keywords))

    def finish(self, form: Form) -> program.Program:
        result = self._operand(form, "the result")
        if self.is_mask:
            self.build.emit("visible", result)
        else:
            result = self.build.cast(result, "f")
            self.build.emit("result", result)
            gradients.append_backward(self.build, result)
        outputs = ("visible", "result", "d_score", "add_gradient")
        return program.needed_for(tuple(self.build.instructions), outputs)

    def _operand(self, form: Form, user: str) -> Any:
        """A `Value`, or for what is no number an `operations.Fixed`."""
        match form:
            case "value", number if not isinstance(self.values[number], _Part):
                return self.values[number]
            case "tensor", _, 0, _:
                return self._indexed(form, ())
            case "int", place:
                return self._constant(self.first_integer + place)
            case "float", place:
                return self.build.emit("float_constant", number=place)
            case "fixed", itself:
                return operations.Fixed(itself)
            case ("tuple",):
                return operations.Fixed(())
        raise CannotFuse(f"{user} on more than one number")

    def _indexed(self, table: Form, indices: tuple[Form, ...]) -> Value | _Part:
        build = self.build
        part = self.values[table[1]] if table[0] == "value" else None
        if part is None:
            part = _Part(table, 0, self._constant(self.layouts[table[1]]))
        if not isinstance(part, _Part):
            raise CannotFuse("indexing of a value that it computed")
        (_, place, rank, dtype), axis, address = part
        for form in indices:
            if form[0] in ("slice", "tuple") or (form[0] == "fixed" and type(form[1]) is not int):
                raise CannotFuse("indexing with a slice")
            index = build.number(form[1], "i") if form[0] == "fixed" else self._operand(form, "[]")
            size, stride = (self._constant(self.layouts[place] + 2 * axis + n) for n in (1, 2))
            address, axis = build.emit("index", address, index, size, stride), axis + 1
        if axis < rank:
            return _Part(part.form, axis, address)
        kind = operations.kind_of(self._checked(dtype))
        return build.cast(
            build.emit("load_float" if kind == "f" else "load_integer", address), kind
        )

    def _constant(self, place: int) -> Value:
        return self.build.emit("integer_constant", number=place)

    def _checked(self, dtype: torch.dtype) -> torch.dtype:
        # Programs have one kind of float. In a mask, other rounding would change what is visible.
        is_rounded_otherwise = self.is_mask and dtype.is_floating_point and dtype != torch.float32
        if dtype.is_complex or is_rounded_otherwise:
            raise CannotFuse(f"arithmetic in {dtype}")
        return dtype
