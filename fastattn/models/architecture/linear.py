"""Linear layers that generation can run on weights laid out for the processor.

With the few rows of a decoding step, a plain product spends much of its time rearranging the
weights. oneDNN lets that be done once.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from fastattn import _torch

# By the address of the plain weight. They last for one call of generate, so they cannot go stale.
_laid_out: ContextVar[dict[int, Tensor] | None] = ContextVar("laid_out", default=None)
_TYPICAL_ROWS = 32
_SMALLEST_WORTH_IT = 2**16  # weights; below this, oneDNN's overhead for a call outweighs its gain


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weights = None if torch.compiler.is_compiling() else _laid_out.get()
    if weights is None or not _suits_onednn(weight):
        return nn.functional.linear(x, weight, bias)
    address = weight.data_ptr()
    if address not in weights:
        weights[address] = _torch.onednn_pack_weight(weight, _TYPICAL_ROWS)
    return _torch.onednn_linear(x, weights[address], bias, "none", [], "")


@contextlib.contextmanager
def fixed_weights() -> Iterator[None]:
    """Inside, weights do not change and need no gradient. On a CPU this holds a copy of them."""
    usable = torch.backends.mkldnn.is_available() and not torch.is_autocast_enabled("cpu")
    token = _laid_out.set({} if usable else None)
    try:
        yield
    finally:
        _laid_out.reset(token)


def _suits_onednn(weight: Tensor) -> bool:
    # A weight that a parametrization computes has no lasting address.
    stored = isinstance(weight, nn.Parameter) or isinstance(weight._base, nn.Parameter)
    large = weight.numel() >= _SMALLEST_WORTH_IT
    return stored and large and weight.is_cpu and weight.dtype == torch.float32
