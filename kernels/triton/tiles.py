"""Picks a kernel's tiles: those that were measured on this card, or else the table's."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from fastattn.kernels.structs import Tiles
from fastattn.kernels.tile_table import TABLE

ANY = "any"  # the architecture of the entries that fit every card
WIDTHS = (64, 128, 256, 512)
# Those worth timing. "backward" runs by default, "queries" and "keys" in deterministic mode.
TUNABLE = ("forward", "backward", "queries", "keys", "decode")


class Slot(NamedTuple):
    """The calls that share their tiles."""

    arch: str  # `Device.name`, as "sm_90"
    element_size: int
    width: int  # the first of WIDTHS that holds both head dims
    kernel: str
    # A bias, a soft cap or dropout. They take registers, so smaller tiles may win.
    with_options: bool = False


_followed: dict[Slot, Tiles] = {}


def follow(measured: Mapping[Slot, tuple[int, int, int, int]]) -> None:
    """From now on these tiles replace the table's. `follow({})` undoes it."""
    for slot, shape in measured.items():
        if shape not in candidates(slot):
            raise ValueError(f"{tuple(shape)} is not among the candidate tiles of {slot}")
    _followed.clear()
    _followed.update({slot: Tiles(*shape) for slot, shape in measured.items()})
    choose.cache_clear()


def candidates(slot: Slot) -> list[Tiles]:
    """The tiles worth timing, the table's first. Some may not fit a card's shared memory."""
    if slot.element_size != 2 or slot.width > 256 or slot.kernel not in TUNABLE:
        sizes = []
    elif slot.kernel == "decode":
        sizes = [(16, 32, 2), (16, 64, 4), (16, 128, 4), (64, 64, 4)]
    elif slot.width == 256:
        sizes = [(64, 32, 4), (64, 64, 4), (64, 32, 8), (128, 32, 8), (128, 64, 8)]
    elif slot.kernel in ("backward", "keys"):
        sizes = [(64, 32, 4), (64, 64, 4), (128, 32, 8), (128, 64, 8)]
        sizes += [(64, 128, 4), (128, 32, 4)] if slot.width == 64 else []
    else:
        sizes = [(64, 64, 4), (64, 128, 4), (128, 64, 8), (128, 128, 8)]
        sizes += [(128, 64, 4)] if slot.width == 64 else [(64, 32, 4)]
    others = [Tiles(*size, stages) for size in sizes for stages in (2, 3)]
    return list(dict.fromkeys([default(slot), *others]))


@functools.cache
def choose(slot: Slot) -> Tiles:
    return _followed.get(slot) or default(slot)


def default(slot: Slot) -> Tiles:
    """The tiles of the table's narrowest entry that fits, the architecture's own if any."""
    if slot.arch == "interpreter":
        # Its time goes by the number of tiles, whatever their size.
        return Tiles(16, 256, 4, 1) if slot.kernel == "decode" else Tiles(128, 128, 4, 1)
    fitting = [
        (arch, size, width)
        for arch, size, width in TABLE
        if arch in (slot.arch, ANY) and size == slot.element_size and width >= slot.width
    ]
    entry = TABLE[min(fitting, key=lambda key: (key[2], key[0] == ANY))]
    kernel = "keys" if slot.kernel == "backward" and "backward" not in entry else slot.kernel
    special = entry.get(f"{kernel} with options") if slot.with_options else None
    return Tiles(*(special or entry[kernel]))
