"""Decides whole blocks of a mask by interval arithmetic, so that few need their scores evaluated.

A value that varies only with the query, the key or their distance is computed exactly, on a line
of points. Each block takes its least and greatest, and the rest of the program runs on those.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from fastattn.core.mods import program
from fastattn.core.mods.evaluation import Evaluation, Points
from fastattn.core.mods.program import BY_DISTANCE, BY_SCORE, Instruction, Program, Tables
from fastattn.core.problem import ceil_div

_LARGEST = 2**31  # below this, no product of two bounds overflows


class Interval(NamedTuple):
    """The bounds of a value in each block. A flag is 0 or 1."""

    low: Tensor
    high: Tensor


def _product(a: Interval, b: Interval) -> tuple[Tensor, Tensor]:
    corners = [x * y for x in a for y in b]
    return reduce(torch.minimum, corners), reduce(torch.maximum, corners)


def _choice(flag: Interval, a: Interval, b: Interval) -> tuple[Tensor, Tensor]:
    lows, highs = ([torch.where(f == 1, x, y) for f in flag] for x, y in zip(a, b, strict=True))
    return torch.minimum(*lows), torch.maximum(*highs)


_RULES: dict[str, Callable[..., tuple[Tensor, ...]]] = {
    "add": lambda a, b: (a.low + b.low, a.high + b.high),
    "subtract": lambda a, b: (a.low - b.high, a.high - b.low),
    "multiply": _product,
    "abs": lambda a: (a.low.maximum(-a.high).clamp(min=0), a.high.maximum(-a.low)),
    "less": lambda a, b: (a.high < b.low, a.low < b.high),
    "less_equal": lambda a, b: (a.high <= b.low, a.low <= b.high),
    "equal": lambda a, b: (
        (a.high <= b.low) & (b.high <= a.low),
        (a.low <= b.high) & (b.low <= a.high),
    ),
    **dict.fromkeys(("minimum", "and"), lambda a, b: tuple(map(torch.minimum, a, b))),
    **dict.fromkeys(("maximum", "or"), lambda a, b: tuple(map(torch.maximum, a, b))),
    "not": lambda a: (1 - a.high, 1 - a.low),
    "where": _choice,
    "to_int32": lambda a: a,  # it is within `_LARGEST`
}


def of_mask(
    mask: Program,
    tables: Tables,
    sizes: tuple[int, int],
    queries: range,
    keys: int,
    block: list[int],
) -> Interval | None:
    """Bounds that broadcast to (*sizes, rows, columns) of blocks, or None if none are known."""
    by_score = [x for x in mask if x.varies == BY_SCORE and x.op != "visible"]
    if any(x.op not in _RULES or {mask[n].type for n in x.operands} - {"i", "b"} for x in by_score):
        return None
    needed = {n for x in (*by_score, mask[-1]) for n in x.operands}
    found: dict[int, Interval] = {}
    for place in sorted(needed):
        x = mask[place]
        if x.varies == BY_SCORE:
            low, high = _RULES[x.op](*(found[n] for n in x.operands))
        else:
            low, high = _exact(mask[: place + 1], tables, sizes, queries, keys, block)
        found[place] = Interval(low.long(), high.long())
        if found[place].low.min() <= -_LARGEST or found[place].high.max() >= _LARGEST:
            return None
    return found[mask[-1].operands[0]]


def _exact(
    steps: Program,
    tables: Tables,
    sizes: tuple[int, int],
    queries: range,
    keys: int,
    block: list[int],
) -> tuple[Tensor, Tensor]:
    """The extremes of the last step's value, which varies along one line of points at most."""
    height, width = block
    rows = torch.arange(ceil_div(len(queries), height), device="cpu")
    columns = torch.arange(ceil_div(keys, width), device="cpu")
    i = queries.start + torch.arange(len(rows) * height, device="cpu")
    j = torch.arange(len(columns) * width, device="cpu")
    b, h = (torch.arange(size, device="cpu") for size in sizes)

    def values(i: Tensor, j: Tensor) -> Tensor:
        output = Instruction("result", (len(steps) - 1,), 0, "", 0)
        points = Points(b.view(-1, 1, 1, 1), h.view(-1, 1, 1), i.view(-1, 1), j)
        own = program.needed_for((*steps, output), ("result",))
        run = Evaluation(own, tables, points, torch.float32)
        run.refuse_faults("mask_mod", lambda: True)
        result = run.outputs["result"].long()
        return result[(None,) * (4 - result.dim())]

    if steps[-1].varies == BY_DISTANCE:
        distances = torch.arange(-int(i[-1]), len(j) - queries.start, device="cpu")
        line = values(i.new_zeros(1), distances.clamp(-queries[-1], keys - 1 - queries.start))
        step = math.gcd(height, width)
        windows = line[:, :, 0].unfold(2, height + width - 1, step)
        starts = (columns * width + rows.flip(0)[:, None] * height) // step
        return windows.amin(3)[:, :, starts], windows.amax(3)[:, :, starts]
    line = values(i.clamp(max=queries[-1]), j.clamp(max=keys - 1))
    for axis, size in ((3, width), (2, height)):
        line = line.unflatten(axis, (-1, min(size, line.shape[axis])))
    return line.amin((3, 5)), line.amax((3, 5))
