"""Linear layers with 8-bit weights, on oneDNN's integer matrix product.

A weight has a scale for each output feature. An input is rounded to 8 bits at each call, with a
scale for each token, so a result does not depend on what else is in the batch.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fastattn import _torch
from fastattn.models.architecture.linear import TYPICAL_ROWS

_LARGEST = 127
_ZERO_POINT = 128  # the fast kernels take only unsigned inputs
# Adding this to a float rounds it, and leaves the integer in its lowest byte. That is several
# times faster than torch's cast from float to uint8.
_ROUNDER = 2**23


class Int8Weight:
    """Called as a linear layer is, on fp32 rows."""

    def __init__(self, weight: Tensor, bias: Tensor | None, largest: int | None = None) -> None:
        weight, tiny = weight.detach(), torch.finfo(torch.float32).tiny
        if not weight.abs().amax().isfinite():
            raise ValueError("weights that are not finite cannot be rounded to 8 bits")
        self._scales = (weight.abs().amax(1) / (largest or _largest_weight())).clamp_(min=tiny)
        rounded = (weight / self._scales[:, None]).round_().to(torch.int8)
        self._packed = _torch.onednn_pack_int8_weight(rounded, [TYPICAL_ROWS, weight.shape[1]])
        self._zero_points = self._scales.new_zeros(len(weight), dtype=torch.int64)
        self._bias = None if bias is None else bias.detach()
        # A whole row of it, since torch vectorises no operation with two broadcast operands.
        self._offset = weight.new_full(weight.shape[1:], _ROUNDER + _ZERO_POINT)

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[0] == 0:
            return x.new_empty(0, len(self._scales))
        # A row of zeros divides 0 by 0, but its result is then multiplied by 0.
        row_scales = x.abs().amax(1, keepdim=True)
        rounded = torch.addcdiv(self._offset, x, row_scales, value=_LARGEST)
        y = _torch.onednn_int8_linear(
            *(rounded.view(torch.int32).to(torch.uint8), 1 / _LARGEST, _ZERO_POINT),
            *(self._packed, self._scales, self._zero_points, None),  # no bias
            *(1.0, 0, torch.float32),  # the output's scale, zero point and dtype
            *("none", [], ""),  # no fused activation
        )
        if self._bias is None:
            return y.mul_(row_scales)
        return torch.addcmul(self._bias, y, row_scales, out=y)


class Int8Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._weight = Int8Weight(linear.weight, linear.bias)
        self.register_state_dict_pre_hook(refuse_to_save)

    def forward(self, x: Tensor) -> Tensor:
        return self._weight(x)


def refuse_to_save(*args: Any) -> None:
    raise ValueError("a model with 8-bit weights cannot be saved: load it without int8")


@functools.cache
def _largest_weight() -> int:
    """Without VNNI, x86 adds pairs of products in 16 bits, which only 7-bit weights fit."""
    ones = torch.ones(64, 64, dtype=torch.float32, device="cpu")
    saturates = (Int8Weight(ones, None, _LARGEST)(ones) - 64).abs().max() > 0.01
    return _LARGEST // 2 if saturates else _LARGEST
