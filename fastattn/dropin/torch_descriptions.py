"""Reads one of torch's encoder and decoder layers into a description."""

from typing import Any

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from fastattn.layers.description import Layer, block
from fastattn.layers.parts import NotFused, Parts
from fastattn.nn import MultiheadAttention

LAYERS: Any = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


def describe(layer: Any) -> Layer:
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
