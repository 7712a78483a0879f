"""Appends a score program's derivative to it, in reverse mode, so that no kernel has to."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from fastattn.core.mods.builder import Builder, Value


def append_backward(build: Builder, result: Value) -> None:
    """Adds the outputs "d_score", "add_gradient" and "add_dot_gradient"."""
    score, d_result, zero = build.emit("score"), build.emit("d_result"), build.number(0)

    def output(gradient: Value) -> Value:
        # A hidden score has a gradient of 0, which an infinite slope there must not turn into NaN.
        gradient = build.cast(gradient, "f")
        if gradient == d_result:
            return gradient
        return build.emit("where", build.emit("equal", d_result, zero), zero, gradient)

    terms: dict[Value, list[Value]] = {result: [d_result]}
    d_score = zero
    for place in range(result, -1, -1):
        if place not in terms:
            continue
        gradient, made = functools.reduce(build.add, terms[place]), build.instructions[place]
        if place == score:
            d_score = output(gradient)
        elif made.op in ("load_float", "load_double"):
            build.emit("add_gradient", made.operands[0], output(gradient))
        elif made.op == "dot":
            first, second, length = made.operands[:2], made.operands[2:4], made.operands[4]
            for own, other in ((first, second), (second, first)):
                build.emit("add_dot_gradient", *own, *other, length, output(gradient))
        rule = build.rules.get(place) or functools.partial(_terms, build, place)
        for operand, term in rule(gradient):
            terms.setdefault(operand, []).append(term)
    build.emit("d_score", d_score)


def _terms(build: Builder, value: Value, gradient: Value) -> Iterator[tuple[Value, Value]]:
    """Each operand with its term of the gradient. Those that nobody needs are dropped later."""
    made = build.instructions[value]
    parts: Any = (made.op, *made.operands)
    emit, multiply = build.emit, build.multiply
    zero, one = build.number(0, made.type), build.number(1, made.type)
    match parts:
        case "add", a, b:
            yield from ((a, gradient), (b, gradient))
        case "subtract", a, b:
            yield from ((a, gradient), (b, build.negate(gradient)))
        case "multiply", a, b:
            yield from ((a, multiply(gradient, b)), (b, multiply(gradient, a)))
        case "divide", a, b:
            yield a, emit("divide", gradient, b)
            yield b, multiply(build.negate(gradient), emit("divide", value, b))
        case "where", flag, a, b:
            yield a, emit("where", flag, gradient, zero)
            yield b, emit("where", flag, zero, gradient)
        case "power", a, b:
            slope = multiply(b, emit("power", a, build.subtract(b, one)))
            yield a, emit("where", emit("equal", b, zero), zero, multiply(gradient, slope))
            is_flat = emit("and", emit("equal", a, zero), emit("less_equal", zero, b))
            slope = emit("where", is_flat, zero, multiply(value, emit("log", a)))
            yield b, multiply(gradient, slope)
        case "to_float" | "to_double" | "to_fp32" | "to_bf16" | "to_fp16", a:
            if build.type_of(a) != "i":
                yield a, build.cast(gradient, build.type_of(a))
        case "abs", a:
            yield a, multiply(gradient, build.sign(a))
        case "exp", a:
            yield a, multiply(gradient, value)
        case "log", a:
            yield a, emit("divide", gradient, a)
        case "tanh", a:
            yield a, multiply(gradient, build.subtract(one, multiply(value, value)))
        case "sigmoid", a:
            yield a, multiply(gradient, multiply(value, build.subtract(one, value)))
        case "sqrt", a:
            yield a, emit("divide", gradient, build.add(value, value))
        case "sin", a:
            yield a, multiply(gradient, emit("cos", a))
        case "cos", a:
            yield a, build.negate(multiply(gradient, emit("sin", a)))
        case "erf", a:
            bell = emit("exp", build.negate(multiply(a, a)))
            yield a, multiply(gradient, multiply(bell, build.number(2 / math.sqrt(math.pi))))
