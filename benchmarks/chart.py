"""The README's chart: whole models beside the stock model and the engines, and kernels."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from benchmarks.contest import STOCK
from fastattn.bench.results import Row
from fastattn.files import save_figure

_GREY = "#b4b8bf"
_ENGINES = {"ONNX Runtime": "#2f6db5", "llama.cpp": "#e69f3a", "CTranslate2": "#3c9a6b"}

# For each label of the legend: its colour, whether it is a row's upper bar, and the row's peer.
Series = Mapping[str, tuple[str, bool, Callable[[Row], str | None]]]
_OF_MODELS: Series = {
    "the stock model": (_GREY, True, lambda _: STOCK),
    **{name: (colour, False, lambda _, n=name: n) for name, colour in _ENGINES.items()},
}
_OF_KERNELS: Series = {
    "the naive formula": (_GREY, True, lambda _: "naive"),
    "the fastest peer": ("#7a5195", False, lambda row: row.best_peer),
}


def draw(models: Sequence[Row], kernels: Sequence[Row], setting: str, path: Path) -> None:
    panels = [
        ("Whole models", models, _OF_MODELS),
        ("Attention alone, forward", kernels, _OF_KERNELS),
    ]
    panels = [panel for panel in panels if panel[1]]
    height = 2 + 0.38 * max(len(models), len(kernels))
    figure = Figure(figsize=(6.2 * len(panels), height), dpi=130, layout="constrained")
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, panel in zip(all_axes, panels, strict=True):
        _panel(axes, *panel)
    caption = f"Their time over fastattn's, so above 1x fastattn is ahead. {setting}."
    figure.supxlabel(caption, fontsize=9, parse_math=False, wrap=True)
    save_figure(figure, path)


def _panel(axes: Axes, title: str, rows: Sequence[Row], series: Series) -> None:
    for label, (colour, is_upper, peer_of) in series.items():
        ratios = {place: row.ratio(peer_of(row), row.ours) for place, row in enumerate(rows)}
        if not (ratios := {place: ratio for place, ratio in ratios.items() if ratio}):
            continue
        places = [place + (-0.2 if is_upper else 0.2) for place in ratios]
        widths = [ratio.value - 1 for ratio in ratios.values()]
        bars = axes.barh(places, widths, 0.4, left=1, color=colour, label=label)
        labels = [str(ratio) for ratio in ratios.values()]
        if label == "the fastest peer":
            labels = [f"{ratios[place]}  {rows[place].best_peer}" for place in ratios]
        axes.bar_label(bars, labels, padding=4, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.use_sticky_edges = False
    axes.margins(x=0.2, y=0.01)
    axes.axvline(1, color="black", linewidth=0.8)
    names = [f"{textwrap.fill(row.name, 36)}\n{row.shape}".strip() for row in rows]
    axes.set_yticks(range(len(rows)), names, fontsize=9, parse_math=False)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, loc="left", weight="bold", pad=38)
    axes.legend(frameon=False, fontsize=9, ncols=2, loc="lower left", bbox_to_anchor=(0, 0.99))
