"""Where one sequence of a batch lies. The rules are those of csrc/common/sequence.h."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from fastattn.core import problem
from fastattn.kernels.structs import Operands

MAX_LENGTH = tl.constexpr(problem.MAX_LENGTH)


class Sequence(NamedTuple):
    b: Any
    slot: Any  # its index along the batch axis of q, which is 0 in a packed batch
    q_start: Any  # its first row, the rows it owns, and how many are valid
    q_extent: Any
    q_length: Any
    k_start: Any
    k_extent: Any
    k_length: Any
    offset: Any
    valid: Any  # if not, both lengths are 0, and the rows it owns are to be filled with NaN


@triton.jit
def read_sequence(p: Operands, b: tl.tensor) -> Sequence:
    """Reads and checks the extent of sequence b. Python cannot check values that live on a GPU."""
    q_start, q_extent, q_length, valid = _span(p.cu_seqlens_q, p.q_lengths, b, p.max_q, p.q_rows)
    k_start, k_extent, k_length, k_valid = _span(p.cu_seqlens_k, p.kv_lengths, b, p.max_k, p.k_rows)
    valid &= k_valid
    if p.q_offsets is not None:
        offset = tl.load(p.q_offsets + b)
        valid &= (offset >= -MAX_LENGTH) & (offset <= MAX_LENGTH)
        offset = tl.where(valid, offset, 0).to(tl.int32)
    else:
        offset = tl.where(p.align_ends != 0, k_length - q_length, p.q_offset)
    if p.page_table is not None:
        valid &= _pages_exist(p, b, k_length)
    slot = b if p.cu_seqlens_q is None else b * 0
    q_length = tl.where(valid, q_length, 0)
    k_length = tl.where(valid, k_length, 0)
    return Sequence(
        b, slot, q_start, q_extent, q_length, k_start, k_extent, k_length, offset, valid
    )


@triton.jit
def _span(
    cu_seqlens: tl.tensor, lengths: tl.tensor, b: tl.tensor, longest: tl.tensor, total: tl.tensor
) -> tl.tuple:
    start, extent, valid = 0, longest, tl.full((), 1, tl.int1)
    if cu_seqlens is not None:
        begin, end = tl.load(cu_seqlens + b), tl.load(cu_seqlens + b + 1)
        valid = (begin >= 0) & (end >= begin) & (end <= total) & (end - begin <= longest)
        start = tl.where(valid, begin, 0).to(tl.int32)
        extent = tl.where(valid, end - begin, 0).to(tl.int32)
    length = extent
    if lengths is not None:
        wanted = tl.load(lengths + b)
        valid &= (wanted >= 0) & (wanted <= extent)
        length = tl.where(valid, wanted, 0).to(tl.int32)
    return start, extent, length, valid


@triton.jit
def _pages_exist(p: Operands, b: tl.tensor, k_length: tl.tensor) -> tl.tensor:
    table = p.page_table + b.to(tl.int64) * (p.max_k >> p.page_shift)
    used = (k_length + p.k_rows - 1) >> p.page_shift
    missing = tl.full((1024,), 0, tl.int32)
    for first in range(0, used, 1024):
        slots = first + tl.arange(0, 1024)
        pages = tl.load(table + slots, slots < used, 0)
        missing |= ((pages < 0) | (pages >= p.pages)).to(tl.int32)
    return tl.max(missing) == 0
