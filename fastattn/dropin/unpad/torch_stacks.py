"""Runs an `nn.TransformerEncoder` on packed chunks."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastattn.core.arguments import Packing
from fastattn.dropin.unpad import safeguards
from fastattn.dropin.unpad.chunks import Chunk, PaddedBatch, is_dense_tensor
from fastattn.dropin.unpad.heads import Arguments
from fastattn.nn import attend_packed


def refusal(encoder: Any, parts: list[nn.Module]) -> str | None:
    if not safeguards.is_from(type(encoder).forward, "torch.nn."):
        return "it has a forward of its own"
    for layer in encoder.layers:
        if not _is_stock(layer, nn.TransformerEncoderLayer):
            return f"its {type(layer).__name__} is not torch's own layer"
        attention = layer.self_attn
        if not _is_stock(attention, nn.MultiheadAttention):
            return f"its {type(attention).__name__} is not torch's own attention"
        if attention.bias_k is not None or attention.add_zero_attn:
            return "its attention adds keys of its own"
    return safeguards.unsuitable_part(parts)


def _is_stock(module: nn.Module, kind: type) -> bool:
    """`_run_layer` stands in for the methods of such a module, so none may be overridden."""
    classes = type(module).__mro__[:-1]
    is_known = all(safeguards.is_from(each, "torch.nn.", "fastattn.") for each in classes)
    return isinstance(module, kind) and is_known and "forward" not in vars(module)


def run(encoder: Any, arguments: Arguments, forward: Callable[..., Any]) -> Any:
    """`forward()` makes the call as it was given."""
    source, padding = arguments.get("src"), arguments.get("src_key_padding_mask")
    if not (is_dense_tensor(source) and is_dense_tensor(padding)):
        return forward()
    assert source is not None
    assert padding is not None
    if source.dim() != 3 or (source.is_cuda and source.dtype == torch.float64):
        return forward()
    batch_first = encoder.layers[0].self_attn.batch_first
    tokens = source if batch_first else source.transpose(0, 1)
    causal = "mask" in arguments
    if padding.shape != tokens.shape[:2] or not _only_hides(padding):
        return forward()
    if not _is_causal(arguments["mask"], tokens.shape[1]) if causal else arguments.get("is_causal"):
        return forward()
    batch = PaddedBatch(padding == 0, tokens.shape[2], tokens.dtype)
    if not batch.tokens or not safeguards.can_run_packed(encoder, refusal):
        return forward()

    def run_chunk(chunk: Chunk) -> list[Tensor]:
        x = chunk.pack(tokens)
        for layer in encoder.layers:
            x = _run_layer(layer, x, chunk, causal)
        return [x if encoder.norm is None else encoder.norm(x)]

    (out,) = batch.run(run_chunk)
    return out if batch_first else out.transpose(0, 1).contiguous()


def _only_hides(mask: Tensor) -> bool:
    """torch's masks hide where they are true or -inf. Other floats are a bias."""
    if mask.dtype == torch.bool:
        return True
    is_bias = mask.requires_grad or not mask.is_floating_point()
    return not is_bias and bool(((mask == 0) | (mask == -math.inf)).all())


def _is_causal(mask: Any, length: int) -> bool:
    if not is_dense_tensor(mask) or mask.shape != (length, length) or not _only_hides(mask):
        return False
    return torch.equal(mask != 0, torch.ones_like(mask, dtype=torch.bool).triu(1))


def _run_layer(layer: Any, x: Tensor, chunk: Chunk, causal: bool) -> Tensor:
    """torch's layer has no argument that could carry the sequences' boundaries to attention."""

    def attend(x: Tensor) -> Tensor:
        return layer.dropout1(_attend(layer.self_attn, x, chunk, causal))

    def feed_forward(x: Tensor) -> Tensor:
        return layer.dropout2(layer.linear2(layer.dropout(layer.activation(layer.linear1(x)))))

    for norm, block in ((layer.norm1, attend), (layer.norm2, feed_forward)):
        x = x + block(norm(x)) if layer.norm_first else norm(x + block(x))
    return x


def _attend(module: Any, x: Tensor, chunk: Chunk, causal: bool) -> Tensor:
    packing = Packing(chunk.cu_seqlens, chunk.cu_seqlens, chunk.longest, chunk.longest)
    return attend_packed(module, module._project(x, x, x), packing, causal)
