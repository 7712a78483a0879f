"""A report as tables of plain text, for the terminal and for the docs alike."""

from collections.abc import Callable
from dataclasses import dataclass, field

from fastattn.bench.contenders import BASELINE, TORCH_KERNELS
from fastattn.bench.results import ROUNDED, BenchReport, Row, is_ours
from fastattn.bench.timing import ENOUGH_ROUNDS, STEADY

_STATUS_WORDS = {"absent": "absent", "unable": "n/a", "failed": "FAILED", "disagrees": "WRONG"}
DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_ROUGH = (
    f"~ marks a ratio from under {ENOUGH_ROUNDS} rounds, or from a time that is uncertain by over"
    f" {STEADY:.0%}. Raise --seconds or --rounds to steady it."
)

Column = tuple[str, Callable[[Row], str]]


@dataclass
class Table:
    title: str
    header: list[str]
    lines: list[list[str]]
    notes: list[str] = field(default_factory=list)


def tables(report: BenchReport) -> list[Table]:
    """One for each step of a whole model, and for each dtype and step of the workloads."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in report.rows:
        if row.workload:
            groups.setdefault((row.dtype, row.step), []).append(row)
    found = [_of_model(row) for row in report.rows if not row.workload]
    for (dtype, step), rows in groups.items():
        columns = _columns(report, rows)
        lines = [[text(row) for _, text in columns] for row in rows]
        title = f"{DTYPES[dtype]}, {step}"
        found.append(Table(title, [name for name, _ in columns], lines, _notes(rows)))
    for table in found:
        if any(text.startswith("~") for line in table.lines for text in line):
            table.notes.append(_ROUGH)
    return found


def label(name: str) -> str:
    return "fastattn" if name == "cpu" else name


def summary(report: BenchReport) -> str:
    parts = [f"{name} {value}" for name, value in report.environment.items()]
    if report.peak_flops:
        scale, unit = _rate_unit(report)
        parts.append(f"peak {report.peak_flops / scale:.0f} {unit}")
    if report.bandwidth:
        parts.append(f"bandwidth {report.bandwidth / 1e9:.0f} GB/s")
    return ", ".join(parts)


def caption(report: BenchReport, rows: list[Row]) -> str:
    """The dtypes of some rows, and the machine, in a line."""
    dtypes = " and ".join(dict.fromkeys(DTYPES[row.dtype] for row in rows))
    threads = f", {report.environment['threads']} threads" if report.device == "cpu" else ""
    return f"{dtypes} on {report.hardware}{threads}"


def _of_model(row: Row) -> Table:
    """A column for each contender. The model's name, of any length, stays out of the columns."""
    lines = [["ms", *(_time_of(name)(row) for name in row.cells)]]
    for peer in row.peers:
        lines.append([f"vs {peer}", *(_ratio_of([peer], name)(row) for name in row.cells)])
    lines.append(["peak MB", *(_memory_of([name])(row) for name in row.cells)])
    notes = [
        f"{name}: {cell.note}"
        for name, cell in row.cells.items()
        if cell.status != "ok" or name == row.ours
    ]
    title = f"{row.name}, {DTYPES[row.dtype]}, {row.step}: {row.shape}"
    return Table(title, ["", *row.cells], lines, notes)


def _columns(report: BenchReport, rows: list[Row]) -> list[Column]:
    names = list(dict.fromkeys(name for row in rows for name in row.cells))
    rounded = [name for name in names if name in ROUNDED]
    ours = [name for name in names if is_ours(name) and name not in rounded]
    peers = sorted((name for name in names if not is_ours(name)), key=lambda name: name != "naive")
    labels = {name: label(name) for name in (*peers, *ours)}
    columns: list[Column] = [
        ("workload", lambda row: row.name),
        ("B,H,L,S,D", lambda row: row.shape),
    ]
    columns += [(f"{label(name)} ms", _time_of(name)) for name in labels]
    if len(ours) > 1:
        columns += [(f"best peer / {name}", _ratio_of(peers, name)) for name in ours]
        columns.append(("chosen", lambda row: row.chosen or "-"))
    kernels = [BASELINE, *TORCH_KERNELS]
    rivals = {"torch": kernels, "flash": ["flash"]}
    if report.device != "cpu":
        rivals["flex"] = ["flex"]
    columns += [(f"vs {name}", _ratio_of(group)) for name, group in rivals.items() if name in peers]
    if len(ours) == 1 and set(peers) - {BASELINE, "naive"}:
        columns.append(("vs best", _ratio_of(peers)))
    columns += _rates(report)
    for name in rounded:
        columns += [(f"{name} ms", _time_of(name)), (f"{name}: gain, error", _gain_of(name))]
    measured = [name for name in labels if name in ("naive", BASELINE) or name in ours]
    title = "peak MB: " + ", ".join(labels[name] for name in measured)
    return [*columns, (title, _memory_of(measured)), ("kernel", _kernel)]


def _time_of(name: str) -> Callable[[Row], str]:
    def text(row: Row) -> str:
        cell = row.cells.get(name)
        if cell is None:
            return "-"
        return figure(1000 * cell.seconds) if cell.samples else _STATUS_WORDS[cell.status]

    return text


def _ratio_of(peers: list[str], ours: str | None = None) -> Callable[[Row], str]:
    def text(row: Row) -> str:
        ratio = row.ratio(row.fastest(peers), ours or row.ours)
        return "-" if ratio is None else str(ratio)

    return text


def _gain_of(name: str) -> Callable[[Row], str]:
    def text(row: Row) -> str:
        gain = row.ratio(row.ours, name)
        if gain is None:
            return "-"
        error = row.cells[name].error
        return f"{gain}, {'-' if error is None else f'{error:.0e}'}"

    return text


def _rates(report: BenchReport) -> list[Column]:
    scale, unit = _rate_unit(report)

    def rate(row: Row) -> str:
        return figure(row.flops / row.cells[row.ours].seconds / scale) if row.ours else "-"

    def share(row: Row) -> str:
        found = report.share_of_limit(row, row.ours) if row.ours else None
        return f"{found[0]:.0%} {found[1]}" if found else "-"

    return [(unit, rate), ("of limit", share)]


def _memory_of(names: list[str]) -> Callable[[Row], str]:
    def megabytes(row: Row, name: str) -> str:
        memory = row.cells[name].memory if name in row.timed else None
        return "-" if memory is None else f"{memory / 1e6:.0f}"

    return lambda row: ", ".join(megabytes(row, name) for name in names)


def _kernel(row: Row) -> str:
    return row.cells[row.ours].note if row.ours else "-"


def _notes(rows: list[Row]) -> list[str]:
    affected: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for name, cell in row.cells.items():
            if cell.status != "ok":
                affected.setdefault((name, cell.note), []).append(row.name)
    return [
        f"{name}: {note} ({'every row' if len(names) == len(rows) > 1 else ', '.join(names)})"
        for (name, note), names in affected.items()
    ]


def _rate_unit(report: BenchReport) -> tuple[float, str]:
    return (1e9, "GFLOP/s") if report.device == "cpu" else (1e12, "TFLOP/s")


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
