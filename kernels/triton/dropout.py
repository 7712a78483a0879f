"""Counter-based dropout, with the bits that csrc/common/dropout.h defines."""

import triton
import triton.language as tl
from fastattn.kernels.structs import Operands

MIX_FIRST = tl.constexpr(0x85EBCA6B)
MIX_SECOND = tl.constexpr(0xC2B2AE35)


@triton.jit
def head_keys(seed: tl.tensor, b: tl.tensor, h: tl.tensor) -> tl.tuple:
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    first = _mix(_mix(_mix(low ^ 0x9E3779B9) + b.to(tl.uint32)) ^ high)
    second = _mix(_mix(_mix(high ^ 0x7F4A7C15) + h.to(tl.uint32)) ^ first)
    return _mix(first + h.to(tl.uint32)), second


@triton.jit
def keeps(
    p: Operands, first: tl.tensor, second: tl.tensor, i: tl.tensor, j: tl.tensor
) -> tl.tensor:
    """Which scores survive, given their head's two keys."""
    row = _mix(_mix((i + p.dropout_q_origin).to(tl.uint32) ^ first) + second)
    column = _mix(_mix((j + p.dropout_k_origin).to(tl.uint32) + second) ^ first ^ 0x68E31DA4)
    bits = (row ^ column) * MIX_FIRST
    return (bits ^ (bits >> 16)) * MIX_SECOND >= p.dropout_threshold.to(tl.uint32) * 2


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * MIX_FIRST
    x = (x ^ (x >> 13)) * MIX_SECOND
    return x ^ (x >> 16)
