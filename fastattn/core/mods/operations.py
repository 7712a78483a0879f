"""torch's operations on scalars, in terms of a program's instructions."""

import functools
import inspect
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from fastattn.core.mods.builder import Builder, Value
from fastattn.core.mods.evaluation import ROUNDINGS

_SYNONYMS = {
    "subtract": "sub",
    "multiply": "mul",
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    "rtruediv": "rdiv",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
    "min": "minimum",
    "max": "maximum",
    "expit": "sigmoid",
    "sgn": "sign",
    "fix": "trunc",
    "log_sigmoid": "logsigmoid",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "not_equal": "ne",
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    **dict.fromkeys(("type", "type_as", "float", "double", "half", "bfloat16"), "to"),
    **dict.fromkeys(("long", "int", "short", "char", "byte", "bool"), "to"),
    **dict.fromkeys(("clone", "contiguous", "pos", "positive"), "to"),
    "ones_like": "new_ones",
    "zeros_like": "new_zeros",
}
_PRIMITIVES = ("exp", "log", "tanh", "sigmoid", "sqrt", "sin", "cos", "erf")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
CONSTANTS = ("new_ones", "new_zeros", "new_full", "full_like", "new_tensor")
# One more rounding of an operand can change the result of these by a whole step.
DISCONTINUOUS = frozenset(["floor", "ceil", "trunc", "round", "sign"])
# These give torch's very bits: each at most rounds once, as IEEE 754 prescribes. The others may be
# off by a few eps. Even torch's square root is not the correctly rounded one.
CHOICES = frozenset(
    [
        *(*DISCONTINUOUS, *CONSTANTS, "to", "detach", "with_slope", "neg", "abs", "where"),
        *("masked_fill", "minimum", "maximum", "clamp", "clamp_min", "clamp_max", "relu"),
    ]
)
ARITHMETIC = frozenset(["add", "sub", "mul", "div", "rdiv", "square", "reciprocal"])
_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_ROUNDING_TO = {dtype: op for op, dtype in ROUNDINGS.items()}


class CannotFuse(Exception):
    """A function has no program. The message names the operation in the way."""


class Operand(NamedTuple):
    value: Value
    dtype: torch.dtype
    rank: int | None  # None for a Python number. It counts in torch's promotion of types


class Fixed(NamedTuple):
    """An argument that is no value of the program, such as a dtype or None."""

    value: Any


_NONE, _ZERO, _ONE, _HALF = Fixed(None), Fixed(0), Fixed(1), Fixed(0.5)


def canonical(name: str) -> tuple[str, bool]:
    """The name of the method of `Operations`, and whether the operands come the other way round."""
    stem = name.strip("_").removeprefix("special_")
    own, rest = (_SYNONYMS.get(x, x) for x in (stem, stem[1:]))
    # As in __rsub__ and __iadd__.
    is_special = name.startswith(("__r", "__i")) or name == "rsub"
    if is_special and not hasattr(Operations, own) and hasattr(Operations, rest):
        return rest, stem[0] == "r"
    return own, False


def is_known(name: str) -> bool:
    return name in _PRIMITIVES or hasattr(Operations, name)


def kind_of(dtype: torch.dtype, score_dtype: torch.dtype) -> str:
    """The type of a program's values that holds this dtype."""
    if dtype not in (*_FLOATS, *_INTEGERS, torch.bool):
        raise CannotFuse(f"arithmetic in {dtype}")
    if dtype.is_floating_point:
        return "d" if dtype.itemsize > score_dtype.itemsize else "f"
    return "b" if dtype == torch.bool else "i"


def lower(
    build: Builder,
    name: str,
    dtypes: tuple[torch.dtype, torch.dtype],
    given: list[Any],
    keywords: dict[str, Any],
) -> Value:
    """Emits one call of a torch function. `dtypes` are those of its result and of scores."""
    (stem, is_reversed), (dtype, score_dtype) = canonical(name), dtypes
    given = given[::-1] if is_reversed else given
    keywords = {key: x for key, x in keywords.items() if key not in ("device", "dtype", "inplace")}
    is_compared = stem in _COMPARISONS
    common = _promoted([*given, *keywords.values()]) if is_compared else dtype
    operations = Operations(build, common, score_dtype)
    function = getattr(operations, stem, None)
    if stem in _PRIMITIVES:
        function = functools.partial(operations._function, stem)
    if function is None:
        raise CannotFuse(stem)
    if operations._kind == "d" and not (is_compared or stem in CHOICES | ARITHMETIC):
        raise CannotFuse(f"{stem} in {dtype}")
    try:
        inspect.signature(function).bind(*given, **keywords)
    except TypeError:
        raise CannotFuse(f"{stem} with these arguments") from None
    value = build.cast(function(*given, **keywords), kind_of(dtype, score_dtype))
    is_narrow_enough = stem in CHOICES and dtype.is_floating_point
    return value if is_narrow_enough or stem == "to" else narrowed(build, value, *dtypes)


def narrowed(build: Builder, value: Value, dtype: torch.dtype, score_dtype: torch.dtype) -> Value:
    """The value rounded, or wrapped around, as it would be in `dtype`."""
    if dtype in _ROUNDING_TO:
        return value if dtype == score_dtype else build.emit(_ROUNDING_TO[dtype], value)
    if dtype not in _INTEGERS[2:]:
        return value
    lowest, bits = (build.number(n, "i") for n in (torch.iinfo(dtype).min, 256**dtype.itemsize - 1))
    return build.add(build.emit("bit_and", build.subtract(value, lowest), bits), lowest)


def _promoted(operands: list[Any]) -> torch.dtype:
    def sample(x: Any) -> Any:
        if isinstance(x, Fixed):
            return x.value
        if x.rank is None:
            return 0.0 if x.dtype.is_floating_point else 0
        return torch.empty((1,) * x.rank, dtype=x.dtype, device="meta")

    return torch.result_type(*map(sample, operands))


@functools.cache
def _share_at_a_bound(is_tensor: bool) -> float:
    """The share of its gradient that `clamp` gives a value on a bound. Releases differ."""

    def measure() -> float:
        x = torch.zeros((), requires_grad=True, device="cpu")
        node: Any = x.clamp(min=x.detach() if is_tensor else 0).grad_fn
        found = node(torch.ones_like(x))
        return float((found[0] if isinstance(found, tuple) else found).detach())

    with ThreadPoolExecutor(1) as pool:  # whose thread is under no tracer, transform or mode
        return pool.submit(measure).result()


class Operations:
    """A public method for each operation, under torch's name, which works in `dtype`.

    An argument is an `Operand`, a `Fixed`, or a `Value` that is in that dtype already.
    """

    def __init__(self, build: Builder, dtype: torch.dtype, score_dtype: torch.dtype) -> None:
        self._build, self._emit = build, build.emit
        self._dtype, self._score_dtype = dtype, score_dtype
        self._kind = kind_of(dtype, score_dtype).replace("b", "i")  # in which arithmetic is done

    def to(self, x: Any, *_: Any, non_blocking: Any = None, copy: Any = None) -> Value:
        return self._flag(x) if self._dtype == torch.bool else self._as(x)

    def detach(self, x: Any) -> Value:
        self._emit("own_gradient")
        return self._build.with_rule(x.value, lambda _: ())

    def with_slope(self, x: Any, source: Any, slope: Any) -> Value:
        build, factor = self._build, self._as(slope)

        def rule(gradient: Value) -> list[tuple[Value, Value]]:
            share = build.cast(build.multiply(gradient, factor), build.type_of(source.value))
            return [(x.value, gradient), (source.value, share)]

        return build.with_rule(x.value, rule)

    def new_ones(self, _: Any, size: Any = None) -> Value:
        return self.to(_ONE)

    def new_zeros(self, _: Any, size: Any = None) -> Value:
        return self.to(_ZERO)

    def full_like(self, _: Any, fill_value: Any) -> Value:
        return self._build.with_rule(self._as(fill_value), lambda _: ())

    def new_full(self, x: Any, size: Any, fill_value: Any) -> Value:
        return self.full_like(x, fill_value)

    def new_tensor(self, x: Any, data: Any) -> Value:
        return self.full_like(x, data)

    # Arithmetic

    def add(self, x: Any, other: Any) -> Value:
        return self._build.add(self._as(x), self._as(other))

    def sub(self, x: Any, other: Any) -> Value:
        return self._build.subtract(self._as(x), self._as(other))

    def mul(self, x: Any, other: Any) -> Value:
        return self._build.multiply(self._factor(x), self._factor(other))

    def div(self, x: Any, other: Any, *, rounding_mode: Fixed = _NONE) -> Value:
        if rounding_mode.value is None:
            return self._emit("divide", self._as(x), self._factor(other))
        floored = self.floor_divide(x, other)
        if rounding_mode.value == "floor":
            return floored
        is_below = self._emit("not", self.eq(self.lt(x, _ZERO), self.lt(other, _ZERO)))
        return self.add(floored, self.logical_and(is_below, self.remainder(x, other)))

    def rdiv(self, x: Any, other: Any) -> Value:
        """`other / x`, which torch takes through the reciprocal."""
        return self.mul(self._narrowed(self.reciprocal(x)), other)

    def floor_divide(self, x: Any, other: Any) -> Value:
        if self._kind != "i":  # torch rounds it otherwise than the floor of the quotient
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
        return self.div(_ONE, x)

    def floor(self, x: Any) -> Value:
        return self._as(x) if self._kind == "i" else self._emit("floor", self._as(x))

    def ceil(self, x: Any) -> Value:
        return self.neg(self.floor(self.neg(x)))

    def trunc(self, x: Any) -> Value:
        return self.where(self.lt(x, _ZERO), self.ceil(x), self.floor(x))

    def round(self, x: Any) -> Value:
        if self._kind == "i":
            return self._as(x)
        size = self.abs(x)
        low = self.floor(size)
        rest, half = self.sub(size, low), self.mul(low, _HALF)
        is_odd_tie = self.logical_and(self.eq(rest, _HALF), self.ne(self.floor(half), half))
        rounded = self.add(low, self.logical_or(self.gt(rest, _HALF), is_odd_tie))
        signed = self.where(self.lt(x, _ZERO), self.neg(rounded), rounded)
        return self.where(self.eq(x, _ZERO), self.floor(x), signed)

    # Powers and other functions

    def pow(self, x: Any, exponent: Any) -> Value:
        base = self._as(x)
        if not isinstance(exponent, Fixed) or isinstance(x, Fixed):
            return self._emit("power", base, self._as(exponent))
        power = exponent.value
        if power == 0 or (power < 0 and self._kind == "i"):
            return self._emit("power", base, self._as(exponent))
        value = self._by_products(base, power)
        if self._kind == "i":
            return value
        slope = self.mul(self._by_products(base, power - 1), exponent)
        return self._build.with_rule(value, lambda gradient: [(base, self.mul(gradient, slope))])

    def _by_products(self, x: Value, power: float) -> Value:
        """x ** power by multiplications and a square root, for a multiple of 0.5."""
        if power < 0:
            return self.reciprocal(self._by_products(x, -power))
        factors = [self._function("sqrt", x)] if power % 1 else []
        factors += [x] * int(power)
        return functools.reduce(self.mul, factors) if factors else self._as(_ONE)

    def rsqrt(self, x: Any) -> Value:
        return self.pow(self._as(x), Fixed(-0.5))

    def exp2(self, x: Any) -> Value:
        return self.pow(Fixed(2), x)

    def expm1(self, x: Any) -> Value:
        is_small = self.lt(self.abs(x), _ONE)
        t = self._function("tanh", self.mul(self.where(is_small, x, _ZERO), _HALF))
        small = self.div(self.add(t, t), self.sub(_ONE, t))
        return self.where(is_small, small, self.sub(self._function("exp", x), _ONE))

    def log2(self, x: Any) -> Value:
        return self.div(self._function("log", x), Fixed(math.log(2)))

    def log10(self, x: Any) -> Value:
        return self.div(self._function("log", x), Fixed(math.log(10)))

    def log1p(self, x: Any) -> Value:
        x = self._as(x)
        total = self.add(x, _ONE)
        lost = self.div(self.sub(x, self.sub(total, _ONE)), total)  # what rounding took from 1 + x
        value = self.add(self._function("log", total), self.where(self.eq(lost, lost), lost, _ZERO))
        return self._build.with_rule(value, lambda gradient: [(x, self.div(gradient, total))])

    def tan(self, x: Any) -> Value:
        return self.div(self._function("sin", x), self._function("cos", x))

    def gelu(self, x: Any, *, approximate: Fixed = _NONE) -> Value:
        if approximate.value == "tanh":  # (1 + tanh(u)) / 2 is the sigmoid of 2u
            cubic = self.mul(x, self.add(self.mul(self.square(x), Fixed(0.044715)), _ONE))
            twice = self.mul(cubic, Fixed(math.sqrt(8 / math.pi)))
            return self.mul(x, self._function("sigmoid", twice))
        error = self._function("erf", self.mul(x, Fixed(math.sqrt(0.5))))
        return self.mul(self.mul(x, _HALF), self.add(error, _ONE))

    def silu(self, x: Any) -> Value:
        return self.mul(x, self._function("sigmoid", x))

    def softplus(self, x: Any, beta: Any = _ONE, threshold: Any = Fixed(20)) -> Value:  # noqa: B008
        scaled = self.mul(x, beta)
        is_linear = self.gt(scaled, threshold)
        curve = self._softplus(self.where(is_linear, _ZERO, scaled))
        return self.where(is_linear, x, self.div(curve, beta))

    def logsigmoid(self, x: Any) -> Value:
        return self.neg(self._softplus(self.neg(x)))

    def _softplus(self, x: Value) -> Value:
        is_above = self.gt(x, _ZERO)
        tail = self.log1p(self._function("exp", self.where(is_above, self.neg(x), x)))
        return self.add(self.where(is_above, x, _ZERO), tail)

    def elu(self, x: Any, alpha: Any = _ONE) -> Value:
        is_above = self.gt(x, _ZERO)
        return self.where(is_above, x, self.mul(self.expm1(self.where(is_above, _ZERO, x)), alpha))

    def leaky_relu(self, x: Any, negative_slope: Any = Fixed(0.01)) -> Value:  # noqa: B008
        return self.where(self.gt(x, _ZERO), x, self.mul(x, negative_slope))

    def _function(self, name: str, x: Any) -> Value:
        return self._emit(name, self._as(x))

    # Choices

    def minimum(self, x: Any, other: Any) -> Value:
        return self._extreme("minimum", x, other, 0.5)

    def maximum(self, x: Any, other: Any) -> Value:
        return self._extreme("maximum", x, other, 0.5)

    def clamp(self, x: Any, min: Any = _NONE, max: Any = _NONE) -> Value:
        bounds = [pair for pair in (("maximum", min), ("minimum", max)) if pair[1] != _NONE]
        is_tensor = any(isinstance(y, Operand) and y.rank is not None for _, y in bounds)
        share, clamped = 1 if self._kind == "i" else _share_at_a_bound(is_tensor), x
        for op, bound in bounds:
            clamped = self._extreme(op, clamped, bound, share)
        if share == 0.5 and len(bounds) == 2:  # a value that is on both keeps its whole gradient
            return self.where(self.logical_and(self.eq(x, min), self.eq(x, max)), x, clamped)
        return clamped

    def clamp_min(self, x: Any, min: Any) -> Value:
        return self.clamp(x, min)

    def clamp_max(self, x: Any, max: Any) -> Value:
        return self.clamp(x, max=max)

    def _extreme(self, op: str, x: Any, other: Any, share: float) -> Value:
        """The minimum or maximum. NaN spreads, and a tie gives x `share` of the gradient."""
        a, b = self._as(x), self._as(other)
        if self._kind == "i":
            return self._emit(op, a, b)
        low, high = (a, b) if op == "minimum" else (b, a)
        if share == 0.5:
            tie = self.add(self.mul(a, _HALF), self.mul(b, _HALF))
            return self.where(self.lt(low, high), a, self.where(self.lt(high, low), b, tie))
        is_other = self.lt(high, low) if share else self.le(high, low)
        return self.where(self.logical_or(is_other, self.ne(b, b)), b, a)

    def relu(self, x: Any) -> Value:
        return self.where(self.le(x, _ZERO), _ZERO, x)

    def where(self, condition: Any, input: Any, other: Any) -> Value:
        return self._emit("where", self._flag(condition), self._as(input), self._as(other))

    def masked_fill(self, x: Any, mask: Any, value: Any) -> Value:
        return self.where(mask, value, x)

    # Comparisons, flags and bits

    def lt(self, x: Any, other: Any) -> Value:
        return self._build.compare("less", self._as(x), self._as(other))

    def le(self, x: Any, other: Any) -> Value:
        return self._build.compare("less_equal", self._as(x), self._as(other))

    def gt(self, x: Any, other: Any) -> Value:
        return self.lt(other, x)

    def ge(self, x: Any, other: Any) -> Value:
        return self.le(other, x)

    def eq(self, x: Any, other: Any) -> Value:
        return self._build.compare("equal", self._as(x), self._as(other))

    def ne(self, x: Any, other: Any) -> Value:
        return self.logical_not(self.eq(x, other))

    def logical_and(self, x: Any, other: Any) -> Value:
        return self._emit("and", self._flag(x), self._flag(other))

    def logical_or(self, x: Any, other: Any) -> Value:
        return self._emit("or", self._flag(x), self._flag(other))

    def logical_xor(self, x: Any, other: Any) -> Value:
        both = self.logical_and(x, other)
        return self.logical_and(self.logical_or(x, other), self.logical_not(both))

    def logical_not(self, x: Any) -> Value:
        return self._emit("not", self._flag(x))

    def bitwise_and(self, x: Any, other: Any) -> Value:
        return self._on_bits(self.logical_and, "bit_and", x, other)

    def bitwise_or(self, x: Any, other: Any) -> Value:
        return self._on_bits(self.logical_or, "bit_or", x, other)

    def bitwise_xor(self, x: Any, other: Any) -> Value:
        return self._on_bits(self.logical_xor, "bit_xor", x, other)

    def bitwise_not(self, x: Any) -> Value:
        return self.logical_not(x) if self._dtype == torch.bool else self.sub(Fixed(-1), x)

    def bitwise_left_shift(self, x: Any, other: Any) -> Value:
        return self._emit("shift_left", self._as(x), self._as(other))

    def bitwise_right_shift(self, x: Any, other: Any) -> Value:
        return self._emit("shift_right", self._as(x), self._as(other))

    def _on_bits(self, on_flags: Callable[..., Value], op: str, x: Any, other: Any) -> Value:
        if self._dtype == torch.bool:
            return on_flags(x, other)
        return self._emit(op, self._as(x), self._as(other))

    # Conversions

    def _flag(self, x: Any) -> Value:
        if isinstance(x, Fixed):
            return self._build.number(_number(x), "b")
        return self._build.cast(x.value if isinstance(x, Operand) else x, "b")

    def _factor(self, x: Any) -> Value:
        """An operand of a product, where torch does not round a Python number to 16 bits."""
        if self._dtype in _FLOATS[2:] and isinstance(x, Operand) and x.rank is None:
            return Operations(self._build, torch.float32, self._score_dtype)._as(x)
        return self._as(x)

    def _as(self, x: Any) -> Value:
        build = self._build
        if isinstance(x, Fixed):
            return build.number(_number(x), self._kind)
        if not isinstance(x, Operand):
            return build.cast(x, self._kind)
        if self._dtype == torch.bool:
            return build.cast(self._flag(x), "i")
        value = build.cast(x.value, self._kind)
        is_alike = x.dtype.is_floating_point == self._dtype.is_floating_point
        if x.dtype == torch.bool or (is_alike and _holds(self._dtype, x.dtype)):
            return value
        if x.dtype.is_floating_point and self._dtype in (torch.int32, torch.int16, torch.int8):
            # As the processor converts a float that does not fit.
            lowest = build.number(-(2**31), "i")
            fits = build.emit("equal", value, build.emit("to_int32", value))
            value = build.emit("where", fits, value, lowest)
        return self._narrowed(value)

    def _narrowed(self, value: Value) -> Value:
        return narrowed(self._build, value, self._dtype, self._score_dtype)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return wide == narrow or (wide.itemsize > narrow.itemsize and wide != torch.uint8)


def _number(x: Fixed) -> float:
    if not isinstance(x.value, (int, float)):
        raise CannotFuse(f"an argument such as {x.value!r}")
    return x.value
