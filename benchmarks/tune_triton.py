"""Times candidate tiles for the 16-bit Triton kernels on this GPU, and rewrites their table.

    python benchmarks/tune_triton.py [--widths 64 128] [--kernels forward decode] [--write]

Candidates compile in parallel. Then each kernel is timed alone on several kinds of work, and the
tiles with the best geometric mean win. Without --write the table is left as it is.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton

from fastattn.backends import triton as backend
from fastattn.bench.inputs import make_inputs
from fastattn.bench.workloads import Workload
from fastattn.core.arguments import build_problem
from fastattn.core.problem import Wanted
from fastattn.kernels import devices, tile_table, tiles
from fastattn.kernels.structs import Tiles

WITH_OPTIONS = " with options"
ROLES = [
    *(name + kind for name in ("forward", "queries", "keys") for kind in ("", WITH_OPTIONS)),
    "decode",
]


class Trial(NamedTuple):
    width: int
    role: str  # its name in a table entry
    shape: Tiles

    @property
    def kernel(self) -> str:
        return self.role.removesuffix(WITH_OPTIONS)


def candidates(width: int, role: str) -> list[Tiles]:
    if role == "decode":
        sizes = [(16, 32, 2), (16, 64, 4), (16, 128, 4), (64, 64, 4)]
    elif width > 128:
        sizes = [(64, 32, 4), (64, 64, 4), (64, 32, 8), (128, 32, 8), (128, 64, 8)]
    elif role.startswith("keys"):
        sizes = [(64, 32, 4), (64, 64, 4), (128, 32, 8), (128, 64, 8)]
        sizes += [(64, 128, 4), (128, 32, 4)] if width <= 64 else []
    else:
        sizes = [(64, 64, 4), (64, 128, 4), (128, 64, 8), (128, 128, 8)]
        sizes += [(128, 64, 4)] if width <= 64 else [(64, 32, 4)]
    return [Tiles(*size, stages) for size in sizes for stages in (2, 3)]


def workloads(width: int, role: str) -> list[Workload]:
    def work(name: str, length: int, **kind: Any) -> Workload:
        sizes = 16384 // length, 2048 // width, length, length, width
        return Workload(name, *sizes, dtype="bfloat16", **kind)

    if role == "decode":
        return [
            Workload(f"{batch}x{keys}", batch, 32, 1, keys, width, group=4, dtype="bfloat16")
            for batch, keys in ((64, 4096), (8, 32768), (1, 131072), (24, 8192))
        ]
    if role.endswith(WITH_OPTIONS):
        masked = [work(kind, 8192, mask=kind) for kind in ("window", "documents")]
        return [*masked, work("relative", 2048, bias="relative")]
    return [
        work(f"{'causal' if causal else 'dense'}-{length}", length, causal=causal)
        for length in (512, 8192)
        for causal in (False, True)
    ]


@contextlib.contextmanager
def trying(trial: Trial, launch: Callable[..., None]) -> Iterator[None]:
    """Give one kernel the trial's tiles, and send every launch to `launch`."""
    choose = tiles.choose

    def chosen(*key: Any) -> Tiles:
        return trial.shape if key[-1] == trial.kernel else choose(*key)

    with (
        mock.patch.object(tiles, "choose", chosen),
        mock.patch.object(devices.Device, "launch", launch),
    ):
        yield


def run_passes(trial: Trial, workload: Workload) -> None:
    backward = trial.kernel in ("queries", "keys")
    x = make_inputs(workload, torch.device("cuda"), backward)
    problem = build_problem(x.q, x.k, x.v, **x.options)
    result = backend.forward(problem, with_stats=True)
    if x.d_out is not None:
        wanted = Wanted(True, True, True, False, x.table is not None, False)
        backend.backward(problem, result, x.d_out, None, wanted)


def compile_trial(trial: Trial) -> bool:
    """Fill Triton's cache on disk, and say whether the tiles fit with all their stages."""
    launch, fits = devices.Device.launch, []

    def only_compile(device: Any, kernel: Any, programs: int, variant: Any, *args: Any) -> None:
        if kernel.__name__ == f"{trial.kernel}_kernel":
            fits.append(device.compile(kernel, variant, args).metadata.num_stages == variant.stages)
        elif kernel.__name__.startswith("list"):
            launch(device, kernel, 0, variant, *args)

    with trying(trial, only_compile), contextlib.suppress(triton.OutOfResources):
        for workload in workloads(trial.width, trial.role):
            run_passes(trial, workload.capped(512))
        return all(fits)
    return False


def milliseconds(trial: Trial, workload: Workload) -> float:
    launch = devices.Device.launch
    times: list[float] = []

    def timed(device: Any, kernel: Any, *args: Any) -> None:
        launch(device, kernel, *args)
        if kernel.__name__ == f"{trial.kernel}_kernel":
            events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
            for event in events:
                launch(device, kernel, *args)
                event.record()
            torch.cuda.synchronize()
            times.extend(start.elapsed_time(end) for start, end in itertools.pairwise(events))

    with trying(trial, timed):
        run_passes(trial, workload)
    return statistics.median(times)


def best_of(trials: list[Trial]) -> Tiles:
    width, role, _ = trials[0]
    kinds, means = workloads(width, role), {}
    print(f"\n{role}, width {width}: ms for {', '.join(w.name for w in kinds)}")
    for trial in trials:
        times = [milliseconds(trial, workload) for workload in kinds]
        means[trial.shape] = statistics.geometric_mean(times)
        print(f"  {tuple(trial.shape)!s:18}", *(f"{time:7.3f}" for time in times), flush=True)
    return min(means, key=means.__getitem__)


def table_source(table: dict[Any, dict[str, Any]]) -> str:
    """The module tile_table.py with these entries."""
    lines = [Path(tile_table.__file__).read_text().partition(" = {")[0] + " = {"]
    for (arch, size, width), entry in table.items():
        lines.append(f'    ("{arch}", {size}, {width}): {{')
        lines += [f'        "{role}": {tuple(shape)},' for role, shape in entry.items()]
        lines.append("    },")
    return "\n".join([*lines, "}", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--widths", type=int, nargs="+", choices=(64, 128, 256), default=[64, 128])
    parser.add_argument("--kernels", nargs="+", choices=ROLES, default=ROLES)
    parser.add_argument("--processes", type=int, default=min(12, multiprocessing.cpu_count()))
    parser.add_argument("--write", action="store_true", help="rewrite tile_table.py")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU to tune for")

    pairs = itertools.product(args.widths, args.kernels)
    trials = [Trial(*pair, shape) for pair in pairs for shape in candidates(*pair)]
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
        trials = list(itertools.compress(trials, pool.map(compile_trial, trials)))

    arch, table = devices.device_at(torch.cuda.current_device()).name, dict(tile_table.TABLE)
    for (width, role), group in itertools.groupby(trials, key=lambda trial: trial[:2]):
        entry = table.get((arch, 2, width), table[tiles.entry_for(arch, 2, width)])
        table[arch, 2, width] = {**entry, role: best_of(list(group))}
        print(f"  best: {tuple(table[arch, 2, width][role])}")
    if args.write:
        Path(tile_table.__file__).write_text(table_source(table))


if __name__ == "__main__":
    main()
