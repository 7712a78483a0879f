"""The output layer and label-smoothed cross-entropy, a few rows at a time.

The logits of a batch are the largest tensor of a training step. Here each chunk of them turns
into its gradient while it is still in the cache, and is never stored.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_CPU_LOGITS, _GPU_LOGITS = 2**20, 2**27  # in a chunk
_FEWEST_ROWS = 256  # every chunk makes a pass over the weights' gradient


def smoothed_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, smoothing: float
) -> Tensor:
    """`cross_entropy(linear(hidden, weight, bias), labels, label_smoothing=...)`, summed."""
    return _SmoothedLoss.apply(hidden, weight, bias, labels, smoothing)


def validation_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
    """The summed cross-entropy, with no smoothing and no gradient."""
    total = torch.zeros((), device=hidden.device)
    for rows in _chunks(hidden, weight):
        logits = functional.linear(hidden[rows], weight, bias).float()
        total += functional.cross_entropy(logits, labels[rows], reduction="sum")
    return total


class _SmoothedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        smoothing: float,
    ) -> Tensor:
        d_hidden, d_weight = torch.empty_like(hidden), torch.zeros_like(weight)
        d_bias = None if bias is None else torch.zeros_like(bias)
        total = weight.new_zeros(())
        for rows in _chunks(hidden, weight):
            x, label = hidden[rows], labels[rows, None]
            logits = functional.linear(x, weight, bias)
            log_probabilities = logits.log_softmax(1, dtype=weight.dtype)
            total -= (1 - smoothing) * log_probabilities.gather(1, label).sum()
            total -= smoothing * log_probabilities.sum() / len(weight)
            d_logits = log_probabilities.exp_().sub_(smoothing / len(weight))
            d_logits.scatter_add_(1, label, d_logits.new_full(label.shape, smoothing - 1))
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            d_logits = d_logits.to(logits.dtype)
            d_hidden[rows] = d_logits @ weight
            d_weight += d_logits.T @ x
        ctx.save_for_backward(d_hidden, d_weight, d_bias)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if d is None else d * d_total for d in ctx.saved_tensors), None, None


def _chunks(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    size = max(_FEWEST_ROWS, (_CPU_LOGITS if hidden.is_cpu else _GPU_LOGITS) // len(weight))
    return (slice(start, start + size) for start in range(0, len(hidden), size))
