"""Runs a program in tensor operations: for the formula, and to fill a block mask's cells."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn.core import eager
from fastattn.core.mods.program import Program, Tables

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "less_equal": torch.le,
    "equal": torch.eq,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "not": torch.bitwise_not,
    "to_integer": Tensor.long,
}


class Points(NamedTuple):
    """The indices of some scores. They broadcast against each other."""

    batch: Tensor
    head: Tensor
    query: Tensor
    key: Tensor


class Evaluation:
    """Holds a program's outputs. `dtype` is that of its floats."""

    def __init__(
        self, program: Program, tables: Tables, points: Points, dtype: torch.dtype, **inputs: Tensor
    ) -> None:
        self._tables, self._dtype, self._device = tables, dtype, points.key.device
        self._inputs = inputs | points._asdict()
        # On another device, looking for a fault would wait for it.
        self._finds_faults = self._device.type == "cpu" and not eager.is_traced()
        self._faults: list[Tensor] = []
        self.outputs: dict[str, Tensor] = {}
        self.gradient_terms: list[tuple[Tensor, Tensor]] = []  # addresses, and what to add there
        last_uses = {operand: place for place, x in enumerate(program) for operand in x.operands}
        values: dict[int, Any] = {}
        for place, x in enumerate(program):
            values[place] = self._run(x.op, x.number, *(values[n] for n in x.operands))
            for operand in set(x.operands):
                if last_uses[operand] == place:
                    del values[operand]

    def refuse_faults(self, name: str, counted: Callable[[], Tensor | bool]) -> None:
        """Raises if an index was out of range, or a divisor 0, for a score that counts."""
        if any((fault & counted()).any() for fault in self._faults):
            raise IndexError(f"{name} indexes a tensor out of range, or divides an integer by 0")

    def _run(self, op: str, number: float, *operands: Tensor) -> Tensor | None:
        tables: Any = self._tables
        parts: Any = (op, *operands)
        match parts:
            case (name,) if name in self._inputs:
                return self._inputs[name]
            case ("distance",):
                return self._inputs["key"] - self._inputs["query"]
            case ("integer" | "float",):
                dtype = self._dtype if op == "float" else torch.int64
                return torch.full((), number, dtype=dtype, device=self._device)
            case ("integer_constant",):
                return tables.constants[number]
            case ("float_constant",):
                return tables.constants.view(torch.float64)[number].to(self._dtype)
            case "to_float", x:
                return x.to(self._dtype)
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
            case "add_gradient", address, term:
                self.gradient_terms.append((address.clamp(0, len(tables.floats) - 1), term))
            case "result" | "visible" | "d_score", x:
                self.outputs[op] = x
            case _:
                return (_FUNCTIONS.get(op) or getattr(torch, op))(*operands)
        return None

    def _noted(self, fault: Tensor) -> Tensor:
        if self._finds_faults and fault.any():
            self._faults.append(fault)
        return fault


def _load(table: Tensor, address: Tensor) -> Tensor:
    found = table.index_select(0, address.clamp(0, len(table) - 1).flatten())
    return found.view(address.shape)
