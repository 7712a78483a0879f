"""Calls that return their probabilities. On the CPU a kernel writes them, in one pass.

Under a tracer or transform, and on other devices, the formula serves.
"""

from typing import Any

import torch
from torch import Tensor

from fastattn import _torch
from fastattn.autograd import dtensor, function
from fastattn.backends import cpu, events
from fastattn.core import eager, indices
from fastattn.core.plans import BoundCall
from fastattn.core.problem import (
    DIFFERENTIABLE,
    FIELDS,
    TENSORS,
    Problem,
    joined,
    scalars_of,
    tensors_of,
)
from fastattn.reference import chunked, densify, derivatives, formula


def call(problem: Problem, with_output: bool, averaged: bool) -> BoundCall:
    """As `function.call`, for a dense problem. The result is the output or None, and the weights.

    `averaged` takes their mean over the heads, as (B,1,L,S).
    """
    dtensor.refuse_context_parallel()
    run: Any = _on_cpu
    if not _has_kernel(problem):
        run = _by_formula
    elif function.needs_gradient(problem):
        run = _with_gradients
    if indices.are_present(problem):
        return BoundCall(
            problem, lambda p: run(indices.with_checked_values(p), with_output, averaged)
        )
    return BoundCall(problem, lambda p: run(p, with_output, averaged))


def _has_kernel(problem: Problem) -> bool:
    return (
        not torch.compiler.is_compiling()
        and problem.q.is_cpu
        and problem.backend in (None, "cpu")
        and eager.is_plain_eager(tensors_of(problem))
        and not (problem.is_empty or cpu.unavailable())
    )


def _on_cpu(problem: Problem, with_output: bool, averaged: bool) -> tuple[Any, Tensor]:
    if not eager.is_observed():
        return cpu.weights(problem, with_output, averaged)
    qkv = problem.q, problem.k, problem.v
    with _torch.record_function("fastattn::cpu_weights", list(qkv)):
        result, seconds = events.timed(lambda: cpu.weights(problem, with_output, averaged), qkv[0])
    why = "the weights were asked for"
    events.publish("cpu", cpu.instruction_set(), "forward", qkv, seconds, 0.0, why)
    return result


def _by_formula(problem: Problem, with_output: bool, averaged: bool) -> tuple[Any, Tensor]:
    # Here nobody may have checked the lengths, and a bad one must not pass for a good one.
    p = densify.to_dense(problem)
    if function.needs_gradient(p):
        formula.refuse_own_gradient(p, "attention_weights, under a tracer or off the CPU,")
    with chunked.without_autocast(p.q.device):
        if p.is_empty:
            # The formula would still work out every query's distance to every key.
            weights = formula.grouped_product(p.q, p.k.mT)
        else:
            weights = formula.softmax(p, formula.scores(p, p.score_dtype)).weights
            weights = formula.drop(p, weights).to(p.q.dtype)
    out = _applied(p, weights) if with_output else None
    return out, weights.mean(1, keepdim=True) if averaged else weights


def _with_gradients(problem: Problem, with_output: bool, averaged: bool) -> tuple[Any, Tensor]:
    # Written out in torch, this would save no mask, so callers may change theirs before backward.
    copies: dict[str, Any] = {
        name: tensor.clone()
        for name, tensor in zip(TENSORS, tensors_of(problem), strict=True)
        if tensor is not None and FIELDS[name].kind != "operand" and not tensor.requires_grad
    }
    problem = problem._replace(**copies)
    inputs = [None if name == "v" else getattr(problem, name) for name in DIFFERENTIABLE]
    weights = _Weights.apply((problem._replace(v=problem.k), averaged), *inputs)
    if not with_output:
        return None, weights
    # Where it can be, the output is made from the weights. Attribution needs their gradient.
    return function.run(problem) if averaged else _applied(problem, weights), weights


def _applied(problem: Problem, weights: Tensor) -> Tensor:
    return formula.grouped_product(weights, formula.without_padded_keys(problem, problem.v))


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Problem, bool], *_: Tensor | None) -> Tensor:
        """Runs the kernel. The differentiable tensors come again, for autograd to see."""
        problem, ctx.averaged = call
        ctx.save_for_backward(*tensors_of(problem))
        ctx.scalars = scalars_of(problem)
        return _on_cpu(problem, False, ctx.averaged)[1]

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor) -> tuple[Any, ...]:
        problem = joined(ctx.scalars, ctx.saved_tensors)
        needs = zip(DIFFERENTIABLE, ctx.needs_input_grad[1:], strict=True)
        upstream = {"d_weights": d_weights / problem.heads if ctx.averaged else d_weights}
        found = derivatives.first(problem, upstream, [name for name, need in needs if need])
        return None, *map(found.get, DIFFERENTIABLE)
