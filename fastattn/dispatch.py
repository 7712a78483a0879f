"""Runs a problem's forward or backward pass on a back end, outside autograd."""

from torch import Tensor

from fastattn import backends
from fastattn.problem import Gradients, Problem, Result, Wanted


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


def _backend_for(problem: Problem, backend: str | None) -> backends.Backend:
    if problem.q.is_cpu and backend in (None, "cpu"):
        chosen = backends.working("cpu")  # it runs every call, so there is nothing to weigh
    else:
        chosen = backends.load(backends.choose(problem, backend)[0])
    # With no scores there is nothing to fuse, and the formula knows what sinks then give.
    return backends.load("reference") if problem.is_empty else chosen
