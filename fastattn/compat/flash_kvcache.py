"""flash-attn's decoding function, over a cache that the caller owns."""

from typing import Any

import torch
from torch import Tensor

from fastattn.compat import flash_conventions as conventions
from fastattn.core import checks, eager, indices
from fastattn.core.arguments import build_problem
from fastattn.core.problem import score_dtype


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write k and v into the cache at `cache_seqlens`, then attend. It has no backward.

    The caches are (B,S,Hk,D), or (pages,page size,Hk,D) with `block_table`. The caller advances
    `cache_seqlens`. `num_splits` is accepted and unused: the kernels divide the keys themselves.
    """
    q, k_cache, v_cache = conventions.heads_first(4, q=q, k_cache=k_cache, v_cache=v_cache)
    options = conventions.options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    batch = q.shape[0]
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx cannot be given with block_table")
        block_table = indices.as_tensor("block_table", block_table, q, (batch, None))
    capacity = k_cache.shape[2] * (1 if block_table is None else block_table.shape[1])
    k, v = _checked_new(k, v, k_cache, v_cache, batch)
    tokens = 0 if k is None else k.shape[2]
    if cache_seqlens is None and k is not None:
        raise ValueError("cache_seqlens must be given with k and v, to say where they go")
    starts = _per_sequence(
        "cache_seqlens", capacity if cache_seqlens is None else cache_seqlens, q, capacity - tokens
    )
    valid = (starts >= 0) & (starts + tokens <= capacity)
    rows = torch.arange(batch, device=q.device)
    if cache_batch_idx is not None:
        rows = _per_sequence("cache_batch_idx", cache_batch_idx, q, k_cache.shape[0] - 1)
        valid &= (rows >= 0) & (rows < k_cache.shape[0])
        rows = rows.clamp(0, k_cache.shape[0] - 1)
    if cache_leftpad is not None:
        first = _per_sequence("cache_leftpad", cache_leftpad, q, capacity)
        options["mask"] = torch.arange(capacity, device=q.device) >= first[:, None, None, None]

    if rotary_cos is not None or rotary_sin is not None:
        if rotary_cos is None or rotary_sin is None or k is None:
            raise ValueError("rotary_cos and rotary_sin must come together, and with k and v")
        # Without causal or a window, flash-attn puts every query at the first new position.
        q_step = int(options["causal"] or options["window"] != (None, None))
        q, k = (
            _rotated(x, rotary_cos, rotary_sin, starts, step, rotary_interleaved)
            for x, step in ((q, q_step), (k, 1))
        )

    # Every check comes before the first write, so a refused call leaves the cache as it was.
    options["kv_lengths"] = torch.where(valid, starts + tokens, -1)
    views = [
        cache[: batch if block_table is None else None]
        if cache_batch_idx is None
        else cache[:1].expand(batch, -1, -1, -1)
        for cache in (k_cache, v_cache)
    ]
    with torch.autocast(q.device.type, enabled=False):  # a cast would copy the cache
        problem = build_problem(q, views[0], views[1], None, block_table, **options)
    if k is not None and v is not None and k.numel():
        positions = starts[:, None] + torch.arange(tokens, device=q.device)
        _write((k_cache, v_cache), (k, v), rows, positions, valid, problem.page_table)
    if cache_batch_idx is not None:
        problem = problem._replace(k=k_cache[rows], v=v_cache[rows])
    out, lse = conventions.run(problem._replace(q_offset=None), False, return_softmax_lse)
    return (out, lse) if return_softmax_lse else out


def _checked_new(
    k: Tensor | None, v: Tensor | None, k_cache: Tensor, v_cache: Tensor, batch: int
) -> tuple[Tensor | None, Tensor | None]:
    if k is None and v is None:
        return None, None
    if k is None or v is None:
        raise ValueError("k and v must be given together")
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        checks.tensor_beside(name, new, cache)
        tokens = k.shape[1] if name == "v" else None
        checks.shape(name, new, [(batch, tokens, cache.shape[1], cache.shape[3])])
        if new.dtype != cache.dtype:
            raise TypeError(f"{name} is {new.dtype}, but {name}_cache is {cache.dtype}")
    return k.transpose(1, 2), v.transpose(1, 2)


def _per_sequence(name: str, values: int | Tensor, q: Tensor, high: int) -> Tensor:
    batch = q.shape[0]
    if not isinstance(values, Tensor):
        return torch.full((batch,), checks.integer(name, values, 0, high), device=q.device)
    values = indices.as_tensor(name, values, q, (batch,))
    if not eager.is_traced():
        indices.check_range(name, values, 0, [high] * batch)
    return values.to(q.device)


def _rotated(
    x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, step: int, interleaved: bool
) -> Tensor:
    """Rotate the leading columns of x (B,H,n,D), whose token i stands at starts + step * i."""
    checks.floats_beside("rotary_cos", cos, x)
    checks.floats_beside("rotary_sin", sin, x)
    if cos.dim() != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[3]:
        raise ValueError(
            f"rotary_cos {tuple(cos.shape)} and rotary_sin {tuple(sin.shape)} must both be "
            f"(positions, at most half the head dim of {x.shape[3]})"
        )
    count, pairs = cos.shape
    positions = starts[:, None] + step * torch.arange(x.shape[2], device=x.device)
    beyond = positions >= count
    if x.is_cpu and not eager.is_traced() and beyond.any():
        raise ValueError(f"rotary_cos covers {count} positions, but {positions.max()} is needed")
    dtype = score_dtype(x.dtype)
    cos, sin = (table[positions.clamp(0, count - 1)][:, None].to(dtype) for table in (cos, sin))
    cos = cos.masked_fill(beyond[:, None, :, None], torch.nan)
    real = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    result = x.clone()
    result[..., real] = x[..., real] * cos - x[..., imaginary] * sin
    result[..., imaginary] = x[..., real] * sin + x[..., imaginary] * cos
    return result


def _write(
    caches: tuple[Tensor, Tensor],
    new: tuple[Tensor, Tensor],
    rows: Tensor,
    positions: Tensor,
    valid: Tensor,
    table: Tensor | None,
) -> None:
    count, _, size, _ = caches[0].shape
    blocks, valid = (per_row[:, None].expand_as(positions) for per_row in (rows, valid))
    if table is not None:
        blocks = table.gather(1, (positions // size).clamp(0, table.shape[1] - 1))
        valid = valid & (blocks >= 0) & (blocks < count)
    # Nobody has checked values on a GPU. A write that would stray repeats a good one instead,
    # and if there is none, puts back what was there.
    valid = valid.flatten()
    picked = torch.where(
        valid, torch.arange(len(valid), device=valid.device), valid.byte().argmax()
    )
    blocks, slots = blocks.flatten()[picked].clamp(0, count - 1), positions.flatten()[picked] % size
    for cache, tensor in zip(caches, new, strict=True):
        values = tensor.transpose(1, 2).flatten(0, 1)[picked]
        cache[blocks, :, slots] = torch.where(valid.any(), values, cache[blocks, :, slots])
