"""Calls to compile kernels for."""

from collections.abc import Collection

import torch

from fastattn.core.arguments import build_problem
from fastattn.core.problem import Problem


def example(
    head_dim: int,
    options: Collection[str] = (),
    dtype: torch.dtype = torch.bfloat16,
    queries: int = 200,
    keys: int = 300,
) -> Problem:
    """A causal call with grouped heads and the named options, or with all if one is "all"."""

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape).to(dtype)

    q, k = normal(2, 4, queries, head_dim), normal(2, 2, keys, head_dim)
    every = {
        "mask": torch.ones(2, 1, queries, keys, dtype=torch.bool),
        "bias": torch.randn(1, 4, queries, keys),
        "window": (100, 3),
        "q_offset": [1, 2],
        "q_lengths": [1, queries],
        "kv_lengths": [1, keys],
        "softcap": 30.0,
        "alibi_slopes": torch.rand(4),
        "relative_bias": normal(4, 9),
        "sinks": normal(4),
        "dropout_p": 0.1,
    }
    chosen = {name: value for name, value in every.items() if name in options or "all" in options}
    if "additive mask" in options:
        chosen["bias"] = normal(2, 1, queries, keys)
    problem = build_problem(q, k, k, causal=True, **chosen)
    return problem._replace(deterministic="deterministic" in options)
