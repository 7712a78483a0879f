"""A `Problem` as the kernels take it."""

import math
from typing import Any

import torch
from torch import Tensor

from fastattn.core import dropout
from fastattn.core.problem import Problem, ceil_div
from fastattn.core.variants import variant_of
from fastattn.kernels import devices, structs, tiles
from fastattn.kernels.plan import plan_for
from fastattn.kernels.structs import Operands, ScoreTable, Tiles, View
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

_NO_DESCRIPTORS = (None,) * 4
_new: Any = tuple.__new__  # makes a named tuple in half the time that its constructor takes


class KernelLaunch:
    """A problem's operands and plan, to launch kernels from. `few_queries` is for decode."""

    def __init__(self, problem: Problem, few_queries: bool = False) -> None:
        p = self.problem = problem
        self.device = devices.device_at(p.q.get_device())
        plan = self.plan = plan_for(self.device, variant_of(p), few_queries)
        mask, bias = _per_score(p.mask, plan.mask_form), _per_score(p.bias, plan.bias_form)
        self.operands = _operands(p, mask, bias)

    def slot(self, kernel: str) -> tiles.Slot:
        return self.plan.slots[kernel]

    def tiles(self, kernel: str) -> Tiles:
        return tiles.choose(self.plan.slots[kernel])

    def launch(self, kernel: JITFunction, programs: int, shape: Tiles, *args: Any) -> None:
        self.device.launch(kernel, programs, self.plan.config(shape), self.operands, *args)

    def key_descriptors(self, rows: int) -> tuple[Any, ...]:
        """The TMA descriptors of k and v: one for each piece of each, or else four of None."""
        if not self.plan.streams_keys_by_tma:
            return _NO_DESCRIPTORS
        return self._descriptors(self.operands.k, self.operands.v, rows)

    def query_descriptors(self, d_out: View, rows: int) -> tuple[Any, ...]:
        """The TMA descriptors of q and the output's gradient, likewise."""
        if not self.plan.streams_queries_by_tma:
            return _NO_DESCRIPTORS
        return self._descriptors(self.operands.q, d_out, rows)

    def _descriptors(self, first: View, second: View, rows: int) -> tuple[Any, ...]:
        first_pieces, second_pieces = self.plan.pieces
        return _descriptors(first, rows, first_pieces) + _descriptors(second, rows, second_pieces)

    def section(self, heads: int, streamed: int, group: int = 1) -> int:
        """How many of `heads` can run together, with their streamed rows in half of L2."""
        fitting = self.device.cache // (2 * streamed * self.plan.row_bytes)
        return min(max(1, min(fitting, 32)) * group, self.problem.batch * heads)


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Skips Triton's checks, which take microseconds. `rows_view` has made them true."""


def view(tensor: Tensor) -> View:
    return _new(View, (tensor, *tensor.stride()))


def broadcast_view(tensor: Tensor) -> View:
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return View(tensor, *(stride if size > 1 else 0 for size, stride in sizes))


def planes_view(tensor: Tensor) -> View:
    """A (planes,B,H,L) tensor as a view with the planes for columns."""
    plane, batch, head, row = tensor.stride()
    return _new(View, (tensor, batch, head, row, plane))


def rows_view(tensor: Tensor) -> View:
    """A view whose rows wide loads can read. Copying other layouts beats reading them."""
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


def _per_score(tensor: Tensor | None, form: int) -> View | None:
    if tensor is None:
        return None
    if tensor.dtype == torch.bool:
        tensor = tensor.view(torch.uint8)
    if 0 in tensor.stride():
        tensor = _distinct_rows(tensor)
    if form == structs.ALIGNED.value:
        keys, multiple = tensor.shape[3], 16 // tensor.element_size()
        if keys % multiple or not _is_aligned(tensor, multiple):
            copy = tensor.new_empty(*tensor.shape[:3], ceil_div(keys, multiple) * multiple)
            copy[..., :keys] = tensor
            copy[..., keys:] = 0
            tensor = copy
    return broadcast_view(tensor)


def _descriptors(source: View, rows: int, pieces: tuple[int, ...]) -> tuple[Any, ...]:
    """A descriptor for each of the two pieces, with None for a missing one."""
    tensor, batch, head, row, _ = source
    shape = list(tensor.shape)
    # The stride of an axis of size 1 is never used, but it must look valid.
    strides = [
        batch if shape[0] > 1 else 8,
        head if shape[1] > 1 else 8,
        row if shape[2] > 1 else 8,
        1,
    ]
    first = _Descriptor(tensor, shape, strides, [1, 1, rows, pieces[0]])
    if len(pieces) == 1:
        return first, None
    return first, _Descriptor(tensor, shape, strides, [1, 1, rows, pieces[1]])


def _operands(p: Problem, mask: View | None, bias: View | None) -> Operands:
    _, heads, q_rows, _ = p.q.shape
    pages, kv_heads, k_rows, _ = p.k.shape
    return Operands(
        q=rows_view(p.q),
        k=rows_view(p.k),
        v=rows_view(p.v),
        mask=mask,
        bias=bias,
        relative_bias=p.relative_bias,
        sinks=p.sinks,
        alibi_slopes=p.alibi_slopes,
        seed=p.seed,
        q_lengths=p.q_lengths,
        kv_lengths=p.kv_lengths,
        q_offsets=p.q_offsets,
        cu_seqlens_q=p.cu_seqlens_q,
        cu_seqlens_k=p.cu_seqlens_k,
        page_table=p.page_table,
        k_scales=None if p.k_scales is None else view(p.k_scales),
        v_scales=None if p.v_scales is None else view(p.v_scales),
        mask_cells=None if p.mask_cells is None else broadcast_view(p.mask_cells),
        score_constants=p.score_constants,
        score_floats=None
        if p.score_floats is None
        else ScoreTable(p.score_floats, len(p.score_floats)),
        score_integers=None
        if p.score_integers is None
        else ScoreTable(p.score_integers, len(p.score_integers)),
        batch=p.batch,
        heads=heads,
        group=heads // kv_heads,
        max_q=p.max_q,
        max_k=p.max_k,
        q_rows=q_rows,
        k_rows=k_rows,
        pages=pages,
        page_shift=k_rows.bit_length() - 1,
        q_offset=p.q_offset or 0,
        align_ends=int(p.q_offset is None),
        left=p.left,
        right=p.right,
        radius=0 if p.relative_bias is None else p.relative_bias.shape[1] // 2,
        slopes_stride=0 if p.alibi_slopes is None or p.alibi_slopes.shape[0] == 1 else heads,
        scale=float(p.scale),
        softcap=float(p.softcap),
        keep_scale=float(dropout.keep_scale(p.dropout_p)) if p.dropout_p else 1.0,
        dropout_threshold=dropout.threshold(p.dropout_p) if p.dropout_p else 0,
        dropout_q_origin=p.dropout_q_origin,
        dropout_k_origin=p.dropout_k_origin,
    )
