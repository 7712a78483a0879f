"""8-bit keys and values."""

import torch
from torch import Tensor

_LARGEST = 127
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Keys or values (B,Hk,n,D) as int8, and the (B,Hk,n,1) fp32 scales that `attention` takes.

    Each token of each head is scaled by its own largest magnitude, so no token changes another.
    One that holds a NaN or an infinity gets a scale that is not finite.
    """
    x = x.float()
    scales = x.abs().amax(-1, keepdim=True).div_(_LARGEST).clamp_min_(_SMALLEST_SCALE)
    return (x / scales).round_().to(torch.int8), scales


def as_dense_fp32(x: Tensor) -> Tensor:
    """The tensor as `writing.append` quantizes it: fp32, with dense rows."""
    x = x if x.dtype is torch.float32 else x.float()
    return x if x.stride(3) == 1 else x.contiguous()
