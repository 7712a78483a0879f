"""Launches each kind of kernel on a few small calls, for compute-sanitizer to watch.

The formula is not run, since the sanitizer is slow. It fails if a back end runs none of its calls.
"""

import argparse
import sys
from collections.abc import Sequence

import torch

from fastattn import backends
from fastattn.bench import timing
from fastattn.conformance import Case, Limits, make_call, option_cases
from fastattn.core.problem import Wanted


def cases() -> list[Case]:
    """Plain calls and those with every option, in each layout, and two at head dim 128."""
    by_option = option_cases(Limits(dtypes=(torch.float16,)))
    wide = [
        Case(torch.float16, head_dim=128, value_dim=128, features=features)
        for features in ((("causal", "on"),), (("mask", "blocks"),))
    ]
    return [*(case for case in by_option if len(case.features) not in (1, 2)), *wide]


@torch.no_grad()
def launch(case: Case, device: torch.device, backend: backends.Backend) -> str | None:
    """Why the call did not run, or None."""
    call = make_call(case, device)
    problem = call.problem()
    if reason := backend.unsupported(problem):
        return reason
    result = backend.forward(problem, with_stats=True)
    tensors = (getattr(problem, name) for name in Wanted._fields)
    wanted = Wanted._make(tensor is not None and tensor.requires_grad for tensor in tensors)
    for deterministic in (False, True) if any(wanted) else ():
        backend.backward(
            problem._replace(deterministic=deterministic), result, call.d_out, None, wanted
        )
    timing.synchronize(device)
    return None


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", type=torch.device)
    parser.add_argument("backend", choices=backends.NAMES)
    parser.add_argument("--part", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "OF"))
    args = parser.parse_args(argv)
    chosen, backend = cases()[args.part[0] :: args.part[1]], backends.load(args.backend)
    reasons = [launch(case, args.device, backend) for case in chosen]
    print(f"{args.backend} ran {reasons.count(None)} of {len(chosen)} calls")
    for reason in set(reasons) - {None}:
        print(f"it declined some, because {reason}")
    return int(None not in reasons)


if __name__ == "__main__":
    sys.exit(main())
