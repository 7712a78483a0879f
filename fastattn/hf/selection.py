"""Sparse models, in which an indexer selects the keys that each query attends to."""

from typing import Any

import torch
from torch import Tensor

from fastattn.core.mods.cells import Cells
from fastattn.core.problem import ceil_div
from fastattn.hf import block_masks, model_classes
from fastattn.hf.lazy_mask import LazyMask, as_tensors
from fastattn.hf.masks import hide
from fastattn.host.on_torch import Options


def keep_keys(options: Options, indices: Tensor, q: Tensor, k: Tensor) -> None:
    """Hides all keys but those that `indices` lists for each query, as (B,L,n) or (B,H,L,n)."""
    selected = _selected(indices, k.shape[2])
    if (bias := options.get("bias")) is None:
        hide(options, selected, q, k)
    else:  # As in `eager`, which attends evenly where an additive mask leaves a query no key.
        options["bias"] = torch.where(selected, bias, bias.clamp(max=torch.finfo(bias.dtype).min))


def keep_blocks(options: Options, module: Any, indices: Tensor, q: Tensor, k: Tensor) -> None:
    """Hides all blocks of keys but those that `indices` lists for each query and group of heads."""
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    if size is None:
        raise NotImplementedError(
            f"fastattn cannot tell the size of the blocks in {type(module).__name__}'s "
            "block_indices: load this model with attn_implementation='sdpa'"
        )
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    selected = _selected(indices, ceil_div(keys, size))
    group = heads // selected.shape[1]
    mask = options.get("mask")
    if mask is None:
        mask = torch.ones((batch, 1, 1, keys), dtype=torch.bool, device=q.device)
    only_pads = isinstance(mask, Tensor) and mask.shape[1:] == (1, 1, keys)
    if only_pads and size % block_masks.WORD == 0 and block_masks.pays_off(queries, keys, q.device):
        cells, bits = block_masks.from_selected_blocks(selected, size, mask[:, 0, 0].bool())
        options["mask"] = Cells(cells.repeat_interleave(group, 1), bits)
    else:
        visible = selected.repeat_interleave(group, 1).repeat_interleave(size, 3)
        hide(options, visible[..., :keys], q, k)


def withheld_mask(module: Any, q: Tensor, k: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """The causal and padding mask of a layer that passes `block_indices` and no mask.

    The layer itself got (B,S+1) running counts of the real tokens. A static cache's unused slots
    come first there, as negative counts, though they come last among the keys.
    """
    counts = model_classes.withheld_argument(kwargs, "attention_mask")
    positions = kwargs.get("cache_position")
    if counts is None or positions is None:
        raise ValueError(
            f"{type(module).__name__} gave block_indices, but no mask: call it through its model, "
            "and switch that with fastattn.patch or set_attn_implementation"
        )
    is_real = counts[:, 1:] > counts[:, :-1]
    slots = (torch.arange(k.shape[2], device=counts.device) - counts[:, :1]) % is_real.shape[1]
    shape = q.shape[0], 1, q.shape[2], k.shape[2]
    visible = is_real.gather(1, slots)[:, None, None].expand(shape)
    tensors = *as_tensors(shape, q.device, visible, positions[0]), None, None
    return LazyMask((shape, q.dtype, q.device), *tensors, "key", None, 0, "offset", True, True)


def _selected(indices: Tensor, count: int) -> Tensor:
    """Rank-4 flags for which of `count` things are listed. Entries out of range are filler."""
    listed = torch.where((indices >= 0) & (indices < count), indices, count).long()
    selected = indices.new_zeros((*indices.shape[:-1], count + 1), dtype=torch.bool)
    selected = selected.scatter(-1, listed, True)[..., :count]
    return selected[:, None] if selected.dim() == 3 else selected
