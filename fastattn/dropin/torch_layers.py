"""Runs torch's encoder and decoder layers fused."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from fastattn import _torch
from fastattn.core import eager
from fastattn.core.arguments import Packing
from fastattn.host import marks, route, stock
from fastattn.layers import fusing
from fastattn.layers.description import Activation, Layer, block, run
from fastattn.layers.parts import NotFused, Parts
from fastattn.nn import Masks, MultiheadAttention, attend_heads, attend_packed, on_nested_tokens

LAYERS: Any = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_NO_MASKS: Masks = (None, None, False)


def fused(base: Any) -> dict[str, Any]:
    """The recipe for one of `LAYERS`. Pickled models refer to it."""

    def encode(
        self: Any,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        out = _encoded(self, src, (src_key_padding_mask, src_mask, is_causal))
        if out is None:
            return base.forward(self, src, src_mask, src_key_padding_mask, is_causal)
        return out

    def decode(
        self: Any,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        description = fusing.description_of(self, tgt, _describe, (memory, *masks))
        if description is None:
            return base.forward(self, tgt, memory, *masks, tgt_is_causal, memory_is_causal)
        own_masks = tgt_key_padding_mask, tgt_mask, tgt_is_causal
        memory_masks = memory_key_padding_mask, memory_mask, memory_is_causal
        return _run(self, description, tgt, own_masks, memory, memory_masks)

    return {"forward": encode if issubclass(base, nn.TransformerEncoderLayer) else decode}


def on_packed_tokens(layer: Any, x: Tensor, packing: Packing, causal: bool) -> Tensor | None:
    """An encoder layer's output for the (T,width) tokens of a packed batch, if it runs fused."""
    description = fusing.description_of(layer, x, _describe) if marks.weights_of(layer) else None
    if description is None:
        return None
    module = layer.self_attn
    return run(description, x, lambda y: attend_packed(module, module._split(y), packing, causal))


def _encoded(layer: Any, x: Tensor, masks: Masks) -> Tensor | None:
    if type(x) is not Tensor or eager.is_traced():
        return None
    has_masks = masks[0] is not None or masks[1] is not None or masks[2]
    if x.is_cuda and not (has_masks or x.is_nested):
        return _by_torchs_operator(layer, x)
    if x.is_nested and x.layout == torch.strided and x.dim() == 3 and not has_masks:
        return on_nested_tokens(x, partial(on_packed_tokens, layer, causal=False))
    description = fusing.description_of(layer, x, _describe, masks[:2])
    return None if description is None else _run(layer, description, x, masks)


def _run(
    layer: Any,
    description: Layer,
    x: Tensor,
    masks: Masks,
    memory: Tensor | None = None,
    memory_masks: Masks = _NO_MASKS,
) -> Tensor:
    modules: Any = _torch.children_of(layer)
    own = modules["self_attn"]
    own._check_inputs(x, x, x)
    attentions = [lambda y: attend_heads(own, own._split(y), masks)[0]]
    if memory is not None:
        cross = modules["multihead_attn"]
        cross._check_inputs(x, memory, memory)
        attentions.append(
            lambda y: attend_heads(
                cross, (cross._heads(y), *cross._project_memory(memory)), memory_masks
            )[0]
        )
    return run(description, x, *attentions)


def _describe(layer: Any, x: Tensor) -> Layer:
    description, sample = _description(layer), fusing.sample_of(x, layer.self_attn.embed_dim)[0]
    memory = (sample.flip(0),) if len(description) == 3 else ()
    fusing.compare(
        layer,
        description,
        lambda: _run(layer, description, sample, _NO_MASKS, *memory),
        lambda: LAYERS[len(memory)].forward(layer, sample, *memory),
    )
    return description


def _description(layer: Any) -> Layer:
    parts, is_decoder = Parts(layer), isinstance(layer, nn.TransformerDecoderLayer)
    parts.own_methods(LAYERS[is_decoder])
    blocks = []
    for number, path in enumerate(["self_attn", "multihead_attn"][: 1 + is_decoder], 1):
        module = parts.stock(path, MultiheadAttention)
        if module.bias_k is not None or module.add_zero_attn:
            raise NotFused(f"its {path} adds keys of its own")
        inputs = parts.weight(path, "in_proj_")
        if path == "multihead_attn":  # its keys and values come from the memory
            inputs = inputs.rows(slice(module.embed_dim))
        output = parts.linear(f"{path}.out_proj", NonDynamicallyQuantizableLinear)
        norm = parts.norm(f"norm{number}")
        blocks.append(block([inputs], output, norm, layer.norm_first))
    parts.without_dropout("dropout", *(f"dropout{n + 1}" for n in range(len(blocks) + 1)))
    up, down = parts.linear("linear1"), parts.linear("linear2")
    norm, activation = parts.norm(f"norm{len(blocks) + 1}"), parts.activation("activation")
    return *blocks, block([up], down, norm, layer.norm_first, activation=activation)


def _by_torchs_operator(layer: Any, x: Tensor) -> Tensor | None:
    """On a GPU, attention with no mask is torch's anyway, and its operator saves launches."""
    if marks.weights_of(layer) == "int8" or not eager.is_plain_eager((x,)):
        return None
    found = fusing.remembered(layer, x, _operator_arguments)
    is_served = (
        found is not None
        and (x.dim() == 3 and x.size(2) == found[0] and x.numel() > 0)
        and not (torch.is_grad_enabled() and any(t.requires_grad for t in (x, *layer.parameters())))
        and not (_torch.is_any_autocast_enabled() or stock.has_global_hooks())
        and torch.backends.mha.get_fastpath_enabled()
    )
    if found is None or not is_served:
        return None
    q = x.unflatten(2, (found[1], -1)).transpose(1, 2)
    why = "torch's fused layer is faster here; the time is the whole layer's"
    run_operator = partial(_torch.fused_encoder_layer, x, *found)
    return route.reported("encoder layer", why, (q, q, q), run_operator)


def _operator_arguments(layer: Any, _: Tensor) -> tuple[Any, ...]:
    """All but the input."""
    module, blocks = layer.self_attn, _description(layer)
    weights = [projection.weights[0] for each in blocks for projection in each]
    norms: Any = [inner.norm_before or outer.norm_of_sum for inner, outer in blocks]
    tensors = [t for part in (*weights[:2], *norms, *weights[2:]) for t in part[:2]]
    activation, eps = blocks[1].inner.activation, norms[0].eps
    if not (
        module.batch_first
        and not module.training
        and (module.num_kv_heads == module.num_heads and module.num_heads % 2 == 0)
        and activation in (Activation.RELU, Activation.GELU)
        and all(norm.centres and norm.eps == eps for norm in norms)
        and all(t is not None for t in tensors)
    ):
        raise NotFused("torch's operator does not compute this layer")
    settings = activation is Activation.GELU, layer.norm_first, eps
    return module.embed_dim, module.num_heads, *tensors[:4], *settings, *tensors[4:], None, None
