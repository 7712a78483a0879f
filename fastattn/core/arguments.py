"""Turns a caller's arguments into a `Problem`. This is the one place where they are checked."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_compiling

from fastattn.core import checks, dropout, indices
from fastattn.core.problem import MAX_LENGTH, UNBOUNDED, Problem, score_dtype

Window = tuple[int | None, int | None]
Indices = Tensor | Sequence[int]


class Options(TypedDict, total=False):
    """The options that shape the result. `fastattn.attention` describes them."""

    mask: Tensor | None
    bias: Tensor | None
    causal: bool
    window: Window | None
    q_offset: int | Indices | None
    q_lengths: Indices | None
    kv_lengths: Indices | None
    scale: float | None
    softcap: float | None
    alibi_slopes: Tensor | None
    relative_bias: Tensor | None
    sinks: Tensor | None
    dropout_p: float


class Packing(NamedTuple):
    """Where the sequences of a packed batch start and end."""

    cu_seqlens_q: Indices
    cu_seqlens_k: Indices
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None


def build_problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing | None = None,
    page_table: Tensor | None = None,
    check_values: bool = True,
    /,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Indices | None = None,
    q_lengths: Indices | None = None,
    kv_lengths: Indices | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    relative_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Problem:
    """q, k and v have rank 4, in one of the layouts that `Problem` describes.

    A cache, which knows its own lengths and pages to be right, turns `check_values` off.
    """
    compiling = is_compiling()  # then limits on sizes wait for `recheck`
    checks.inputs(q, k, v)
    paged = page_table is not None
    batch, heads, _, max_q, max_k, head_dim = checks.sizes(q, k, v, paged, not compiling)
    if _is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    checks.dtypes(q, k, v)

    cu_seqlens_q = cu_seqlens_k = q_offsets = None
    if packing is not None:
        cu_seqlens_q = indices.as_tensor("cu_seqlens_q", packing.cu_seqlens_q, q, (None,))
        batch = indices.sequence_count(cu_seqlens_q)
        cu_seqlens_k = indices.as_tensor("cu_seqlens_k", packing.cu_seqlens_k, q, (batch + 1,))
        max_q = indices.longest("max_seqlen_q", packing.max_seqlen_q, cu_seqlens_q, max_q)
        max_k = indices.longest("max_seqlen_k", packing.max_seqlen_k, cu_seqlens_k, max_k)
    elif page_table is not None:
        page_table = indices.as_tensor("page_table", page_table, q, (batch, None))
        max_k *= page_table.shape[1]
    elif q_offset is None:
        # Without lengths both defaults agree, and a compiler need not tell L == S from the rest.
        matters = q_lengths is not None or kv_lengths is not None or not compiling
        q_offset = 0 if matters and max_q == max_k else None
    if not compiling and (max_q > MAX_LENGTH or max_k > MAX_LENGTH):
        raise ValueError(f"q and k hold at most {MAX_LENGTH} tokens, not {max_q} and {max_k}")

    if q_offset is not None:
        if type(q_offset) is not int and isinstance(q_offset, (Tensor, Sequence)):
            q_offsets, q_offset = indices.as_tensor("q_offset", q_offset, q, (batch,)), None
        else:
            q_offset = checks.integer("q_offset", q_offset, -MAX_LENGTH, MAX_LENGTH)
    if q_lengths is not None:
        q_lengths = indices.as_tensor("q_lengths", q_lengths, q, (batch,))
    if kv_lengths is not None:
        kv_lengths = indices.as_tensor("kv_lengths", kv_lengths, q, (batch,))
    left, right = reach(window, causal)
    dropout_p = checks.number("dropout_p", dropout_p, 0, 1)

    scores_shape = (batch, heads, max_q, max_k)
    problem = Problem(
        q,
        k,
        v,
        None if bias is None else _bias(bias, q, scores_shape),
        None if relative_bias is None else _relative_bias(relative_bias, q),
        None if sinks is None else _table("sinks", sinks, q, [(heads,)]),
        None if alibi_slopes is None else _alibi_slopes(alibi_slopes, q, batch),
        None if mask is None else _mask(mask, q, scores_shape),
        dropout.draw_seed(q.device) if dropout_p > 0 else None,
        q_lengths,
        kv_lengths,
        q_offsets,
        cu_seqlens_q,
        cu_seqlens_k,
        page_table,
        batch,
        max_q,
        max_k,
        q_offset,
        left,
        right,
        1 / math.sqrt(head_dim) if scale is None else checks.number("scale", scale),
        0.0 if softcap is None else checks.number("softcap", softcap, checks.SMALLEST_FLOAT),
        dropout_p,
        0,
        0,
    )
    if page_table is not None:
        checks.no_gradient_through_pages(problem)
    elif q_lengths is kv_lengths is q_offsets is packing is None:
        return problem
    if check_values and not indices.values_are_hidden():
        indices.check_values(problem)
    return problem if q.is_cpu else indices.moved_beside_q(problem)


def recheck(p: Problem) -> Problem:
    """A traced problem, with the sizes, strides and values that it turns out to have."""
    packing = None
    if p.cu_seqlens_q is not None and p.cu_seqlens_k is not None:
        packing = Packing(p.cu_seqlens_q, p.cu_seqlens_k, p.max_q, p.max_k)
    with torch._C._DisableAutocast(), torch.no_grad():
        checked = build_problem(
            p.q,
            p.k,
            p.v,
            packing,
            p.page_table,
            mask=p.mask,
            bias=p.bias,
            window=(p.left, p.right),
            q_offset=p.q_offset if p.q_offsets is None else p.q_offsets,
            q_lengths=p.q_lengths,
            kv_lengths=p.kv_lengths,
            scale=p.scale,
            softcap=p.softcap or None,
            alibi_slopes=p.alibi_slopes,
            relative_bias=p.relative_bias,
            sinks=p.sinks,
        )
    if indices.values_are_hidden():
        indices.check_values(checked)
    has_lengths = p.q_lengths is not None or p.kv_lengths is not None
    return checked._replace(
        q_offset=p.q_offset if has_lengths else checked.q_offset,
        seed=p.seed,
        dropout_p=p.dropout_p,
        dropout_q_origin=p.dropout_q_origin,
        dropout_k_origin=p.dropout_k_origin,
    )


def autocast(tensor: Tensor) -> Tensor:
    """Cast as autocast casts the inputs of torch's own attention."""
    device = tensor.device.type
    # The compiler of torch 2.11 cannot trace the question, so it is not asked of these two.
    available = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
    if not (available and torch.is_autocast_enabled(device)):
        return tensor
    if not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(torch.get_autocast_dtype(device))


def reach(window: Window | None, causal: bool) -> tuple[int, int]:
    """How far a query sees to its left and to its right."""
    left = right = UNBOUNDED
    if window is not None:
        if not isinstance(window, (tuple, list)) or len(window) != 2:
            raise TypeError(f"window must be a pair (left, right), not {window!r}")
        name = "each side of window (None is unbounded)"
        if window[0] is not None:
            left = min(checks.integer(name, window[0], 0), UNBOUNDED)
        if window[1] is not None:
            right = min(checks.integer(name, window[1], 0), UNBOUNDED)
    return left, 0 if checks.flag("causal", causal) else right


def _mask(mask: Tensor, q: Tensor, scores_shape: tuple[int, ...]) -> Tensor:
    checks.tensor_beside("mask", mask, q)
    if mask.is_floating_point() or mask.is_complex():
        raise TypeError(
            f"mask must be bool or integer (nonzero = attend), not {mask.dtype}. "
            "Pass values to add to the scores, such as 0 and -inf, as bias"
        )
    checks.broadcasts("mask", mask, scores_shape)
    mask = _unexpanded(mask)
    return mask if mask.dtype is torch.bool else mask.bool()


def _bias(bias: Tensor, q: Tensor, scores_shape: tuple[int, ...]) -> Tensor:
    checks.floats_beside("bias", bias, q)
    checks.broadcasts("bias", bias, scores_shape)
    if not (bias.requires_grad and torch.is_grad_enabled()):
        bias = _unexpanded(bias)
    if bias.dtype in (q.dtype, torch.float32, torch.float16, torch.bfloat16):
        return bias
    return _in_score_dtype(bias, q)


def _relative_bias(table: Tensor, q: Tensor) -> Tensor:
    table = _table("relative_bias", table, q, [(q.shape[1], None)])
    if table.shape[1] % 2 == 0:
        raise ValueError(f"relative_bias must have 2R+1 columns, not {table.shape[1]}")
    return table


def _alibi_slopes(slopes: Tensor, q: Tensor, batch: int) -> Tensor:
    heads = q.shape[1]
    slopes = _table("alibi_slopes", slopes, q, [(heads,), (batch, heads)])
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes has no gradient: detach it, or train a relative_bias")
    return slopes[None] if slopes.dim() == 1 else slopes


def _table(name: str, table: Tensor, q: Tensor, shapes: list[checks.Shape]) -> Tensor:
    checks.floats_beside(name, table, q)
    checks.shape(name, table, shapes)
    return _in_score_dtype(table, q).contiguous()


def _in_score_dtype(values: Tensor, q: Tensor) -> Tensor:
    dtype = score_dtype(q.dtype)
    if values.dtype == torch.float64 != dtype:
        # A finite value must stay finite, or it would hide its key. The gradient passes unchanged.
        fixed, largest = values.detach(), torch.finfo(dtype).max
        values = torch.where(fixed.isinf(), values, values - fixed + fixed.clamp(-largest, largest))
    return values.to(dtype)


def _unexpanded(tensor: Tensor) -> Tensor:
    """Undo `expand`, so that nothing is converted or scanned twice."""
    if indices.values_are_hidden():
        return tensor
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor
