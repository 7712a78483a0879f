"""A `Problem` as the kernels take it."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fastattn.core import dropout
from fastattn.core.problem import Problem, ceil_div
from fastattn.kernels import devices, structs, tiles
from fastattn.kernels.primitives import padded_width
from fastattn.kernels.structs import Operands, Tiles, Variant, View
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

_SMALLEST_SCALE = 1e-30  # below it, scale * log2(e) could be flushed to zero


class Call:
    """`few_queries` is for the decode kernel, which takes masks and biases as they lie."""

    def __init__(self, problem: Problem, few_queries: bool = False) -> None:
        p = self.problem = problem
        self.device = devices.device_at(p.q.get_device())
        mask, mask_form = _per_score(p.mask, few_queries)
        bias, bias_form = _per_score(p.bias, few_queries)
        self.operands = _operands(p, mask, bias)
        # A bias that serves as a mask is shared by the heads, so its scan is cheap.
        bias_is_scanned = bias is not None and bias.data.shape[1] == 1 and not few_queries
        self.bias_is_scanned = bias_is_scanned
        self.is_scanned = bias_is_scanned or (p.mask is not None and not few_queries)
        is_changed = not (
            p.bias is None and p.relative_bias is None and p.alibi_slopes is None and not p.softcap
        )
        key_mask = p.has_key_mask
        self.is_plain = not is_changed and p.seed is None and (p.mask is None or key_mask)
        self.traits = (
            _dtype_names(p.q.dtype, None if p.bias is None else p.bias.dtype),
            p.q.shape[3],
            p.v.shape[3],
            mask_form,
            bias_form,
            bias_is_scanned,
            key_mask,
            p.is_packed or p.q_lengths is not None,
            p.is_packed or p.kv_lengths is not None or key_mask,
            p.softcap > 0,
            not is_changed and p.scale > _SMALLEST_SCALE,
            _precision(p.q.dtype, self.device),
            self.device.ptx,
        )

    def slot(self, kernel: str) -> tiles.Slot:
        q, v = self.problem.q, self.problem.v
        width = max(tiles.WIDTHS[0], padded_width(max(q.shape[3], v.shape[3])))
        return tiles.Slot(self.device.name, q.element_size(), width, kernel, not self.is_plain)

    def tiles(self, kernel: str) -> Tiles:
        return tiles.choose(self.slot(kernel))

    def launch(self, kernel: JITFunction, programs: int, shape: Tiles, *args: Any) -> None:
        self.device.launch(kernel, programs, _variant(shape, self.traits), self.operands, *args)

    def descriptors(self, first: View, second: View, rows: int) -> tuple[Any, Any]:
        """For streaming two tensors by TMA, or None twice where that cannot be done."""
        if not self.device.has_descriptors or self.problem.is_paged:
            return None, None
        pair = _descriptor(first.data, rows), _descriptor(second.data, rows)
        return (None, None) if pair[0] is None or pair[1] is None else pair

    def section(self, heads: int, streamed: int, group: int = 1) -> int:
        """How many of `heads` can run together, with their streamed rows in half of the cache."""
        q, v = self.problem.q, self.problem.v
        head_bytes = streamed * (q.shape[3] + v.shape[3]) * q.element_size()
        fitting = max(1, min(self.device.cache // 2 // head_bytes, 32)) * group
        return min(fitting, self.problem.batch * heads)


def view(tensor: Tensor) -> View:
    return View(tensor, *tensor.stride())


def broadcast_view(tensor: Tensor) -> View:
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return View(tensor, *(stride if size > 1 else 0 for size, stride in sizes))


def planes_view(tensor: Tensor) -> View:
    """(planes,B,H,L), with the planes for columns."""
    plane, batch, head, row = tensor.stride()
    return View(tensor, batch, head, row, plane)


def rows_view(tensor: Tensor) -> View:
    """Rows that wide loads can read. Copying other layouts is faster than reading them."""
    if not _is_aligned(tensor, math.gcd(tensor.shape[3], 16 // tensor.element_size())):
        copy = _distinct_rows(tensor).clone(memory_format=torch.contiguous_format)
        tensor = copy.expand(tensor.shape)
    return view(tensor)


def _distinct_rows(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:3])]


def _is_aligned(tensor: Tensor, multiple: int) -> bool:
    if tensor.data_ptr() % 16:
        return False
    batch, head, row, column = tensor.stride()
    if column != 1 or (batch | head | row) % multiple:
        _, batch, head, row, column = broadcast_view(tensor)
        return (column == 1 or tensor.shape[3] == 1) and (batch | head | row) % multiple == 0
    return True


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


def _descriptor(tensor: Tensor, rows: int) -> TensorDescriptor | None:
    shape = tensor.shape
    # The stride of an axis of size 1 is never used, but it must look valid.
    strides = [s if n > 1 else 8 for n, s in zip(shape[:3], tensor.stride(), strict=False)]
    if tensor.element_size() != 2 or shape[3] % 8 or 0 in strides:
        return None
    return TensorDescriptor(
        tensor, list(shape), [*strides, 1], [1, 1, rows, padded_width(shape[3])]
    )


def _operands(p: Problem, mask: View | None, bias: View | None) -> Operands:
    _, heads, q_rows, _ = p.q.shape
    pages, kv_heads, k_rows, _ = p.k.shape
    return Operands(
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
        float(dropout.keep_scale(p.dropout_p)),
        dropout.threshold(p.dropout_p),
        p.dropout_q_origin,
        p.dropout_k_origin,
    )


def _precision(dtype: torch.dtype, device: devices.Device) -> str:
    if dtype == torch.float32 and device.ptx:
        return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    return "ieee"


@functools.cache
def _dtype_names(*dtypes: torch.dtype | None) -> str:
    return "_".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


@functools.cache
def _variant(shape: Tiles, traits: tuple[Any, ...]) -> Variant:
    return Variant(*shape, *traits)
