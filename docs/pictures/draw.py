"""Draws the manual's pictures that come from code: python docs/pictures/draw.py"""

import os
import re
from pathlib import Path

import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

HERE = Path(__file__).resolve().parent
KINDS = {"empty: skipped": "white", "partial: masked": "#e69f3a", "full: computed": "#2f6db5"}


def gallery() -> None:
    os.chdir(HERE.parent / "gallery")
    page = Path("index.md").read_text("utf-8")
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)), {})


def skipping() -> None:
    length, height, width = 1152, 64, 96
    document = torch.repeat_interleave(torch.tensor([400, 560, 192]))
    mask = (document[:, None] == document).tril()
    tiles = mask.view(-1, height, length // width, width)
    kinds = tiles.any((1, 3)).int() + tiles.all((1, 3))

    figure = Figure(figsize=(8.4, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    extent = (0, length, length, 0)
    left.imshow(mask, cmap=ListedColormap(["white", "#2f6db5"]), extent=extent)
    right.imshow(kinds, cmap=ListedColormap(list(KINDS.values())), extent=extent)
    right.hlines(range(0, length, height), 0, length, "lightgrey", linewidth=0.6)
    right.vlines(range(0, length, width), 0, length, "lightgrey", linewidth=0.6)
    skipped = (kinds == 0).float().mean()
    for axes, title in ((left, "the mask"), (right, f"its tiles: {skipped:.0%} are skipped")):
        axes.set(title=title, xlabel="key", ylabel="query", xticks=[], yticks=[])
    legend = [Patch(facecolor=colour, edgecolor="grey", label=x) for x, colour in KINDS.items()]
    figure.legend(handles=legend, loc="outside right center", frameon=False)
    figure.savefig(HERE / "skipping.png")


if __name__ == "__main__":
    skipping()
    gallery()
