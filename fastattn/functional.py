"""The attention functions."""

from typing import TYPE_CHECKING, Literal, overload

from torch import Tensor

from fastattn import backends, shortcut
from fastattn.autograd import function
from fastattn.core import checks
from fastattn.core.arguments import Indices, Options, Packing, Window, build_problem
from fastattn.core.problem import Problem

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    backend: str | None = None,
    **options: "Unpack[Options]",
) -> Tensor: ...


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[True],
    backend: str | None = None,
    **options: "Unpack[Options]",
) -> tuple[Tensor, Tensor]: ...


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Fused scaled dot-product attention, in memory linear in the lengths.

    The steps are: scale, softcap, the three biases, visibility, softmax, dropout, times v.
    Query i stands at position p = i + q_offset. A query that sees no key gives zeros.

    Args:
        q: (B,H,L,D), with any strides.
        k: (B,Hk,S,D), where Hk divides H.
        v: (B,Hk,S,Dv).
        mask: bool or integer, rank 4, broadcast to (B,H,L,S). Nonzero attends.
        bias: floats added to the scores, rank 4, broadcast likewise. Has a gradient.
        causal: key j is visible when j <= p.
        window: (left, right): key j is visible when p-left <= j <= p+right. None is unbounded.
        q_offset: an int or (B,). By default 0 when L == S, else valid keys - valid queries.
        q_lengths: (B,) valid queries. Later rows give zeros.
        kv_lengths: (B,) valid keys.
        scale: by default 1/sqrt(D).
        softcap: scores become softcap * tanh(score / softcap).
        alibi_slopes: (H,) or (B,H). Subtracts slope * |j - p|.
        relative_bias: (H,2R+1). Adds table[h, clamp(j - p, -R, R) + R]. Has a gradient.
        sinks: (H,) logits that join only the denominator. Has a gradient.
        dropout_p: the share of weights to drop.
        return_lse: also return each row's natural log-sum-exp, (B,H,L). Has a gradient.
        backend: "cpu", "triton", "cuda" or "reference". None chooses.

    Returns:
        The (B,H,L,Dv) output, with the log-sum-exp if it was asked for.
    """
    if (
        mask is bias is q_lengths is kv_lengths is None
        and softcap is alibi_slopes is relative_bias is sinks is None
        and return_lse is False
    ):
        out = shortcut.attend(q, k, v, causal, window, q_offset, scale, dropout_p, backend, True)
        if out is not None:
            return out
    problem = build_problem(
        q,
        k,
        v,
        mask=mask,
        bias=bias,
        causal=causal,
        window=window,
        q_offset=q_offset,
        q_lengths=q_lengths,
        kv_lengths=kv_lengths,
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        relative_bias=relative_bias,
        sinks=sinks,
        dropout_p=dropout_p,
    )
    return solve(problem, backend, return_lse)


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
    backend: str | None = None,
    **options: "Unpack[Options]",
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention within each sequence of a packed batch.

    q is (Tq,H,D), k (Tk,Hk,D) and v (Tk,Hk,Dv). Sequence b owns the tokens from cu_seqlens[b] up
    to cu_seqlens[b+1]. The options are those of `attention`, with indices that count from the
    start of each sequence, and the last query at the last key unless `q_offset` says otherwise.
    On a GPU, `max_seqlen_q` and `max_seqlen_k` make the launch smaller.

    Returns the (Tq,H,Dv) output, with the (H,Tq) log-sum-exp if it was asked for.
    """
    for name, value in (("q", q), ("k", k), ("v", v)):
        checks.tensor_beside(name, value, q)
        if value.dim() != 3:
            raise ValueError(f"{name} must be (tokens, heads, head dim), not {tuple(value.shape)}")
    q, k, v = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (q, k, v))
    packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    result = solve(build_problem(q, k, v, packing, **options), backend, return_lse)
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
    backend: str | None = None,
    **options: "Unpack[Options]",
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over keys and values that lie in pages, read in place. It has no backward.

    The pools are (pages,Hk,page size,D), and key j of sequence b lies in page
    page_table[b, j // page size]. The options are those of `attention`; give `kv_lengths` unless
    every page is full. The last query stands at the last key unless `q_offset` says otherwise.
    """
    problem = build_problem(q, k_pages, v_pages, None, page_table, **options)
    return solve(problem, backend, return_lse)


def solve(
    problem: Problem, backend: str | None, return_lse: bool
) -> Tensor | tuple[Tensor, Tensor]:
    check_backend_name(backend)
    out, lse = function.run(problem, backend, checks.flag("return_lse", return_lse))
    return out if lse is None else (out, lse)


def check_backend_name(backend: str | None) -> None:
    if backend is not None and backend not in backends.NAMES:
        raise ValueError(f"backend must be None or one of {backends.NAMES}, not {backend!r}")
