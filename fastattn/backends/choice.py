"""Chooses a problem's back end and runs a pass on it, outside autograd."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from fastattn import backends
from fastattn._torch import is_profiler_enabled, record_function
from fastattn.backends import cards, events, tuning, verdicts
from fastattn.backends.cards import Card
from fastattn.backends.events import listeners
from fastattn.core import eager
from fastattn.core.problem import Gradients, Problem, Result, Wanted
from fastattn.core.variants import Variant, variant_of

T = TypeVar("T")
Candidate = tuple[str, str]  # a back end, and why it would be chosen

_MEANS_THE_CPU = (None, "cpu")
_SM_8X = ("sm_80", "sm_86", "sm_87", "sm_89")


def forward(problem: Problem, with_stats: bool) -> Result:
    chosen = _backend_for(problem, with_stats, None)
    if listeners or is_profiler_enabled():
        run = functools.partial(chosen.forward, problem, with_stats)
        return _observed(run, problem, with_stats, None)
    return chosen.forward(problem, with_stats)


def backward(
    problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None, wanted: Wanted
) -> Gradients:
    given = problem
    if torch.are_deterministic_algorithms_enabled():
        problem = problem._replace(deterministic=True)
    chosen = _backend_for(problem, True, wanted, d_lse is not None)
    may_differ = result.tiles is not None and not problem.q.is_cpu
    if may_differ and (
        verdicts.may_have_changed() or chosen is not _backend_for(given, True, None)
    ):
        result = result._replace(tiles=None)  # the forward pass's scan may be in another's format
    if listeners or is_profiler_enabled():
        run = functools.partial(chosen.backward, problem, result, d_out, d_lse, wanted)
        return _observed(run, problem, True, wanted, d_lse is not None)
    return chosen.backward(problem, result, d_out, d_lse, wanted)


def choose(
    problem: Problem,
    with_stats: bool = False,
    wanted: Wanted | None = None,
    with_d_lse: bool = False,
) -> Candidate:
    """The back end for a pass, and why. It raises when a named one cannot run it."""
    q, name = problem.q, problem.backend
    card = cards.at(q.device)
    variant = card and variant_of(problem, with_stats, wanted, with_d_lse)
    if name:
        candidates: tuple[Candidate, ...] = ((name, "it was named"),)
    elif card and variant:
        candidates = gpu_candidates(card, variant)
    elif q.is_cpu:
        candidates = (("cpu", "the tensors are on the CPU"),)
    else:
        return "reference", f"there is no fused kernel for {q.dtype} on {q.device.type}"
    refusals: list[str] = []
    for candidate, why in candidates:
        refusal = backends.load(candidate).unsupported(problem)
        if not refusal and card and variant and candidate in tuning.GPU_BACKENDS:
            refusal = None if problem.is_empty else verdicts.refusal(candidate, card, variant)
        if refusal is None:
            return candidate, "; ".join([why, *refusals])
        refusals.append(backends.cannot_run(candidate, refusal))
    if name or not card:
        raise RuntimeError("; ".join(refusals))
    return "reference", "; ".join(["no fused kernel takes it", *refusals])


def gpu_candidates(card: Card, variant: Variant) -> tuple[Candidate, ...]:
    """The fused GPU back ends for this variant, best first, each with its reason."""
    return _ranked(card, tuning.for_card(card), variant)


@functools.cache
def _ranked(card: Card, tuned: tuning.Tuning | None, variant: Variant) -> tuple[Candidate, ...]:
    reasons = {}
    if tuned:
        kind = tuning.kind_of_variant(variant)
        reasons = dict.fromkeys(tuned.ranking(kind), "fastattn tune measured it on this card")
    if card.architecture == "sm_75":
        reasons.setdefault("cuda", "Triton has no tensor-core path on sm_75")
    elif card.architecture in _SM_8X and _has_instruction_counts(variant):
        reasons.setdefault("cuda", "by their counts, its main loops are the leaner on sm_8x")
    for name in tuning.GPU_BACKENDS:
        reasons.setdefault(name, "the tensors are on a GPU")
    return tuple(reasons.items())


def _has_instruction_counts(variant: Variant) -> bool:
    """Whether `make gpu-counts` compares the two back ends on such calls."""
    return variant.dtype.itemsize == 2 and max(variant.head_dim, variant.value_dim) <= 128


def _backend_for(
    problem: Problem, with_stats: bool, wanted: Wanted | None, with_d_lse: bool = False
) -> backends.Backend:
    if problem.q.is_cpu and problem.backend in _MEANS_THE_CPU:
        chosen = backends.working("cpu")  # it runs every call, so there is nothing to weigh
    else:
        chosen = backends.load(choose(problem, with_stats, wanted, with_d_lse)[0])
    # With no scores there is nothing to fuse, and the formula knows what sinks then give.
    return backends.load("reference") if problem.is_empty else chosen


def _observed(
    run: Callable[[], T],
    problem: Problem,
    with_stats: bool,
    wanted: Wanted | None,
    with_d_lse: bool = False,
) -> T:
    """Runs a pass as a named event of torch's profiler, and tells `fastattn.report` of it."""
    name, why = choose(problem, with_stats, wanted, with_d_lse)
    step, qkv = "backward" if wanted else "forward", (problem.q, problem.k, problem.v)
    with record_function(f"fastattn::{name}_{step}", list(qkv)):
        if not listeners or problem.is_empty or eager.is_capturing(problem.q.device):
            return run()
        result, seconds = events.timed(run, problem.q)
    kernel, skipped, _, precision = backends.load(name).describe(problem)
    kernel += "" if precision == "exact" else f" {precision}"
    events.publish(name, kernel, step, qkv, seconds, skipped, why)
    return result
