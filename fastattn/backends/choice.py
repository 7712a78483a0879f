"""Chooses a problem's back end and runs a pass on it, outside autograd."""

from typing import Any, cast

import torch
from torch import Tensor

from fastattn import backends
from fastattn.core.problem import Gradients, Problem, Result, Wanted


def forward(problem: Problem, backend: str | None, with_stats: bool) -> Result:
    return _backend_for(problem, backend).forward(problem, with_stats)


def backward(
    problem: Problem,
    backend: str | None,
    result: Result,
    d_out: Tensor,
    d_lse: Tensor | None,
    wanted: Wanted,
) -> Gradients:
    return _backend_for(problem, backend).backward(problem, result, d_out, d_lse, wanted)


def choose(problem: Problem, name: str | None) -> tuple[str, str]:
    """The back end for `problem` and why. Raises when `name`, or every candidate, cannot run it."""
    refusals: list[str] = []
    for candidate, why in [(name, "it was named")] if name else _candidates(problem):
        refusal = backends.load(candidate).unsupported(problem)
        if refusal is None:
            return candidate, "; ".join([why, *refusals])
        refusals.append(backends.cannot_run(candidate, refusal))
    raise RuntimeError("; ".join(refusals))


def _candidates(problem: Problem) -> list[tuple[str, str]]:
    q = problem.q
    if q.is_cpu:
        return [("cpu", "the tensors are on the CPU")]
    if not q.is_cuda or q.dtype == torch.float64:
        return [("reference", f"there is no fused kernel for {q.dtype} on {q.device.type}")]
    triton = ("triton", "the tensors are on a GPU")
    advantage = cast(Any, backends.load("cuda")).advantage(problem)
    return [("cuda", advantage), triton] if advantage else [triton, ("cuda", triton[1])]


def _backend_for(problem: Problem, backend: str | None) -> backends.Backend:
    if problem.q.is_cpu and backend in (None, "cpu"):
        chosen = backends.working("cpu")  # it runs every call, so there is nothing to weigh
    else:
        chosen = backends.load(choose(problem, backend)[0])
    # With no scores there is nothing to fuse, and the formula knows what sinks then give.
    return backends.load("reference") if problem.is_empty else chosen
