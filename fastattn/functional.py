"""The attention functions."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from fastattn import _torch
from fastattn.autograd import function
from fastattn.core import checks, eager, indices
from fastattn.core.arguments import OPTION_FIELDS, OPTIONS, Indices, Options, Packing, from_options
from fastattn.core.plans import BoundCall, PlanCache

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: "Unpack[Options]",
) -> Tensor: ...


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: "Unpack[Options]"
) -> tuple[Tensor, Tensor]: ...


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, **options: "Unpack[Options]"
) -> Tensor | tuple[Tensor, Tensor]:
    """Fused scaled dot-product attention, in memory linear in the lengths.

    Scores are scaled, soft-capped and passed through `score_mod`. Then the biases are added, and
    hidden keys are removed. The softmax and dropout give the weights that multiply v.
    Query i stands at position p = i + q_offset. A query that sees no key gives zeros.

    Args:
        q: (B,H,L,D), with any strides.
        k: (B,Hk,S,D), where Hk divides H.
        v: (B,Hk,S,Dv).
        mask: bool or integer, rank 4, broadcast to (B,H,L,S). Nonzero attends. Or a `BlockMask`.
        bias: floats added to the scores, rank 4, broadcast likewise. Has a gradient.
        causal: key j is visible when j <= p.
        window: (left, right): key j is visible when p-left <= j <= p+right. None is unbounded.
        q_offset: an int or (B,). By default valid keys - valid queries, but 0 when L == S and only
            one side has lengths.
        q_lengths: (B,) valid queries. Later rows give zeros.
        kv_lengths: (B,) valid keys.
        scale: by default 1/sqrt(D).
        softcap: scores become softcap * tanh(score / softcap).
        alibi_slopes: (H,) or (B,H). Subtracts slope * |j - p|.
        relative_bias: (H,2R+1). Adds `table[h, clamp(j - p, -R, R) + R]`. Has a gradient.
        sinks: (H,) logits that join only the denominator. Has a gradient.
        dropout_p: the share of weights to drop.
        return_lse: also return each row's natural log-sum-exp, (B,H,L). Has a gradient.
        backend: "cpu", "triton", "cuda" or "reference". None chooses.
        k_scales: (B,Hk,S,1) in fp32, for k of dtype int8: see `cache.quantize`.
        v_scales: the same for v. Give both or neither.
        deterministic: repeat gradients bit for bit on a GPU too, whatever torch's own setting.
        precision: "exact", or a permission to round the products to "high" (16-bit integers or
            TF32) or "int8" (no gradients). None is "exact", except for fp32 if torch's matmul
            precision is not "highest".
        score_mod: `score_mod(score, b, h, p, j)` gives a score's new value, as in
            `flex_attention`, but from the query's position. What it captures has a gradient.

    Returns:
        The (B,H,L,Dv) output, with the log-sum-exp if it was asked for.
    """
    return _DENSE.call((q, k, v, return_lse), options)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Indices,
    cu_seqlens_k: Indices,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    return_lse: bool = False,
    **options: "Unpack[Options]",
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention within each sequence of a packed batch.

    The sequences lie end to end, with no padding. Indices and positions count from the start of
    each sequence, and its last query stands at its last key unless `q_offset` says otherwise.

    Args:
        q: (Tq,H,D), the queries of all sequences.
        k: (Tk,Hk,D).
        v: (Tk,Hk,Dv).
        cu_seqlens_q: B+1 offsets into q. Sequence b owns the tokens from entry b up to entry b+1.
        cu_seqlens_k: the same for k and v.
        max_seqlen_q: a bound on the queries of a sequence. On a GPU it makes the launch smaller.
        max_seqlen_k: the same for keys.
        return_lse: also return each row's natural log-sum-exp, (H,Tq).
        **options: those of `attention`, except `k_scales` and `v_scales`.

    Returns:
        The (Tq,H,Dv) output, with the log-sum-exp if it was asked for.
    """
    for name, value in (("q", q), ("k", k), ("v", v)):
        if not isinstance(value, Tensor) or value.is_nested or value.dim() != 3:
            checks.dense_tensor(name, value, q)
            raise ValueError(f"{name} must be (tokens, heads, head dim), not {tuple(value.shape)}")
    q, k, v = q.transpose(0, 1)[None], k.transpose(0, 1)[None], v.transpose(0, 1)[None]
    packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    result = attend_packed(q, k, v, packing, return_lse, options)
    if isinstance(result, Tensor):
        return result.squeeze(0).transpose(0, 1)
    return result[0].squeeze(0).transpose(0, 1), result[1].squeeze(0)


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    *,
    return_lse: bool = False,
    **options: "Unpack[Options]",
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over keys and values that lie in pages, read in place. It has no backward.

    Use it when your own server manages the pages; otherwise `PagedKVCache` does that for you. The
    last query stands at the last key unless `q_offset` says otherwise.

    Args:
        q: (B,H,L,D).
        k_pages: the pool of keys, (pages,Hk,page size,D). The page size is a power of two from 16.
        v_pages: the pool of values, (pages,Hk,page size,Dv).
        page_table: (B,N) integers. Key j of sequence b lies in page `page_table[b, j // size]`, at
            row `j % size`. Sequences may share pages, and entries past a length are not read.
        return_lse: also return each row's natural log-sum-exp, (B,H,L).
        **options: those of `attention`. Give `kv_lengths` unless all N pages of each sequence are
            full. For int8 pools, `k_scales` and `v_scales` are (pages,Hk,page size,1).

    Returns:
        The (B,H,L,Dv) output, with the log-sum-exp if it was asked for.

    Examples:
        Two sequences of 40 and 17 keys share their first page:

        >>> k_pages, v_pages = torch.randn(2, 4, 2, 16, 64)
        >>> table, q = torch.tensor([[0, 1, 2], [0, 3, 0]]), torch.randn(2, 8, 1, 64)
        >>> paged_attention(q, k_pages, v_pages, table, kv_lengths=[40, 17]).shape
        torch.Size([2, 8, 1, 64])
    """
    return _PAGED.call((q, k_pages, v_pages, page_table, return_lse), options)


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, return_lse: bool, options: Mapping[str, Any]
) -> Any:
    """`varlen_attention` on tensors of shape (1,H,T,D)."""
    q_edges, k_edges, max_q, max_k = packing
    # A plan holds the bounds, so they cannot be left for the validator to read from the offsets.
    if max_q is None:
        max_q = indices.longest("cu_seqlens_q", q_edges, q)
        if max_k is None and k_edges is q_edges and k.shape[2] == q.shape[2]:
            max_k = max_q
    if max_k is None:
        max_k = indices.longest("cu_seqlens_k", k_edges, k)
    return _PACKED.call((q, k, v, q_edges, k_edges, max_q, max_k, return_lse), options)


def without_casting_keys(q: Tensor, k: Tensor, attend: Any) -> Any:
    """Attends with q in the cache's dtype and casts the output, so autocast copies no cache."""
    checks.dense_tensor("q", q, q)
    checks.dense_tensor("k", k, q)
    dtype = eager.autocast_dtype(q.device.type) if _torch.is_any_autocast_enabled() else None
    is_cast = q.is_floating_point() and torch.float64 not in (q.dtype, k.dtype)
    if dtype is None or not is_cast or q.dtype == k.dtype == dtype:
        return attend(q)
    if not k.is_floating_point():  # int8 keys go with any q
        problem, run = attend(q.to(dtype))
        return run(problem)
    problem, run = attend(q.to(k.dtype))
    result = run(problem)
    return result.to(dtype) if isinstance(result, Tensor) else (result[0].to(dtype), result[1])


def _dense(q: Tensor, k: Tensor, v: Tensor, return_lse: bool, /, **options: Any) -> BoundCall:
    return function.call(from_options(q, k, v, options), return_lse)


def _packed(q: Tensor, k: Tensor, v: Tensor, /, *rest: Any, **options: Any) -> BoundCall:
    *packing, return_lse = rest
    return function.call(from_options(q, k, v, options, Packing(*packing)), return_lse)


def _paged(
    q: Tensor, k: Tensor, v: Tensor, page_table: Tensor, return_lse: bool, /, **options: Any
) -> Any:
    if page_table is None:
        raise TypeError("page_table must be a tensor or a list, not None")

    def attend(q: Tensor) -> BoundCall:
        problem = from_options(q, k, v, options, page_table=page_table, cast=False)
        return function.call(problem, return_lse)

    return without_casting_keys(q, k, attend)


_QKV = ("q", "k", "v")
_DENSE = PlanCache(_dense, (*_QKV, "return_lse"), OPTIONS, OPTION_FIELDS)
_PACKED = PlanCache(_packed, (*_QKV, *Packing._fields, "return_lse"), OPTIONS, OPTION_FIELDS, "")
_PAGED = PlanCache(_paged, (*_QKV, "page_table", "return_lse"), OPTIONS, OPTION_FIELDS, "L")
