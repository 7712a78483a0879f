"""The jobs of `fastattn tune`, and the `Tuning` that follows from their rows."""

import importlib
import itertools
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fastattn.backends import tuning
from fastattn.backends.tuning import MeasuredTiles, Timing, Tuning, Work
from fastattn.bench.contenders import BASELINE
from fastattn.bench.inputs import Inputs
from fastattn.bench.measure import FORWARD, TRAINING, Job
from fastattn.bench.results import Row
from fastattn.bench.timing import Effort
from fastattn.bench.workloads import Workload
from fastattn.core.variants import FEW_QUERIES

Size = tuple[int, int, int, int]  # batch, heads, queries, keys


class Sizes(NamedTuple):
    """Each rises from a call that the host's time decides to one that fills a large card."""

    attending: Sequence[Size]
    decoding: Sequence[Size]


SIZES = {
    "cuda": Sizes(
        [(2, 12, 128, 128), (8, 12, 512, 512), (4, 16, 2048, 2048), (2, 16, 8192, 8192)],
        [(2, 12, 1, 256), (8, 16, 1, 2048), (8, 16, 1, 8192)],
    ),
    "cpu": Sizes([(2, 1, 20, 20)], [(2, 1, 1, 20)]),  # for Triton's interpreter
}
# The kernels whose tiles are measured, and whether for calls with options such as a bias.
SLOTS = (("forward", False), ("backward", False), ("decode", False))
SLOTS_WITH_OPTIONS = (("forward", True), ("backward", True))

_WORKS: dict[Work, dict[str, Any]] = {
    "dense": {},
    "causal": {"causal": True},
    "masked": {"mask": "padding"},
    "bias": {"bias": "dense"},
}
_LONGEST_WITH_BIAS = 2048
_LEAST_GAIN = 1.02  # for which the table's tiles are given up
_EFFORT = Effort(rounds=5, seconds=0.04)


@dataclass(frozen=True)
class TunedJob(Job):
    """A job whose worker follows `tuned`, not what is stored."""

    tuned: Tuning | None = None

    def inputs(self) -> Iterator[tuple[str, Inputs]]:
        assert self.tuned is not None
        tuning.use(self.tuned.card, self.tuned)
        warnings.filterwarnings("ignore", "fastattn will not use")  # its cell says so
        return super().inputs()


def tile_jobs(base: Tuning, device: torch.device, dtype: str, width: int) -> list[TunedJob]:
    """Each tries one candidate on one workload. Within a slot, the table's tiles come first."""
    tiles: Any = importlib.import_module("fastattn.kernels.tiles")
    attending, decoding = SIZES[device.type]
    jobs = []
    for kernel, with_options in (*SLOTS, *SLOTS_WITH_OPTIONS):
        if kernel == "decode":
            workloads = [_workload("dense", size, width, dtype) for size in decoding[-2:]]
        elif with_options:
            size = [size for size in attending if size[3] <= _LONGEST_WITH_BIAS][-1]
            workloads = [_workload("bias", size, width, dtype)]
        else:
            dense = _workload("dense", attending[:2][-1], width, dtype)
            workloads = [dense, _workload("causal", attending[-1], width, dtype)]
        element_size = getattr(torch, dtype).itemsize
        slot = tiles.Slot(base.card.architecture, element_size, width, kernel, with_options)
        steps = (TRAINING if kernel == "backward" else FORWARD,)
        for shape in tiles.candidates(slot):
            tuned = replace(base, tiles=[MeasuredTiles(*slot, *shape)])
            jobs += [
                TunedJob(w, ["triton"], device, _EFFORT, steps, tuned=tuned) for w in workloads
            ]
    return jobs


def best_tiles(jobs: Sequence[TunedJob], rows: Sequence[Row]) -> list[MeasuredTiles]:
    """For each slot, the fastest tiles that were always right, unless those are the table's."""
    costs: defaultdict[MeasuredTiles, list[float]] = defaultdict(list)
    for job, row in zip(jobs, rows, strict=True):
        assert job.tuned is not None
        ours, baseline = row.cells["triton"], row.cells[BASELINE]
        # Relative to torch's time in the same turns, which cancels the drift of a card's clock.
        unit = baseline.seconds if baseline.samples else 1.0
        costs[job.tuned.tiles[0]].append(ours.seconds / unit if ours.samples else float("inf"))
    slots: defaultdict[tuple[Any, ...], dict[MeasuredTiles, float]] = defaultdict(dict)
    for entry, found in costs.items():
        slots[entry.slot][entry] = statistics.geometric_mean(found)
    best = []
    for means in slots.values():
        default, fastest = next(iter(means)), min(means, key=means.__getitem__)
        if means[fastest] * _LEAST_GAIN < means[default]:
            best.append(fastest)
    return best


def timing_jobs(
    tuned: Tuning, device: torch.device, dtype: str, width: int, names: Sequence[str]
) -> list[TunedJob]:
    attending, decoding = SIZES[device.type]
    pairs = [(work, size) for work in _WORKS for size in attending]
    pairs = [
        (work, size) for work, size in pairs if work != "bias" or size[3] <= _LONGEST_WITH_BIAS
    ]
    decoding_works: tuple[Work, ...] = ("dense", "masked")
    pairs += [(work, size) for work in decoding_works for size in decoding]
    workloads = [_workload(work, size, width, dtype) for work, size in pairs]
    return [TunedJob(w, names, device, _EFFORT, tuned=tuned) for w in workloads]


def by_kind(jobs: Sequence[TunedJob], rows: Iterable[list[Row]]) -> Iterator[list[Row]]:
    """The rows of `timing_jobs`, as soon as a kind has all its sizes. Fewer would mislead."""
    found = iter(rows)
    kinds = ((job.workload.name, job.workload.backward) for job in jobs)
    for _, sizes in itertools.groupby(kinds):
        yield [row for _ in sizes for row in next(found)]
    next(found, None)  # so that its workers end


def timing_of(row: Row) -> Timing:
    w: Any = row.workload
    dtype, decoding = getattr(torch, w.dtype), w.queries <= FEW_QUERIES
    kind = tuning.kind_of(w.name, dtype, w.head_dim, decoding, row.step == TRAINING)
    seconds = {name: row.cells[name].seconds for name in row.timed}
    wrong = [name for name, cell in row.cells.items() if cell.status == "disagrees"]
    return Timing(kind, w.batch * w.heads * w.queries * w.keys, seconds, wrong)


def _workload(work: Work, size: Size, width: int, dtype: str) -> Workload:
    backward = size[2] > FEW_QUERIES
    options = _WORKS[work]
    return Workload(work, *size, width, token_major=True, backward=backward, dtype=dtype, **options)
