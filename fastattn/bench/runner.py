"""The runner of every benchmark: it checks each contender's results, then times all in turns."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastattn.bench import timing
from fastattn.bench.results import Cell
from fastattn.bench.sides import Local, Remote
from fastattn.bench.timing import Effort, Function

# A function, or one for each setting that is worth a try. The fastest setting is the one timed.
Contender = Function | Mapping[str, Function]
Check = Callable[[str, Any], None]  # of a contender's results, by its name

_CHOOSING = Effort(rounds=3, seconds=1.0)


class Absent(Exception):
    """The contender is not installed or built."""


class Unable(Exception):
    """The contender does not take this work."""


class Disagreement(Exception):
    """A contender's results are not the baseline's."""


def run(
    contenders: Mapping[str, Contender],
    check: Check,
    cells: Mapping[str, Cell],
    device: torch.device,
    effort: Effort,
    announce: Callable[[str], None] = lambda name: None,
) -> None:
    """Fills the contenders' `cells`. One that raises or disagrees is marked so, and not timed."""
    timers, estimates = {}, {}
    for name, contender in contenders.items():
        announce(name)
        with recorded(cells[name], device):
            timers[name], estimates[name] = admit(name, contender, check, cells[name], device)
    for name, samples in timing.interleave(timers, estimates, device, effort, announce).items():
        cells[name].samples = samples


def admit(
    name: str, contender: Contender, check: Check, cell: Cell, device: torch.device
) -> tuple[timing.Timer, float]:
    """Warms up and checks each setting. Gives the timer and a rough time of the fastest."""
    settings = contender if isinstance(contender, Mapping) else {"": contender}
    timers, estimates, memory = {}, {}, {}
    for setting, function in settings.items():
        side = function if isinstance(function, Remote) else Local(function, device)
        results, memory[setting], estimates[setting] = side.warm_up()
        check(name, results)
        timers[setting] = side.seconds_a_call
    if len(settings) > 1:
        tries = timing.interleave(timers, estimates, device, _CHOOSING)
        estimates = {setting: min(samples) for setting, samples in tries.items()}
    best = min(estimates, key=estimates.__getitem__)
    cell.memory, cell.note = memory[best], best or cell.note
    return timers[best], estimates[best]


@contextlib.contextmanager
def recorded(cell: Cell, device: torch.device) -> Iterator[None]:
    """Puts whatever goes wrong into `cell`, unless it has left the GPU unusable."""
    statuses = {Absent: "absent", Unable: "unable", Disagreement: "disagrees"}
    try:
        yield
    except tuple(statuses) as error:
        cell.status, cell.note = statuses[type(error)], str(error)
    except Exception as error:
        cell.status, cell.note = "failed", brief(error)
    timing.synchronize(device)


@contextlib.contextmanager
def optional_imports() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise Absent(f"{error.name} is not installed") from error


def brief(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


@dataclass
class Agreement:
    """A check that holds each contender's tensors to the first one's, by relative norm."""

    tolerance: float
    rounding: Mapping[str, float] = field(default_factory=dict)  # what some contenders may add
    first: tuple[str, list[Tensor]] | None = None

    def __call__(self, name: str, results: Any) -> None:
        tensors = [results] if isinstance(results, Tensor) else list(results)
        tensors = [tensor.detach().clone() for tensor in tensors if tensor is not None]
        baseline, expected = self.first = self.first or (name, tensors)
        for found, wanted in zip(tensors, expected, strict=True):
            away = distance(found.flatten(), wanted.flatten())
            if not away <= self.tolerance + self.rounding.get(name, 0):
                raise Disagreement(f"its result is {away:.2g} of its norm from {baseline}'s")


def distance(found: Tensor, expected: Tensor, least_norm: float = 0.0) -> float:
    found, expected = found.detach().float(), expected.detach().float()
    return ((found - expected).norm() / expected.norm().clamp(min=max(least_norm, 1e-6))).item()


def rounding_tolerance(dtype: torch.dtype) -> float:
    return max(4 * torch.finfo(dtype).eps, 1e-4)
