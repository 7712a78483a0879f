"""Builds a program, with no instruction twice and with `key - query` in a form of its own."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from fastattn.core.mods import program
from fastattn.core.mods.program import Instruction

Value = int  # the place of the instruction that gives it
# A derivative rule: from a value's gradient, the term that each of its operands gets.
Rule = Callable[[Value], Iterable[tuple[Value, Value]]]


class _Affine(NamedTuple):
    """query * by_query + key * by_key + rest, where `rest` is the same for a whole head."""

    by_query: int
    by_key: int
    rest: Value | None


class Builder:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.rules: dict[Value, Rule] = {}
        self._places: dict[Instruction, Value] = {}
        self._affine: dict[Value, _Affine] = {}
        self._affine[self.emit("query")] = _Affine(1, 0, None)
        self._affine[self.emit("key")] = _Affine(0, 1, None)

    def emit(self, op: str, *operands: Value, number: float = 0) -> Value:
        made = program.instruction(self.instructions, op, operands, number)
        # An output counts each time that it is written.
        if made not in self._places or not made.type:
            self._places[made] = len(self.instructions)
            self.instructions.append(made)
        return self._places[made]

    def with_rule(self, value: Value, rule: Rule) -> Value:
        """A copy of the value whose gradient follows `rule`."""
        made = self.instructions[value]
        self.rules[len(self.instructions)] = rule
        self.instructions.append(Instruction("copy", (value,), 0, made.type, made.varies))
        return len(self.instructions) - 1

    def finish(self) -> program.Program:
        """The finished program: what the outputs need, without the copies of `with_rule`."""
        originals: list[Value] = []
        merged = []
        for place, x in enumerate(self.instructions):
            merged.append(x._replace(operands=tuple(originals[n] for n in x.operands)))
            originals.append(merged[-1].operands[0] if x.op == "copy" else place)
        return program.needed_for(tuple(merged), program.OUTPUTS)

    def type_of(self, value: Value) -> str:
        return self.instructions[value].type

    def number(self, number: float, kind: str = "f") -> Value:
        if kind == "b":
            zero = self.number(0, "i")
            return self.emit("equal" if number else "less", zero, zero)
        if kind == "i":
            return self.emit("integer", number=int(number))
        return self.cast(self.emit("float", number=float(number)), kind)

    def cast(self, value: Value, kind: str) -> Value:
        own = self.type_of(value)
        if own == kind:
            return value
        if own == "b":
            return self.emit("where", value, self.number(1, kind), self.number(0, kind))
        if kind == "b":
            return self.emit("not", self.emit("equal", value, self.number(0, own)))
        made = self.instructions[value]
        if made.op == "as_double" and kind == "f":  # only a constant is read so
            return self.emit("float_constant", number=self.instructions[made.operands[0]].number)
        return self.emit({"f": "to_float", "d": "to_double", "i": "to_integer"}[kind], value)

    def multiply(self, a: Value, b: Value) -> Value:
        return self.emit("multiply", a, b)

    def subtract(self, a: Value, b: Value) -> Value:
        return self.add(a, b, -1)

    def negate(self, value: Value) -> Value:
        kind = self.type_of(value)
        if kind == "i":
            return self.subtract(self.number(0, kind), value)
        return self.multiply(value, self.number(-1, kind))  # which turns 0 into -0

    def add(self, a: Value, b: Value, sign: int = 1) -> Value:
        """a + sign * b, as a function of the distance where it is one. That costs a tile only one
        value for each diagonal."""
        op = "add" if sign > 0 else "subtract"
        form = self._combined(a, b, sign)
        if form is None:
            return self.emit(op, a, b)
        if form.by_key and form.by_key == -form.by_query:
            value = self.emit("distance")
            if form.by_key != 1:
                value = self.multiply(value, self.number(form.by_key, "i"))
            value = value if form.rest is None else self.emit("add", value, form.rest)
        else:
            value = self.emit(op, a, b)
        self._affine[value] = form
        return value

    def sign(self, value: Value) -> Value:
        kind = self.type_of(value)
        zero = self.number(0, kind)
        above = self.cast(self.emit("less", zero, value), kind)
        return self.emit("where", self.emit("less", value, zero), self.number(-1, kind), above)

    def compare(self, op: str, a: Value, b: Value) -> Value:
        first, second = self._affine.get(a), self._affine.get(b)
        if first and second and first.by_query - second.by_query == second.by_key - first.by_key:
            return self.emit(op, self.subtract(a, b), self.number(0, "i"))
        return self.emit(op, a, b)

    def _combined(self, a: Value, b: Value, sign: int) -> _Affine | None:
        first, second = self._form(a), self._form(b)
        if first is None or second is None:
            return None
        rest = first.rest
        if second.rest is not None:
            start = self.number(0, "i") if rest is None else rest
            rest = self.emit("add" if sign > 0 else "subtract", start, second.rest)
        by_query = first.by_query + sign * second.by_query
        return _Affine(by_query, first.by_key + sign * second.by_key, rest)

    def _form(self, value: Value) -> _Affine | None:
        made = self.instructions[value]
        if made.type == "i" and not made.varies:
            return _Affine(0, 0, value)
        return self._affine.get(value)
