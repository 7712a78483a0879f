"""Adapts calls to a cache that has forgotten each sequence's first tokens.

The kernels count from the first token that is still held. Causality, ALiBi and a relative bias go
by distances and so do not notice. The options that name positions are moved here.
"""

from typing import Any

import torch
from torch import Tensor

from fastattn.cache import fitting
from fastattn.core import checks, indices
from fastattn.core.arguments import reach
from fastattn.core.mods.block_masks import is_block_mask
from fastattn.core.problem import MAX_LENGTH

# Beyond the window, so that a `truncate` can take back a few appends.
SPARE_TOKENS = 16


def limit_reach(options: dict[str, Any], window: int) -> None:
    left, _ = reach(options.get("window"), True)
    options["window"] = min(left, window), 0


def shift_options(
    q: Tensor, options: dict[str, Any], lengths: Tensor, forgotten: Tensor, width: int
) -> dict[str, Tensor]:
    """Moves the options to the first `width` keys that are held.

    Returns:
        For each reason to refuse the call, (B,) which sequences it applies to.
    """
    faults = {}
    for name in ("mask", "bias"):
        table = options.get(name)
        if is_block_mask(table):
            raise TypeError("a cache with a window takes no BlockMask: give a dense mask")
        if (keys := fitting.keys_of(table)) is not None:
            assert isinstance(table, Tensor)
            checks.dense_tensor(name, table, q)
            checks.broadcasts(name, table, (len(lengths), q.shape[1], q.shape[2], keys))
            faults[f"{name} covers {keys} keys, fewer than it has"] = lengths + forgotten > keys
            columns = forgotten[:, None, None, None] + torch.arange(width, device=q.device)
            options[name] = table.take_along_dim(columns.clamp(max=keys - 1), 3)
    if callable(function := options.get("score_mod")):
        options["score_mod"] = lambda score, b, h, i, j: function(
            score, b, h, i + forgotten[b], j + forgotten[b]
        )
    queries = _per_sequence("q_lengths", options.get("q_lengths"), q, q.shape[2])
    first = lengths - queries
    if options.get("q_offset") is not None:
        first = options["q_offset"] = _per_sequence("q_offset", options["q_offset"], q) - forgotten
    is_short = (first < options["window"][0]) & (forgotten > 0) & (queries > 0)
    return faults | {"its first query needs keys that the cache has forgotten": is_short}


def _per_sequence(name: str, values: Any, q: Tensor, default: int = 0) -> Tensor | int:
    if values is None or isinstance(values, int):
        return default if values is None else checks.integer(name, values, -MAX_LENGTH)
    return indices.as_tensor(name, values, q, q.shape[:1]).to(q.device)
