"""The derivatives that have no kernel. They differentiate the formula over chunks of queries."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fastattn.core.problem import Problem, Wanted
from fastattn.reference import chunked, densify, formula

# By name: the problem's differentiable tensors, "d_out" and "d_lse", or gradients of these.
Tensors = dict[str, Tensor]


def with_tangents(problem: Problem, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """The kernels' results, carrying the formula's derivatives in both modes."""
    slow_out, (_, log_sum) = chunked.attend(problem, problem.score_dtype)
    return (
        out + (slow_out - slow_out.detach()).to(out.dtype),
        lse + (log_sum - log_sum.detach()),
    )


def first(problem: Problem, upstream: Tensors, names: list[str]) -> Tensors:
    """What a backward pass gives for `names`, in operations that forward mode can follow."""
    return _gradients(partial(_loss, problem), problem, upstream, names)


def second(problem: Problem, upstream: Tensors, cotangents: Tensors, names: list[str]) -> Tensors:
    """The gradients for `names` of a backward pass, given the cotangents of its results."""

    def projection(rows: slice, fixed: Tensors, varied: Tensors) -> Tensor:
        tensors = fixed | varied
        inputs = {name: tensors[name] for name in cotangents}
        found = torch.func.grad(partial(_loss, problem, rows, tensors))(inputs)
        return torch.stack([(found[name] * cotangents[name]).sum() for name in found]).sum()

    return _gradients(projection, problem, upstream, names)


def _gradients(
    scalar: Callable[[slice, Tensors, Tensors], Tensor],
    problem: Problem,
    upstream: Tensors,
    names: list[str],
) -> Tensors:
    given = {name: getattr(problem, name) for name in Wanted._fields} | upstream
    tensors = {name: t.to(problem.score_dtype) for name, t in given.items() if t is not None}
    varied = {name: tensors[name] for name in names}
    totals: Tensors = {}
    with chunked.without_autocast(problem.q.device):
        for rows in chunked.chunks(problem):
            for name, part in torch.func.grad(partial(scalar, rows, tensors))(varied).items():
                totals[name] = totals[name] + part if name in totals else part
    return {name: total.to(given[name].dtype) for name, total in totals.items()}


def _loss(problem: Problem, rows: slice, fixed: Tensors, varied: Tensors) -> Tensor:
    """The scalar whose gradient is the share of these rows in a backward pass."""
    tensors = fixed | varied
    d_out, d_lse = tensors.pop("d_out"), tensors.pop("d_lse", None)
    dense = densify.to_dense(problem._replace(**tensors))  # type: ignore[arg-type]
    out, (_, log_sum) = formula.attend(dense, problem.score_dtype, rows)
    padded = partial(densify.pad, cu_seqlens=problem.cu_seqlens_q, longest=problem.max_q)
    loss = (out * padded(d_out)[:, :, rows]).sum()
    if d_lse is None:
        return loss
    return loss + (log_sum[..., None] * padded(d_lse[..., None])[:, :, rows]).sum()
