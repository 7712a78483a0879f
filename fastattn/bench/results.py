"""What a run found, and its form on disk."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from fastattn import backends
from fastattn.bench import timing
from fastattn.bench.workloads import GROWING, Workload
from fastattn.files import write_whole

# Less data than this may stay in the caches, where the bandwidth of memory is no limit.
_CACHED_BYTES = 64 * 2**20
# Our contenders at a lower precision. They have columns of their own, and never stand for fastattn.
ROUNDED = ("high", "int8")
# Our contenders on a whole model. Only stored results have "cache".
_PATCHED = ("fastattn", "unpad", "int8 weights", "int8 cache", "cache")


@dataclass
class Cell:
    """One contender on one row."""

    status: str = "ok"  # or: absent, unable, failed, disagrees
    note: str = ""  # why it was not timed, or its fastest setting, or which kernel of ours ran
    samples: list[float] = field(default_factory=list)  # seconds a call, round by round
    memory: int | None = None  # the most bytes that a call added, its results included
    error: float | None = None  # the output's relative distance from torch's, if it is rounded

    @property
    def seconds(self) -> float:
        return median(self.samples)

    @property
    def is_fault(self) -> bool:
        return self.status in ("failed", "disagrees")


class Ratio(NamedTuple):
    value: float
    uncertainty: float  # as a share of the value
    is_steady: bool

    def __str__(self) -> str:
        return f"{'' if self.is_steady else '~'}{self.value:.2f}x"


@dataclass
class Row:
    name: str
    shape: str
    dtype: str
    step: str  # what was timed, as "forward"
    cells: dict[str, Cell]
    chosen: str | None = None  # the back end that a call takes when it names none
    flops: float = 0.0
    traffic: int = 0
    workload: Workload | None = None

    @property
    def timed(self) -> list[str]:
        return [name for name, cell in self.cells.items() if cell.samples]

    @property
    def ours(self) -> str | None:
        """The column that stands for fastattn."""
        timed = [name for name in self.timed if is_ours(name) and name not in ROUNDED]
        return self.chosen if self.chosen in timed else next(iter(timed), None)

    def fastest(self, names: list[str]) -> str | None:
        timed = [name for name in names if name in self.timed]
        return min(timed, key=lambda name: self.cells[name].seconds, default=None)

    @property
    def peers(self) -> list[str]:
        return [name for name in self.timed if not is_ours(name)]

    @property
    def best_peer(self) -> str | None:
        return self.fastest(self.peers)

    def ratio(self, peer: str | None, ours: str | None) -> Ratio | None:
        """The peer's median time over ours."""
        if peer is None or ours is None or not {peer, ours} <= set(self.timed):
            return None
        theirs, mine = self.cells[peer], self.cells[ours]
        uncertainties = [timing.uncertainty(cell.samples) for cell in (theirs, mine)]
        is_steady = max(uncertainties) <= timing.STEADY
        return Ratio(theirs.seconds / mine.seconds, math.hypot(*uncertainties), is_steady)


@dataclass
class BenchReport:
    device: str
    environment: dict[str, str]
    peak_flops: float | None = None
    bandwidth: float | None = None
    rows: list[Row] = field(default_factory=list)
    figures: dict[str, str] = field(default_factory=dict)  # those that are not times, by title

    @property
    def hardware(self) -> str:
        found = self.environment
        return found.get("gpu") or f"{found['processor']}, {found['torch dispatch']}"

    def share_of_limit(self, row: Row, name: str) -> tuple[float, str] | None:
        """The least time that arithmetic or memory allows over the time taken, and which it is."""
        if not (self.peak_flops and self.bandwidth):
            return None
        cores = 1.0
        if row.workload and row.workload.threads:
            cores = row.workload.threads / int(self.environment["threads"])
        floors = [(row.flops / (cores * self.peak_flops), "peak")]
        if row.traffic > _CACHED_BYTES:
            floors.append((row.traffic / self.bandwidth, "bandwidth"))
        floor, limit = max(floors)
        return floor / row.cells[name].seconds, limit

    def split(self) -> tuple["BenchReport", list[Row]]:
        """The rows for tables, and those for the plot against length."""
        growing = [row for row in self.rows if row.name in GROWING]
        return replace(self, rows=[row for row in self.rows if row.name not in GROWING]), growing

    def save(self, path: Path) -> None:
        write_whole(path, (json.dumps(asdict(self)) + "\n").encode())

    @classmethod
    def load(cls, path: Path) -> "BenchReport":
        fields = json.loads(path.read_text(encoding="utf-8"))
        fields.pop("arguments", None)  # files of release 0.2.0 have it, and `attention_share`
        for row in fields["rows"]:
            row.pop("attention_share", None)
            row["cells"] = {name: Cell(**cell) for name, cell in row["cells"].items()}
            row["workload"] = row["workload"] and Workload(**row["workload"])
        return cls(**fields | {"rows": [Row(**row) for row in fields["rows"]]})


def is_ours(name: str) -> bool:
    return name in (*backends.NAMES, *ROUNDED, *_PATCHED)
