"""`fastattn bench`."""

import argparse
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fastattn import backends
from fastattn.bench import contenders, machine, measure, sides, tables, workers, workloads
from fastattn.bench.measure import FORWARD, TRAINING, Job
from fastattn.bench.results import ROUNDED, BenchReport, Row, is_ours
from fastattn.bench.timing import Effort
from fastattn.cli import bench_model, display, options
from fastattn.core.problem import MAX_HEAD_DIM

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_KERNEL_OPTIONS = (
    "rows",
    "list",
    "peers",
    "sweep",
    "max_length",
    "processes",
    "plot",
    "shape",
    "precision",
)
_SHAPE_OPTIONS = ("mask", "causal", "dropout")
_SHAPE = re.compile(r"(\d+),(\d+)(?:\((\d+)\))?,(\d+),(\d+),(\d+)(?:/(\d+))?")
_GPU_EFFORT = Effort(seconds=0.06)
# Each holds a copy of torch and a context on the card.
_MOST_PROCESSES, _BYTES_A_PROCESS = 16, 4 * 10**9


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("bench", help="time fastattn beside torch and other peers")
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="names, their first words or globs (default: all)")
    add("--list", action="store_true", help="print the workloads and stop")
    add("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add("--dtype", nargs="+", choices=_DTYPES, help="default: fp32, and bf16 where it is native")
    add("--backend", nargs="+", choices=backends.NAMES, help="default: all for the device")
    add("--peers", nargs="*", choices=(*contenders.PEERS, "all"), help="who runs beside torch")
    add("--sweep", action="store_true", help="run the shape sweep in place of the main table")
    add("--precision", nargs="*", choices=ROUNDED, help="beside exact; default on a CPU: both")
    add("--forward", action="store_true", help="leave out the backward pass")
    add("--max-length", type=options.positive, metavar="N", help="shorten every sequence to N")
    add("--threads", type=options.positive, metavar="N", help="default: torch's")
    add("--rounds", type=options.positive, metavar="N", help="most timed turns of a contender")
    add("--seconds", type=options.seconds, metavar="S", help="timing after which one sits out")
    add("--processes", type=options.positive, metavar="N", help="to compile in; default on a GPU")
    add("--json", type=Path, metavar="FILE", help="write the results there, row by row")
    add("--plot", type=Path, metavar="FILE", help="draw time and memory against length")
    add = parser.add_argument_group("your own case, in place of the table").add_argument
    sizes = "batch, heads(key heads), queries, keys, head dim/value dim, as '4,32(8),1,8192,128'"
    add("--shape", type=_shape, metavar="B,H,L,S,D", help=sizes)
    add("--mask", choices=workloads.MASKS, help="a bool mask of this kind")
    add("--causal", action="store_true", help="query i sees keys 0 to i")
    add("--dropout", type=_rate, metavar="P", help="the share of weights to drop")
    bench_model.add_arguments(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    _refuse_stray_options(args)
    device = options.device(args.device, must_exist=not args.list)
    jobs = _jobs(args, device)
    if args.list:
        for job in jobs:
            print(f"{job.workload.name:20} {job.workload.dtype:9} {job.workload.shape}")
        return 0
    plots = _plotting(args.plot) if args.plot else None
    options.check_outputs([args.json, args.plot], [args.text])
    backend = _first_available(args.backend or options.backends_for(device))
    with machine.threads(args.threads), sides.ending_processes(), display.progress() as progress:
        report = BenchReport(device.type, machine.environment(device))
        if args.model:
            dtypes = args.dtype or (["fp32"] if device.type == "cpu" else _default_dtypes(False))
            dtypes = [_DTYPES[name] for name in dtypes]
            fixed = backend if args.backend else None
            found = bench_model.measured(args, device, dtypes, fixed, progress)
        else:
            report.peak_flops = machine.peak_flops(device)
            report.bandwidth = machine.bandwidth(device)
            torch.cuda.empty_cache()
            found = measured(jobs, args.processes, progress)
        for rows in found:
            report.rows += rows
            if args.json:
                report.save(args.json)
        if report.peak_flops and device.type == "cpu":
            # It is read in a fraction of a second, and a busy moment would flatter every row.
            report.peak_flops = max(report.peak_flops, machine.peak_flops(device) or 0)
            if args.json:
                report.save(args.json)
    print(display.wrapped(tables.summary(report)))
    for each in tables.tables(report):
        display.show(each)
    if plots:
        plots.against_length(report, args.plot)
    ours = [cell for row in report.rows for name, cell in row.cells.items() if is_ours(name)]
    return int(any(cell.is_fault for cell in ours))


def _shape(text: str) -> workloads.Workload:
    """Reads a shape as the tables print it."""
    if not (match := _SHAPE.fullmatch(",".join(map(str.strip, text.split(","))))):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not five sizes, as 1,8,1024,1024,64 or 4,32(8),1,8192,192/128"
        )
    batch, heads, key_heads, queries, keys, head_dim, value_dim = (
        options.positive(size) if size else 0 for size in match.groups()
    )
    if (widest := max(head_dim, value_dim)) > MAX_HEAD_DIM:
        raise argparse.ArgumentTypeError(f"the head dim is at most {MAX_HEAD_DIM}, not {widest}")
    if key_heads and heads % key_heads:
        raise argparse.ArgumentTypeError(f"{heads} heads do not divide among {key_heads} key heads")
    group, other_dim = heads // (key_heads or heads), value_dim if value_dim != head_dim else 0
    return workloads.Workload(
        "yours", batch, heads, queries, keys, head_dim, group, other_dim or None
    )


def _rate(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a rate from 0 to below 1")
    return float(text)


def _own_workload(args: argparse.Namespace, device: torch.device) -> workloads.Workload:
    own = replace(args.shape, mask=args.mask, causal=args.causal, dropout=args.dropout or 0.0)
    # Inputs, results and gradients in fp32, for torch and for the contender beside it.
    width = max(own.head_dim, own.value_dim or 0)
    needed = 24 * own.batch * own.heads * (own.queries + own.keys) * width
    if own.mask and (own.mask != "padding" or own.causal):
        needed += 5 * own.batch * own.queries * own.keys
    if not args.list and needed > (free := machine.free_memory(device)):
        raise ValueError(
            f"--shape {own.shape} needs about {needed / 1e9:.0f} GB, and {free / 1e9:.0f} are free"
        )
    return own


def _refuse_stray_options(args: argparse.Namespace) -> None:
    for name in () if args.shape else _SHAPE_OPTIONS:
        if getattr(args, name):
            raise ValueError(f"--{name} needs --shape")
    if args.shape and (args.rows or args.sweep):
        raise ValueError("--shape does not go with a ROW or --sweep")
    for name in _KERNEL_OPTIONS if args.model else bench_model.OPTIONS:
        if getattr(args, name):
            option = "a ROW" if name == "rows" else f"--{name.replace('_', '-')}"
            raise ValueError(f"{option} {'does not go with' if args.model else 'needs'} --model")


def _plotting(path: Path) -> ModuleType:
    try:
        from fastattn.bench import plots
    except ModuleNotFoundError as error:
        raise ImportError("--plot needs matplotlib: pip install matplotlib") from error
    plots.require_known_format(path)
    return plots


def _jobs(args: argparse.Namespace, device: torch.device) -> list[Job]:
    on_cpu = device.type == "cpu"
    table = workloads.SWEEP if args.sweep else workloads.CPU if on_cpu else workloads.GPU
    chosen = [_own_workload(args, device)] if args.shape else workloads.pick(table, args.rows)
    dtypes = args.dtype or ([] if on_cpu and args.sweep else _default_dtypes(on_cpu))
    if dtypes:
        chosen = [replace(w, dtype=_DTYPES[dtype]) for dtype in dtypes for w in chosen]
    ours = args.backend or options.backends_for(device)
    effort = Effort() if on_cpu else _GPU_EFFORT
    effort = Effort(args.rounds or effort.rounds, args.seconds or effort.seconds)
    rounded = args.precision
    if rounded is None:
        rounded = ROUNDED if on_cpu and not args.sweep else ()
    names = list(dict.fromkeys([*ours, *_peers(args, on_cpu), *rounded]))
    steps = (FORWARD,) if args.forward else (FORWARD, TRAINING)
    jobs = [Job(workload, names, device, effort, steps) for workload in chosen]
    for workload in workloads.by_length(device.type) if args.plot else ():
        workload = replace(workload, dtype=chosen[0].dtype)
        jobs.append(Job(workload, [*ours, "naive"], device, effort, steps[-1:]))
    if args.max_length:
        return [replace(job, workload=job.workload.capped(args.max_length)) for job in jobs]
    return jobs


def _default_dtypes(on_cpu: bool) -> list[str]:
    if not on_cpu:
        native = not torch.cuda.is_available() or torch.cuda.is_bf16_supported(False)
        return ["bf16" if native else "fp16"]
    return ["fp32", "bf16"] if machine.has_native_bf16() else ["fp32"]


def _peers(args: argparse.Namespace, on_cpu: bool) -> Iterable[str]:
    if args.peers is None:
        return () if args.sweep else ("naive",) if on_cpu else contenders.GPU_PEERS
    if "all" in args.peers:
        return (*contenders.OPTIONAL, "naive") if on_cpu else contenders.GPU_PEERS
    return args.peers


def _first_available(names: list[str]) -> str:
    reasons = []
    for name in names:
        reason = backends.load(name).unavailable()
        if reason is None:
            return name
        reasons.append(f"the {name} back end is unavailable: {reason}")
    raise RuntimeError("; ".join(reasons))


def measured(jobs: Sequence[Job], processes: int | None, progress: Any) -> Iterator[list[Row]]:
    device = jobs[0].device
    if device.type == "cpu" and processes is None:
        # The first call of each kind loads code, which would count as its memory.
        ours = [name for name in jobs[0].names if is_ours(name)]
        measure.warm(replace(jobs[0], workload=jobs[0].workload.capped(64), names=ours))
        found: Iterable[list[Row]] = map(measure.measure, jobs)
    else:
        memory = min(machine.free_memory(device), machine.free_memory(torch.device("cpu")))
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 4
        processes = processes or max(1, min(cores, _MOST_PROCESSES, memory // _BYTES_A_PROCESS))
        compiling = progress.add_task("compiling", total=len(jobs))
        found = workers.measure_all(jobs, processes, lambda: progress.advance(compiling))
    return iter(progress.track(found, total=len(jobs), description="measuring"))
