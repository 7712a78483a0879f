"""torch's operations on scalars, in terms of a program's instructions."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fastattn.core.mods.builder import Builder, Value

_KINDS = "bif"  # in the order of promotion
_LARGEST_EXPONENT = 8
_SYNONYMS = {
    "subtract": "sub",
    "multiply": "mul",
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    "floordiv": "floor_divide",
    "mod": "remainder",
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
    "min": "minimum",
    "max": "maximum",
    "expit": "sigmoid",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "not_equal": "ne",
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "invert": "bitwise_not",
    **dict.fromkeys(("type", "type_as", "float", "double", "half", "bfloat16"), "to"),
    **dict.fromkeys(
        ("long", "int", "short", "bool", "clone", "contiguous", "pos", "positive"), "to"
    ),
    "ones_like": "new_ones",
    "zeros_like": "new_zeros",
}
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16)


class CannotFuse(Exception):
    """Its text names the operation."""


class Fixed(NamedTuple):
    """An argument that is no value of the program, such as a dtype or None."""

    value: Any


_NONE = Fixed(None)


def kind_of(dtype: torch.dtype) -> str:
    return "f" if dtype.is_floating_point else "b" if dtype == torch.bool else "i"


def lower(
    build: Builder, name: str, dtype: torch.dtype, given: list[Any], keywords: dict[str, Any]
) -> Value:
    """One call of a function or method of torch, whose result has `dtype`."""
    operations = _Operations(build, kind_of(dtype))
    stem = name.strip("_")
    # As in __rsub__ and __iadd__.
    is_special = name.startswith(("__r", "__i")) or name == "rsub"
    if is_special and not operations.find(stem) and operations.find(stem[1:]):
        stem, given = stem[1:], given[::-1] if stem[0] == "r" else given
    function = operations.find(stem)
    if function is None:
        raise CannotFuse(stem)
    keywords = {key: x for key, x in keywords.items() if key not in ("device", "dtype")}
    try:
        inspect.signature(function).bind(*given, **keywords)
    except TypeError:
        raise CannotFuse(f"{stem} with these arguments") from None
    value = build.cast(function(*given, **keywords), kind_of(dtype))
    if dtype in _NARROW_INTEGERS:  # they wrap around
        lowest, span = (build.number(n, "i") for n in (torch.iinfo(dtype).min, 256**dtype.itemsize))
        value = build.add(operations.remainder(build.subtract(value, lowest), span), lowest)
    return value


class _Operations:
    """A public method for each operation, under torch's name. The caller casts its result."""

    def __init__(self, build: Builder, kind: str) -> None:
        self._build, self._emit = build, build.emit
        self._result_kind = kind
        self._kind = kind if kind != "b" else "i"  # in which arithmetic is done

    def find(self, name: str) -> Callable[..., Value] | None:
        name = _SYNONYMS.get(name, name)
        if name in ("exp", "log", "tanh", "sigmoid", "sqrt", "sin", "cos"):
            return lambda x: self._emit(name, self._as(x, "f"))
        return None if name == "find" else getattr(self, name, None)

    def to(self, x: Any, *_: Any, non_blocking: Any = None, copy: Any = None) -> Value:
        return x

    def new_ones(self, _: Any, size: Any = None) -> Value:
        return self._build.number(1, self._result_kind)

    def new_zeros(self, _: Any, size: Any = None) -> Value:
        return self._build.number(0, self._result_kind)

    def full_like(self, _: Any, fill_value: Any) -> Value:
        return self._as(fill_value)

    def new_full(self, _: Any, size: Any, fill_value: Any) -> Value:
        return self._as(fill_value)

    def new_tensor(self, _: Any, data: Any) -> Value:
        return self._as(data)

    def add(self, x: Any, other: Any) -> Value:
        return self._build.add(self._as(x), self._as(other))

    def sub(self, x: Any, other: Any) -> Value:
        return self._build.subtract(self._as(x), self._as(other))

    def mul(self, x: Any, other: Any) -> Value:
        return self._build.multiply(self._as(x), self._as(other))

    def div(self, x: Any, other: Any, *, rounding_mode: Fixed = _NONE) -> Value:
        if rounding_mode.value is None:
            return self._emit("divide", self._as(x), self._as(other))
        if rounding_mode.value == "floor":
            return self.floor_divide(x, other)
        return self._build.multiply(
            self.floor_divide(self.abs(x), self.abs(other)),
            self._build.multiply(self.sign(x), self.sign(other)),
        )

    def floor_divide(self, x: Any, other: Any) -> Value:
        if self._kind == "f":  # torch rounds it otherwise than the floor of the quotient
            raise CannotFuse("floor division or the remainder of floats")
        return self._emit("floor_divide", self._as(x), self._as(other))

    def remainder(self, x: Any, other: Any) -> Value:
        return self.sub(x, self.mul(self.floor_divide(x, other), other))

    def fmod(self, x: Any, other: Any) -> Value:
        return self.sub(x, self.mul(self.div(x, other, rounding_mode=Fixed("trunc")), other))

    def neg(self, x: Any) -> Value:
        return self._build.negate(self._as(x))

    def abs(self, x: Any) -> Value:
        return self._emit("abs", self._as(x))

    def sign(self, x: Any) -> Value:
        return self._build.sign(self._as(x))

    def square(self, x: Any) -> Value:
        return self.mul(x, x)

    def reciprocal(self, x: Any) -> Value:
        return self.div(Fixed(1), x)

    def rsqrt(self, x: Any) -> Value:
        return self.reciprocal(self._emit("sqrt", self._as(x)))

    def pow(self, x: Any, exponent: Any) -> Value:
        if isinstance(x, Fixed) and x.value > 0 and self._kind == "f":
            return self._emit("exp", self.mul(exponent, Fixed(math.log(x.value))))
        power = exponent.value if isinstance(exponent, Fixed) else math.inf
        if not 0 < abs(power) <= _LARGEST_EXPONENT or power * 2 % 1:
            raise CannotFuse("pow with such an exponent")
        factors = [self._as(x)] * int(abs(power))
        result = self._emit("sqrt", self._as(x)) if power % 1 else factors.pop()
        for factor in factors:
            result = self.mul(result, factor)
        return result if power > 0 else self.reciprocal(result)

    def exp2(self, x: Any) -> Value:
        return self.pow(Fixed(2), x)

    def log2(self, x: Any) -> Value:
        return self.div(self._emit("log", self._as(x)), Fixed(math.log(2)))

    def log1p(self, x: Any) -> Value:
        # The second term is what rounding took from 1 + x. Its derivative is 0.
        total = self.add(x, Fixed(1))
        lost = self.div(self.sub(x, self.sub(total, Fixed(1))), total)
        return self.add(self._emit("log", total), self.where(self.eq(lost, lost), lost, Fixed(0)))

    def floor(self, x: Any) -> Value:
        return self._emit("floor", x) if self._kind == "f" else x

    def ceil(self, x: Any) -> Value:
        return self.neg(self.floor(self.neg(x)))

    def minimum(self, x: Any, other: Any) -> Value:
        return self._extreme("minimum", self._as(x), self._as(other))

    def maximum(self, x: Any, other: Any) -> Value:
        return self._extreme("maximum", self._as(x), self._as(other))

    def clamp(self, x: Any, min: Any = _NONE, max: Any = _NONE) -> Value:
        if min != _NONE:
            is_float = self._kind == "f"
            x = self.where(self.lt(x, min), min, x) if is_float else self.maximum(x, min)
        if max != _NONE:
            is_float = self._kind == "f"
            x = self.where(self.gt(x, max), max, x) if is_float else self.minimum(x, max)
        return x

    def clamp_min(self, x: Any, min: Any) -> Value:
        return self.clamp(x, min)

    def clamp_max(self, x: Any, max: Any) -> Value:
        return self.clamp(x, max=max)

    def relu(self, x: Any, inplace: Any = None) -> Value:
        return self.where(self.le(x, Fixed(0)), Fixed(0), x)

    def where(self, condition: Any, input: Any, other: Any) -> Value:
        return self._emit("where", self._as(condition, "b"), self._as(input), self._as(other))

    def masked_fill(self, x: Any, mask: Any, value: Any) -> Value:
        return self.where(mask, value, x)

    def lt(self, x: Any, other: Any) -> Value:
        return self._compare("less", x, other)

    def le(self, x: Any, other: Any) -> Value:
        return self._compare("less_equal", x, other)

    def gt(self, x: Any, other: Any) -> Value:
        return self.lt(other, x)

    def ge(self, x: Any, other: Any) -> Value:
        return self.le(other, x)

    def eq(self, x: Any, other: Any) -> Value:
        return self._compare("equal", x, other)

    def ne(self, x: Any, other: Any) -> Value:
        return self.logical_not(self.eq(x, other))

    def logical_and(self, x: Any, other: Any) -> Value:
        return self._emit("and", self._as(x, "b"), self._as(other, "b"))

    def logical_or(self, x: Any, other: Any) -> Value:
        return self._emit("or", self._as(x, "b"), self._as(other, "b"))

    def logical_xor(self, x: Any, other: Any) -> Value:
        both = self.logical_and(x, other)
        return self.logical_and(self.logical_or(x, other), self.logical_not(both))

    def logical_not(self, x: Any) -> Value:
        return self._emit("not", self._as(x, "b"))

    def bitwise_and(self, x: Any, other: Any) -> Value:
        return self.logical_and(*self._flags(x, other))

    def bitwise_or(self, x: Any, other: Any) -> Value:
        return self.logical_or(*self._flags(x, other))

    def bitwise_xor(self, x: Any, other: Any) -> Value:
        return self.logical_xor(*self._flags(x, other))

    def bitwise_not(self, x: Any) -> Value:
        return self.logical_not(*self._flags(x))

    def _flags(self, *operands: Any) -> tuple[Any, ...]:
        if any(self._kind_of(x) != "b" for x in operands):
            raise CannotFuse("a bitwise operation on integers")
        return operands

    def _extreme(self, op: str, a: Value, b: Value) -> Value:
        if self._kind == "i":
            return self._emit(op, a, b)
        # As in torch, a NaN spreads, and a tie shares the gradient.
        tie = self.add(self.mul(a, Fixed(0.5)), self.mul(b, Fixed(0.5)))
        if_below, if_above = (a, b) if op == "minimum" else (b, a)
        return self.where(self.lt(a, b), if_below, self.where(self.gt(a, b), if_above, tie))

    def _compare(self, op: str, a: Any, b: Any) -> Value:
        kind = max("i", self._kind_of(a), self._kind_of(b), key=_KINDS.index)
        return self._build.compare(op, self._as(a, kind), self._as(b, kind))

    def _kind_of(self, x: Any) -> str:
        if not isinstance(x, Fixed):
            return self._build.type_of(x)
        if not isinstance(x.value, (int, float)):
            raise CannotFuse(f"an argument such as {x.value!r}")
        return {bool: "b", int: "i"}.get(type(x.value), "f")

    def _as(self, x: Any, kind: str | None = None) -> Value:
        if isinstance(x, Fixed):
            self._kind_of(x)
            return self._build.number(x.value, kind or self._kind)
        return self._build.cast(x, kind or self._kind)
