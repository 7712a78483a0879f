"""Tensors and problems as the plain tuples that csrc/common/from_python.h reads.

The tuples hold bare addresses: the caller keeps the tensors alive for the length of the call.
"""

from typing import Any

import torch
from torch import Tensor

from fastattn.core import dropout
from fastattn.core.problem import Problem

_DTYPE_CODES = {
    torch.float32: 0,
    torch.float16: 1,
    torch.bfloat16: 2,
    torch.float64: 3,
    torch.bool: 4,
}


def view(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """A tensor of rank 4."""
    if tensor is None:
        return None
    return tensor.data_ptr(), _DTYPE_CODES[tensor.dtype], tensor.shape, tensor.stride()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def describe(p: Problem) -> tuple[Any, ...]:
    # Written out, since a function call for each absent tensor would show in a decoding step.
    q, k, v, bias, table, sinks, slopes, mask, seed = p[:9]
    q_lengths, kv_lengths, q_offsets, cu_seqlens_q, cu_seqlens_k, page_table = p[9:15]
    batch, max_q, max_k, q_offset, left, right, scale, softcap, rate, q_origin, k_origin = p[15:]
    return (
        view(q),
        view(k),
        view(v),
        None if bias is None else view(bias),
        None if mask is None else view(mask),
        None if table is None else view(table[None, :, None, :]),
        None if sinks is None else view(sinks[None, :, None, None]),
        None if slopes is None else view(slopes[:, :, None, None]),
        None if seed is None else address(seed),
        None if q_lengths is None else address(q_lengths),
        None if kv_lengths is None else address(kv_lengths),
        None if q_offsets is None else address(q_offsets),
        None if cu_seqlens_q is None else address(cu_seqlens_q),
        None if cu_seqlens_k is None else address(cu_seqlens_k),
        None if page_table is None else address(page_table),
        batch,
        max_q,
        max_k,
        q_offset or 0,
        left,
        right,
        q_offset is None,
        scale,
        softcap,
        dropout.keep_scale(rate) if rate else 1.0,
        dropout.threshold(rate) if rate else 0,
        q_origin,
        k_origin,
    )
