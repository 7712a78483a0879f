"""Arithmetic and loads that need more than Triton's own."""

import math

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INF = tl.constexpr(math.inf)
FLOAT_MAX = tl.constexpr(float.fromhex("0x1.fffffep127"))
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def nan_unless(valid: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.where(valid, values, float("nan"))


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 rounded to `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:
        # The interpreter would truncate.
        bits = nan_unless(x == x, x).to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        rounded = bits.to(tl.uint16).to(dtype, bitcast=True)
    else:
        rounded = x.to(dtype)
    return rounded


@triton.jit
def fma(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    """x * y + z, rounded once."""
    if INTERPRETED:
        # The interpreter would round the product.
        x, y, z = x.to(tl.float64), y.to(tl.float64), z.to(tl.float64)
    return tl.fma(x, y, z).to(tl.float32)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """a @ b + total in fp32. `total` may be None."""
    if INTERPRETED and a.dtype == tl.bfloat16:
        # The interpreter would multiply the bit patterns.
        a = (a.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        b = (b.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return tl.dot(a, b, total, input_precision=c.precision)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return scaled_tanh(x, x, 1.0)


@triton.jit
def scaled_tanh(x: tl.tensor, scaled_x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """factor * tanh(x), given factor * x.

    Near zero the usual formula cancels, and x may have underflowed. A large factor would magnify
    either loss, so there a series starts from `scaled_x`.
    """
    square = x * x
    series = tl.fma(square, 62 / 2835, -17 / 315)
    series = tl.fma(square, series, 2 / 15)
    series = tl.fma(square, series, -1 / 3)
    series = tl.fma(square * scaled_x, series, scaled_x)
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    size = (1 - decay) / (1 + decay) * factor
    return tl.where(square < 0.09, series, tl.where(x < 0, -size, size))


@triton.jit
def recomputed(x: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """x, but what follows from it is computed anew, not kept in registers since its last use."""
    if c.ptx:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.int32, False, 1)
    return x


@triton.jit
def look_up(table: tl.tensor, index: tl.tensor, size: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """The 32 bits at table[clamp(index)], straight into registers.

    Triton would stage this load in shared memory, and spend half of a loop's pipeline on it. As
    plain arithmetic it may run ahead of the loop's end, hence the clamp.
    """
    pointer = table + tl.minimum(tl.maximum(index, 0), size - 1)
    if c.ptx:
        bits = tl.inline_asm_elementwise(
            "ld.global.nc.b32 $0, [$1];", "=r,l", [pointer.to(tl.int64)], tl.int32, True, 1
        )
    else:
        bits = tl.load(pointer.to(tl.pointer_type(tl.int32)))
    return bits
