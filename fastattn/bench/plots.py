"""The plot of time and memory against length. It needs matplotlib."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from fastattn.bench.results import BenchReport, Row
from fastattn.bench.tables import caption, label
from fastattn.files import save_figure

_PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:g}")


def require_known_format(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path} must end in the suffix of a picture format, as .png or .svg")


def against_length(report: BenchReport, path: Path) -> None:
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
