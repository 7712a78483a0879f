"""A call with the options of `fastattn.attention`, in torch's own operations."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn import _torch
from fastattn.autograd import dtensor
from fastattn.backends import handover
from fastattn.core import torch_masks
from fastattn.core.mods.cells import Cells
from fastattn.host import dense_cells

Options = dict[str, Any]

# The fields of `Problem` that this module serves.
FIELDS = {"mask", "mask_cells", "mask_bits", "bias", "left", "right", "q_offset", "q_offsets"}
FIELDS |= {"scale", "dropout_p", "backend"}
_WIDEST_GROUPED_HEAD = 256


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options, work: handover.Work) -> Tensor:
    """Runs the call through torch's `scaled_dot_product_attention`."""
    mask = None if work in ("dense", "causal") else _visible(q, k, options)
    if (bias := options.get("bias")) is not None:
        mask = torch_masks.merged(mask, bias.to(q.dtype))
    more: Options = {"scale": options.get("scale"), "dropout_p": options.get("dropout_p", 0.0)}
    if q.shape[1] != k.shape[1]:
        # Only the flash kernel takes grouped heads, and it takes no mask.
        is_exported = handover.is_for_another_runtime()
        if not is_exported and mask is None and q.shape[3] == v.shape[3] <= _WIDEST_GROUPED_HEAD:
            more["enable_gqa"] = True
        elif not is_exported and q.shape[2] == 1 and mask is not None and mask.shape[1] == 1:
            groups = q.reshape(*k.shape[:2], -1, q.shape[3])  # a group's heads become its queries
            out = F.scaled_dot_product_attention(groups, k, v, mask, **more)
            return out.reshape(*q.shape[:3], v.shape[3])
        else:
            k, v = _for_each_head(q, k, v)
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=work == "causal", **more)


def attend_with_weights(
    q: Tensor, k: Tensor, v: Tensor, options: Options, averaged: bool
) -> tuple[Tensor, Tensor]:
    dtensor.refuse_context_parallel()
    k, v = _for_each_head(q, k, v)
    scale, bias, visible = options.get("scale"), options.get("bias"), _visible(q, k, options)
    scores = (q / math.sqrt(q.shape[3]) if scale is None else q * scale) @ k.mT
    if bias is not None:
        scores = scores + bias.to(scores.dtype)
    if visible is not None:
        scores = torch.where(visible, scores, -math.inf)
    # The second gives zeros, not NaN, on a row with nothing visible.
    softmax = torch.softmax if visible is None and bias is None else _torch.safe_softmax
    weights = F.dropout(softmax(scores, -1), options.get("dropout_p", 0.0))
    return weights.to(v.dtype) @ v, weights.mean(1) if averaged else weights


def with_bool_mask(options: Options, q: Tensor, k: Tensor) -> Options:
    """The options with any block mask made dense, for the paths that take none."""
    if not isinstance(options.get("mask"), Cells):
        return options
    return options | {"mask": dense_cells.as_bool(options["mask"], q.shape[2], k.shape[2])}


def _visible(q: Tensor, k: Tensor, options: Options) -> Tensor | None:
    """The mask and the window in one bool tensor of rank 4."""
    mask = with_bool_mask(options, q, k).get("mask")
    mask = None if mask is None else mask.bool()
    left, right = options.get("window") or (None, None)
    right = 0 if options.get("causal") else right
    if left is None and right is None:
        return mask
    queries, keys, first = q.shape[2], k.shape[2], options.get("q_offset")
    first = keys - queries if first is None else first
    first = first.reshape(-1, 1, 1, 1) if isinstance(first, Tensor) else first
    i, j = (torch.arange(length, device=q.device) for length in (queries, keys))
    distance = (j - i[:, None])[None, None] - first
    for visible in (left is None or distance >= -left, right is None or distance <= right):
        if isinstance(visible, Tensor):
            mask = visible if mask is None else visible & mask
    return mask


def _for_each_head(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    if q.shape[1] == k.shape[1]:
        return k, v
    shape = (-1, -1, q.shape[1] // k.shape[1], -1, -1)
    return k[:, :, None].expand(shape).flatten(1, 2), v[:, :, None].expand(shape).flatten(1, 2)
