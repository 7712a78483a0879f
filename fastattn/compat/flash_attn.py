"""The functions of flash-attn 2.8, with its names, layouts and conventions.

Tensors are (batch, length, heads, head dim), or (tokens, heads, head dim) when packed. `causal`
aligns the last query with the last key, and `window_size` is inclusive, with -1 for unbounded.
With `return_attn_probs` the result is (out, softmax_lse, S_dmask).
"""

from typing import Any

from torch import Tensor

from fastattn.compat import flash_conventions as conventions
from fastattn.compat.flash_kvcache import flash_attn_with_kvcache
from fastattn.core import indices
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
    """q is (B,L,H,D), and k and v are (B,S,Hk,D)."""
    q, k, v = conventions.heads_first(4, q=q, k=k, v=v)
    options = conventions.options(
        softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p
    )
    problem = build_problem(q, k, v, **options)
    out, lse = conventions.run(problem, deterministic, return_attn_probs)
    return (out, lse, conventions.signed_weights(problem)) if return_attn_probs else out


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """kv is (B,S,2,Hk,D). The rest are the arguments of `flash_attn_func` from `dropout_p` on."""
    k, v = conventions.unstack("kv", kv, 4)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """qkv is (B,L,3,H,D). The rest are the arguments of `flash_attn_func` from `dropout_p` on."""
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
    """q is (Tq,H,D). k and v are (Tk,Hk,D), or (pages,page size,Hk,D) with `block_table`."""
    (q,) = conventions.heads_first(3, q=q)
    k, v = conventions.heads_first(3 if block_table is None else 4, k=k, v=v)
    options = conventions.options(
        softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p
    )
    longest_q, longest_k = (
        int(n) if isinstance(n, Tensor) else n for n in (max_seqlen_q, max_seqlen_k)
    )
    if block_table is None:
        packing = Packing(cu_seqlens_q, cu_seqlens_k, longest_q, longest_k)
        problem = build_problem(q, k, v, packing, **options)
        out, lse = conventions.run(problem, deterministic, return_attn_probs)
    else:
        # The kernels take packed queries or paged keys, so the queries are padded.
        packed = build_problem(q, q, q, Packing(cu_seqlens_q, cu_seqlens_q, longest_q, longest_q))
        edges = packed.cu_seqlens_q
        assert edges is not None
        k_edges = indices.as_tensor("cu_seqlens_k", cu_seqlens_k, q, edges.shape)
        options |= {"q_lengths": edges.diff(), "kv_lengths": k_edges.diff()}
        padded = densify.pad(q, edges, longest_q)
        problem = build_problem(padded, k, v, None, block_table, **options)
        out, lse = conventions.run(problem, deterministic, return_attn_probs)
        out = densify.pack(out.transpose(1, 2), edges, q.shape[2]).transpose(1, 2)
        lse = None if lse is None else densify.pack(lse[..., None], edges, q.shape[2])[..., 0]
    out = out.squeeze(0)
    return (out, lse.squeeze(0), conventions.signed_weights(problem)) if return_attn_probs else out


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """kv is (Tk,2,Hk,D). The rest are those of `flash_attn_varlen_func` from `cu_seqlens_q` on."""
    k, v = conventions.unstack("kv", kv, 3)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """qkv is (T,3,H,D). The rest are those of `flash_attn_varlen_func` from `dropout_p` on."""
    q, k, v = conventions.unstack("qkv", qkv, 3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs
    )
