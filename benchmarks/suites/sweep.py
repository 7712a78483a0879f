"""The table of `fastattn bench --sweep`."""

from collections.abc import Iterator

import torch

from benchmarks.contest import Texts
from fastattn.bench import workloads
from fastattn.bench.measure import Job


def shapes(_: Texts) -> Iterator[Job]:
    for workload in workloads.SWEEP:
        yield Job(workload, ["cpu"], torch.device("cpu"))


PARTS = (shapes,)
