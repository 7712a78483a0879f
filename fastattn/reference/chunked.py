"""The formula over chunks of queries, which bounds its memory."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from fastattn.core import eager
from fastattn.core.problem import Problem
from fastattn.reference import densify, formula

SCORES_PER_CHUNK = 2**22


def chunks(problem: Problem) -> list[slice]:
    scores_per_row = max(1, problem.batch * problem.heads * problem.max_k)
    rows = max(1, SCORES_PER_CHUNK // scores_per_row)
    return [slice(start, start + rows) for start in range(0, max(problem.max_q, 1), rows)]


def attend(problem: Problem, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The output and stats of a problem in any layout, computed in `dtype`. Differentiable."""
    dense = densify.to_dense(problem)
    with without_autocast(problem.q.device):
        outs, stats = zip(*(formula.attend(dense, dtype, r) for r in chunks(dense)), strict=True)
    out = densify.pack(torch.cat(outs, 2), problem.cu_seqlens_q, problem.q.shape[2])
    return out, densify.pack_stats(problem, torch.cat(stats, 3))


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if eager.has_autocast(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
