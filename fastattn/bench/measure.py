"""Measures one workload: runs each contender, checks that they agree, then times them in turns."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

import fastattn
from fastattn.bench import contenders, machine, timing
from fastattn.bench.contenders import BASELINE
from fastattn.bench.inputs import Inputs, make_inputs
from fastattn.bench.results import ROUNDED, Cell, Row, is_ours
from fastattn.bench.workloads import Workload

FORWARD, TRAINING = "forward", "forward+backward"
# A first call this slow is not repeated for a cleaner reading of its memory.
_SLOW_SECONDS = 0.1
# A call this long gains nothing from a warm-up, so it counts as the first turn.
LONG_SECONDS = 1.5
# How far the contenders that round their products may lie from torch, by relative norm.
_ROUNDING = {"high": 4e-3, "int8": 4e-2, "openvino-int8": 4e-2}

Turn = tuple[str, str]  # a contender and a step
Announce = Callable[[Turn], None]


class Disagreement(Exception):
    """A contender's results are not the baseline's."""


@dataclass(frozen=True)
class Job:
    workload: Workload
    names: Sequence[str]  # the contenders beside the baseline
    device: torch.device
    effort: timing.Effort = field(default_factory=timing.Effort)
    steps: Sequence[str] = (FORWARD, TRAINING)
    failures: Mapping[Turn, str] = field(default_factory=dict)  # known already, and not repeated

    def inputs(self) -> Iterator[tuple[str, Inputs]]:
        for step in self.steps:
            if step == FORWARD or self.workload.backward:
                yield step, make_inputs(self.workload, self.device, step == TRAINING)

    def new_cell(self, name: str, step: str) -> Cell:
        failure = self.failures.get((name, step)) or self.failures.get((name, FORWARD))
        return Cell("failed", failure) if failure else Cell()

    def with_failure(self, turn: Turn, note: str) -> "Job":
        return replace(self, failures={**self.failures, turn: note})


def warm(job: Job, announce: Announce = lambda turn: None) -> Job:
    """Run once whatever compiles on its first call, and note what fails."""
    for step, inputs in job.inputs():
        for name in (BASELINE, *job.names):
            cell = job.new_cell(name, step)
            if name == "naive" or cell.is_fault:
                continue
            announce((name, step))
            with recorded(cell, job.device):
                contenders.prepare(name, inputs)()
            # Memory may run out only because other processes are warming up too.
            if cell.is_fault and "out of memory" not in cell.note:
                job = job.with_failure((name, step), cell.note)
    return job


def measure(job: Job, announce: Announce = lambda turn: None) -> list[Row]:
    with machine.threads(job.workload.threads):
        return [_row(job, step, inputs, announce) for step, inputs in job.inputs()]


def _row(job: Job, step: str, x: Inputs, announce: Announce) -> Row:
    w, device = job.workload, job.device
    cells = {name: job.new_cell(name, step) for name in (BASELINE, *job.names)}
    functions, estimates, judge = {}, {}, None
    for name, cell in cells.items():
        if cell.is_fault:
            continue
        announce((name, step))
        with recorded(cell, device):
            function = contenders.prepare(name, x)
            results, cell.memory, estimates[name] = first_calls(function, device)
            judge = judge or Judge(x, results if name == BASELINE else None)
            judge.check(results, _ROUNDING.get(name, 0.0))
            if name in _ROUNDING and not w.dropout:
                cell.error = distance(results[0], judge.expected[0])
            del results
            if is_ours(name) and name not in ROUNDED:
                cell.note = fastattn.explain(x.q, x.k, x.v, backend=name, **x.options).kernel
            functions[name] = function
    # On a GPU a first call may have compiled something.
    earlier = {n: [s] for n, s in estimates.items() if device.type == "cpu" and s > LONG_SECONDS}
    samples = timing.interleave(
        functions, estimates, device, job.effort, lambda name: announce((name, step)), earlier
    )
    for name in samples:
        cells[name].samples = samples[name]
    return Row(w.name, w.shape, w.dtype, step, cells, _chosen(x), x.flops(), x.traffic(), w)


def first_calls(
    function: Callable[[], list[Tensor]], device: torch.device
) -> tuple[list[Tensor], int | None, float]:
    """Warms `function` up. Gives its results, its peak memory and a rough time."""

    def timed() -> tuple[list[Tensor], float]:
        began = time.perf_counter()
        results = function()
        timing.synchronize(device)
        return results, time.perf_counter() - began

    (results, seconds), memory = machine.with_peak_memory(timed, device)
    if seconds < _SLOW_SECONDS:
        (results, seconds), memory = machine.with_peak_memory(timed, device)
    return results, memory, seconds


@contextlib.contextmanager
def recorded(cell: Cell, device: torch.device) -> Iterator[None]:
    """Put whatever goes wrong into `cell`, unless it has left the GPU unusable."""
    statuses = {contenders.Absent: "absent", contenders.Unable: "unable", Disagreement: "disagrees"}
    try:
        yield
    except tuple(statuses) as error:
        cell.status, cell.note = statuses[type(error)], str(error)
    except Exception as error:
        cell.status, cell.note = "failed", brief(error)
    timing.synchronize(device)


def brief(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def _chosen(x: Inputs) -> str | None:
    try:
        return fastattn.explain(x.q, x.k, x.v, **x.options).backend
    except Exception:  # the back ends' own cells say what is wrong
        return None


class Judge:
    """Compares whole results with torch's, by norms. `fastattn check` is the finer test."""

    def __init__(self, x: Inputs, baseline: list[Tensor] | None) -> None:
        self.names = ["the output", *(f"the gradient of {name}" for name in x.trained)]
        judge = BASELINE if baseline else "reference"
        self.expected = baseline or contenders.prepare(judge, x)()
        self.tolerance = rounding_tolerance(x.q.dtype)
        # With one key, the gradients through the scores are 0 but for rounding.
        self.least_norm = self.expected[0].float().norm().item() if x.workload.keys == 1 else 0.0
        self.dropout_shifts: list[float] = []
        if x.workload.dropout:
            # Masks differ, but each must move the results equally far from those without dropout.
            dropped = self.expected
            undropped = replace(x, workload=replace(x.workload, dropout=0.0))
            self.expected = contenders.prepare(judge, undropped)()
            self.dropout_shifts = list(map(_typical_distance, dropped, self.expected))

    def check(self, results: list[Tensor], rounding: float = 0.0) -> None:
        tolerance = max(self.tolerance, rounding)
        for index, (found, expected) in enumerate(zip(results, self.expected, strict=True)):
            name = self.names[index]
            if self.dropout_shifts:
                shift, usual = _typical_distance(found, expected), self.dropout_shifts[index]
                chance = 3 / found.shape[:-1].numel() ** 0.5
                if not abs(shift - usual) <= tolerance + usual * (0.2 + chance):
                    raise Disagreement(f"dropout moves {name} by {shift:.2g}, not {usual:.2g}")
            elif not (away := distance(found, expected, self.least_norm)) <= tolerance:
                raise Disagreement(f"{name} is {away:.2g} of its norm away from torch's")


def _typical_distance(found: Tensor, expected: Tensor) -> float:
    """The median over rows, since dropout throws those with few keys about. NaN spreads to it."""
    found, expected = found.float(), expected.float()
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)).median().item()


def rounding_tolerance(dtype: torch.dtype) -> float:
    return max(4 * torch.finfo(dtype).eps, 1e-4)


def distance(found: Tensor, expected: Tensor, least_norm: float = 0.0) -> float:
    found, expected = found.detach().float(), expected.detach().float()
    return ((found - expected).norm() / expected.norm().clamp(min=max(least_norm, 1e-6))).item()
