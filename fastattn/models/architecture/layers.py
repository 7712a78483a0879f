"""One layer and its parts. Hidden states are (tokens, width), with no padding.

A layer knows nothing of sequences: its caller hands it the functions that attend.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastattn import _torch
from fastattn.backends import cpu
from fastattn.core.problem import ceil_div
from fastattn.layers import description, fusing, int8, product
from fastattn.layers.description import Weight
from fastattn.layers.parts import Parts
from fastattn.layers.planned import Attention
from fastattn.models.config import TransformerConfig

# Each takes and gives (tokens, heads, head dim).
AttendSelf = Callable[[Tensor, Tensor, Tensor], Tensor]  # q, k, v
AttendSource = Callable[[Tensor], Tensor]  # q

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return product.linear(x, self.weight, self.bias)


class Int8Linear(nn.Module):
    """A linear layer with 8-bit weights, for inference on a CPU."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.rounded = rounded(weight, bias)
        self.register_state_dict_pre_hook(refuse_to_save)

    def forward(self, x: Tensor) -> Tensor:
        return product.with_int8(x, self.rounded)


def rounded(weight: Tensor, bias: Tensor | None) -> Weight:
    if not weight.abs().amax().isfinite():
        raise ValueError("weights that are not finite cannot be rounded to 8 bits")
    return int8.rounded(Weight(weight, None if bias is None else bias.detach()))


def refuse_to_save(*args: Any) -> None:
    raise ValueError("a model with 8-bit weights cannot be saved: load it without int8")


class Dropout(nn.Module):
    """Dropout that cuts each random draw into four, where torch's draws for each element."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        dropped = round(self.p * 2**16)
        if not x.is_cpu or not 0 < dropped < 2**16:
            return functional.dropout(x, self.p)
        draws = x.new_empty(ceil_div(x.numel(), 4), dtype=torch.int64).random_(-(2**63), None)
        bits = draws.view(torch.int16)[: x.numel()].view(x.shape)
        # Clamping yields 0 or 1 without a detour through bool, which is not vectorised.
        lowest_kept = dropped - 2**15
        kept = bits.clamp_(lowest_kept - 1, lowest_kept).sub_(lowest_kept - 1)
        return x * kept.to(x.dtype).mul_(2**16 / (2**16 - dropped))


def new_norm(config: TransformerConfig) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(config.width, config.norm_eps)
    return nn.LayerNorm(config.width, config.norm_eps, bias=config.bias)


class SelfAttention(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.heads = [config.heads, config.key_heads, config.key_heads]
        self.qkv = Linear(config.width, sum(self.heads) * config.head_width, config.bias)
        self.out = Linear(config.heads * config.head_width, config.width, config.bias)

    def forward(self, x: Tensor, attend: AttendSelf) -> Tensor:
        return self.out(self.mix(attend, self.qkv(x)))

    def mix(self, attend: AttendSelf, stacked: Tensor) -> Tensor:
        heads = torch.unflatten(stacked, 1, (sum(self.heads), -1))
        return attend(*heads.split_with_sizes(self.heads, 1)).flatten(1)


class CrossAttention(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.head_dim = config.head_width
        self.q = Linear(config.width, config.heads * self.head_dim, config.bias)
        self.kv = Linear(config.width, 2 * config.key_heads * self.head_dim, config.bias)
        self.out = Linear(config.heads * self.head_dim, config.width, config.bias)

    def keys_and_values(self, memory: Tensor) -> Tensor:
        """Projects the memory to (tokens, 2 * key heads, head dim), the keys first."""
        return self.kv(memory).unflatten(1, (-1, self.head_dim))

    def forward(self, x: Tensor, attend: AttendSource) -> Tensor:
        return self.out(self.mix(attend, self.q(x)))

    def mix(self, attend: AttendSource, queries: Tensor) -> Tensor:
        return attend(torch.unflatten(queries, 1, (-1, self.head_dim))).flatten(1)


class FeedForward(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.gated = config.gated  # the first half of `up` is then the gate
        self.up = Linear(config.width, config.feed_forward * (1 + config.gated), config.bias)
        self.activation = _ACTIVATIONS[config.activation]
        self.dropout = Dropout(config.activation_dropout)
        self.down = Linear(config.feed_forward, config.width, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.gated:
            gate, value = self.up(x).chunk(2, 1)
            return self.down(self.dropout(self.activation(gate) * value))
        return self.down(self.dropout(self.activation(self.up(x))))


class Layer(nn.Module):
    def __init__(self, config: TransformerConfig, attends_source: bool) -> None:
        super().__init__()
        self.norm_first = config.norm_first
        self.self_attention = SelfAttention(config)
        self.self_attention_norm = new_norm(config)
        if attends_source:
            self.cross_attention = CrossAttention(config)
            self.cross_attention_norm = new_norm(config)
        self.feed_forward = FeedForward(config)
        self.feed_forward_norm = new_norm(config)
        self.dropout = Dropout(config.dropout)

    def forward(
        self,
        x: Tensor,
        attend_self: AttendSelf,
        attend_source: AttendSource | None = None,
        planned: tuple[Attention, ...] | None = None,
    ) -> Tensor:
        """Runs the layer. `planned` are the same attentions, as a fused layer runs fastest."""
        # What the two functions read may need gradients, so only the mode can rule them out.
        fused = None if torch.is_grad_enabled() else fusing.description_of(self, x, _describe)
        if fused is not None and (attend_source is not None) == (len(fused) == 3):
            if planned is not None:
                return cpu.run_layer(x, fused, planned)
            parts: Any = _torch.children_of(self)
            mixes = [functools.partial(parts["self_attention"].mix, attend_self)]
            if attend_source is not None:
                mixes.append(functools.partial(parts["cross_attention"].mix, attend_source))
            return description.run(fused, x, *mixes)
        x = self._residual(x, self.self_attention_norm, self.self_attention, attend_self)
        if attend_source is not None:
            x = self._residual(x, self.cross_attention_norm, self.cross_attention, attend_source)
        return self._residual(x, self.feed_forward_norm, self.feed_forward)

    def _residual(self, x: Tensor, norm: nn.Module, sublayer: nn.Module, *args: object) -> Tensor:
        if self.norm_first:
            return x + self.dropout(sublayer(norm(x), *args))
        return norm(x + self.dropout(sublayer(x, *args)))


def _describe(layer: Layer, _: Tensor) -> description.Layer:
    parts = Parts(layer)
    parts.without_dropout("dropout", "feed_forward.dropout", kind=Dropout)

    def weight(path: str) -> Weight:
        if isinstance(parts.at(path), Int8Linear):
            return parts.stock(path, Int8Linear).rounded
        return parts.linear(path, Linear)

    def block(path: str, kind: type, inner: str, outer: str, **options: Any) -> description.Block:
        parts.stock(path, kind)
        weights = ([weight(f"{path}.{inner}")], weight(f"{path}.{outer}"))
        norm = parts.norm(f"{path}_norm")
        return description.block(*weights, norm, layer.norm_first, **options)

    blocks = [block("self_attention", SelfAttention, "qkv", "out")]
    if parts.at("cross_attention") is not None:
        blocks.append(block("cross_attention", CrossAttention, "q", "out"))
    feed_forward = parts.stock("feed_forward", FeedForward)
    options = {
        "activation": parts.activation("feed_forward.activation"),
        "is_gated": feed_forward.gated,
    }
    return *blocks, block("feed_forward", FeedForward, "up", "down", **options)
