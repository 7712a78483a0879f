"""The table of `fastattn bench` with every peer, and time and memory against length."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from benchmarks.contest import Texts
from fastattn.bench import contenders, machine, workloads
from fastattn.bench.measure import TRAINING, Job
from fastattn.bench.results import ROUNDED

CPU = torch.device("cpu")


def fp32(_: Texts) -> Iterator[Job]:
    for workload in workloads.CPU:
        yield Job(workload, ["cpu", *contenders.OPTIONAL, "naive", *ROUNDED], CPU)


def bf16(_: Texts) -> Iterator[Job]:
    """Only where the processor multiplies bf16. Elsewhere torch would be no fair peer."""
    for workload in workloads.CPU if machine.has_native_bf16() else ():
        yield Job(replace(workload, dtype="bfloat16"), ["cpu", "zentorch", "naive", *ROUNDED], CPU)


def growth(_: Texts) -> Iterator[Job]:
    for workload in workloads.by_length("cpu"):
        yield Job(workload, ["cpu", "naive"], CPU, steps=[TRAINING])


PARTS = (fp32, bf16, growth)
