"""Launches each kind of kernel on a few small calls, for compute-sanitizer to watch.

Usage: small_set.py DEVICE [BACKEND...]. The formula is not run, since the sanitizer is slow.
"""

import sys

import torch

from fastattn import backends
from fastattn.autograd import function
from fastattn.bench import timing
from fastattn.cli.options import backends_for
from fastattn.conformance import Case, Limits, make_call, option_cases


def cases() -> list[Case]:
    """Plain calls and those with every option, in each layout, and two at head dim 128."""
    by_option = option_cases(Limits(dtypes=(torch.float16,)))
    wide = [
        Case(torch.float16, head_dim=128, value_dim=128, features=features)
        for features in ((("causal", "on"),), (("mask", "blocks"),))
    ]
    return [*(case for case in by_option if len(case.features) not in (1, 2)), *wide]


def launch(case: Case, device: torch.device, backend: str) -> bool:
    call = make_call(case, device)
    problem = call.problem()
    if backends.load(backend).unsupported(problem):
        return False
    out = function.run(problem._replace(backend=backend))
    if out.requires_grad:
        out.backward(call.d_out)
    timing.synchronize(device)
    return True


def main(device_name: str, *names: str) -> int:
    """Fails when no kernel ran, unless the back ends were named: those may be optional."""
    device, launched = torch.device(device_name), 0
    for backend in names or backends_for(device):
        if reason := backends.load(backend).unavailable():
            print(f"{backend} is unavailable: {reason}")
            continue
        count = sum(launch(case, device, backend) for case in cases())
        print(f"{backend} ran {count} of {len(cases())} calls")
        launched += count
    return int(not launched and not names)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
