"""The formula over small blocks of a problem: any device, in linear memory, and not fast."""

import math

import torch
from torch import Tensor

from fastattn.core import buffers
from fastattn.core.problem import Gradients, KernelDescription, Problem, Result, Wanted
from fastattn.reference import blocks, formula
from fastattn.reference.closed_forms import Forward


def unavailable() -> str | None:
    return None


def unsupported(problem: Problem) -> str | None:
    return None


def describe(problem: Problem) -> KernelDescription:
    return KernelDescription(
        "formula", 0.0, f"tensor operations over {blocks.count(problem)} blocks"
    )


@torch.no_grad()
def forward(problem: Problem, with_stats: bool) -> Result:
    def compute(block: blocks.ScoreBlock) -> blocks.Tensors:
        forward = Forward(block)
        logits = formula.with_sink_column(block.problem, forward.logits())
        row_max, weights = logits.amax(-1), torch.softmax(logits, -1)
        is_empty = row_max == -math.inf
        log_sum = torch.where(is_empty, 0, -weights.amax(-1).log())
        out = torch.where(is_empty[..., None], 0, forward.normalise(weights).output())
        return {"out": out, "stats": torch.stack([row_max, log_sum], -1)}

    out = buffers.new_output(problem)
    found = blocks.sum_over(problem, {"out": out.shape, "stats": (*out.shape[:3], 2)}, compute)
    return Result(out.copy_(found["out"]), found["stats"].movedim(-1, 0).contiguous())


@torch.no_grad()
def backward(
    problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None, wanted: Wanted
) -> Gradients:
    """The backward pass. `result` may be merged over more keys than `problem` has."""
    assert result.stats is not None
    stats = result.stats.movedim(0, -1)
    names = [name for name in Wanted._fields if getattr(wanted, name)]

    def compute(block: blocks.ScoreBlock) -> blocks.Tensors:
        forward = Forward(block, names)
        row_max, log_sum = block.take("stats", stats).split(1, -1)
        row_max = torch.where(row_max == -math.inf, 0, row_max)
        logits = formula.with_sink_column(block.problem, forward.logits())
        forward.normalise((logits - row_max).sub_(log_sum).exp_())
        delta = block.take("d_out", d_out) * block.take("out", result.out)
        delta = formula.without_padded_rows(block.problem, delta.sum(-1, keepdim=True))
        if d_lse is not None:
            delta = delta - block.take("d_lse", d_lse[..., None])
        return forward.gradients(forward.backward({"d_out": d_out}, delta), names)

    shapes = {name: getattr(problem, name).shape for name in names}
    totals = blocks.sum_over(problem, shapes, compute)
    found = {name: _laid_out(problem, name, total) for name, total in totals.items()}
    return Gradients(*(found.get(name) for name in Gradients._fields))


def _laid_out(problem: Problem, name: str, gradient: Tensor) -> Tensor:
    source = getattr(problem, name)
    if name in ("q", "k", "v"):
        return buffers.new_like(problem, source).copy_(gradient)
    return gradient.to(source.dtype).contiguous()
