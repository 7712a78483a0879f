"""A score function that has no program runs in tensor operations, over chunks of queries."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastattn import _torch
from fastattn.backends import cannot_run
from fastattn.core.mods import tracing
from fastattn.core.problem import Problem
from fastattn.reference import chunked, formula

_warned_of: set[str] = set()


@_torch.without_dynamo
def attend(p: Problem, score_mod: Any, obstacle: str) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the log-sum-exp and the stats."""
    reason = f"score_mod uses {obstacle}, which cannot be fused"
    if p.backend not in (None, "reference"):
        raise RuntimeError(cannot_run(p.backend, reason))
    if p.backend is None and obstacle not in _warned_of:
        _warned_of.add(obstacle)
        warnings.warn(f"{reason}: it runs over chunks, several times slower", stacklevel=5)
    # The backward pass runs each chunk again, from the trace: the function's closure may have
    # moved on by then, as a loop's variable does.
    function = partial(tracing.replay, tracing.trace(score_mod, p.q.device, p.score_dtype))

    def run(rows: slice) -> tuple[Tensor, Tensor]:
        with chunked.without_autocast(p.q.device):
            return formula.attend(p, p.score_dtype, rows, function)

    recomputed = torch.is_grad_enabled() and not _torch.are_transforms_active()
    step = partial(checkpoint, run, use_reentrant=False) if recomputed else run
    outs, stats = zip(*map(step, chunked.chunks(p)), strict=True)
    joined = torch.cat(stats, 3)
    return torch.cat(outs, 2).to(p.q.dtype), joined.sum(0), joined
