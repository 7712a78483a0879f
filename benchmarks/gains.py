"""The headline figures of one machine's runs, and the README's chart of them."""

import textwrap
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from fastattn.bench.results import Report, Row, is_ours
from fastattn.files import save_figure

Runs = dict[str, Report]  # by the run's name

_BLUE, _ORANGE = "#2f6db5", "#e69f3a"


def rows_of(runs: Runs, prefix: str) -> list[Row]:
    reports = [report for run, report in runs.items() if run.startswith(prefix)]
    return [row for report in reports for row in report.split()[0].rows]


def fastest_peer(row: Row) -> str | None:
    return row.fastest([name for name in row.cells if not is_ours(name)])


def over_peer(row: Row) -> float:
    return row.ratio(fastest_peer(row), row.ours)


def setting(runs: Runs) -> str:
    """The processor, with every thread count and version that a run used."""

    def used(key: str) -> str:
        return " or ".join(sorted({report.environment[key] for report in runs.values()}))

    threads = "1 thread" if used("threads") == "1" else f"{used('threads')} threads"
    return f"{next(iter(runs.values())).hardware}, {threads}, torch {used('torch')}"


def of_models(runs: Runs) -> dict[str, float]:
    """Over transformers' `sdpa`. Of the many small calls, only the worst is given."""
    jobs = rows_of(runs, "job")
    found = {row.name: over_peer(row) for row in jobs if row.step != "small"}
    for row in rows_of(runs, "model"):
        if gain := row.ratio("sdpa", row.ours):
            found[f"{row.name.split('/')[-1]}, {row.step}, {row.shape}"] = gain
    if small := [over_peer(row) for row in jobs if row.step == "small"]:
        found[f"the worst of {len(small)} very small calls"] = min(small)
    return found


def of_kernels(runs: Runs) -> dict[str, tuple[Row, Row | None]]:
    """Each fp32 workload's forward row, and its row with the backward pass."""
    rows = rows_of(runs, "cpu-fp32")
    trained = {row.name: row for row in rows if row.step != "forward"}
    return {row.name: (row, trained.get(row.name)) for row in rows if row.step == "forward"}


def draw(runs: Runs, path: Path) -> bool:
    """False when there is nothing to draw."""
    panels = [(_models, of_models(runs)), (_kernels, of_kernels(runs))]
    if not (panels := [(panel, found) for panel, found in panels if found]):
        return False
    height = 1.6 + 0.36 * max(len(found) for _, found in panels)
    figure = Figure(figsize=(6.2 * len(panels), height), dpi=130, layout="constrained")
    for axes, (panel, found) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
    ):
        panel(axes, found)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.use_sticky_edges = False
        axes.margins(x=0.16, y=0.02)
        axes.axvline(1, color="black", linewidth=0.8)
        names = [textwrap.fill(name.replace(" x ", "x"), 38) for name in found]
        axes.set_yticks(range(len(found)), names, fontsize=9, parse_math=False)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    caption = f"Their time over fastattn's, in fp32 on {setting(runs)}"
    figure.supxlabel(caption, fontsize=9, parse_math=False, wrap=True)
    save_figure(figure, path)
    return True


def _models(axes: Axes, found: dict[str, float]) -> None:
    _bars(axes, dict(enumerate(found.values())), 0.6, color=_BLUE)
    axes.set_title("Whole models,\nover transformers' sdpa", loc="left", weight="bold")


def _kernels(axes: Axes, found: dict[str, tuple[Row, Row | None]]) -> None:
    for side, (label, colour) in enumerate((("forward", _BLUE), ("with backward", _ORANGE))):
        ratios = {
            place + 0.42 * (side - 0.5): row.ratio("torch", row.ours)
            for place, rows in enumerate(found.values())
            if (row := rows[side])
        }
        _bars(axes, ratios, 0.42, color=colour, label=label)
    best = [over_peer(forward) for forward, _ in found.values()]
    places = [place - 0.21 for place in range(len(best))]
    axes.plot(best, places, "D", color="black", mfc="white", ms=4, label="over the fastest peer")
    axes.legend(frameon=False, fontsize=9, loc="upper right")
    axes.set_title("Attention alone,\nover torch's fused function", loc="left", weight="bold")


def _bars(axes: Axes, ratios: dict[float, float], height: float, **style: str) -> None:
    bars = axes.barh(list(ratios), [r - 1 for r in ratios.values()], height, left=1, **style)
    labels = [f"{ratio:.2f}x" if ratio < 2 else f"{ratio:.1f}x" for ratio in ratios.values()]
    axes.bar_label(bars, labels, padding=5, fontsize=8.5)
