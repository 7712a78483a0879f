"""The counter-based dropout mask, in tensor operations. csrc/common/dropout.h defines it."""

from torch import Tensor

from fastattn.core.dropout import threshold

_LOW_32 = 0xFFFFFFFF


def keep_mask(seed: Tensor, p: float, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """Which scores survive, for int64 indices that broadcast against each other."""
    low, high = seed & _LOW_32, (seed >> 32) & _LOW_32
    first = _mix(_mix(_mix(low ^ 0x9E3779B9) + b) ^ high)
    second = _mix(_mix(_mix(high ^ 0x7F4A7C15) + h) ^ first)
    first = _mix(first + h)
    row = _mix(_mix(i ^ first) + second)
    column = _mix(_mix(j + second) ^ first ^ 0x68E31DA4)
    bits = _multiply(row ^ column, 0x85EBCA6B)
    bits = _multiply(bits ^ (bits >> 16), 0xC2B2AE35)
    return (bits >> 1) >= threshold(p)


def _mix(x: Tensor) -> Tensor:
    x = x & _LOW_32
    x = _multiply(x ^ (x >> 16), 0x85EBCA6B)
    x = _multiply(x ^ (x >> 13), 0xC2B2AE35)
    return x ^ (x >> 16)


def _multiply(x: Tensor, factor: int) -> Tensor:
    # The factor's negative twin has the same low 32 bits and cannot overflow int64.
    return (x * (factor - 2**32)) & _LOW_32
