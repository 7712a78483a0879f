"""Times functions in turns, so that a change in the machine's pace falls on all of them."""

import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

# A sample repeats a short call until it lasts about this long.
_SAMPLE_SECONDS = {"cpu": 0.02, "cuda": 0.004}


@dataclass(frozen=True)
class Effort:
    rounds: int = 7
    seconds: float = 0.4  # a contender that has been timed for this long takes no more turns


def seconds_a_call(function: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    if device.type == "cpu":
        began = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - began) / calls
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    if calls > 1:
        function()  # keeps the card busy while the first timed call is launched
    start.record()
    for _ in range(calls):
        function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / calls


def interleave(
    functions: Mapping[str, Callable[[], object]],
    estimates: Mapping[str, float],
    device: torch.device,
    effort: Effort,
    announce: Callable[[str], None] = lambda name: None,
    earlier: Mapping[str, list[float]] | None = None,
    timers: Mapping[str, Callable[[int], float]] | None = None,
) -> dict[str, list[float]]:
    """Seconds a call, round by round. `estimates` are rough times, from the warm-up.

    `timers` are contenders in other processes. Each gives its own mean time for so many calls.
    """
    own = {name: functools.partial(seconds_a_call, f, device) for name, f in functions.items()}
    timers = {**own, **(timers or {})}
    samples = {name: list((earlier or {}).get(name, ())) for name in timers}
    spent = {name: sum(samples[name]) for name in timers}
    order = list(timers)
    for _ in range(effort.rounds):
        for name in order:
            if spent[name] >= effort.seconds or len(samples[name]) >= effort.rounds:
                continue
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
