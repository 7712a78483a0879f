"""Looking inside a call: its probabilities, and which kernel runs it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastattn import backends
from fastattn.backends import choice
from fastattn.core.arguments import Options, build_problem
from fastattn.reference import chunked, formula

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Explanation:
    backend: str
    kernel: str
    skipped: float  # the share of tiles that are never computed
    why: str
    precision: str = "exact"  # the one that runs, which may be higher than the one allowed

    def __str__(self) -> str:
        rounding = "" if self.precision == "exact" else f" at {self.precision} precision"
        return (
            f"{self.backend} back end, {self.kernel} kernel{rounding}, "
            f"{self.skipped:.0%} of tiles skipped ({self.why})"
        )


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool = False,
    **options: "Unpack[Options]",
) -> Explanation:
    """Say how `attention` would run with these arguments, and leave the generator as it was."""
    gpus = [q.device] if isinstance(q, Tensor) and q.is_cuda else []
    with torch.random.fork_rng(devices=gpus):
        problem = build_problem(q, k, v, **options)
    is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    name, why = choice.choose(problem, with_stats=return_lse or is_trained)
    if problem.is_empty:
        return Explanation(name, "none", 0.0, "there are no scores to compute")
    kernel, skipped, detail, precision = backends.load(name).describe(problem)
    return Explanation(name, kernel, skipped, f"{why}; {detail}", precision)


def attention_weights(q: Tensor, k: Tensor, **options: "Unpack[Options]") -> Tensor:
    """The (B,H,L,S) probabilities that `attention` applies to v. They take quadratic memory."""
    problem = build_problem(q, k, k, **options)
    with chunked.without_autocast(q.device):
        weights = formula.softmax(problem, formula.scores(problem, problem.score_dtype)).weights
    return formula.drop(problem, weights).to(problem.q.dtype)
