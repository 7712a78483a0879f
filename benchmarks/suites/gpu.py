"""The table of `fastattn bench --device cuda`."""

from collections.abc import Iterator

import torch

from benchmarks.contest import Texts
from fastattn.bench import contenders, workloads
from fastattn.bench.measure import Job


def bf16(_: Texts) -> Iterator[Job]:
    for workload in workloads.GPU:
        yield Job(workload, ["triton", "cuda", *contenders.GPU_PEERS], torch.device("cuda"))


PARTS = (bf16,)
