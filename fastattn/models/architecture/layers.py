"""One layer and its parts. Hidden states are (tokens, width), with no padding.

A layer knows nothing of sequences: its caller hands it the functions that attend.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastattn.core.problem import ceil_div
from fastattn.models.architecture.linear import Linear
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


class Dropout(nn.Module):
    """torch's CPU dropout draws a number for each element. This cuts one draw into four."""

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
        q, k, v = self.qkv(x).unflatten(1, (sum(self.heads), -1)).split_with_sizes(self.heads, 1)
        return self.out(attend(q, k, v).flatten(1))


class CrossAttention(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.head_dim = config.head_width
        self.q = Linear(config.width, config.heads * self.head_dim, config.bias)
        self.kv = Linear(config.width, 2 * config.key_heads * self.head_dim, config.bias)
        self.out = Linear(config.heads * self.head_dim, config.width, config.bias)

    def keys_and_values(self, memory: Tensor) -> Tensor:
        """(tokens, 2 * key heads, head dim), the keys first."""
        return self.kv(memory).unflatten(1, (-1, self.head_dim))

    def forward(self, x: Tensor, attend: AttendSource) -> Tensor:
        return self.out(attend(self.q(x).unflatten(1, (-1, self.head_dim))).flatten(1))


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
        self, x: Tensor, attend_self: AttendSelf, attend_source: AttendSource | None = None
    ) -> Tensor:
        x = self._residual(x, self.self_attention_norm, self.self_attention, attend_self)
        if attend_source is not None:
            x = self._residual(x, self.cross_attention_norm, self.cross_attention, attend_source)
        return self._residual(x, self.feed_forward_norm, self.feed_forward)

    def _residual(self, x: Tensor, norm: nn.Module, sublayer: nn.Module, *args: object) -> Tensor:
        if self.norm_first:
            return x + self.dropout(sublayer(norm(x), *args))
        return norm(x + self.dropout(sublayer(x, *args)))
