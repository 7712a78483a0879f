"""Measures one workload of attention alone, and judges its results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

import fastattn
from fastattn.bench import contenders, machine, runner, timing
from fastattn.bench.contenders import BASELINE
from fastattn.bench.inputs import Inputs, make_inputs
from fastattn.bench.results import ROUNDED, Cell, Row, is_ours
from fastattn.bench.runner import Disagreement, distance, recorded, rounding_tolerance
from fastattn.bench.workloads import Workload

FORWARD, TRAINING = "forward", "forward+backward"
# How far the contenders that round their products may lie from torch, by relative norm.
_ROUNDING = {"high": 4e-3, "int8": 4e-2, "openvino-int8": 4e-2}

Turn = tuple[str, str]  # a contender and a step
Announce = Callable[[Turn], None]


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
    """Runs once whatever compiles on its first call, and notes what fails."""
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
    functions = {}
    for name, cell in cells.items():
        if cell.is_fault:
            continue
        announce((name, step))
        with recorded(cell, device):
            function = contenders.prepare(name, x)
            if is_ours(name) and name not in ROUNDED:
                cell.note = fastattn.explain(x.q, x.k, x.v, backend=name, **x.options).kernel
            functions[name] = function
    judge = Judge(x)
    runner.run(functions, judge, cells, device, job.effort, lambda name: announce((name, step)))
    for name, error in judge.errors.items():
        cells[name].error = error
    return Row(w.name, w.shape, w.dtype, step, cells, _chosen(x), x.flops(), x.traffic(), w)


def _chosen(x: Inputs) -> str | None:
    try:
        return fastattn.explain(x.q, x.k, x.v, **x.options).backend
    except Exception:  # the back ends' own cells say what is wrong
        return None


class Judge:
    """Compares whole results with torch's, by norms. `fastattn check` is the finer test.

    Where torch does not come first, because it cannot run, the reference back end stands in.
    """

    def __init__(self, x: Inputs) -> None:
        self.x, self.tolerance = x, rounding_tolerance(x.q.dtype)
        self.expected: list[Tensor] = []
        self.dropout_shifts: list[float] = []
        self.errors: dict[str, float] = {}  # of the outputs of the contenders that round

    def __call__(self, name: str, results: list[Tensor]) -> None:
        if not self.expected:
            self._expect(results if name == BASELINE else None)
        tolerance = max(self.tolerance, _ROUNDING.get(name, 0.0))
        # With one key, the gradients through the scores are 0 but for rounding.
        least_norm = self.expected[0].float().norm().item() if self.x.workload.keys == 1 else 0.0
        titles = ["the output", *(f"the gradient of {name}" for name in self.x.trained)]
        for index, (found, expected) in enumerate(zip(results, self.expected, strict=True)):
            title = titles[index]
            if self.dropout_shifts:
                shift, usual = _typical_distance(found, expected), self.dropout_shifts[index]
                chance = 3 / found.shape[:-1].numel() ** 0.5
                if not abs(shift - usual) <= tolerance + usual * (0.2 + chance):
                    raise Disagreement(f"dropout moves {title} by {shift:.2g}, not {usual:.2g}")
            elif not (away := distance(found, expected, least_norm)) <= tolerance:
                raise Disagreement(f"{title} is {away:.2g} of its norm away from torch's")
        if name in _ROUNDING and not self.dropout_shifts:
            self.errors[name] = distance(results[0], self.expected[0])

    def _expect(self, baseline: list[Tensor] | None) -> None:
        x, judge = self.x, BASELINE if baseline else "reference"
        expected = baseline or contenders.prepare(judge, x)()
        if x.workload.dropout:
            # Masks differ, but each must move the results equally far from those without dropout.
            undropped = replace(x, workload=replace(x.workload, dropout=0.0))
            dropped, expected = expected, contenders.prepare(judge, undropped)()
            self.dropout_shifts = list(map(_typical_distance, dropped, expected))
        self.expected = expected


def _typical_distance(found: Tensor, expected: Tensor) -> float:
    """The median over rows, since dropout throws those with few keys about. NaN spreads to it."""
    found, expected = found.float(), expected.float()
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)).median().item()
