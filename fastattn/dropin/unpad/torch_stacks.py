"""Runs an `nn.TransformerEncoder` on packed chunks."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastattn.dropin import torch_layers
from fastattn.dropin.unpad import safeguards
from fastattn.dropin.unpad.chunks import PackedChunk, PaddedBatch, is_dense_tensor
from fastattn.dropin.unpad.heads import Arguments
from fastattn.host import route, stock
from fastattn.nn import attend_packed, project_output

# torch's classes, and those that `patch` turns them into.
_SOURCES = ("torch.nn.modules.transformer", "fastattn.nn", "fastattn.dropin.encoder_layer")


def refusal(encoder: Any) -> str | None:
    """Why this encoder cannot be unpadded at all, or None."""
    if not stock.is_from(type(encoder).forward, "torch.nn."):
        return "it has a forward of its own"
    for layer in encoder.layers:
        if not _is_torchs(layer, nn.TransformerEncoderLayer):
            return f"its {type(layer).__name__} is not torch's own layer"
        attention = layer.self_attn
        if not _is_torchs(attention, nn.MultiheadAttention):
            return f"its {type(attention).__name__} is not torch's own attention"
        if attention.bias_k is not None or attention.add_zero_attn:
            return "its attention adds keys of its own"
        if reason := safeguards.too_wide(attention.head_dim):
            return reason
    return None


def _is_torchs(module: nn.Module, kind: type) -> bool:
    """Whether it is a `kind` with no foreign overrides, which `_run_layer` would skip."""
    classes = type(module).__mro__[:-1]
    is_known = all(stock.is_from(each, ("torch.nn.", "fastattn.")) for each in classes)
    return isinstance(module, kind) and is_known


def run(encoder: Any, arguments: Arguments, forward: Callable[..., Any]) -> Any:
    """Runs the encoder packed where it can. `forward()` makes the call as it was given."""
    if "src_key_padding_mask" not in arguments:
        safeguards.runs_padded(encoder, "it has no padding mask")
        return forward()
    if reason := refusal(encoder) or _unknown_part(encoder):
        safeguards.runs_padded(encoder, reason, warn=True)
        return forward()
    batch_first = encoder.layers[0].self_attn.batch_first
    if reason := _why_not_these_arguments(arguments, batch_first):
        safeguards.runs_padded(encoder, reason)
        return forward()
    tokens = arguments["src"] if batch_first else arguments["src"].transpose(0, 1)
    batch = PaddedBatch(arguments["src_key_padding_mask"] == 0, tokens.shape[2], tokens.dtype)
    if not batch.tokens:
        safeguards.runs_padded(encoder, "it has no real token")
        return forward()
    route.note(encoder, "unpadded", None)

    def run_chunk(chunk: PackedChunk) -> list[Tensor]:
        x = chunk.pack(tokens)
        for layer in encoder.layers:
            x = _run_layer(layer, x, chunk, causal="mask" in arguments)
        return [x if encoder.norm is None else encoder.norm(x)]

    (out,) = batch.run(run_chunk)
    return out if batch_first else out.transpose(0, 1).contiguous()


def _unknown_part(encoder: Any) -> str | None:
    reasons = (safeguards.unknown_activation(layer.activation) for layer in encoder.layers)
    return next(filter(None, reasons), None) or safeguards.unknown_part(encoder, _SOURCES)


def _why_not_these_arguments(arguments: Arguments, batch_first: bool) -> str | None:
    source: Any = arguments.get("src")
    padding = arguments["src_key_padding_mask"]
    if not (is_dense_tensor(source) and is_dense_tensor(padding)) or source.dim() != 3:
        return "it needs a batch of plain tensors, on a CPU or a CUDA GPU"
    if source.is_cuda and source.dtype == torch.float64:
        return "there is no packed kernel for fp64 on a GPU"
    shape = source.shape[:2] if batch_first else source.shape[1::-1]
    if padding.shape != shape or not _only_hides(padding):
        return "its padding mask does more than hide tokens"
    mask = arguments.get("mask")
    is_plain = not arguments.get("is_causal") if mask is None else _is_causal(mask, shape[1])
    return None if is_plain else "its mask is laid out by position"


def _only_hides(mask: Tensor) -> bool:
    """Whether a mask of torch's only hides, by true or -inf. Other floats are a bias."""
    if mask.dtype == torch.bool:
        return True
    is_bias = mask.requires_grad or not mask.is_floating_point()
    return not is_bias and bool(((mask == 0) | (mask == -math.inf)).all())


def _is_causal(mask: Any, length: int) -> bool:
    if not is_dense_tensor(mask) or mask.shape != (length, length) or not _only_hides(mask):
        return False
    return torch.equal(mask != 0, torch.ones_like(mask, dtype=torch.bool).triu(1))


def _run_layer(layer: Any, x: Tensor, chunk: PackedChunk, causal: bool) -> Tensor:
    """Runs a layer on packed tokens, whose boundaries torch's `forward` cannot pass on."""
    if (out := torch_layers.on_packed_tokens(layer, x, chunk.packing, causal)) is not None:
        return out

    def attend(x: Tensor) -> Tensor:
        module = layer.self_attn
        out = attend_packed(module, module._project(x, x, x), chunk.packing, causal)
        return layer.dropout1(project_output(module, out))

    def feed_forward(x: Tensor) -> Tensor:
        return layer.dropout2(layer.linear2(layer.dropout(layer.activation(layer.linear1(x)))))

    for norm, block in ((layer.norm1, attend), (layer.norm2, feed_forward)):
        x = x + block(norm(x)) if layer.norm_first else norm(x + block(x))
    return x
