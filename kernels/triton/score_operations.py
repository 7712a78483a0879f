"""The instructions of a score program that take more than one of Triton's operations.

`fastattn.core.mods.program` gives their meaning. A kernel cannot raise, so a fault only takes the
value that it counts as.
"""

import triton
import triton.language as tl
from fastattn.kernels.primitives import INF
from fastattn.kernels.structs import ScoreTable

_INTEGER_LIMIT = tl.constexpr(2.0**63)


@triton.jit
def floor_divide(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    # The most negative integer over -1 would be undefined, like any over 0.
    safe = tl.where((divisor == 0) | (divisor == -1), 1, divisor)
    truncated = x // safe
    rest = x - truncated * safe
    floored = truncated - ((rest != 0) & ((rest < 0) != (safe < 0))).to(tl.int64)
    return tl.where(divisor == -1, -x, floored)


@triton.jit
def to_integer(x: tl.tensor) -> tl.tensor:
    """Converts to int64. A float that does not fit gives the lowest, since it would be undefined,
    and so would an address from it."""
    return tl.where(tl.abs(x) < _INTEGER_LIMIT, x, -_INTEGER_LIMIT).to(tl.int64)


@triton.jit
def shift_left(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.where(count.to(tl.uint64) < 64, x << (count & 63), 0)


@triton.jit
def shift_right(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    return x >> tl.where(count.to(tl.uint64) < 64, count, 63)


@triton.jit
def integer_power(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    factor, bits = tl.broadcast(x, exponent)
    result = factor * 0 + 1
    for _ in range(63):
        result *= tl.where((bits & 1) != 0, factor, 1)
        factor, bits = factor * factor, bits >> 1
    return tl.where((exponent < 0) & (x != 1) & (x != -1), 0, result)


@triton.jit
def power(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """x ** exponent, with the special cases of C's pow."""
    x, exponent = tl.broadcast(x, exponent)
    size = tl.where((tl.abs(x) == 1) | (exponent == 0), 1.0, tl.exp2(exponent * tl.log2(tl.abs(x))))
    is_whole = tl.floor(exponent) == exponent
    is_odd = is_whole & (tl.floor(exponent * 0.5) != exponent * 0.5)
    signed = tl.where(is_odd & (x.to(tl.int32, bitcast=True) < 0), size * -1.0, size)
    return tl.where((x < 0) & (x > -INF) & ~is_whole, float("nan"), signed)


@triton.jit
def rounded_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a * b, which the compiler cannot fuse with the sum that follows."""
    a, b = tl.broadcast(a, b)
    return tl.where(a * b == 0, a * b, tl.fma(a, b, tl.full((), 0, a.dtype)))


@triton.jit
def to_bf16(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.uint32, bitcast=True)
    bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def dot(table: ScoreTable, rows: tl.tuple, length: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    a, a_stride, b, b_stride = rows
    total = load(table, a, c) * load(table, b, c)
    for n in range(1, length):
        total += load(table, a + n * a_stride, c) * load(table, b + n * b_stride, c)
    return total


@triton.jit
def index(start: tl.tensor, place: tl.tensor, size: tl.tensor, stride: tl.tensor) -> tl.tensor:
    place = tl.where(place < 0, place + size, place)
    return start + tl.where(place.to(tl.uint64) < size.to(tl.uint64), place, 0) * stride


@triton.jit
def clamped(table: ScoreTable, address: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(address, 0), table.size - 1)


@triton.jit
def load(table: ScoreTable, address: tl.tensor, c: tl.constexpr) -> tl.tensor:
    return fetch(table.data + clamped(table, address), c)


@triton.jit
def fetch(pointer: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """A load that the compiler treats as arithmetic, like `primitives.look_up`.

    So it keeps the layout of the scores, and leaves a loop in which its address does not change.
    """
    dtype: tl.constexpr = pointer.dtype.element_ty
    address = [pointer.to(tl.int64)]
    if not c.ptx:
        value = tl.load(pointer)
    elif dtype == tl.int64:
        value = tl.inline_asm_elementwise(
            "ld.global.nc.b64 $0, [$1];", "=l,l", address, tl.int64, True, 1
        )
    elif dtype == tl.uint8:
        value = tl.inline_asm_elementwise(
            "ld.global.nc.u8 $0, [$1];", "=r,l", address, tl.uint32, True, 1
        )
    else:
        value = tl.inline_asm_elementwise(
            "ld.global.nc.b32 $0, [$1];", "=r,l", address, tl.int32, True, 1
        ).to(dtype, bitcast=True)
    return value
