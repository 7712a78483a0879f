"""Decides how a validated problem runs. There are three ways.

- An ordinary eager call that needs no gradient goes straight to its back end.
- One that needs gradients goes through `FusedAttention`.
- Under a tracer, mode or transform, and for tensor subclasses, the call is an operator.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, is_grad_enabled

from fastattn.autograd import dtensor, operators, rules
from fastattn.backends import choice, cpu
from fastattn.core import checks, eager, indices
from fastattn.core.plans import BoundCall
from fastattn.core.problem import (
    Problem,
    Result,
    Wanted,
    differentiable_of,
    joined,
    scalars_of,
    tensors_of,
)

# Gives the output, or the output and the log-sum-exp.
Runner = Callable[[Problem], Any]


def run(problem: Problem, with_lse: bool = False) -> Any:
    """Runs a problem from `build_problem`. Gives the output, and the log-sum-exp if asked."""
    return runner(problem, with_lse)(problem)


def call(problem: Problem, with_lse: bool = False) -> BoundCall:
    """Binds a problem from `from_options` to the runner for all calls of its signature."""
    run = runner(problem, checks.flag("return_lse", with_lse))
    return BoundCall(
        problem, partial(_after_checking, run) if indices.are_present(problem) else run
    )


def runner(problem: Problem, with_lse: bool) -> Runner:
    """Picks among the three ways, for every call that has this problem's signature."""
    dtensor.refuse_context_parallel()
    if torch.compiler.is_compiling() or not eager.is_plain_eager(tensors_of(problem)):
        return partial(_through_operator, with_lse)
    if needs_gradient(problem):
        return partial(_through_autograd, with_lse)
    is_for_cpu = problem.q.is_cpu and problem.backend in (None, "cpu")
    if is_for_cpu and not (
        with_lse or problem.is_empty or eager.is_observed() or cpu.unavailable()
    ):
        return output_on_cpu
    return partial(_compute, with_lse)


def needs_gradient(problem: Problem) -> bool:
    tensors = [getattr(problem, name) for name in Wanted._fields]
    return is_grad_enabled() and any([t is not None and t.requires_grad for t in tensors])  # noqa: C419


def _after_checking(run: Runner, problem: Problem) -> Any:
    return run(indices.with_checked_values(problem))


def _through_operator(with_lse: bool, problem: Problem) -> Any:
    if any([eager.is_dtensor(field) for field in problem if isinstance(field, Tensor)]):  # noqa: C419
        return dtensor.run(problem, partial(run, with_lse=with_lse))
    out, lse, _ = operators.forward(*problem)
    return (out, lse) if with_lse else out


def output_on_cpu(problem: Problem) -> Tensor:
    return cpu.forward(problem, False).out


def _compute(with_lse: bool, problem: Problem) -> Any:
    out, stats, _ = choice.forward(problem, with_lse)
    return (out, stats.sum(0)) if with_lse and stats is not None else out


def _through_autograd(with_lse: bool, problem: Problem) -> Any:
    return _apply_attention((problem, with_lse), *differentiable_of(problem))


class FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Problem, bool], *_: Tensor | None) -> Any:
        """Runs the kernel. The differentiable tensors come again, for autograd to see."""
        problem, with_lse = call
        out, stats, tiles = choice.forward(problem, True)
        assert stats is not None
        # A mask that a model keeps may date from inference mode, and autograd cannot save that.
        ctx.save_for_backward(
            *[t if t is None or not t.is_inference() else t.clone() for t in tensors_of(problem)],
            out,
            stats,
        )
        ctx.others = scalars_of(problem), tiles
        if not with_lse:
            return out
        ctx.set_materialize_grads(False)
        return out, stats.sum(0)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> tuple[Any, ...]:
        saved, (scalars, tiles), wanted = ctx.saved_tensors, ctx.others, ctx.needs_input_grad[1:]
        problem, out, stats = joined(scalars, saved), saved[-2], saved[-1]
        if d_out is None:
            d_out = torch.zeros_like(out)
        if is_grad_enabled() or not eager.is_plain_eager((*saved, d_out, d_lse)):
            upstream = operators.Upstream(out, stats, d_out, d_lse, list(wanted))
            return None, *rules.traceable_gradients(problem, upstream)
        result = Result(out, stats, tiles)
        return None, *choice.backward(problem, result, d_out, d_lse, Wanted._make(wanted))


# `Function.apply` itself only looks for transforms, which ordinary tensors have ruled out.
_apply_attention = cast(Any, super(torch.autograd.Function, FusedAttention)).apply
