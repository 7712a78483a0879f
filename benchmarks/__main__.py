"""Measures suites of the benchmark page, or parts of them, and prints their rows.

python -m benchmarks calls.decoding embedding --data multi30k/
"""

import argparse
import importlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.contest import EFFORT, Contest, Figure, Texts, quiet_transformers
from benchmarks.suites import SUITES
from fastattn.bench import machine, measure, runner, sides, tables
from fastattn.bench.measure import Job
from fastattn.bench.results import BenchReport, Cell, Row
from fastattn.bench.timing import ENOUGH_ROUNDS, STEADY, Effort, uncertainty
from fastattn.cli.options import check_outputs, positive

CPU = torch.device("cpu")


def measured(item: Contest | Job, part: str, effort: Effort) -> list[Row]:
    """Its rows. One that is not steady is measured again, and the steadier of the two is kept."""
    rows = _rows_of(item, part, effort)
    if effort.rounds < ENOUGH_ROUNDS or max(map(_uncertainty, rows)) <= STEADY:
        return rows
    pairs = zip(rows, _rows_of(item, part, effort), strict=True)
    return [min(pair, key=_uncertainty) for pair in pairs]


def _rows_of(item: Contest | Job, part: str, effort: Effort) -> list[Row]:
    if isinstance(item, Job):
        return measure.measure(replace(item, effort=effort))
    cells = {name: Cell() for name in item.contenders}
    with torch.set_grad_enabled(item.with_gradients):
        runner.run(item.contenders, item.check, cells, CPU, effort)
    return [Row(item.title, ",".join(map(str, item.shape)), "float32", part, cells)]


def _uncertainty(row: Row) -> float:
    """The worse of our time's and the fastest peer's. A fault counts as certain, so it is kept."""
    if any(cell.is_fault for cell in row.cells.values()):
        return 0.0
    names = filter(None, (row.ours, row.best_peer))
    return max((uncertainty(row.cells[name].samples) for name in names), default=0.0)


def lines_of(row: Row) -> Iterator[str]:
    yield ", ".join(filter(None, (row.name, row.shape, row.workload and row.step)))
    for name, cell in row.cells.items():
        if not cell.samples:
            yield f"    {name:28}{cell.status}: {cell.note}"
            continue
        ratio = row.ratio(name, row.ours) if name != row.ours else None
        time = f"{tables.figure(1000 * cell.seconds):>8} ms {len(cell.samples):3} rounds"
        yield f"    {name:28}{time}{ratio or ''!s:>9}  {cell.note}".rstrip()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="+", metavar="SUITE[.PART]", help=f"of {', '.join(SUITES)}")
    add("--data", type=Path, metavar="FOLDER", help=f"Multi30K's {', '.join(Texts.FILES)}")
    add("--rounds", type=positive, metavar="N", help="the most turns of a contender")
    add("--json", type=Path, metavar="FILE", help="keep every sample there")
    args = parser.parse_args(argv)
    parts = []
    for suite, _, part in (name.partition(".") for name in args.names):
        if suite not in SUITES:
            parser.error(f"no suite is called {suite}")
        known = {f.__name__: f for f in importlib.import_module(f"benchmarks.suites.{suite}").PARTS}
        if part and part not in known:
            parser.error(f"the parts of {suite} are {', '.join(known)}")
        parts += [known[part]] if part else known.values()

    texts = Texts(args.data)
    if missing := texts.missing(name.partition(".")[0] for name in args.names):
        parser.error(missing)
    check_outputs([args.json], [])

    quiet_transformers()
    warnings.filterwarnings(
        "ignore", ".*nested.tensor|the limit on new tokens|`past_key_values` is"
    )
    device = torch.device("cuda") if args.names == ["gpu"] else CPU
    report = BenchReport(device.type, machine.environment(device))
    report.environment |= machine.versions(("llama-cpp-python", "ctranslate2"))
    report.peak_flops, report.bandwidth = machine.peak_flops(device), machine.bandwidth(device)
    print(tables.summary(report), flush=True)
    effort = replace(EFFORT, rounds=args.rounds or EFFORT.rounds)
    for part in parts:
        torch.manual_seed(0)
        with sides.ending_processes():
            for item in part(texts):
                if isinstance(item, Figure):
                    report.figures[item.title] = item.value
                    print(f"{item.title}: {item.value}", flush=True)
                    continue
                for row in measured(item, part.__name__, effort):
                    report.rows.append(row)
                    print(*lines_of(row), sep="\n", flush=True)
    # It is read in a fraction of a second, and a busy moment would flatter every row.
    report.peak_flops = max(report.peak_flops or 0, machine.peak_flops(device) or 0)
    if args.json:
        report.save(args.json)
    return int(any(cell.is_fault for row in report.rows for cell in row.cells.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ModuleNotFoundError as error:
        sys.exit(f"{error.name} is not installed: pip install '.[benchmarks]'")
