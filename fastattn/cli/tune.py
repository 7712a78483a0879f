"""`fastattn tune`: measures a card, for the choice of kernel to follow."""

import argparse
import contextlib
import math
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fastattn import backends
from fastattn.backends import cards, tuning
from fastattn.backends.cards import Card
from fastattn.backends.tuning import CallKind, Tuning
from fastattn.bench import tune
from fastattn.bench.results import Row, is_ours
from fastattn.bench.tables import Table
from fastattn.cli import bench, display, options

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_INTERPRETER = Card("Triton's interpreter", "interpreter")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("tune", help="time our GPU kernels, and store which to choose")
    add = parser.add_argument
    add("--device", default="cuda", help="cuda (the default) or cuda:N")
    add("--dtype", choices=_DTYPES, help="default: bf16 if the card has it, or else fp16")
    add(
        "--head-dims",
        nargs="+",
        type=int,
        choices=(64, 128, 256),
        default=[64, 128],
        help="default: 64 and 128",
    )
    add("--no-tiles", action="store_true", help="keep Triton's tiles, which take most of the time")
    add("--processes", type=options.positive, metavar="N", help="to compile in; default: the cores")
    add("--json", type=Path, metavar="FILE", help="also write the result there")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    device = options.device(args.device)
    card = cards.at(device) or _INTERPRETER
    absent = {name: backends.load(name).unavailable() for name in tuning.GPU_BACKENDS}
    notes = [f"{name} is unavailable: {reason}" for name, reason in absent.items() if reason]
    names = [name for name, reason in absent.items() if not reason]
    if not names:
        raise RuntimeError("; ".join(notes))
    if device.type == "cpu" and torch.cuda.is_available():
        raise ValueError("only GPUs are tuned: give --device cuda or cuda:N")
    paths = [tuning.path_for(card), *filter(None, [args.json])]
    options.check_outputs(paths)
    has_bf16 = device.type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = _DTYPES[args.dtype or ("bf16" if has_bf16 else "fp16")]
    widths = sorted(set(args.head_dims))
    processes = args.processes or (1 if device.type == "cpu" else None)

    # What this run does not measure stays as it was.
    earlier = tuning.for_card(card) or Tuning(card, {}, [], [])
    tuned = replace(earlier, versions=tuning.versions())
    faults: list[str] = []
    kinds: list[CallKind] = []
    with display.progress() as progress:

        def saved(result: Tuning) -> Tuning:
            for path in paths:
                result.save(path)
            return result

        for width in widths:
            # Without the old timings, a kernel that they found wrong is tried again.
            if not args.no_tiles and dtype != "float32" and _runs_triton(device, names):
                jobs = tune.tile_jobs(replace(tuned, timings=[]), device, dtype, width)
                with _scratch_cache_folder():
                    trials = [row for (row,) in bench.measured(jobs, processes, progress)]
                kept = [entry for entry in tuned.tiles if entry.width != width]
                tuned = saved(replace(tuned, tiles=kept + tune.best_tiles(jobs, trials)))
                notes += _rejected_tiles(jobs, trials)
            jobs = tune.timing_jobs(replace(tuned, timings=[]), device, dtype, width, names)
            for rows in tune.by_kind(jobs, bench.measured(jobs, processes, progress)):
                timings = list(map(tune.timing_of, rows))
                new = dict.fromkeys(timing.kind for timing in timings)
                others = [timing for timing in tuned.timings if timing.kind not in new]
                tuned = saved(replace(tuned, timings=others + timings))
                kinds += new
                faults += _faults(rows)

    notes += [*map(_describe_tiles, tuned.tiles), *faults, f"Stored in {paths[0]}"]
    header = ["work", "head dim", "pass", "our fastest", "over torch, by size", "models use ours"]
    lines = [_line(tuned, kind) for kind in kinds]
    display.show(Table(f"{card.name}, {dtype}", header, lines, notes))
    return int(bool(faults))


def _faults(rows: list[Row]) -> list[str]:
    return [
        f"{name} is left out for {row.name} {row.shape}, {row.step}: {cell.note}"
        for row in rows
        for name, cell in row.cells.items()
        if is_ours(name) and cell.is_fault
    ]


def _runs_triton(device: torch.device, names: list[str]) -> bool:
    is_new_enough = device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 0)
    return "triton" in names and is_new_enough


@contextlib.contextmanager
def _scratch_cache_folder() -> Iterator[None]:
    """For the workers' verdicts on tiles that will mostly not be used."""
    before = os.environ.get(cards.FOLDER_VARIABLE)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ[cards.FOLDER_VARIABLE] = folder
        try:
            yield
        finally:
            del os.environ[cards.FOLDER_VARIABLE]
            os.environ.update({} if before is None else {cards.FOLDER_VARIABLE: before})


def _rejected_tiles(jobs: list[tune.TunedJob], rows: list[Row]) -> list[str]:
    """Tiles too large for the card are to be expected, and are not listed."""
    cells = [(job.tuned, row.cells["triton"]) for job, row in zip(jobs, rows, strict=True)]
    faults = {t.tiles[0]: c.note for t, c in cells if t and c.is_fault}
    return [
        f"Rejected {_describe_tiles(entry)}: {note}"
        for entry, note in faults.items()
        if "OutOfResources" not in note
    ]


def _describe_tiles(t: tuning.MeasuredTiles) -> str:
    return (
        f"Triton's {t.kernel} kernel{' with options' * t.with_options} at head dim {t.width} with "
        f"{t.held}x{t.streamed} tiles, {t.warps} warps and {t.stages} stages"
    )


def _line(tuned: Tuning, kind: CallKind) -> list[str]:
    best = next(iter(tuned.ranking(kind)), None)
    rows = [timing.seconds for timing in tuned.timings if timing.kind == kind]
    ratios = [f"{row['torch'] / row[best]:.2f}" if best and "torch" in row else "-" for row in rows]
    least = tuned.least_scores(kind)
    use = "always" if not least else "never" if least == math.inf else f"from {least:,} scores"
    step = "decode" if kind.decoding else "training" if kind.training else "forward"
    return [kind.work, str(kind.width), step, best or "none", " ".join(ratios), use]
