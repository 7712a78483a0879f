"""The functions of flash-attn 2.8, with its names, layouts and conventions.

Tensors are (batch, length, heads, head dim), or (tokens, heads, head dim) when packed. `causal`
aligns the last query with the last key, and `window_size` is inclusive, with -1 for unbounded.
With `return_attn_probs` the result is (out, softmax_lse, S_dmask).
"""

import math
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastattn import functional
from fastattn.compat import flash_conventions as conventions
from fastattn.compat.flash_kvcache import flash_attn_with_kvcache
from fastattn.core import checks, eager, indices
from fastattn.core.arguments import Packing, build_problem
from fastattn.reference import densify

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of q (B,L,H,D) over k and v (B,S,Hk,D)."""
    q, k, v = conventions.heads_first(4, q=q, k=k, v=v)
    options = conventions.options(
        softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic
    )
    if return_attn_probs:
        return conventions.with_probabilities(build_problem(q, k, v, **options))
    return conventions.results(functional.attention(q, k, v, **options))


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` with k and v stacked as (B,S,2,Hk,D)."""
    k, v = conventions.unstack("kv", kv, 4)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` with q, k and v stacked as (B,L,3,H,D)."""
    q, k, v = conventions.unstack("qkv", qkv, 4)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention within each packed sequence. q is (Tq,H,D). k and v are (Tk,Hk,D), or (pages,page
    size,Hk,D) with `block_table`."""
    (q,) = conventions.heads_first(3, q=q)
    k, v = conventions.heads_first(3 if block_table is None else 4, k=k, v=v)
    options = conventions.options(
        softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic
    )
    longest_q, longest_k = (
        int(n) if isinstance(n, Tensor) else n for n in (max_seqlen_q, max_seqlen_k)
    )
    packing = Packing(cu_seqlens_q, cu_seqlens_k, longest_q, longest_k)
    if block_table is not None:
        found = _over_pages(q, k, v, packing, block_table, options, return_attn_probs)
    else:
        filled = _with_filler(packing, q, k, options) if _may_have_filler(packing, q, k) else None
        if not return_attn_probs:
            out = functional.attend_packed(q, k, v, filled or packing, False, options)
            return out.squeeze(0).transpose(0, 1)
        out, lse, signed = conventions.with_probabilities(
            build_problem(q, k, v, filled or packing, **options)
        )
        found = (
            out,
            lse,
            signed[1:-1, :, :longest_q, :longest_k] if filled and len(signed) else signed,
        )
    out, lse, signed = found
    return (out.squeeze(0), lse.squeeze(0), signed) if return_attn_probs else out.squeeze(0)


def _may_have_filler(packing: Packing, q: Tensor, k: Tensor) -> bool:
    """Whether tokens that no sequence owns would be refused. On a GPU they only get NaN."""
    sides = (packing.cu_seqlens_q, q), (packing.cu_seqlens_k, k)
    if not all(isinstance(x, Tensor) and x.is_cpu and x.dim() == 1 for x, _ in sides):
        return False
    if eager.is_traced():
        return True
    spans = [(cast(Tensor, edges).tolist(), tokens.shape[2]) for edges, tokens in sides]
    return any(
        edges and 0 <= edges[0] <= edges[-1] <= total and edges[-1] - edges[0] < total
        for edges, total in spans
    )


def _with_filler(packing: Packing, q: Tensor, k: Tensor, options: dict[str, Any]) -> Packing:
    """Adds two sequences of length 0, which own the tokens before and after all the others."""
    sides = (
        ("q", "q_lengths", packing.cu_seqlens_q, q),
        ("k", "kv_lengths", packing.cu_seqlens_k, k),
    )
    covering = []
    for side, option, given, tokens in sides:
        edges = indices.as_tensor(f"cu_seqlens_{side}", given, q, (None,))
        options[option] = pad(edges.diff(), (1, 1))
        covering.append(pad(pad(edges, (1, 0)), (0, 1), value=tokens.shape[2]))
    slopes = options["alibi_slopes"]
    if isinstance(slopes, Tensor) and slopes.dim() == 2 and len(slopes) > 1:
        options["alibi_slopes"] = pad(slopes, (0, 0, 1, 1))
    return Packing(covering[0], covering[1])


def _over_pages(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing,
    block_table: Tensor,
    options: dict[str, Any],
    with_probabilities: bool,
) -> tuple[Tensor, Any, Any]:
    """Runs packed queries over paged keys, by padding them: the kernels cannot take both."""
    edges = indices.as_tensor("cu_seqlens_q", packing.cu_seqlens_q, q, (None,))
    k_edges = indices.as_tensor("cu_seqlens_k", packing.cu_seqlens_k, q, edges.shape)
    longest, total = checks.integer("max_seqlen_q", packing.max_seqlen_q, 0), q.shape[2]
    if not eager.is_traced():
        indices.check_range("cu_seqlens_q", edges, 0, [total] * len(edges))
    options |= {"q_lengths": edges.diff(), "kv_lengths": k_edges.diff()}
    edges = edges.to(q.device)
    padded = densify.pad(q, edges, longest)
    tokens = torch.arange(total, device=q.device)[:, None]
    is_filler = (tokens < edges[0]) | (tokens >= edges[-1])

    def packed(rows: Tensor, filler: float) -> Tensor:
        return densify.pack(rows, edges, total).masked_fill(is_filler, filler)

    if not with_probabilities:
        out: Any = functional.paged_attention(padded, k, v, block_table, **options)
        return packed(out, 0).transpose(1, 2), None, None
    problem = build_problem(padded, k, v, None, block_table, **options)
    out, lse, signed = conventions.with_probabilities(problem)
    out = packed(out.transpose(1, 2), 0).transpose(1, 2)
    return out, packed(lse[..., None], math.inf)[..., 0], signed


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_varlen_func` with k and v stacked as (Tk,2,Hk,D)."""
    k, v = conventions.unstack("kv", kv, 3)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """`flash_attn_varlen_func` with q, k and v stacked as (T,3,H,D), and one set of offsets."""
    q, k, v = conventions.unstack("qkv", qkv, 3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs
    )
