"""Runs a program in tensor operations: for the formula, and to fill a block mask's cells."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn.core import eager
from fastattn.core.buffers import unexpanded
from fastattn.core.mods import tables as table_layout
from fastattn.core.mods.program import Program, Tables

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "less_equal": torch.le,
    "equal": torch.eq,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "not": torch.bitwise_not,
    **{f"bit_{name}": getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "power": torch.pow,
    "to_integer": Tensor.long,
    "to_double": Tensor.double,
}
ROUNDINGS = {
    "to_fp32": torch.float32,
    "to_bf16": torch.bfloat16,
    "to_fp16": torch.float16,
    "to_int32": torch.int32,
}


class Points(NamedTuple):
    """The indices of some scores. They broadcast against each other."""

    batch: Tensor
    head: Tensor
    query: Tensor
    key: Tensor


class Evaluation:
    """Runs a program on construction, and holds its outputs. `dtype` is that of its floats.

    The `inputs` are the values of "score", "d_result" and "offset", which is 0 if it is not given.
    """

    def __init__(
        self, program: Program, tables: Tables, points: Points, dtype: torch.dtype, **inputs: Tensor
    ) -> None:
        self._tables, self._dtype, self._device = tables, dtype, points.key.device
        self._inputs = inputs | points._asdict()
        self.faults: list[Tensor] = []
        self.outputs: dict[str, Tensor] = {}
        self.gradient_terms: list[tuple[Tensor, Tensor]] = []  # addresses, and what to add there
        last_uses = {operand: place for place, x in enumerate(program) for operand in x.operands}
        values: dict[int, Any] = {}
        for place, x in enumerate(program):
            number = program[x.operands[4]].number if len(x.operands) > 4 else x.number
            values[place] = self._run(x.op, number, *(values[n] for n in x.operands))
            for operand in set(x.operands):
                if last_uses[operand] == place:
                    del values[operand]

    def refuse_faults(self, name: str, counted: Callable[[], Tensor | bool]) -> None:
        refuse_faults(name, self.faults, counted)

    def _run(self, op: str, number: float, *operands: Tensor) -> Tensor | None:
        tables: Any = self._tables
        parts: Any = (op, *operands)
        match parts:
            case (name,) if name in self._inputs:
                return self._inputs[name]
            case ("distance",):
                return self._inputs["key"] - self._inputs["query"]
            case ("integer" | "float" | "offset",):
                dtype = self._dtype if op == "float" else torch.int64
                return torch.full((), number, dtype=dtype, device=self._device)
            case ("integer_constant",):
                return tables.constants[number]
            case ("float_constant",):
                return tables.constants.view(torch.float64)[number].to(self._dtype)
            case "to_float", x:
                return x.to(self._dtype)
            case "as_double", x:
                return x.view(torch.float64)
            case name, x if name in ROUNDINGS:
                return x.to(ROUNDINGS[name]).to(x.dtype)
            case "floor_divide", x, divisor:
                return x // torch.where(self._noted(divisor == 0), 1, divisor)
            case "index", start, index, size, stride:
                index = torch.where(index < 0, index + size, index)
                return (
                    start
                    + index.masked_fill(self._noted((index < 0) | (index >= size)), 0) * stride
                )
            case "load_float", address:
                return _load(tables.floats, address).to(self._dtype)
            case "load_integer", address:
                return _load(tables.integers, address).long()
            case "load_double", address, of_bits:
                rounded, bits = _load(tables.floats, address), _load(tables.integers, of_bits)
                return table_layout.with_bits(rounded, bits)
            case "dot", a, a_stride, b, b_stride, _:
                rows = _rows(a, a_stride, number), _rows(b, b_stride, number)
                loaded = [_load(tables.floats, x).to(self._dtype) for x in rows]
                return torch.einsum("bhijd,bhijd->bhij", *loaded)
            case "add_gradient", address, term:
                self.gradient_terms.append((address.clamp(0, len(tables.floats) - 1), term))
            case "add_dot_gradient", a, a_stride, b, b_stride, _, term:
                own, other = _rows(a, a_stride, number), _rows(b, b_stride, number)
                kept = "".join(x for x, size in zip("bhij", own.shape, strict=False) if size > 1)
                row = _load(tables.floats, other).to(self._dtype)
                sums = torch.einsum(f"bhij,bhijd->{kept}d", term, row).reshape(own.shape)
                self._run("add_gradient", 0, own, sums)
            case "result" | "visible" | "d_score", x:
                self.outputs[op] = x
            case _:
                return (_FUNCTIONS.get(op) or getattr(torch, op))(*operands)
        return None

    def _noted(self, fault: Tensor) -> Tensor:
        if is_met(fault):
            self.faults.append(fault)
        return fault


def is_met(fault: Tensor) -> bool:
    """Whether any score has this fault. On another device, looking would wait for it."""
    if not fault.is_cpu or eager.is_traced():
        return False
    return bool(unexpanded(fault).any())


def refuse_faults(name: str, faults: list[Tensor], counted: Callable[[], Tensor | bool]) -> None:
    """Raises if an index was out of range, or a divisor 0, for a score that counts."""
    if any((fault & counted()).any() for fault in faults):
        raise IndexError(f"{name} indexes a tensor out of range, or divides an integer by 0")


def _rows(address: Tensor, stride: Tensor, length: float) -> Tensor:
    """The addresses of a row for each score, as (B,H,L,S,length) or what broadcasts to it."""
    found = address[..., None] + stride[..., None] * torch.arange(length, device=address.device)
    return found[(None,) * (5 - found.dim())]


def _load(table: Tensor, address: Tensor) -> Tensor:
    found = table.index_select(0, address.clamp(0, len(table) - 1).flatten())
    return found.view(address.shape)
