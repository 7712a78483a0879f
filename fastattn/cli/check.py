"""`fastattn check`: the conformance cases, on the user's own devices."""

import argparse
from dataclasses import dataclass, field
from typing import Any

import torch

from fastattn import backends, conformance
from fastattn.bench import timing
from fastattn.bench.runner import brief
from fastattn.bench.tables import Table
from fastattn.cli import display, options
from fastattn.conformance import Case

_RANDOM_CASES = 100
# Triton compiles kernels for most cases, at some seconds each, so a GPU gets fewer by default.
_DEFAULT_CASES = {"cpu": 120, "cuda": 24}


@dataclass
class Tally:
    backend: str
    device: torch.device
    passed: int = 0
    declined: int = 0
    kernels: set[str] = field(default_factory=set)
    failures: list[str] = field(default_factory=list)


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("check", help="compare the kernels with the formula in fp64")
    add = parser.add_argument
    add("--device", nargs="+", help="cpu, cuda or cuda:N (default: all there are)")
    add("--backend", nargs="+", choices=backends.NAMES, help="default: all for each device")
    amount = parser.add_mutually_exclusive_group().add_argument
    amount("--cases", type=options.positive, metavar="N", help="default: 120, on a GPU 24")
    amount("--full", action="store_true", help="run every case")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    tallies, notes = [], []
    for device in [options.device(name) for name in args.device or ["cpu", *gpus]]:
        cases = choose_cases(None if args.full else args.cases or _DEFAULT_CASES[device.type])
        for backend in args.backend or options.backends_for(device):
            tallies.append(Tally(backend, device))
            if reason := backends.load(backend).unavailable():
                notes.append(f"{backend} is unavailable: {reason}")
            else:
                _check(tallies[-1], cases)
    header = ["back end", "device", "passed", "failed", "not supported", "kernels"]
    notes += [f"{t.backend} on {t.device}, {failure}" for t in tallies for failure in t.failures]
    title = "Outputs and gradients against the formula in fp64"
    display.show(Table(title, header, [_line(tally) for tally in tallies], notes))
    unserved = {t.device for t in tallies} - {t.device for t in tallies if t.passed}
    return int(any(t.failures for t in tallies) or bool(unserved))


def choose_cases(count: int | None) -> list[Case]:
    """Picks `count` cases: the plain and all-option ones first, then an even spread."""
    limits = conformance.Limits()
    by_option = conformance.option_cases(limits)
    first = [case for case in by_option if len(case.features) not in (1, 2)]
    rest = [case for case in by_option if case not in first] + conformance.shape_cases(limits)
    rest += [conformance.random_case(limits, seed) for seed in range(_RANDOM_CASES)]
    more = len(rest) if count is None else min(len(rest), count - len(first))
    return first[:count] + [rest[index * len(rest) // more] for index in range(more)]


def _check(tally: Tally, cases: list[Case]) -> None:
    backend = backends.load(tally.backend)
    if tally.device.type == "cuda":
        torch.cuda.set_device(tally.device.index or 0)
    with display.progress() as progress:
        for case in progress.track(cases, description=f"{tally.backend} on {tally.device}"):
            try:
                call = conformance.make_call(case, tally.device)
                if backend.unsupported(call.problem()):
                    tally.declined += 1
                    continue
                conformance.verify(call, tally.backend)
                tally.kernels.add(backend.describe(call.problem()).kernel)
                tally.passed += 1
            except Exception as error:
                tally.failures.append(f"{case}: {brief(error)}")
                if not _still_works(tally.device):
                    tally.failures[-1] += " (this left the GPU unusable, so no more cases ran)"
                    return


def _still_works(device: torch.device) -> bool:
    try:
        timing.synchronize(device)
    except RuntimeError:
        return False
    return True


def _line(tally: Tally) -> list[str]:
    counts = map(str, (tally.passed, len(tally.failures), tally.declined))
    return [tally.backend, str(tally.device), *counts, ", ".join(sorted(tally.kernels)) or "-"]
