"""Looking inside a call: its probabilities, and which kernel runs it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastattn import backends
from fastattn.autograd import weights
from fastattn.backends import choice
from fastattn.core.arguments import OPTION_FIELDS, OPTIONS, Options, build_problem, from_options
from fastattn.core.mods import score_functions
from fastattn.core.plans import BoundCall, PlanCache

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Explanation:
    """How a call would run. Printing it gives one sentence.

    Attributes:
        backend: "cpu", "triton", "cuda" or "reference".
        kernel: the back end's name for the kernel, such as "avx2".
        skipped: the share of tiles that are never computed.
        why: the reason for the choice, and the path that the kernel takes.
        precision: the one that runs, which may be higher than the one allowed.
    """

    backend: str
    kernel: str
    skipped: float
    why: str
    precision: str = "exact"

    def __str__(self) -> str:
        rounding = "" if self.precision == "exact" else f" at {self.precision} precision"
        return (
            f"{self.backend} back end, {self.kernel} kernel{rounding}, "
            f"{self.skipped:.0%} of tiles skipped ({self.why})"
        )


def explain(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, **options: "Unpack[Options]"
) -> Explanation:
    """Say how `attention` would run with these arguments. It draws no random numbers.

    For a call of `flex_attention`, give its `block_mask` as `mask`, its `score_mod`, and
    `q_offset=0`.
    """
    gpus = [q.device] if isinstance(q, Tensor) and q.is_cuda else []
    with torch.random.fork_rng(devices=gpus):
        problem = build_problem(q, k, v, **options)
    if (obstacle := score_functions.obstacle_of(problem)) is not None:
        return Explanation("reference", "formula", 0.0, f"score_mod uses {obstacle}")
    is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    name, why = choice.choose(problem, with_stats=return_lse or is_trained)
    if problem.is_empty:
        return Explanation(name, "none", 0.0, "there are no scores to compute")
    kernel, skipped, detail, precision = backends.load(name).describe(problem)
    return Explanation(name, kernel, skipped, f"{why}; {detail}", precision)


def attention_weights(q: Tensor, k: Tensor, **options: "Unpack[Options]") -> Tensor:
    """The probabilities that `attention` applies to v, after dropout. They take quadratic memory.

    Args:
        q: (B,H,L,D).
        k: (B,Hk,S,D).
        **options: those of `attention`.

    Returns:
        The (B,H,L,S) weights, with gradients. A query that sees no key has a row of zeros.
    """
    if options.get("k_scales") is not None:
        options["v_scales"] = options["k_scales"]  # k stands in for the values
    return _WEIGHTS.call((q, k, k, False, False), options)[1]


def attention_with_weights(
    q: Tensor, k: Tensor, v: Tensor, averaged: bool = False, **options: "Unpack[Options]"
) -> tuple[Tensor, Tensor]:
    """The output of `attention` and its probabilities, or their (B,L,S) mean over the heads."""
    out, found = _WEIGHTS.call((q, k, v, True, averaged), options)
    return out, found.squeeze(1) if averaged else found


def _weights(
    q: Tensor, k: Tensor, v: Tensor, with_output: bool, averaged: bool, /, **options: Any
) -> BoundCall:
    return weights.call(from_options(q, k, v, options), with_output, averaged)


_WEIGHTS = PlanCache(_weights, ("q", "k", "v", "with_output", "averaged"), OPTIONS, OPTION_FIELDS)
