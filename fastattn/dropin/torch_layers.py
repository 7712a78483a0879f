"""Runs torch's encoder and decoder layers fused."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastattn import _torch
from fastattn.core import eager
from fastattn.core.arguments import Packing
from fastattn.dropin import torch_operator
from fastattn.dropin.torch_descriptions import LAYERS, describe
from fastattn.host import marks
from fastattn.layers import fusing
from fastattn.layers.description import Layer, run
from fastattn.nn import Masks, attend_heads, attend_packed, on_nested_tokens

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
        description = fusing.description_of(self, tgt, _compared, (memory, *masks))
        if description is None:
            return base.forward(self, tgt, memory, *masks, tgt_is_causal, memory_is_causal)
        own_masks = tgt_key_padding_mask, tgt_mask, tgt_is_causal
        memory_masks = memory_key_padding_mask, memory_mask, memory_is_causal
        return _run(self, description, tgt, own_masks, memory, memory_masks)

    return {"forward": encode if issubclass(base, nn.TransformerEncoderLayer) else decode}


def on_packed_tokens(layer: Any, x: Tensor, packing: Packing, causal: bool) -> Tensor | None:
    """An encoder layer's output for the (T,width) tokens of a packed batch, if it runs fused."""
    description = fusing.description_of(layer, x, _compared) if marks.weights_of(layer) else None
    if description is None:
        return None
    module = layer.self_attn
    return run(description, x, lambda y: attend_packed(module, module._split(y), packing, causal))


def _encoded(layer: Any, x: Tensor, masks: Masks) -> Tensor | None:
    if type(x) is not Tensor or eager.is_traced():
        return None
    has_masks = masks[0] is not None or masks[1] is not None or masks[2]
    if x.is_cuda and not (has_masks or x.is_nested):
        return torch_operator.run(layer, x)
    if x.is_nested and x.layout == torch.strided and x.dim() == 3 and not has_masks:
        return on_nested_tokens(x, partial(on_packed_tokens, layer, causal=False))
    description = fusing.description_of(layer, x, _compared, masks[:2])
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


def _compared(layer: Any, x: Tensor) -> Layer:
    description, sample = describe(layer), fusing.sample_of(x, layer.self_attn.embed_dim)[0]
    memory = (sample.flip(0),) if len(description) == 3 else ()
    fusing.compare(
        layer,
        description,
        lambda: _run(layer, description, sample, _NO_MASKS, *memory),
        lambda: LAYERS[len(memory)].forward(layer, sample, *memory),
    )
    return description
