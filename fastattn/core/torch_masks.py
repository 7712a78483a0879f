"""The masks of torch's `MultiheadAttention`, where true is blocked, as our mask and bias."""

import math

import torch
from torch import Tensor

from fastattn.core import checks, eager


def translate(
    padding: Tensor | None,
    blocked: Tensor | None,
    is_causal: bool,
    q: Tensor,
    keys: int,
    is_batched: bool,
    need_weights: bool,
) -> tuple[Tensor | None, Tensor | None, bool]:
    """Translates torch's two masks and `is_causal` to our mask, bias and causal."""
    if padding is None and blocked is None and not is_causal:
        return None, None, False
    batch, heads, queries, _ = q.shape
    if blocked is not None:
        _check_mask("attn_mask", blocked, q, [(queries, keys), (batch * heads, queries, keys)])
        blocked = blocked[None, None] if blocked.dim() == 2 else blocked.unflatten(0, (-1, heads))
    elif is_causal:
        raise RuntimeError("is_causal is only a hint: give the causal mask as attn_mask too")
    if padding is None:
        if is_causal and not need_weights:
            return None, None, True
        if blocked is None or blocked.is_floating_point():
            return None, blocked, False
        return ~blocked, None, False

    _check_mask("key_padding_mask", padding, q, [(batch, keys) if is_batched else (keys,)])
    padding = padding.reshape(batch, 1, 1, keys)
    if blocked is not None and not blocked.is_floating_point():
        if not padding.is_floating_point():
            padding = torch.zeros_like(padding, dtype=q.dtype).masked_fill(padding, -math.inf)
        return ~blocked, padding, False
    if not padding.is_floating_point():
        return ~padding, blocked, False
    # torch's layers turn both masks into floats before they get here.
    if only_hides(padding):
        return padding == 0, blocked, False
    return None, padding if blocked is None else padding + blocked, False


def _check_mask(name: str, mask: Tensor, q: Tensor, shapes: list[checks.Shape]) -> None:
    checks.dense_tensor(name, mask, q)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"{name} must be bool or float, not {mask.dtype}")
    checks.shape(name, mask, shapes)


def only_hides(mask: Tensor) -> bool:
    """Whether every entry is 0 or -inf, where that can be told without waiting for a device."""
    if not mask.is_cpu or mask.requires_grad or eager.is_traced():
        return False
    return not mask.nan_to_num(nan=1, neginf=0).any()


def merged(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -math.inf)
