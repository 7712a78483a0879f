"""Unpacks the bits of a block mask."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.core.mods.cells import Cells


def as_bool(mask: Cells, queries: int, keys: int) -> Tensor:
    """The block mask as a dense (B,H,L,S) bool tensor."""
    words = words_of(*mask).transpose(3, 4).flatten(4).flatten(2, 3).contiguous()
    flags = words.view(torch.uint8)[..., None] & bit_values(words.device)
    return flags.flatten(3)[:, :, :queries, :keys] != 0


def words_of(cells: Tensor, bits: Tensor) -> Tensor:
    """The bits of each cell, be it partial, full or empty, along two more axes."""
    table = F.pad(F.pad(bits, (0, 0, 0, 0, 0, 1), value=-1), (0, 0, 0, 0, 0, 1))
    return table[cells]  # FULL and EMPTY are negative, and so find the two new entries


def bit_values(device: torch.device) -> Tensor:
    return (2 ** torch.arange(8, device=device)).to(torch.uint8)
