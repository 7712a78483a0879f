"""The formula over chunks of queries: any device, in bounded memory, and not fast."""

import math
from typing import Any

import torch
from torch import Tensor

from fastattn.core import buffers
from fastattn.core.problem import Description, Gradients, Problem, Result, Wanted
from fastattn.reference import densify, formula
from fastattn.reference.chunked import attend, chunks, without_autocast


def unavailable() -> str | None:
    return None


def unsupported(problem: Problem) -> str | None:
    return None


def describe(problem: Problem) -> Description:
    return Description(
        "formula", 0.0, f"tensor operations over {len(chunks(problem))} chunks of queries"
    )


def forward(problem: Problem, with_stats: bool) -> Result:
    with torch.no_grad():
        out, stats = attend(problem, problem.score_dtype)
    return Result(buffers.new_output(problem).copy_(out), stats.contiguous())


def backward(
    problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None, wanted: Wanted
) -> Gradients:
    assert result.stats is not None
    p, dtype = problem, problem.score_dtype
    d_out = densify.pad(d_out.to(dtype), p.cu_seqlens_q, p.max_q)
    delta = (d_out * densify.pad(result.out, p.cu_seqlens_q, p.max_q)).sum(-1, keepdim=True)
    if p.q_lengths is not None:
        i = torch.arange(p.max_q, device=delta.device)[:, None]
        delta = torch.where(i < p.q_lengths[:, None, None, None], delta, 0)
    if d_lse is not None:
        delta = delta - densify.pad(d_lse[..., None], p.cu_seqlens_q, p.max_q)
    stats = densify.pad_stats(p, result.stats)
    row_max, log_sum = stats[..., None]
    row_max = torch.where(row_max == -math.inf, 0, row_max)

    names = [name for name in Wanted._fields[:5] if getattr(wanted, name)]
    inputs = {name: getattr(p, name).to(dtype) for name in names}

    def surrogate(inputs: dict[str, Any], rows: slice) -> Tensor:
        # With the stats held fixed, this has the gradient that attention has.
        dense = densify.to_dense(p._replace(**inputs))
        logits = formula.scores(dense, dtype, rows)
        weights = torch.exp(logits - row_max[:, :, rows] - log_sum[:, :, rows])
        out = formula.weigh_values(dense, weights, rows)
        return (out * d_out[:, :, rows]).sum() - (weights * delta[:, :, rows]).sum()

    totals = {name: torch.zeros_like(tensor) for name, tensor in inputs.items()}
    with without_autocast(p.q.device):
        for rows in chunks(p) if inputs else ():
            for name, part in torch.func.grad(surrogate)(inputs, rows).items():
                totals[name] += part
    found = {name: _laid_out(p, name, total) for name, total in totals.items()}
    if wanted.sinks and p.sinks is not None:
        found["sinks"] = buffers.sink_gradient(stats, p.sinks, delta[..., 0])
    return Gradients(*(found.get(name) for name in Gradients._fields))


def _laid_out(problem: Problem, name: str, gradient: Tensor) -> Tensor:
    source = getattr(problem, name)
    if name in ("q", "k", "v"):
        return buffers.new_like(problem, source).copy_(gradient)
    return gradient.to(source.dtype).contiguous()
