"""The benchmark pages, from the reports that `publish` keeps.

The first page sums up one machine. Behind it are a page of full tables for each machine, and the
method.
"""

import html
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks import gains
from benchmarks.gains import Runs
from fastattn.bench import plots, tables
from fastattn.bench.results import ROUNDED, Report, Row

_METHOD = Path(__file__).with_name("method.md")
_NOTICE = "<!-- `python -m benchmarks.publish` writes this page. Do not edit it by hand. -->\n"

# Each section of a machine's page shows the runs whose names begin with its key.
_SECTIONS = {
    "job": "Jobs on whole models",
    "model": "Steps of whole models",
    "cpu-fp32": "Kernels in fp32",
    "cpu-bf16": "Kernels in bf16",
    "sweep": "Other shapes",
    "cpu-flex": "Dense masks against FlexAttention",
    "flex": "Mask and score functions",
    "calls": "Single calls",
    "dropin": "Layouts and the stock Transformer",
    "gpu": "GPU kernels",
}


def write(path: Path, folder: Path, commands: Mapping[str, str]) -> None:
    machines: dict[str, Runs] = {}
    for run, command in commands.items():
        for file in sorted(folder.glob(f"*/{run}.json")):
            report = Report.load(file)
            report.arguments = report.arguments or command
            machines.setdefault(file.parent.name, {})[run] = report
    for name, runs in machines.items():
        _save(folder / name / "index.md", _machine_page(runs, folder / name))
    _save(folder / "method.md", [_METHOD.read_text(encoding="utf-8")])
    _save(path, _summary_page(machines, folder, commands))


def folder_of(report: Report) -> str:
    """Each processor and each card keeps its own figures."""
    return "-".join(re.findall(r"[a-z0-9]+", report.hardware.lower()))


def _save(path: Path, parts: Iterable[str]) -> None:
    path.write_text("\n".join([_NOTICE, *parts]), encoding="utf-8")


def _summary_page(
    machines: dict[str, Runs], folder: Path, commands: Iterable[str]
) -> Iterator[str]:
    processors = [name for name, runs in machines.items() if "gpu" not in runs]
    shown = max(processors, key=lambda name: len(machines[name]), default=None)
    runs, behind = machines[shown] if shown else {}, f"{folder.name}/{shown}/index.md"
    yield "# Benchmarks\n"
    yield (
        "Every figure is the other side's time over fastattn's, so above 1 fastattn is ahead. The\n"
        "two sides run in turns in one process, after a check that their results agree.\n"
        f"[The method]({folder.name}/method.md) has the details, and\n"
        "[`fastattn bench`](commands.md#bench) measures your own machine.\n"
    )
    if runs:
        yield f"This summary is of fp32 on {_as_text(gains.setting(runs))}.\n"
    if gains.draw(runs, folder / "gains.png"):
        yield f"![What whole models and kernels gain]({folder.name}/gains.png)\n"
    for title, summarise, keys in (
        ("Whole models", _models, ("job", "model")),
        ("Kernels", _kernels, ("cpu-fp32", "cpu-bf16", "sweep")),
        ("Mask and score functions", _functions, ("flex", "cpu-flex")),
        ("Single calls", _calls, ("calls", "dropin")),
    ):
        yield f"## {title}\n"
        if not (present := [key for key in keys if gains.rows_of(runs, key)]):
            yield "Not measured yet.\n"
            continue
        yield from summarise(runs)
        links = (f"[{_SECTIONS[key]}]({behind}#{_anchor(_SECTIONS[key])})" for key in present)
        yield f"Full tables, with their commands: {', '.join(links)}.\n"
    yield "## Where fastattn loses\n"
    losses = [loss for report in runs.values() for loss in _losses(report)]
    yield _bullets(losses) if losses else "No peer is faster on any measured row.\n"
    yield "## Machines\n"
    lines = [
        [
            f"[{_as_text(_hardware(own))}]({folder.name}/{name}/index.md)",
            ", ".join(sorted({run.environment.get("fastattn", "-") for run in own.values()})),
            ", ".join(own),
        ]
        for name, own in machines.items()
    ]
    yield _table(["full tables", "fastattn's version", "runs"], lines, texts=3)
    measured = {run for own in machines.values() for run in own}
    if missing := [run for run in commands if run not in measured]:
        yield f"Not measured: {', '.join(missing)}.\n"


def _models(runs: Runs) -> Iterator[str]:
    yield (
        "The other side is the same model on transformers' `sdpa` attention and default cache.\n"
        "Rows marked unpad use [`unpad=True`](unpadding.md). Runs of release 0.2.0 convert\n"
        "attention alone: [fused layers](fused.md) have their own figures.\n"
    )
    lines = [[_as_text(title), _times(gain)] for title, gain in gains.of_models(runs).items()]
    yield _table(["work", "gain"], lines)


def _kernels(runs: Runs) -> Iterator[str]:
    yield (
        '"torch" is `scaled_dot_product_attention`. The last two columns are the forward gains\n'
        "over torch at the [lower precisions](precision.md), and all others are for exact fp32.\n"
    )
    lines = []
    for name, (forward, both) in gains.of_kernels(runs).items():
        best = gains.fastest_peer(forward)
        lines.append(
            [
                name,
                forward.shape,
                _times(forward.ratio("torch", forward.ours)),
                f"{_times(forward.ratio(best, forward.ours))} ({best})",
                _times(both and both.ratio("torch", both.ours)),
                *(_times(forward.ratio("torch", precision)) for precision in ROUNDED),
            ]
        )
    header = ["workload", "B,H,L,S,D", "forward: torch", "forward: fastest peer"]
    yield _table([*header, "with backward: torch", *(f"`{p}`" for p in ROUNDED)], lines, texts=2)


def _functions(runs: Runs) -> Iterator[str]:
    yield "[`flex_attention`](flex.md) is set against the other ways to the same result.\n"
    # A title names its peer after a semicolon.
    yield _ranges(
        gains.rows_of(runs, "flex"), lambda row: f"{row.step}: {row.name.split('; ')[-1]}"
    )


def _calls(runs: Runs) -> Iterator[str]:
    yield "Each interface is set against its counterpart, from tiny inputs to large ones.\n"
    yield _ranges(gains.rows_of(runs, "calls"), lambda row: row.name)


def _ranges(rows: list[Row], group_of: Callable[[Row], str]) -> str:
    groups: dict[str, list[float]] = {}
    for row in rows:
        groups.setdefault(group_of(row), []).append(gains.over_peer(row))
    lines = [[name, str(len(x)), _times(min(x)), _times(max(x))] for name, x in groups.items()]
    return _table(["work", "cases", "worst", "best"], lines) if lines else ""


def _losses(report: Report) -> list[str]:
    if not _is_in_pairs(report):
        return [_as_text(loss) for loss in tables.losses(report.split()[0])]
    return [
        f"{row.name}{row.shape and f' ({row.shape})'}: {gains.over_peer(row):.2f}"
        for row in report.rows
        if round(gains.over_peer(row), 2) < 1
    ]


def _machine_page(runs: Runs, folder: Path) -> Iterator[str]:
    yield f"# {_as_text(_hardware(runs))}\n"
    yield (
        "Times are medians in milliseconds. A ratio or `vs X` is the other's time over ours, so\n"
        "above 1 we are ahead. `vs best` is against the row's fastest peer. Those columns are for\n"
        "exact arithmetic, and `high` and `int8` are the [lower precisions](../../precision.md).\n"
        "[The method](../method.md) has the rest.\n"
    )
    for key, title in _SECTIONS.items():
        if reports := [report for run, report in runs.items() if run.startswith(key)]:
            yield f"## {title}\n"
            yield "```sh\n" + "".join(f"{report.arguments}\n" for report in reports) + "```\n"
            for index, report in enumerate(_by_versions(reports)):
                yield f"Measured on: {_as_text(tables.summary(report))}.\n"
                if _is_in_pairs(report):
                    yield _pairs(report.rows)
                else:
                    yield from _section(report, folder, f"{key}{index or ''}")


def _by_versions(reports: list[Report]) -> list[Report]:
    """Runs share a table only if they share their hardware and versions."""
    merged: dict[str, Report] = {}
    for report in reports:
        merged.setdefault(tables.summary(report), replace(report, rows=[])).rows += report.rows
    return list(merged.values())


def _is_in_pairs(report: Report) -> bool:
    """The scripts set one peer against fastattn in each row, and `fastattn bench` sets several."""
    return report.arguments.startswith("python")


def _pairs(rows: list[Row]) -> str:
    has_shapes = any(row.shape for row in rows)
    lines = []
    for row in rows:
        cells = row.cells.values()
        times = [f"{float(f'{1000 * cell.seconds:.3g}'):g}" for cell in cells]
        peaks = ", ".join("-" if c.memory is None else f"{c.memory / 1e6:.0f}" for c in cells)
        last = row.shape if has_shapes else peaks
        lines.append([row.name, *times, _times(gains.over_peer(row)), last])
    last = "B, H, L, S, D" if has_shapes else "peak MB: peer, fastattn"
    return _table(["work", "peer ms", "fastattn ms", "ratio", last], lines)


def _section(whole: Report, folder: Path, stem: str) -> Iterator[str]:
    report, growing = whole.split()
    if report.rows and report.rows[0].workload and len(report.rows) > 3:
        plots.ratios(report, folder / f"{stem}.png")
        yield f"![The fastest peer's time over ours]({stem}.png)\n"
    for table in tables.tables(report):
        yield f"### {table.title}\n"
        header, *lines = ([_as_text(x) for x in line] for line in (table.header, *table.lines))
        yield _table(header, lines)
        if table.notes:
            yield _bullets(map(_as_text, table.notes))
    if losses := _losses(report):
        yield "### Where a peer is faster\n"
        yield _bullets(losses)
    elif all(row.ours for row in report.rows):
        yield "No peer is faster on any of these rows.\n"
    if growing:
        plots.against_length(whole, folder / f"{stem}-length.png")
        yield f"![Time and memory against length]({stem}-length.png)\n"


def _hardware(runs: Runs) -> str:
    return next(iter(runs.values())).hardware


def _table(header: Sequence[str], lines: Iterable[Sequence[str]], texts: int = 1) -> str:
    """The columns after the first `texts` hold figures."""
    rule = ["---" if column < texts else "--:" for column in range(len(header))]
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *lines))


def _bullets(items: Iterable[str]) -> str:
    return "".join(f"- {item}\n" for item in items)


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _anchor(title: str) -> str:
    return title.lower().replace(" ", "-")


def _as_text(text: str) -> str:
    """Names of models and messages of errors are not Markdown."""
    escaped = re.sub(r"([\\`*_\[\]|])", r"\\\1", html.escape(" ".join(text.split()), quote=False))
    return escaped.replace("~", "&#126;").replace("$", "&#36;")
