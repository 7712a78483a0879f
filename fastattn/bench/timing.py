"""Times functions in turns, so that a change in the machine's pace falls on all of them."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

# A figure is steady with this many rounds and at most this uncertainty.
ENOUGH_ROUNDS, STEADY = 7, 0.05
# A sample repeats a short call until it lasts about this long.
_SAMPLE_SECONDS = {"cpu": 0.02, "cuda": 0.004}

Function = Callable[[], Any]
Timer = Callable[[int], float]  # gives the mean seconds of so many calls


@dataclass(frozen=True)
class Effort:
    """How long to go on when the figures are not steady yet."""

    rounds: int = 21
    seconds: float = 2.0  # a contender that has been timed for this long takes no more turns,
    least_rounds: int = 1  # once it has had these


def seconds_a_call(function: Function, device: torch.device, calls: int = 1) -> float:
    synchronize(device)
    if calls > 1:
        function()  # wakes its threads, or keeps the card busy during the first timed launch
    if device.type == "cpu":
        began = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - began) / calls
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(calls):
        function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / calls


def uncertainty(samples: Sequence[float]) -> float:
    """Half the 95% interval of the median, as a share of it: the notch of a box plot."""
    if len(samples) < ENOUGH_ROUNDS:
        return math.inf
    low, middle, high = statistics.quantiles(samples, n=4, method="inclusive")
    return 1.57 * (high - low) / middle / len(samples) ** 0.5


def interleave(
    timers: Mapping[str, Timer],
    estimates: Mapping[str, float],
    device: torch.device,
    effort: Effort,
    announce: Callable[[str], None] = lambda name: None,
) -> dict[str, list[float]]:
    """Each timer's seconds a call, round by round, until all are steady or the effort is spent.

    `estimates` are the times of the first calls. On a CPU, one that alone has used up the effort
    counts as a turn. On a GPU it may have compiled something.
    """
    are_turns = device.type == "cpu"
    samples = {
        n: [s] if are_turns and s > max(effort.seconds, 1) else [] for n, s in estimates.items()
    }
    spent = {name: sum(samples[name]) for name in timers}

    def takes_a_turn(name: str) -> bool:
        rounds = len(samples[name])
        return rounds < effort.rounds and (
            rounds < effort.least_rounds or spent[name] < effort.seconds
        )

    order = list(timers)
    while any(uncertainty(samples[name]) > STEADY for name in filter(takes_a_turn, order)):
        for name in filter(takes_a_turn, order):
            announce(name)
            estimate = samples[name][-1] if samples[name] else estimates[name]
            calls = max(1, round(_SAMPLE_SECONDS[device.type] / max(estimate, 1e-6)))
            samples[name].append(timers[name](calls))
            spent[name] += calls * samples[name][-1]
        order.reverse()
    return samples


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
