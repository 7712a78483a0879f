"""torch's encoder layer, once patched: a few tokens in eval still take torch's fused operator.

That operator runs the whole layer in one call. On few tokens, this saves more than our attention.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastattn import _torch
from fastattn.backends import events
from fastattn.core import eager
from fastattn.core.torch_masks import only_hides
from fastattn.host import stock
from fastattn.nn import MultiheadAttention

# On a CPU, up to this many scores a layer, the fused operator is the faster.
MOST_FUSED_SCORES = 2**15

_PARTS: dict[str, Any] = {
    "self_attn": MultiheadAttention,
    "linear1": nn.Linear,
    "dropout": nn.Dropout,
    "linear2": nn.Linear,
    "norm1": nn.LayerNorm,
    "norm2": nn.LayerNorm,
    "dropout1": nn.Dropout,
    "dropout2": nn.Dropout,
}


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """Stored pickles name this class."""

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        return _forward(self, src, src_mask, src_key_padding_mask, is_causal)


@torch.fx.wrap  # torch.fx takes torch's layer as a leaf, and so must take this
def _forward(
    layer: TransformerEncoderLayer,
    src: Tensor,
    blocked: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
) -> Tensor:
    if not (layer.training or eager.is_traced() or (is_causal and blocked is None)):
        out = _fused(layer, src, blocked, padding)
        if out is not None:
            return out
    return nn.TransformerEncoderLayer.forward(layer, src, blocked, padding, is_causal)


def _fused(
    layer: Any, src: Tensor, blocked: Tensor | None, padding: Tensor | None
) -> Tensor | None:
    """The fused operator's result, or None where it would be slower or differ from the modules'."""
    parts = _torch.children_of(layer)
    attention: Any = parts["self_attn"]
    is_masked = blocked is not None or padding is not None
    if type(attention) is not MultiheadAttention or not _is_faster(src, attention, is_masked):
        return None
    parameters = _parameters(layer, parts)
    if parameters is None or not _are_for_inference(src, parameters):
        return None
    mask, mask_kind = None, None
    if is_masked:
        batch, length, _ = src.shape
        if not (_reads_as_bool(blocked, length, length) and _reads_as_bool(padding, batch, length)):
            return None
        blocked, padding = (None if x is None else x.bool() for x in (blocked, padding))
        mask, mask_kind = attention.merge_masks(blocked, padding, src)
    arguments = (
        src,
        attention.embed_dim,
        attention.num_heads,
        *parameters[:4],
        layer.activation_relu_or_gelu == 2,
        layer.norm_first,
        parts["norm1"].eps,
        *parameters[4:],
        mask,
        mask_kind,
    )
    if events.listeners and events.can_time(src):
        out = _reported(arguments, attention)
    else:
        out = _torch.fused_encoder_layer(*arguments)
    # It gives NaN for a query that sees no key, where the modules attend to nothing.
    return None if is_masked and math.isnan(out.sum()) else out


def _reported(arguments: tuple[Any, ...], attention: MultiheadAttention) -> Tensor:
    src = arguments[0]
    out, seconds = events.timed(lambda: _torch.fused_encoder_layer(*arguments), src)
    batch, length = _padded_size(src)
    q = torch.empty(
        batch, attention.num_heads, length, attention.head_dim, dtype=src.dtype, device="meta"
    )
    why = "torch's fused layer is faster here; the time is the whole layer's"
    events.publish("torch", "encoder layer", "forward", (q, q, q), seconds, 0.0, why)
    return out


def _padded_size(src: Tensor) -> tuple[int, int]:
    if not src.is_nested:
        return src.size(0), src.size(1)
    return src.size(0), max(length for length, _ in _torch.nested_sizes(src).tolist())


def _is_faster(src: Tensor, attention: MultiheadAttention, is_masked: bool) -> bool:
    if type(src) is not Tensor or src.dim() != 3 or src.size(2) != attention.embed_dim:
        return False
    if not src.is_cpu:
        # With no mask, attention on a GPU would be left to torch in any case.
        return src.is_cuda and not (is_masked or src.is_nested)
    if src.is_nested and is_masked:
        return False
    batch, length = _padded_size(src)
    most = MOST_FUSED_SCORES * (2 if src.is_nested else 1)  # unpacking costs our module more
    return 0 < batch * attention.num_heads * length * length <= most


def _parameters(layer: Any, parts: dict[str, Any]) -> tuple[Tensor, ...] | None:
    """In the operator's order, unless the layer has anything that the operator would skip."""
    attention = parts["self_attn"]
    for name, kind in _PARTS.items():
        part: Any = parts.get(name)
        if stock.why_not_stock(part, kind) or part.training:
            return None
    activation = layer.activation
    is_standard = (
        type(layer) is TransformerEncoderLayer
        and attention.batch_first
        and attention.num_kv_heads == attention.num_heads
        and attention.num_heads % 2 == 0
        and attention.bias_k is None
        and not attention.add_zero_attn
        and _activation_code(activation) == layer.activation_relu_or_gelu
        and parts["norm1"].eps == parts["norm2"].eps
        and not stock.has_global_hooks()
    )
    if not is_standard:
        return None
    own = _torch.parameters_of(attention)
    found = [own.get("in_proj_weight"), own.get("in_proj_bias")]
    for part in (attention.out_proj, *map(parts.get, ("norm1", "norm2", "linear1", "linear2"))):
        own = _torch.parameters_of(part)
        found += own.get("weight"), own.get("bias")
    return None if any(x is None for x in found) else tuple(found)


def _activation_code(activation: Any) -> int | None:
    """As torch's `activation_relu_or_gelu`, but the operator has only the exact GELU."""
    if activation is nn.functional.relu or type(activation) is nn.ReLU:
        return 1
    is_exact_gelu = type(activation) is nn.GELU and activation.approximate == "none"
    return 2 if activation is nn.functional.gelu or is_exact_gelu else None


def _are_for_inference(src: Tensor, parameters: tuple[Tensor, ...]) -> bool:
    if torch.is_grad_enabled() and any(x.requires_grad for x in (src, *parameters)):
        return False
    return (
        torch.backends.mha.get_fastpath_enabled()
        and not _torch.is_any_autocast_enabled()
        and not _torch.is_dual_level_open()
        and not torch.overrides.has_torch_function(parameters)
    )


def _reads_as_bool(mask: Tensor | None, *shape: int) -> bool:
    """The operator reads any mask as bool, so a float one must hold only 0 and -inf."""
    if mask is None:
        return True
    if type(mask) is not Tensor or mask.shape != shape or not mask.is_cpu:
        return False
    return mask.dtype == torch.bool or (mask.is_floating_point() and only_hides(mask))
