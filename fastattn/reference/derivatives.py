"""The derivatives that have no kernel, in linear memory: closed forms, summed over blocks.

They are plain tensor operations, so torch can differentiate them again and map them.
"""

import torch
from torch import Tensor

from fastattn.core.problem import Problem, Wanted
from fastattn.reference import blocks, formula
from fastattn.reference.blocks import Block, Tensors
from fastattn.reference.closed_forms import Forward


def attend(problem: Problem) -> tuple[Tensor, Tensor]:
    """The output and the stats, both in the scores' dtype."""

    def compute(block: Block) -> Tensors:
        forward = Forward(block)
        weights, row_max, log_sum = formula.softmax(block.problem, forward.logits())
        out = forward.normalise(weights).output()
        return {"out": out, "stats": torch.stack([row_max, log_sum], -1)}

    rows = problem.q.shape[:3]
    found = blocks.sum_over(problem, {"out": _out_shape(problem), "stats": (*rows, 2)}, compute)
    return found["out"], found["stats"].movedim(-1, 0)


def with_tangents(problem: Problem, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """The kernels' results, carrying the formula's derivatives in both modes."""
    slow_out, (_, log_sum) = attend(problem)
    return (
        out + (slow_out - slow_out.detach()).to(out.dtype),
        lse + (log_sum - log_sum.detach()),
    )


def tangents(problem: Problem, given: Tensors) -> tuple[Tensor, Tensor]:
    """The tangents of the output and the log-sum-exp, given those of some inputs, by name."""

    def compute(block: Block) -> Tensors:
        forward = Forward(block).normalise()
        t = forward.tangents(given)
        return _present({"out": forward.output_tangent(t), "lse": t.lse})

    shapes = {"out": _out_shape(problem), "lse": (*problem.q.shape[:3], 1)}
    found = blocks.sum_over(problem, shapes, compute)
    return found["out"].to(problem.q.dtype), found["lse"][..., 0]


def first(problem: Problem, upstream: Tensors, names: list[str]) -> Tensors:
    """What a backward pass gives for `names`. `upstream` holds "d_out", and maybe "d_lse"."""
    given = _with_column_axis(upstream)

    def compute(block: Block) -> Tensors:
        forward = Forward(block).normalise()
        return forward.gradients(forward.backward(given), names)

    return _like_sources(problem, upstream, names, compute)


def second(problem: Problem, upstream: Tensors, cotangents: Tensors, names: list[str]) -> Tensors:
    """The gradients for `names` of a backward pass, given the cotangents of its results.

    A backward pass is Jᵀ d_out, and second derivatives commute. So the gradient for "d_out" is the
    output's tangent along the cotangents, and those for the inputs are the backward pass's own.
    """
    given, inputs = _with_column_axis(upstream), [name for name in names if name in Wanted._fields]

    def compute(block: Block) -> Tensors:
        forward = Forward(block).normalise()
        t = forward.tangents(cotangents)
        found = forward.gradient_tangents(forward.backward(given), t, inputs) if inputs else {}
        t_out = forward.output_tangent(t) if "d_out" in names else None
        return found | _present({"d_out": t_out, "d_lse": t.lse})

    return _like_sources(problem, upstream, names, compute)


def _like_sources(
    problem: Problem, upstream: Tensors, names: list[str], compute: blocks.Compute
) -> Tensors:
    """The sums of `compute`, each with the shape and dtype of the tensor that it is named after."""
    sources = {
        name: upstream[name] if name in upstream else getattr(problem, name) for name in names
    }
    shapes = {name: tuple(source.shape) for name, source in _with_column_axis(sources).items()}
    found = blocks.sum_over(problem, shapes, compute)
    if "d_lse" in found:
        found["d_lse"] = found["d_lse"][..., 0]
    return {name: found[name].to(source.dtype) for name, source in sources.items()}


def _with_column_axis(tensors: Tensors) -> Tensors:
    return tensors | {"d_lse": tensors["d_lse"][..., None]} if "d_lse" in tensors else tensors


def _out_shape(problem: Problem) -> tuple[int, ...]:
    return *problem.q.shape[:3], problem.v.shape[3]


def _present(terms: dict[str, Tensor | None]) -> Tensors:
    return {name: term for name, term in terms.items() if term is not None}
