"""Fits a mask or bias to the number of keys that a call on a cache covers."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fastattn.core.mods.block_masks import is_block_mask
from fastattn.core.mods.cells import BlockLists


def keys_of(table: Any) -> int | None:
    """How many keys a mask or bias covers. None if it is the same for every key, or is neither."""
    if isinstance(table, Tensor):
        return table.shape[3] if table.dim() == 4 and table.shape[3] != 1 else None
    return table.seq_lengths[1] if is_block_mask(table) else None


def fitted(name: str, table: Any, longest: int, width: int) -> Any:
    """The mask or bias cut or padded to `width` keys. The cache's lengths hide the padding."""
    keys = keys_of(table)
    assert keys is not None
    if keys < longest:
        raise ValueError(f"{name} covers {keys} keys, but a cached sequence has {longest}")
    if isinstance(table, Tensor):
        return table[..., :width] if keys >= width else F.pad(table, (0, width - keys))
    if keys > width:
        raise ValueError(f"{name} is a BlockMask for {keys} keys, which exceeds the capacity")
    return table if keys == width else _PaddedBlockMask(table, width)


class _PaddedBlockMask:
    """A `BlockMask` widened to more keys. Its function is never asked about the added ones."""

    def __init__(self, mask: Any, width: int) -> None:
        for name in (*BlockLists._fields, "BLOCK_SIZE"):
            setattr(self, name, getattr(mask, name))
        (queries, keys), function = mask.seq_lengths, mask.mask_mod
        self.seq_lengths = queries, width
        self.mask_mod = lambda b, h, i, j: function(b, h, i, j.clamp(max=keys - 1))
