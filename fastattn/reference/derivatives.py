"""The derivatives that have no kernel, in linear memory: closed forms, summed over blocks.

They are plain tensor operations, so torch can differentiate them again and map them.
"""

from torch import Tensor

from fastattn.core.problem import Problem, Wanted
from fastattn.reference import blocks
from fastattn.reference.blocks import ScoreBlock, Tensors
from fastattn.reference.closed_forms import Forward


def tangents(problem: Problem, given: Tensors) -> tuple[Tensor, Tensor]:
    """The tangents of the output and the log-sum-exp, given those of some inputs, by name."""

    def compute(block: ScoreBlock) -> Tensors:
        forward = Forward(block).normalise()
        t = forward.tangents(given)
        return _present({"out": forward.output_tangent(t), "lse": t.lse})

    rows = problem.q.shape[:3]
    shapes = {"out": (*rows, problem.v.shape[3]), "lse": (*rows, 1)}
    found = blocks.sum_over(problem, shapes, compute)
    return found["out"].to(problem.q.dtype), found["lse"][..., 0]


def first(problem: Problem, upstream: Tensors, names: list[str]) -> Tensors:
    """The first-order gradients of `names`. `upstream` is as for `Forward.backward`."""
    given = _with_column_axis(upstream)

    def compute(block: ScoreBlock) -> Tensors:
        forward = Forward(block).normalise()
        return forward.gradients(forward.backward(given), names)

    return _like_sources(problem, upstream, names, compute)


def second(problem: Problem, upstream: Tensors, cotangents: Tensors, names: list[str]) -> Tensors:
    """The gradients for `names` of a backward pass, given the cotangents of its results.

    A backward pass is Jᵀ d_out, and second derivatives commute. So the gradient for "d_out" is the
    output's tangent along the cotangents, and those for the inputs are the backward pass's own.
    """
    given, inputs = _with_column_axis(upstream), [name for name in names if name in Wanted._fields]

    def compute(block: ScoreBlock) -> Tensors:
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


def _present(terms: dict[str, Tensor | None]) -> Tensors:
    return {name: term for name, term in terms.items() if term is not None}
