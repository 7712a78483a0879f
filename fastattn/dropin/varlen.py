"""CPU kernels for the flash operators behind `torch.nn.attention.varlen`, which torch lacks."""

import math
from typing import Any

import torch
from torch import Tensor

from fastattn.backends import choice
from fastattn.compat import flash_conventions as conventions
from fastattn.core.arguments import Packing, build_problem
from fastattn.core.problem import Problem, Result, Wanted
from fastattn.functional import paged_attention
from fastattn.host.changes import Change
from fastattn.reference import densify


def _install(change: Change) -> None:
    library = change.aten_library()
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    if hasattr(torch.ops.aten, "_flash_attention_forward_no_dropout_inplace"):  # from torch 2.12
        library.impl("_flash_attention_forward_no_dropout_inplace", _forward_into, "CPU")


CHANGE = Change("varlen", _install)


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor | None,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    **rest: Any,
) -> tuple[Tensor, ...]:
    options = _options(cu_seq_q, dropout_p, is_causal, **rest)
    if block_table is None:
        options["kv_lengths"] = seqused_k
        problem = _packed((query, key, value), (cu_seq_q, cu_seq_k, max_q, max_k), options)
        out, stats, _ = choice.forward(problem, with_stats=True)
        assert stats is not None
        lse = stats.sum(0)
    else:
        if seqused_k is None:
            raise ValueError("block_table needs seqused_k, the number of keys of each sequence")
        # The kernels take packed queries or paged keys, so the queries are padded.
        packed = _packed((query, query, query), (cu_seq_q, cu_seq_q, max_q, max_q), {})
        edges, tokens = packed.cu_seqlens_q, query.shape[0]
        assert edges is not None
        k, v = conventions.heads_first(4, key=key, value=value)
        options |= {"q_lengths": edges.diff(), "kv_lengths": seqused_k, "return_lse": True}
        out, lse = paged_attention(
            densify.pad(packed.q, edges, max_q), k, v, block_table, **options
        )
        out, lse = densify.pack(out, edges, tokens), densify.pack(lse[..., None], edges, tokens)
    lse = lse.reshape(query.shape[1], query.shape[0])
    lse = lse.masked_fill(lse.isneginf(), math.inf)  # flash-attn's mark of an empty row
    CHANGE.hold(lse.untyped_storage())  # autograd keeps it for a backward pass after `disable`
    unused = query.new_zeros(2, dtype=torch.uint64)
    return _like(query, out), lse, unused, unused.new_empty(()), query.new_empty(0)


def _forward_into(out: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    found, lse, *_ = _forward(*args, **kwargs)
    out.copy_(found)
    return lse


def _backward(
    d_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    **rest: Any,
) -> tuple[Tensor, ...]:
    options = _options(cu_seq_q, dropout_p, is_causal, **rest)
    problem = _packed((query, key, value), (cu_seq_q, cu_seq_k, max_q, max_k), options)
    expected = (*query.shape[:2], value.shape[2])
    if not (out.shape == d_out.shape == expected and lse.shape == expected[1::-1]):
        raise ValueError(f"out and grad_out must be {expected}, and logsumexp {expected[1::-1]}")
    out, d_out = conventions.heads_first(3, out=out.to(query.dtype), grad_out=d_out)
    lse = lse.to(problem.score_dtype).masked_fill(lse.isposinf(), -math.inf)[None]
    result = Result(out, torch.stack([lse, torch.zeros_like(lse)]))
    wanted = Wanted._make(name in ("q", "k", "v") for name in Wanted._fields)
    gradients: Any = choice.backward(problem, result, d_out, None, wanted)
    return tuple(map(_like, (query, key, value), gradients))


def _options(
    cu_seq_q: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    alibi_slopes: Tensor | None = None,
) -> dict[str, Any]:
    if cu_seq_q is None or dropout_p:
        raise NotImplementedError("on a CPU, this operator takes packed batches with no dropout")
    left, right = (-1 if side is None else side for side in (window_size_left, window_size_right))
    return conventions.options(scale, is_causal, (left, right), 0.0, alibi_slopes)


def _packed(qkv: tuple[Tensor, ...], packing: tuple[Any, ...], options: dict[str, Any]) -> Problem:
    q, k, v = conventions.heads_first(3, query=qkv[0], key=qkv[1], value=qkv[2])
    with torch.autocast("cpu", enabled=False):
        return build_problem(q, k, v, Packing(*packing), **options)


def _like(given: Tensor, result: Tensor) -> Tensor:
    """(1,H,T,D) as (T,H,D), with the strides that torch has promised its compiler."""
    result = result[0].transpose(0, 1)
    if result.shape != given.shape:
        return result.contiguous()
    room = torch.empty_like(given)
    return result if result.stride() == room.stride() else room.copy_(result)
