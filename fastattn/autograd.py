"""Connects the back ends to autograd."""

from typing import Any

import torch
from torch import Tensor

from fastattn import dispatch
from fastattn.problem import Problem, Result, Wanted

_DIFFERENTIABLE = len(Wanted._fields)
_TENSORS = Problem._fields.index("batch")


def run(problem: Problem, backend: str | None, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    """The output and, if asked for, the log-sum-exp."""
    if torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in problem[:_DIFFERENTIABLE]
    ):
        return Attention.apply(backend, with_lse, *problem)
    out, stats, _ = dispatch.forward(problem, backend, with_lse)
    return out, stats.sum(0) if with_lse and stats is not None else None


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: str | None, with_lse: bool, *fields: Any
    ) -> tuple[Tensor, Tensor | None]:
        result = dispatch.forward(Problem(*fields), backend, with_stats=True)
        assert result.stats is not None
        ctx.save_for_backward(*fields[:_TENSORS], *result)
        ctx.backend, ctx.scalars = backend, fields[_TENSORS:]
        return result.out, result.stats.sum(0) if with_lse else None

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        problem, result = Problem(*saved[:_TENSORS], *ctx.scalars), Result(*saved[_TENSORS:])
        wanted = Wanted(*ctx.needs_input_grad[2 : 2 + _DIFFERENTIABLE])
        gradients = dispatch.backward(problem, ctx.backend, result, d_out, d_lse, wanted)
        return None, None, *gradients, *[None] * (len(problem) - _DIFFERENTIABLE)
