"""Launches each kind of kernel on a few small calls, for compute-sanitizer to watch.

The formula is not run, since the sanitizer is slow. It fails if a back end runs none of its calls.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastattn import backends, create_block_mask
from fastattn.bench import timing
from fastattn.conformance import Case, Limits, make_call, option_cases
from fastattn.core.arguments import build_problem
from fastattn.core.problem import Problem, Wanted
from fastattn.flex.attention import with_score_mod

Inputs = tuple[Problem, Tensor | None]  # with the gradient of its output


def cases() -> list[Case]:
    """Plain calls and those with every option, in each layout, and two at head dim 128."""
    by_option = option_cases(Limits(dtypes=(torch.float16,)))
    wide = [
        Case(torch.float16, head_dim=128, value_dim=128, features=features)
        for features in ((("causal", "on"),), (("mask", "blocks"),))
    ]
    return [*(case for case in by_option if len(case.features) not in (1, 2)), *wide]


def case_inputs(case: Case, device: torch.device) -> Inputs:
    call = make_call(case, device)
    return call.problem(), call.d_out


def flex_inputs(queries: int, with_score_function: bool, device: torch.device) -> Inputs:
    """A block mask. On a GPU the score function also indexes out of range, which must be safe."""
    q, k, v = (
        torch.randn(2, 2, length, 64, device=device).half().requires_grad_()
        for length in (queries, 300, 300)
    )
    table = torch.randn(300, device=device, requires_grad=True)
    step = 1 if device.type == "cpu" else 1000

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j < 64) | (j > 130 + i + h)

    problem = build_problem(q, k, v, mask=create_block_mask(mask_mod, 2, 2, queries, 300, device))
    if with_score_function:
        problem, _ = with_score_mod(problem, lambda x, b, h, i, j: x + table[(j - i) * step])
    return problem, torch.randn_like(q)


def input_makers() -> list[Callable[[torch.device], Inputs]]:
    flex = [partial(flex_inputs, n, scored) for n in (3, 150) for scored in (False, True)]
    return [*(partial(case_inputs, case) for case in cases()), *flex]


@torch.no_grad()
def launch(problem: Problem, d_out: Any, backend: backends.Backend) -> str | None:
    """Why the call did not run, or None."""
    if reason := backend.unsupported(problem):
        return reason
    result = backend.forward(problem, with_stats=True)
    tensors = (getattr(problem, name) for name in Wanted._fields)
    wanted = Wanted._make(tensor is not None and tensor.requires_grad for tensor in tensors)
    for deterministic in (False, True) if any(wanted) else ():
        backend.backward(problem._replace(deterministic=deterministic), result, d_out, None, wanted)
    timing.synchronize(problem.q.device)
    return None


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", type=torch.device)
    parser.add_argument("backend", choices=backends.NAMES)
    parser.add_argument("--part", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "OF"))
    args = parser.parse_args(argv)
    chosen, backend = input_makers()[args.part[0] :: args.part[1]], backends.load(args.backend)
    reasons = [launch(*make(args.device), backend) for make in chosen]
    print(f"{args.backend} ran {reasons.count(None)} of {len(chosen)} calls")
    for reason in set(reasons) - {None}:
        print(f"it declined some, because {reason}")
    return int(None not in reasons)


if __name__ == "__main__":
    sys.exit(main())
