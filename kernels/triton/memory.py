"""Loads of masks, biases, keys and values."""

import triton
import triton.language as tl
from fastattn.kernels.primitives import look_up, narrow
from fastattn.kernels.rows import load_by_descriptors, load_rows, row_starts
from fastattn.kernels.sequence import Sequence
from fastattn.kernels.structs import ALIGNED, PER_KEY, PER_QUERY, Operands, View


@triton.jit
def load_per_score(
    p: Operands,
    view: View,
    form: tl.constexpr,
    b: tl.tensor,
    h: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
) -> tl.tensor:
    """A mask or bias at indices that broadcast against each other, and zero outside it."""
    if form == PER_KEY:
        head = view.data + (b.to(tl.int64) * view.batch + h.to(tl.int64) * view.head)
        values = tl.load(head + j.to(tl.int64) * view.column, j < p.max_k, 0)
    elif form == PER_QUERY:
        values = tl.load(row_starts(view, b, h, i, 1), i < p.max_q, 0)
    elif form == ALIGNED:
        multiple: tl.constexpr = 128 // view.data.dtype.element_ty.primitive_bitwidth
        inside = (i < p.max_q) & (j < tl.cdiv(p.max_k, multiple) * multiple)
        values = tl.load(row_starts(view, b, h, i, multiple) + j, inside, 0)
    else:
        pointers = row_starts(view, b, h, i, 1) + j.to(tl.int64) * view.column
        values = tl.load(pointers, (i < p.max_q) & (j < p.max_k), 0)
    return values


@triton.jit
def real_keys(p: Operands, seq: Sequence, j: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """Which keys are not padding. Padding may hold NaN, so a weight of zero is not enough."""
    real = j < seq.k_length
    if c.key_mask:
        real &= load_per_score(p, p.mask, PER_KEY, seq.b, seq.b * 0, j, j) != 0
    return real


@triton.jit
def load_keys(
    p: Operands, seq: Sequence, kv_head: tl.tensor, j: tl.tensor, real: tl.tensor, c: tl.constexpr
) -> tl.tuple:
    """The keys j and their values."""
    if p.page_table is not None:
        slots = p.max_k >> p.page_shift
        table = p.page_table + seq.b.to(tl.int64) * slots
        slot, rows = look_up(table, j >> p.page_shift, slots, c), j & (p.k_rows - 1)
    else:
        slot, rows = seq.slot, seq.k_start + j
    k = load_rows(p.k, slot, kv_head, rows, real, c.head_dim)
    v = load_rows(p.v, slot, kv_head, rows, real, c.value_dim)
    if p.k_scales is not None:
        k = _widened(p, k, tl.load(row_starts(p.k_scales, slot, kv_head, rows, 1), real, 0.0))
        v = _widened(p, v, tl.load(row_starts(p.v_scales, slot, kv_head, rows, 1), real, 0.0))
    return k, v


@triton.jit
def _widened(p: Operands, pieces: tl.tuple, scales: tl.tensor) -> tl.tuple:
    """int8 rows in the dtype of q. This happens in registers, so memory is read at 8 bits."""
    rows = ()  # type: tuple
    for n in tl.static_range(len(pieces)):
        rows += (narrow(pieces[n].to(tl.float32) * scales, p.q.data.dtype.element_ty),)
    return rows


@triton.jit
def stream_keys(
    p: Operands,
    k_descriptor: tl.tensor_descriptor,
    k_rest: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    v_rest: tl.tensor_descriptor,
    seq: Sequence,
    kv_head: tl.tensor,
    first: tl.tensor,
    partial: tl.constexpr,
    c: tl.constexpr,
) -> tl.tuple:
    """Loads a tile of keys and values. A descriptor knows the tensor's end, but no padding."""
    if k_descriptor is not None and not (partial and c.padded_keys):
        k = load_by_descriptors(k_descriptor, k_rest, seq.slot, kv_head, seq.k_start + first)
        v = load_by_descriptors(v_descriptor, v_rest, seq.slot, kv_head, seq.k_start + first)
    else:
        j = first + tl.arange(0, c.streamed)[:, None]
        real = real_keys(p, seq, j, c) if partial else tl.full((c.streamed, 1), 1, tl.int1)
        k, v = load_keys(p, seq, kv_head, j, real, c)
    return k, v
