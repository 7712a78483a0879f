"""The formula over chunks of queries: any device, in bounded memory, and not fast."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from fastattn import formula, layouts
from fastattn.backends import buffers
from fastattn.backends.interface import Plan
from fastattn.problem import Gradients, Problem, Result, Wanted

SCORES_PER_CHUNK = 2**22


def unavailable() -> str | None:
    return None


def unsupported(problem: Problem) -> str | None:
    return None


def plan(problem: Problem) -> Plan:
    return Plan("formula", 0.0, f"tensor operations over {len(chunks(problem))} chunks of queries")


def chunks(problem: Problem) -> list[slice]:
    scores_per_row = max(1, problem.batch * problem.heads * problem.max_k)
    rows = max(1, SCORES_PER_CHUNK // scores_per_row)
    return [slice(start, start + rows) for start in range(0, max(problem.max_q, 1), rows)]


def attend(problem: Problem, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The output and stats of a problem in any layout, computed in `dtype`. Differentiable."""
    dense = layouts.to_dense(problem)
    with without_autocast(problem.q.device):
        outs, stats = zip(*(formula.attend(dense, dtype, r) for r in chunks(dense)), strict=True)
    out = layouts.pack(torch.cat(outs, 2), problem.cu_seqlens_q, problem.q.shape[2])
    return out, layouts.pack_stats(problem, torch.cat(stats, 3))


def forward(problem: Problem, with_stats: bool) -> Result:
    with torch.no_grad():
        out, stats = attend(problem, problem.score_dtype)
    return Result(buffers.new_output(problem).copy_(out), stats.contiguous())


def backward(
    problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None, wanted: Wanted
) -> Gradients:
    assert result.stats is not None
    p, dtype = problem, problem.score_dtype
    d_out = layouts.pad(d_out.to(dtype), p.cu_seqlens_q, p.max_q)
    delta = (d_out * layouts.pad(result.out, p.cu_seqlens_q, p.max_q)).sum(-1, keepdim=True)
    if p.q_lengths is not None:
        i = torch.arange(p.max_q, device=delta.device)[:, None]
        delta = torch.where(i < p.q_lengths[:, None, None, None], delta, 0)
    if d_lse is not None:
        delta = delta - layouts.pad(d_lse[..., None], p.cu_seqlens_q, p.max_q)
    stats = layouts.pad_stats(p, result.stats)
    row_max, log_sum = stats[..., None]
    row_max = torch.where(row_max == -math.inf, 0, row_max)

    names = [name for name in Wanted._fields[:5] if getattr(wanted, name)]
    inputs = {name: getattr(p, name).to(dtype) for name in names}

    def surrogate(inputs: dict[str, Any], rows: slice) -> Tensor:
        # With the stats held fixed, this has the gradient that attention has.
        dense = layouts.to_dense(p._replace(**inputs))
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


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def _laid_out(problem: Problem, name: str, gradient: Tensor) -> Tensor:
    source = getattr(problem, name)
    if name in ("q", "k", "v"):
        return buffers.new_like(problem, source).copy_(gradient)
    return gradient.to(source.dtype).contiguous()
