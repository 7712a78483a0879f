"""Picks a kernel's tiles from the table."""

import functools

from fastattn.kernels.structs import Tiles
from fastattn.kernels.tile_table import TABLE

KERNELS = ("forward", "queries", "keys", "decode", "bias")
ANY = "any"  # the architecture of the entries that fit every card


def entry_for(arch: str, element_size: int, width: int) -> tuple[str, int, int]:
    """The key of the narrowest entry that holds `width`, the architecture's own if it has one."""
    fitting = [
        key for key in TABLE if key[0] in (arch, ANY) and key[1] == element_size and key[2] >= width
    ]
    return min(fitting, key=lambda key: (key[2], key[0] == ANY))


@functools.cache
def choose(arch: str, element_size: int, width: int, is_plain: bool, kernel: str) -> Tiles:
    """Masks, biases and dropout take registers, so calls with them may have tiles of their own."""
    if arch == "interpreter":
        # Its time goes by the number of tiles, whatever their size.
        return Tiles(16, 256, 4, 1) if kernel == "decode" else Tiles(128, 128, 4, 1)
    entry = TABLE[entry_for(arch, element_size, width)]
    return Tiles(
        *(entry[kernel] if is_plain else entry.get(f"{kernel} with options", entry[kernel]))
    )
