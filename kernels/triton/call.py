"""A `Problem` as the kernels take it."""

import math
from typing import Any

import torch
from torch import Tensor

from fastattn.core import dropout
from fastattn.core.problem import Problem, ceil_div
from fastattn.kernels import devices, structs, tiles
from fastattn.kernels.plan import LARGEST_FOLDED_SCALE, SMALLEST_FOLDED_SCALE, plan_for
from fastattn.kernels.structs import Operands, Table, Tiles, View
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

_TENSORS = Operands._fields.index("batch")
_NO_DESCRIPTORS = (None,) * 4
_new: Any = tuple.__new__  # makes a named tuple in half the time that its constructor takes


class Call:
    """`few_queries` is for the decode kernel, which takes masks and biases as they lie."""

    def __init__(self, problem: Problem, few_queries: bool = False) -> None:
        p = self.problem = problem
        self.device = devices.device_at(p.q.get_device())
        mask, mask_form = _per_score(p.mask, few_queries)
        bias, bias_form = _per_score(p.bias, few_queries)
        self.operands = _operands(p, mask, bias)
        dtype = p.q.dtype
        self.plan = plan_for(
            self.device,
            dtype,
            p.q.shape[3],
            p.v.shape[3],
            tuple([x is not None for x in self.operands[:_TENSORS]]),
            few_queries,
            mask_form,
            p.has_key_mask,
            bias_form,
            bias and bias.data.dtype,
            bias is not None and bias.data.shape[1] == 1,
            p.softcap > 0,
            p.score_program,
            None if p.score_integers is None else p.score_integers.dtype,
            SMALLEST_FOLDED_SCALE < p.scale <= LARGEST_FOLDED_SCALE,
            dtype is torch.float32 and _allows_tf32(p),
        )

    def slot(self, kernel: str) -> tiles.Slot:
        return self.plan.slots[kernel]

    def tiles(self, kernel: str) -> Tiles:
        return tiles.choose(self.plan.slots[kernel])

    def launch(self, kernel: JITFunction, programs: int, shape: Tiles, *args: Any) -> None:
        self.device.launch(kernel, programs, self.plan.variant(shape), self.operands, *args)

    def descriptors(self, first: View, second: View, rows: int) -> tuple[Any, ...]:
        """For streaming by TMA two tensors that are as wide as q and v: one for each piece of each.

        All four are None where that cannot be done.
        """
        if not self.plan.has_descriptors:
            return _NO_DESCRIPTORS
        first_pieces, second_pieces = self.plan.pieces
        found = _descriptors(first, rows, first_pieces) + _descriptors(second, rows, second_pieces)
        return found if len(found) == 4 else _NO_DESCRIPTORS

    def section(self, heads: int, streamed: int, group: int = 1) -> int:
        """How many of `heads` can run together, with their streamed rows in half of the cache."""
        fitting = self.device.cache // (2 * streamed * self.plan.row_bytes)
        return min(max(1, min(fitting, 32)) * group, self.problem.batch * heads)


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Triton's checks take microseconds, and `rows_view` has made them true."""


def view(tensor: Tensor) -> View:
    return _new(View, (tensor, *tensor.stride()))


def broadcast_view(tensor: Tensor) -> View:
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return View(tensor, *(stride if size > 1 else 0 for size, stride in sizes))


def planes_view(tensor: Tensor) -> View:
    """(planes,B,H,L), with the planes for columns."""
    plane, batch, head, row = tensor.stride()
    return _new(View, (tensor, batch, head, row, plane))


def rows_view(tensor: Tensor) -> View:
    """Rows that wide loads can read. Copying other layouts is faster than reading them."""
    batch, head, row, column = tensor.stride()
    is_ragged = (batch | head | row) & (15 if tensor.dtype is torch.int8 else 7)
    if column == 1 and not (is_ragged or tensor.data_ptr() & 15):
        return _new(View, (tensor, batch, head, row, 1))
    if not _is_aligned(tensor, math.gcd(tensor.shape[3], 16 // tensor.element_size())):
        copy = _distinct_rows(tensor).clone(memory_format=torch.contiguous_format)
        tensor = copy.expand(tensor.shape)
    return view(tensor)


def _distinct_rows(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:3])]


def _is_aligned(tensor: Tensor, multiple: int) -> bool:
    if tensor.data_ptr() % 16:
        return False
    _, batch, head, row, column = broadcast_view(tensor)
    return (column == 1 or tensor.shape[3] == 1) and (batch | head | row) % multiple == 0


def _per_score(tensor: Tensor | None, few_queries: bool) -> tuple[View | None, int]:
    if tensor is None:
        return None, structs.ABSENT.value
    if tensor.dtype == torch.bool:
        tensor = tensor.view(torch.uint8)
    if 0 in tensor.stride():
        tensor = _distinct_rows(tensor)
    _, heads, queries, keys = tensor.shape
    if few_queries and (heads > 1 or queries > 1):
        return broadcast_view(tensor), structs.STRIDED.value
    if queries == 1:
        return broadcast_view(tensor), structs.PER_KEY.value
    if keys == 1:
        return broadcast_view(tensor), structs.PER_QUERY.value
    multiple = 16 // tensor.element_size()
    if keys % multiple or not _is_aligned(tensor, multiple):
        copy = tensor.new_empty(*tensor.shape[:3], ceil_div(keys, multiple) * multiple)
        copy[..., :keys] = tensor
        copy[..., keys:] = 0
        tensor = copy
    return broadcast_view(tensor), structs.ALIGNED.value


def _descriptors(source: View, rows: int, pieces: tuple[int, ...]) -> tuple[Any, ...]:
    """One for each piece and None for a missing one, or nothing for a broadcast tensor."""
    tensor, batch, head, row, _ = source
    shape = list(tensor.shape)
    # The stride of an axis of size 1 is never used, but it must look valid.
    strides = [
        batch if shape[0] > 1 else 8,
        head if shape[1] > 1 else 8,
        row if shape[2] > 1 else 8,
        1,
    ]
    if 0 in strides:
        return ()
    first = _Descriptor(tensor, shape, strides, [1, 1, rows, pieces[0]])
    if len(pieces) == 1:
        return first, None
    return first, _Descriptor(tensor, shape, strides, [1, 1, rows, pieces[1]])


def _allows_tf32(p: Problem) -> bool:
    if p.precision is None:
        return torch.backends.cuda.matmul.fp32_precision == "tf32"
    return p.precision == "high"


def _operands(p: Problem, mask: View | None, bias: View | None) -> Operands:
    _, heads, q_rows, _ = p.q.shape
    pages, kv_heads, k_rows, _ = p.k.shape
    fields = (
        rows_view(p.q),
        rows_view(p.k),
        rows_view(p.v),
        mask,
        bias,
        p.relative_bias,
        p.sinks,
        p.alibi_slopes,
        p.seed,
        p.q_lengths,
        p.kv_lengths,
        p.q_offsets,
        p.cu_seqlens_q,
        p.cu_seqlens_k,
        p.page_table,
        None if p.k_scales is None else view(p.k_scales),
        None if p.v_scales is None else view(p.v_scales),
        None if p.mask_cells is None else broadcast_view(p.mask_cells),
        p.score_constants,
        None if p.score_floats is None else Table(p.score_floats, len(p.score_floats)),
        None if p.score_integers is None else Table(p.score_integers, len(p.score_integers)),
        p.batch,
        heads,
        heads // kv_heads,
        p.max_q,
        p.max_k,
        q_rows,
        k_rows,
        pages,
        k_rows.bit_length() - 1,
        p.q_offset or 0,
        int(p.q_offset is None),
        p.left,
        p.right,
        0 if p.relative_bias is None else p.relative_bias.shape[1] // 2,
        0 if p.alibi_slopes is None or p.alibi_slopes.shape[0] == 1 else heads,
        float(p.scale),
        float(p.softcap),
        float(dropout.keep_scale(p.dropout_p)) if p.dropout_p else 1.0,
        dropout.threshold(p.dropout_p) if p.dropout_p else 0,
        p.dropout_q_origin,
        p.dropout_k_origin,
    )
    return _new(Operands, fields)
