"""The benchmark pages, from the reports that `publish` keeps.

The first page sums up the machine with the most suites. Each machine has a page of full tables.
"""

import html
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import fastattn
from benchmarks import chart
from benchmarks.contest import STOCK
from benchmarks.suites import ENGINES, SUITES
from fastattn.bench import plots, tables
from fastattn.bench.measure import FORWARD
from fastattn.bench.results import ROUNDED, BenchReport, Ratio, Row

Runs = dict[str, BenchReport]  # one machine's, by suite

_NOTICE = "<!-- `python -m benchmarks.publish` writes this page. Do not edit it by hand. -->\n"
_CALLS = ("sweep", "calls", "functions", "layouts", "switches", "ring")


def write(path: Path, folder: Path) -> None:
    """Reports of another release are left out."""
    machines: dict[str, Runs] = {}
    for suite in SUITES:
        for file in sorted(folder.glob(f"*/{suite}.json")):
            report = BenchReport.load(file)
            if report.environment.get("fastattn") == fastattn.__version__:
                machines.setdefault(file.parent.name, {})[suite] = report
    for name, runs in machines.items():
        _save(folder / name / "index.md", _machine_page(runs))
    _save(path, _summary_page(machines, folder))


def folder_of(report: BenchReport) -> str:
    """Each processor and each card keeps its own figures."""
    return "-".join(re.findall(r"[a-z0-9]+", report.hardware.lower()))


def _save(path: Path, parts: Iterable[str]) -> None:
    path.write_text("\n".join([_NOTICE, *parts]), encoding="utf-8")


def _summary_page(machines: dict[str, Runs], folder: Path) -> Iterator[str]:
    processors = [name for name, runs in machines.items() if "gpu" not in runs]
    yield "# Benchmarks\n"
    yield (
        "A ratio is the other side's time over fastattn's, so above 1 fastattn is ahead.\n"
        "`~` marks one that stayed uncertain by over 5%. [`fastattn bench`](commands.md#bench)\n"
        "measures your own machine and model.\n"
    )
    shown = max(processors, key=lambda name: len(machines[name]), default="")
    if runs := machines.get(shown, {}):
        full = f"{folder.name}/{shown}/index.md"
        yield (
            f"These figures are of fastattn {fastattn.__version__} on {_as_text(_setting(runs))}.\n"
            f"The [full tables]({full}) have every time and setting, and\n"
            f"[every row that fastattn loses]({full}#where-fastattn-loses).\n"
        )
        models, kernels = _rows(runs, *ENGINES), _kernel_rows(runs)
        if models or kernels:
            chart.draw(models, kernels, _setting(runs), folder / "gains.png")
            yield f"![What whole models and kernels gain]({folder.name}/gains.png)\n"
    for section in (_whole_models, _kernels, _calls, _precision):
        yield from section(runs)
    yield from _memory(runs, folder)
    yield from _machines(machines, folder)
    yield "## Method\n"
    yield (
        "The sides take turns for at least seven rounds, each with its best settings, after a\n"
        f"check that their results agree. [The method]({folder.name}/method.md) has the details.\n"
        "This measures everything again and rewrites these pages:\n"
    )
    yield "```sh\npip install '.[benchmarks]'\npython -m benchmarks.publish --data multi30k/\n```\n"


def _whole_models(runs: Runs) -> Iterator[str]:
    yield "## Whole models\n"
    yield (
        "The stock model is transformers' or torch's own, in fp32. fastattn is the same model\n"
        "after `patch`, with `unpad=True` for texts of uneven length. Translation uses\n"
        "[the encoder-decoder](models.md). Rows are in fp32 unless they say otherwise.\n"
    )
    lines = []
    for row in _rows(runs, *ENGINES):
        engine = next(name for name in row.peers if name != STOCK)
        lines.append([row.name, _over(row, STOCK), f"{_over(row, engine)} {engine}"])
    yield _table(["work", "stock", "engine"], lines)
    lines = [[row.name, _over(row, STOCK)] for row in _rows(runs, "models", "training")]
    yield _table(["work", "stock"], lines)


def _kernels(runs: Runs) -> Iterator[str]:
    yield "## Kernels\n"
    yield (
        "Attention alone, in exact fp32. torch is `scaled_dot_product_attention`. The fastest\n"
        "peer is that, the naive formula, FlexAttention, ONNX Runtime, OpenVINO or zentorch.\n"
    )
    trained = {row.name: row for row in _kernel_rows(runs, forward=False)}
    lines = [
        [
            row.name,
            _over(row, "naive"),
            _over(row, "torch"),
            _over_best(row),
            _over_best(trained[row.name]) if row.name in trained else "-",
        ]
        for row in _kernel_rows(runs)
    ]
    yield _table(["workload", "naive", "torch", "fastest peer", "the same with backward"], lines)


def _calls(runs: Runs) -> Iterator[str]:
    yield "## Calls\n"
    yield "Each interface beside its counterpart, from tiny inputs to large ones.\n"
    lines = []
    for suite in filter(runs.__contains__, _CALLS):
        ratios = sorted(filter(None, map(_best_ratio, runs[suite].rows)))
        figures = (ratios[0], ratios[len(ratios) // 2], ratios[-1])
        counts = (len(ratios), sum(map(_is_loss, ratios)))
        lines.append([SUITES[suite], *map(str, (*counts, *figures))])
    yield _table(["", "rows", "lost", "worst", "median", "best"], lines)


def _precision(runs: Runs) -> Iterator[str]:
    yield "## Precision\n"
    yield 'What the [lower precisions](precision.md) that run here gain over `"exact"`:\n'
    lines = []
    for name in ROUNDED:
        gains = sorted(filter(None, (row.ratio(row.ours, name) for row in _kernel_rows(runs))))
        if gains:
            lines.append([f'the kernels, `precision="{name}"`', f"{gains[0]} to {gains[-1]}"])
    lines += [[row.name, str(_best_ratio(row))] for row in _rows(runs, "precision")]
    yield _table(["work", "gain"], lines)
    yield "What they and 8-bit weights do to results. A cosine is of a token's last hidden state.\n"
    figures = runs["precision"].figures if "precision" in runs else {}
    yield _table(["measure", "value"], figures.items())


def _memory(runs: Runs, folder: Path) -> Iterator[str]:
    yield "## Memory\n"
    if "kernels" in runs and runs["kernels"].split()[1]:
        plots.against_length(runs["kernels"], folder / "length.png")
        yield "Our memory grows with the length, and the naive formula's with its square.\n"
        yield f"![Time and memory against length]({folder.name}/length.png)\n"


def _machines(machines: dict[str, Runs], folder: Path) -> Iterator[str]:
    def mean(rows: list[Row], peer: str | None = None) -> str:
        ratios = [row.ratio(peer or row.best_peer, row.ours) for row in rows]
        values = [ratio.value for ratio in ratios if ratio]
        return f"{statistics.geometric_mean(values):.2f}x" if values else "-"

    yield "## Machines\n"
    yield "Gains depend on the processor. These are geometric means over the rows of the chart.\n"
    lines = [
        [
            f"[{_as_text(_hardware(runs))}]({folder.name}/{name}/index.md)",
            mean(_rows(runs, *ENGINES), STOCK),
            mean(_rows(runs, *ENGINES)),
            mean(_kernel_rows(runs) + _rows(runs, "gpu")),
        ]
        for name, runs in machines.items()
    ]
    yield _table(
        ["machine", "models: stock", "models: fastest peer", "kernels: fastest peer"], lines
    )
    if not any("gpu" in runs for runs in machines.values()):
        yield "Nothing has been measured on a GPU.\n"


def _machine_page(runs: Runs) -> Iterator[str]:
    yield f"# {_as_text(_hardware(runs))}\n"
    yield (
        "Times are medians in milliseconds. A ratio or `vs X` is the other's time over ours, so\n"
        "above 1 we are ahead. `python -m benchmarks SUITE` measures one section again, and\n"
        "[the method](../method.md) explains the columns.\n"
    )
    for suite, whole in runs.items():
        report = whole.split()[0]
        yield f"## {SUITES[suite]}\n"
        yield f"Suite `{suite}`, on: {_as_text(tables.summary(report))}.\n"
        if contests := [row for row in report.rows if not row.workload]:
            header = ["work", "peer", "peer ms", "our ms", "ratio", "±", "rounds", "peak MB"]
            lines = [line for row in contests for line in _lines_of(row)]
            yield _table([*header, "our setting"], lines, texts=2)
        for table in tables.tables(replace(report, rows=[r for r in report.rows if r.workload])):
            yield f"### {table.title}\n"
            header, *lines = ([_as_text(x) for x in line] for line in (table.header, *table.lines))
            yield _table(header, lines)
            yield _bullets(map(_as_text, table.notes))
    yield "## Where fastattn loses\n"
    losses = [
        f"{_title(row)}{f', {row.step}' if row.workload else ''}: {ratio} of {row.best_peer}"
        for row in _rows(runs, *runs)
        if (ratio := _best_ratio(row)) and _is_loss(ratio)
    ]
    yield _bullets(losses) or "No peer is faster on any row.\n"


def _lines_of(row: Row) -> Iterator[list[str]]:
    """One for each peer."""
    ours = row.cells[row.ours]
    for name in row.peers:
        cell, ratio = row.cells[name], row.ratio(name, row.ours)
        yield [
            _title(row),
            ", ".join(filter(None, (name, cell.note))),
            *(tables.figure(1000 * each.seconds) for each in (cell, ours)),
            str(ratio),
            f"{ratio.uncertainty:.0%}",
            str(min(len(cell.samples), len(ours.samples))),
            ", ".join("-" if c.memory is None else f"{c.memory / 1e6:.0f}" for c in (cell, ours)),
            ours.note,
        ]


def _rows(runs: Runs, *suites: str) -> list[Row]:
    return [row for suite in suites if suite in runs for row in runs[suite].split()[0].rows]


def _kernel_rows(runs: Runs, forward: bool = True) -> list[Row]:
    rows = _rows(runs, "kernels")
    return [row for row in rows if row.dtype == "float32" and (row.step == FORWARD) == forward]


def _best_ratio(row: Row) -> Ratio | None:
    return row.ratio(row.best_peer, row.ours)


def _is_loss(ratio: Ratio) -> bool:
    return round(ratio.value, 2) < 1


def _over(row: Row, peer: str | None) -> str:
    return str(row.ratio(peer, row.ours) or "-")


def _over_best(row: Row) -> str:
    return f"{_over(row, row.best_peer)} {row.best_peer}"


def _title(row: Row) -> str:
    return f"{row.name} ({row.shape})" if row.shape else row.name


def _hardware(runs: Runs) -> str:
    return next(iter(runs.values())).hardware


def _setting(runs: Runs) -> str:
    """The processor, with every thread count and version of torch that a suite used."""
    threads, torch = (
        " or ".join(sorted({report.environment[key] for report in runs.values()}))
        for key in ("threads", "torch")
    )
    return f"{_hardware(runs)}, {threads} thread{'s' * (threads != '1')}, torch {torch}"


def _table(header: Sequence[str], lines: Iterable[Sequence[str]], texts: int = 1) -> str:
    """The columns after the first `texts` hold figures."""
    if not (lines := list(lines)):
        return "Not measured.\n"
    rule = ["---" if column < texts else "--:" for column in range(len(header))]
    rows = "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *lines))
    return rows.replace("~", "&#126;")  # two in a line would strike it through on GitHub


def _bullets(items: Iterable[str]) -> str:
    return "".join(f"- {item}\n" for item in items)


def _as_text(text: str) -> str:
    """Names of hardware and messages of errors are not Markdown."""
    escaped = re.sub(r"([\\`*_\[\]|])", r"\\\1", html.escape(" ".join(text.split()), quote=False))
    return escaped.replace("~", "&#126;").replace("$", "&#36;")
