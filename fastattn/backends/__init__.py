"""The back ends, and the choice among them. Each is imported when it is first needed."""

import functools
import importlib
from typing import Any, cast

import torch

from fastattn.backends.interface import Backend
from fastattn.problem import Problem

NAMES = ("cpu", "triton", "cuda", "reference")


@functools.cache
def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


@functools.cache
def working(name: str) -> Backend:
    """Raises when the back end can run nothing on this machine."""
    if reason := load(name).unavailable():
        raise RuntimeError(_cannot_run(name, reason))
    return load(name)


def choose(problem: Problem, name: str | None) -> tuple[str, str]:
    """The back end for `problem` and why. Raises when `name`, or every candidate, cannot run it."""
    refusals: list[str] = []
    for candidate, why in [(name, "it was named")] if name else _candidates(problem):
        refusal = load(candidate).unsupported(problem)
        if refusal is None:
            return candidate, "; ".join([why, *refusals])
        refusals.append(_cannot_run(candidate, refusal))
    raise RuntimeError("; ".join(refusals))


def _cannot_run(name: str, reason: str) -> str:
    return f"the {name} back end cannot run this call: {reason}"


def _candidates(problem: Problem) -> list[tuple[str, str]]:
    q = problem.q
    if q.is_cpu:
        return [("cpu", "the tensors are on the CPU")]
    if not q.is_cuda or q.dtype == torch.float64:
        return [("reference", f"there is no fused kernel for {q.dtype} on {q.device.type}")]
    triton = ("triton", "the tensors are on a GPU")
    advantage = cast(Any, load("cuda")).advantage(problem)
    return [("cuda", advantage), triton] if advantage else [triton, ("cuda", triton[1])]
