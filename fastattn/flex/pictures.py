"""Draws a mask or score function."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fastattn import files
from fastattn.core import checks
from fastattn.core.mods import block_masks, cells, replay, tracing
from fastattn.core.mods.evaluation import Points
from fastattn.core.problem import MAX_LENGTH, Problem

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PIXELS = 1024  # a side


def plot_mod(
    queries: int,
    keys: int | None = None,
    *,
    mask: Any = None,
    score_mod: Any = None,
    batch: int = 0,
    head: int = 0,
    device: torch.device | str = "cpu",
    title: str | None = None,
    path: str | os.PathLike[str] | None = None,
) -> "Figure":
    """Draw which keys each query sees, and what a score function makes of a score of 0.

    It needs matplotlib. A side longer than 1024 is sampled at even steps.

    Args:
        queries: the number of queries.
        keys: the number of keys, by default the same.
        mask: a mask function or a `BlockMask`. Hidden scores are left blank.
        score_mod: a score function, whose values are shown in colour.
        batch: the sequence to draw.
        head: the head to draw.
        device: that of the tensors which the functions capture.
        title: by default the function's name.
        path: where to save the picture, in the format of its suffix.
    """
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("plot_mod needs matplotlib: install fastattn's `plot` extra") from error
    if mask is None and score_mod is None:
        raise TypeError("give a mask, a score_mod or both")
    queries = checks.integer("queries", queries, 1, MAX_LENGTH)
    keys = queries if keys is None else checks.integer("keys", keys, 1, MAX_LENGTH)
    i, j = (torch.arange(0, n, math.ceil(n / _MOST_PIXELS), device=device) for n in (queries, keys))
    b, h = (i.new_tensor([[checks.integer(*x, 0)]]) for x in (("batch", batch), ("head", head)))
    points = Points(b, h, i[:, None], j)

    values = torch.zeros(len(i), len(j), device=device)
    if score_mod is not None:
        values = replay.run(tracing.trace(score_mod, i.device, values.dtype), values, *points)[0]
    if mask is not None:
        visible = _visible(mask, points, (batch + 1, head + 1, queries, keys))
        values = torch.where(visible, values, math.nan)

    figure = Figure(figsize=(4.2, 3.6) if score_mod else (3.6, 3.6), layout="constrained")
    axes = figure.subplots()
    colours: Any = {"cmap": "viridis"} if score_mod else {"cmap": "Blues", "vmin": -3, "vmax": 1}
    pixels = values.detach().float().cpu().expand(len(i), len(j))
    image = axes.imshow(pixels, extent=(0, keys, queries, 0), aspect="auto", **colours)
    if score_mod is not None:
        figure.colorbar(image)
    named = score_mod or getattr(mask, "mask_mod", mask)
    axes.set(xlabel="key", ylabel="query")
    axes.set_title(getattr(named, "__name__", "") if title is None else title, parse_math=False)
    if path is not None:
        files.save_figure(figure, Path(path))
    return figure


def _visible(mask: Any, points: Points, least: tuple[int, int, int, int]) -> torch.Tensor:
    if not block_masks.is_block_mask(mask):
        return replay.run(tracing.trace(mask, points.key.device), *points)[0]
    own = (1, 1, *mask.kv_indices.shape[:-2])[-2:]
    batch, heads = (
        size if size > 1 else at_least for size, at_least in zip(own, least, strict=False)
    )
    q = torch.empty(1, device=points.key.device).expand(batch, heads, least[2], 1)
    p = Problem(q, q, q, batch=batch, max_q=least[2], max_k=least[3])
    p = block_masks.added_to(p, "mask", mask)
    assert p.mask_cells is not None
    assert p.mask_bits is not None
    return cells.look_up(cells.Cells(p.mask_cells, p.mask_bits), points)
