"""The workloads of `fastattn bench` under pytest-benchmark: `pytest benchmarks -k dense`."""

from dataclasses import replace

import pytest
import torch

from fastattn.bench import contenders, measure, runner, timing, workloads
from fastattn.bench.inputs import make_inputs
from fastattn.bench.results import Cell
from fastattn.cli.options import backends_for


def rows():
    cpu = [replace(w, dtype=dtype) for dtype in ("float32", "bfloat16") for w in workloads.CPU]
    tables = {"cpu": cpu, "cuda": workloads.GPU if torch.cuda.is_available() else ()}
    for device, table in tables.items():
        for workload in table:
            # Without hardware for it, the naive formula takes minutes in bf16.
            naive = [] if device == "cpu" and workload.dtype != "float32" else ["naive"]
            for step in ("forward", "training") if workload.backward else ("forward",):
                group = f"{device}-{workload.name}-{workload.dtype}-{step}"
                for name in (*naive, "torch", *backends_for(torch.device(device))):
                    yield pytest.param(
                        workload,
                        torch.device(device),
                        step == "training",
                        name,
                        id=f"{group}-{'fastattn' if name == 'cpu' else name}",
                        marks=pytest.mark.benchmark(
                            group=group, min_rounds=timing.ENOUGH_ROUNDS, max_time=0.5
                        ),
                    )


@pytest.mark.parametrize(("workload", "device", "backward", "name"), list(rows()))
def test_workload(benchmark, workload, device, backward, name):
    inputs = make_inputs(workload, device, backward)
    try:
        function = contenders.prepare(name, inputs)
    except (runner.Absent, runner.Unable) as reason:
        if name == "cpu":
            raise
        pytest.skip(str(reason))
    judge, cell = measure.Judge(inputs), Cell()
    judge("torch", contenders.prepare("torch", inputs)())
    runner.admit(name, function, judge, cell, device)
    benchmark.extra_info |= {"flops": inputs.flops(), "peak bytes": cell.memory}

    @benchmark
    def run():
        function()
        timing.synchronize(device)
