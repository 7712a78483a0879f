"""Calls to compile kernels for."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from fastattn.core.arguments import build_problem
from fastattn.core.mods.cells import SIDE
from fastattn.core.problem import Problem, ceil_div
from fastattn.flex.attention import with_score_mod


def score_functions(queries: int, keys: int) -> dict[str, Callable[..., torch.Tensor]]:
    slopes, table, gates = torch.rand(4), torch.randn(4, 41), torch.randn(max(queries, keys))
    rows, times = torch.randn(len(gates), 3), gates.double()
    hops = torch.zeros(queries, keys, dtype=torch.uint8)

    def every_instruction(x: Any, b: Any, h: Any, i: Any, j: Any) -> torch.Tensor:
        """And an address of each kind: by head, query, key, distance and score."""
        is_negative = x < 0
        x = x * slopes[h].exp() + gates[i].sigmoid() * gates[j].sin().log() + table[h, j - i]
        steps = ((i * 0.7 + 0.5) / 3).floor().long().clamp(1, 9) // (b + 1)
        is_near = ~(i == j) & (steps <= 2) | is_negative
        bits = (((i ^ j) & 7 | h) << 1 >> b).int() * 3 + 2**h
        x = x.erf().bfloat16().half().float() + (x * x) ** 0.7 * bits + rows[i] @ rows[j]
        x = x + ((times[i] - times[j]) * 0.1 + x).float().detach()
        return torch.where(is_near, x.tanh() / 2, x.abs().sqrt() - table[h, hops[i, j].long()])

    return {
        "ALiBi function": lambda x, b, h, i, j: x + torch.exp2(-(h + 1.0)) * (j - i),
        "table function": lambda x, b, h, i, j: x + table[h, (j - i).clamp(-20, 20) + 20],
        "every instruction": every_instruction,
    }


def example(
    head_dim: int,
    options: Collection[str] = (),
    dtype: torch.dtype = torch.bfloat16,
    queries: int = 200,
    keys: int = 300,
) -> Problem:
    """A causal call with grouped heads and the named options, or with all if one is "all".

    A "block mask" takes the place of the mask, and a score function that of the soft cap.
    """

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
    if "block mask" in options:
        cells = torch.zeros(2, 4, ceil_div(queries, SIDE), ceil_div(keys, SIDE), dtype=torch.int32)
        problem = problem._replace(
            mask=None, mask_cells=cells, mask_bits=cells.new_ones(1, SIDE, 2)
        )
    for name, function in score_functions(queries, keys).items():
        if name in options:
            problem, obstacle = with_score_mod(problem._replace(softcap=0.0), function)
            assert obstacle is None
    return problem._replace(deterministic="deterministic" in options)
