"""flash-attn's options and results, in our terms. Its queries always end at the last key."""

import math
from typing import Any

import torch
from torch import Tensor

from fastattn.autograd import function
from fastattn.core import checks
from fastattn.core.problem import Problem
from fastattn.reference import chunked, densify, formula


def options(
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
) -> dict[str, Any]:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), not {window_size!r}")
    left, right = window_size
    return {
        "scale": softmax_scale,
        "causal": bool(causal),
        "window": (None if left < 0 else int(left), None if right < 0 else int(right)),
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": alibi_slopes.detach() if isinstance(alibi_slopes, Tensor) else alibi_slopes,
        "dropout_p": dropout_p,
        "deterministic": bool(deterministic),
    }


def heads_first(rank: int, **tensors: Tensor) -> list[Tensor]:
    """Checks and views (B,L,H,D) tensors, or packed (T,H,D) ones, as our (B,H,L,D)."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.is_nested or tensor.dim() != rank:
            checks.dense_tensor(name, tensor, tensor)
            layout = "batch, length" if rank == 4 else "tokens"
            raise ValueError(
                f"{name} must be ({layout}, heads, head dim), not {tuple(tensor.shape)}"
            )
    return [(t if rank == 4 else t[None]).transpose(1, 2) for t in tensors.values()]


def unstack(name: str, stacked: Tensor, rank: int) -> tuple[Tensor, ...]:
    """Splits `qkv` or `kv` into its parts, each of `rank`."""
    checks.dense_tensor(name, stacked, stacked)
    checks.shape(name, stacked, [(*[None] * (rank - 2), len(name), None, None)])
    return stacked.unbind(-3)


def with_probabilities(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """Runs a problem, and gives the three results of `return_attn_probs`."""
    out, lse = results(function.run(problem, with_lse=True))
    return out, lse, signed_weights(problem)


def results(found: Any) -> Any:
    """The (B,L,H,Dv) output, and any log-sum-exp with flash-attn's +inf on an empty row."""
    if isinstance(found, Tensor):
        return found.transpose(1, 2)
    out, lse = found
    return out.transpose(1, 2), lse.masked_fill(lse.isneginf(), math.inf)


def signed_weights(problem: Problem) -> Tensor:
    """`S_dmask`: the probabilities, negative where dropped. Without dropout it is empty."""
    if problem.seed is None:
        return problem.q.new_empty(0)
    dense = densify.to_dense(problem)
    with torch.no_grad(), chunked.without_autocast(problem.q.device):
        weights = formula.softmax(dense, formula.scores(dense, dense.score_dtype)).weights
        dropped = formula.drop(dense, torch.ones_like(weights)) == 0
    return torch.where(dropped, -weights, weights).to(problem.q.dtype)
