"""Appends a score program's derivative to it, in reverse mode, so that no kernel has to."""

import functools
from collections.abc import Iterator
from typing import Any

from fastattn.core.mods.builder import Builder, Value


def append_backward(build: Builder, result: Value) -> None:
    """Adds the outputs "d_score" and "add_gradient"."""
    score, d_result, zero = build.emit("score"), build.emit("d_result"), build.number(0)
    forward = build.instructions[: result + 1]
    trained: set[Value] = set()
    for place, made in enumerate(forward):
        if made.op in ("score", "load_float") or (
            made.type == "f" and trained.intersection(made.operands)
        ):
            trained.add(place)

    def output(gradient: Value) -> Value:
        # A hidden score has a gradient of 0, which an infinite slope there must not turn into NaN.
        if gradient == d_result:
            return gradient
        return build.emit("where", build.emit("equal", d_result, zero), zero, gradient)

    terms: dict[Value, list[Value]] = {result: [d_result]}
    d_score = zero
    for place in sorted(trained, reverse=True):
        if place not in terms:
            continue
        gradient, made = functools.reduce(build.add, terms[place]), forward[place]
        if place == score:
            d_score = output(gradient)
        elif made.op == "load_float":
            build.emit("add_gradient", made.operands[0], output(gradient))
        for operand, term in _terms(build, place, gradient):
            terms.setdefault(operand, []).append(term)
    build.emit("d_score", d_score)


def _terms(build: Builder, value: Value, gradient: Value) -> Iterator[tuple[Value, Value]]:
    """Each operand with its share of the gradient. Those that nobody needs are dropped later."""
    made = build.instructions[value]
    parts: Any = (made.op, *made.operands)
    zero, one = build.number(0), build.number(1)
    match parts:
        case "add", a, b:
            yield from ((a, gradient), (b, gradient))
        case "subtract", a, b:
            yield from ((a, gradient), (b, build.negate(gradient)))
        case "multiply", a, b:
            yield from ((a, build.multiply(gradient, b)), (b, build.multiply(gradient, a)))
        case "divide", a, b:
            quotient = build.emit("divide", gradient, b)
            yield from ((a, quotient), (b, build.negate(build.multiply(quotient, value))))
        case "where", flag, a, b:
            yield a, build.emit("where", flag, gradient, zero)
            yield b, build.emit("where", flag, zero, gradient)
        case "abs", a:
            yield a, build.multiply(gradient, build.sign(a))
        case "exp", a:
            yield a, build.multiply(gradient, value)
        case "log", a:
            yield a, build.emit("divide", gradient, a)
        case "tanh", a:
            yield a, build.multiply(gradient, build.subtract(one, build.multiply(value, value)))
        case "sigmoid", a:
            yield a, build.multiply(gradient, build.multiply(value, build.subtract(one, value)))
        case "sqrt", a:
            yield a, build.emit("divide", gradient, build.add(value, value))
        case "sin", a:
            yield a, build.multiply(gradient, build.emit("cos", a))
        case "cos", a:
            yield a, build.negate(build.multiply(gradient, build.emit("sin", a)))
