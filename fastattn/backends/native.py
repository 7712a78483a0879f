"""Tensors and problems as the plain tuples that csrc/common/from_python.h reads.

The tuples hold bare addresses: the caller keeps the tensors alive for the length of the call.
"""

from typing import Any

import torch
from torch import Tensor

from fastattn import dropout
from fastattn.problem import Problem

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
    return (
        view(p.q),
        view(p.k),
        view(p.v),
        view(p.bias),
        view(p.mask),
        None if p.relative_bias is None else view(p.relative_bias[None, :, None, :]),
        None if p.sinks is None else view(p.sinks[None, :, None, None]),
        None if p.alibi_slopes is None else view(p.alibi_slopes[:, :, None, None]),
        address(p.seed),
        address(p.q_lengths),
        address(p.kv_lengths),
        address(p.q_offsets),
        address(p.cu_seqlens_q),
        address(p.cu_seqlens_k),
        address(p.page_table),
        p.batch,
        p.max_q,
        p.max_k,
        p.q_offset or 0,
        p.left,
        p.right,
        p.q_offset is None,
        p.scale,
        p.softcap,
        dropout.keep_scale(p.dropout_p),
        dropout.threshold(p.dropout_p),
        p.dropout_q_origin,
        p.dropout_k_origin,
    )
