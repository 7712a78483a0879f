"""Pictures of a report. They need matplotlib."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from fastattn.bench.results import Report, Row, is_ours
from fastattn.bench.tables import caption, label
from fastattn.files import save_figure

_PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:g}")


def require_known_format(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path} must end in the suffix of a picture format, as .png or .svg")


def against_length(report: Report, path: Path) -> None:
    """Time and peak memory, with a column of panels for each kind of call."""
    rows = report.split()[1]
    kinds: dict[str, list[Row]] = {}
    for row in rows:
        kinds.setdefault(f"{row.name}, {row.step}", []).append(row)
    names = list(dict.fromkeys(name for row in rows for name in row.timed))
    figure = Figure(figsize=(4.5 * len(kinds), 6), layout="constrained")
    panels = figure.subplots(2, len(kinds), sharex=True, sharey="row", squeeze=False)
    for (title, series), time_axes, memory_axes in zip(kinds.items(), *panels, strict=True):
        for index, name in enumerate(names):
            cells = {
                r.workload.keys: r.cells[name] for r in series if r.workload and name in r.timed
            }
            memory = {length: cell.memory / 1e6 for length, cell in cells.items() if cell.memory}
            style = {"marker": "o", "color": f"C{index}", "label": label(name)}
            time_axes.plot(list(cells), [1000 * cell.seconds for cell in cells.values()], **style)
            memory_axes.plot(list(memory), list(memory.values()), **style)
        time_axes.set_title(title)
        memory_axes.set_xlabel("length")
    for axes in panels.flat:
        axes.set_xscale("log", base=2)
        axes.set_yscale("log" if any(len(line.get_xdata()) for line in axes.lines) else "linear")
        axes.xaxis.set_major_formatter(_PLAIN_NUMBERS)
        axes.yaxis.set_major_formatter(_PLAIN_NUMBERS)
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    panels[0, 0].set_ylabel("time, ms")
    panels[1, 0].set_ylabel("peak memory, MB")
    panels[0, 0].legend()
    figure.suptitle(caption(report, rows), parse_math=False)
    save_figure(figure, path)


def ratios(report: Report, path: Path) -> None:
    """The fastest peer's time over ours, as a bar for each row and step."""
    names = list(dict.fromkeys(row.name for row in report.rows))
    steps = list(dict.fromkeys(row.step for row in report.rows))
    figure = Figure(figsize=(7.5, 1.7 + 0.34 * len(names)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(steps)
    for index, step in enumerate(steps):
        found = {}
        for row in report.rows:
            ratio = row.ratio(row.fastest([n for n in row.cells if not is_ours(n)]), row.ours)
            if row.step == step and ratio is not None:
                found[names.index(row.name) - 0.4 + (index + 0.5) * height] = ratio
        bars = axes.barh(list(found), [r - 1 for r in found.values()], height, left=1, label=step)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in found.values()], padding=2, fontsize=7)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(_PLAIN_NUMBERS)
    axes.use_sticky_edges = False
    axes.margins(x=0.1, y=0.01)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.invert_yaxis()
    peers = dict.fromkeys(name for row in report.rows for name in row.timed if not is_ours(name))
    axes.set_xlabel(
        "the fastest peer's time over exact fastattn's (above 1, fastattn is ahead)\n"
        f"peers: {', '.join(peers)}"
    )
    axes.set_title(caption(report, report.rows), parse_math=False, fontsize=10)
    figure.legend(loc="outside upper center", ncols=len(steps), frameon=False)
    save_figure(figure, path)
