"""Linear layers that generation runs through oneDNN, in fp32 on a CPU.

With the few rows of a decoding step, a BLAS spends much of its time packing the weights into the
layout of its kernel. oneDNN lets that be done once.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastattn import _torch

TYPICAL_ROWS = 32
_SMALLEST_WORTH_IT = 2**16  # weights; below this, oneDNN's overhead for a call outweighs its gain
_MOST_ROWS = 384  # with more, as in the encoder, packing on the fly costs next to nothing


class _Packed(NamedTuple):
    original: Tensor  # held, so that no other tensor can take its id
    packed: Tensor


_use_onednn = ContextVar("use_onednn", default=False)
# By the id of the parameter. They last for one block, so they cannot go stale.
_packed: ContextVar[dict[int, _Packed] | None] = ContextVar("packed", default=None)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, rows: int | None = None) -> Tensor:
    """torch's `linear`, with only the first `rows` of the weight and the bias, if given."""
    used = weight
    if rows is not None:
        used, bias = weight[:rows], None if bias is None else bias[:rows]
    if torch.compiler.is_compiling() or not _use_onednn.get() or not _suits_onednn(used):
        return nn.functional.linear(x, used, bias)
    copies = _packed.get()
    # A weight that a parametrization computes is a new tensor at each call.
    if copies is not None and isinstance(weight, nn.Parameter) and x.shape[0] <= _MOST_ROWS:
        if id(weight) not in copies:
            copies[id(weight)] = _Packed(weight, _torch.onednn_pack_weight(used, TYPICAL_ROWS))
        used = copies[id(weight)].packed
    return _torch.onednn_linear(x, used, bias, "none", [], "")


@contextlib.contextmanager
def fixed_weights() -> Iterator[None]:
    """A promise that no model's weights change inside the block.

    Generation then packs them once for all its calls, and holds that copy until the block ends.
    """
    token = _packed.set({} if (outer := _packed.get()) is None else outer)
    try:
        yield
    finally:
        _packed.reset(token)


@contextlib.contextmanager
def onednn_products(pack: bool) -> Iterator[None]:
    """For a block that needs no gradients. With `pack`, it is also one of `fixed_weights`."""
    usable = torch.backends.mkldnn.is_available() and not torch.is_autocast_enabled("cpu")
    token = _use_onednn.set(usable)
    try:
        with fixed_weights() if pack else contextlib.nullcontext():
            yield
    finally:
        _use_onednn.reset(token)


def _suits_onednn(weight: Tensor) -> bool:
    return weight.numel() >= _SMALLEST_WORTH_IT and weight.is_cpu and weight.dtype == torch.float32
