"""The benchmark page, from the reports that `publish` keeps."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from fastattn.bench import plots, tables
from fastattn.bench.results import Report

_METHOD = Path(__file__).with_name("method.md")

_OPENING = """\
# Benchmarks

`python -m benchmarks.publish` measures the CPU parts and writes this page. Do not edit it by hand.
Times are medians in milliseconds. `vs X` is X's time over ours, so above 1 we are ahead, and
`vs best` is against the row's fastest peer. Those columns are for exact arithmetic, and `high` and
`int8` are the [lower precisions](precision.md). [Method](#method) has the rest.
"""

# Each section shows the runs whose names begin with its key.
_SECTIONS = {
    "cpu-fp32": "CPU, fp32",
    "cpu-bf16": "CPU, bf16",
    "cpu-flex": "CPU, against compiled FlexAttention",
    "sweep": "CPU, other shapes",
    "model": "CPU, whole models",
    "gpu": "GPU",
}


def write(path: Path, folder: Path, runs: Mapping[str, str]) -> None:
    parts = [_OPENING]
    for key, title in _SECTIONS.items():
        reports = [
            (run, Report.load(file))
            for run in runs
            if run.startswith(key)
            for file in sorted(folder.glob(f"*/{run}.json"), reverse=True)
        ]
        parts.append(f"## {title}\n")
        for hardware in dict.fromkeys(report.hardware for _, report in reports):
            own = [(run, report) for run, report in reports if report.hardware == hardware]
            commands = "".join(f"fastattn bench {r.arguments or runs[run]}\n" for run, r in own)
            parts += [f"### {_as_text(hardware)}\n", f"```sh\n{commands}```\n"]
            for index, report in enumerate(_by_machine([report for _, report in own])):
                parts += _section(report, folder, f"{folder_of(report)}/{key}{index or ''}")
        if missing := [run for run in runs if run.startswith(key) and run not in dict(reports)]:
            parts.append(f"Not measured: {', '.join(missing)}.\n")
    parts.append(_METHOD.read_text(encoding="utf-8"))
    path.write_text("\n".join(parts), encoding="utf-8")


def folder_of(report: Report) -> str:
    """Each processor and each card keeps its own figures."""
    return "-".join(re.findall(r"[a-z0-9]+", report.hardware.lower()))


def _by_machine(reports: list[Report]) -> list[Report]:
    """Runs share a table only if they share their hardware and versions."""
    merged: dict[str, Report] = {}
    for report in reports:
        merged.setdefault(tables.summary(report), replace(report, rows=[])).rows += report.rows
    return list(merged.values())


def _section(whole: Report, folder: Path, stem: str) -> Iterator[str]:
    report, growing = whole.split()
    yield f"Measured on: {_as_text(tables.summary(report))}.\n"
    if report.rows and report.rows[0].workload and len(report.rows) > 3:
        plots.ratios(report, folder / f"{stem}.png")
        yield f"![The fastest peer's time over ours]({folder.name}/{stem}.png)\n"
    for table in tables.tables(report):
        yield f"#### {table.title}\n"
        rule = ["---", *["--:"] * (len(table.header) - 1)]
        lines = [[_as_text(cell) for cell in line] for line in (table.header, *table.lines)]
        yield "".join(f"| {' | '.join(line)} |\n" for line in (lines[0], rule, *lines[1:]))
        if table.notes:
            yield "".join(f"- {_as_text(note)}\n" for note in table.notes)
    if losses := tables.losses(report):
        yield "#### Where a peer is faster\n"
        yield "".join(f"- {_as_text(loss)}\n" for loss in losses)
    elif all(row.ours for row in report.rows):
        yield "No peer is faster on any of these rows.\n"
    if growing:
        plots.against_length(whole, folder / f"{stem}-length.png")
        yield f"![Time and memory against length]({folder.name}/{stem}-length.png)\n"


def _as_text(text: str) -> str:
    """Names of models and messages of errors are not Markdown."""
    return re.sub(r"([\\`*_\[\]<>|~$&])", r"\\\1", " ".join(text.split()))
