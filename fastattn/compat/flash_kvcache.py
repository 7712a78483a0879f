"""flash-attn's decoding function, over a cache that the caller owns."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fastattn.autograd import function
from fastattn.autograd.operators import library
from fastattn.backends import cpu
from fastattn.cache import writing
from fastattn.compat import flash_conventions as conventions
from fastattn.core import checks, eager, indices
from fastattn.core.arguments import convert, from_options
from fastattn.core.plans import BoundCall, PlanCache
from fastattn.core.problem import UNBOUNDED, Problem, replaced, score_dtype


class _StepTensors(NamedTuple):
    """The arguments that may be tensors, in flash-attn's layouts."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Any
    v: Any
    rotary_cos: Any
    rotary_sin: Any
    cache_seqlens: Any
    cache_batch_idx: Tensor | None
    cache_leftpad: Tensor | None
    block_table: Tensor | None
    alibi_slopes: Tensor | None


class _Settings(NamedTuple):
    """What validation found, which holds for every step of its signature."""

    problem: Problem  # with no tensors
    run: function.Runner
    capacity: int
    tokens: int
    is_traced: bool
    rotary_interleaved: bool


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
    step = (q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx)
    options = (softmax_scale, causal, window_size, softcap, rotary_interleaved, return_softmax_lse)
    return _PLANS.call((*step, cache_leftpad, block_table, alibi_slopes, *options), {})


def _validate(*arguments: Any) -> BoundCall:
    """Makes every check that needs no values. They come first, so a refused call writes nothing."""
    step = _StepTensors(*arguments[: len(_StepTensors._fields)])
    scale, causal, window, softcap, interleaved, with_lse = arguments[len(_StepTensors._fields) :]
    q, k, v = conventions.heads_first(4, q=step.q, k_cache=step.k_cache, v_cache=step.v_cache)
    batch, table = q.shape[0], step.block_table
    if table is not None:
        if step.cache_batch_idx is not None:
            raise ValueError("cache_batch_idx cannot be given with block_table")
        table = indices.as_tensor("block_table", table, q, (batch, None))
        step = step if isinstance(step.block_table, Tensor) else step._replace(block_table=table)
    capacity = k.shape[2] * (1 if table is None else table.shape[1])
    tokens = _count_new(step)
    _check_rotary(step)
    for name in ("cache_seqlens", "cache_batch_idx", "cache_leftpad"):
        if isinstance(getattr(step, name), Tensor):
            indices.as_tensor(name, getattr(step, name), q, (batch,))
        elif getattr(step, name) is not None:
            checks.integer(name, getattr(step, name), 0)

    if step.cache_batch_idx is not None:
        k, v = (cache[:1].expand(batch, -1, -1, -1) for cache in (k, v))
    elif table is None:
        k, v = k[:batch], v[:batch]
    options = conventions.options(scale, causal, window, softcap, step.alibi_slopes)
    with torch.no_grad():
        problem = from_options(q, k, v, options, None, table, cast=False)
        run = function.runner(problem, bool(with_lse))
    constants: Any = Problem(*[None if isinstance(x, Tensor) else x for x in problem])  # type: ignore[arg-type]
    tensors = tuple([x for x in step if isinstance(x, Tensor)])
    is_traced = not eager.is_plain_eager(tensors)
    if is_traced:
        run = partial(function.run, with_lse=bool(with_lse))
    settings = _Settings(constants, run, capacity, tokens, is_traced, bool(interleaved))
    has_gradient = any([tensor.requires_grad for tensor in tensors])  # noqa: C419
    if has_gradient:
        return BoundCall(step, partial(_run_without_gradients, settings))
    if run is function.output_on_cpu and _is_plain(step):
        return BoundCall(step, partial(_run_natively, settings, constants[3:]))
    return BoundCall(step, partial(_run, settings))


_OPTIONS = ("scale", "causal", "window", "softcap", "interleaved", "return_lse")
_PLANS = PlanCache(_validate, _StepTensors._fields + _OPTIONS, free="")


def _count_new(step: _StepTensors) -> int:
    if step.k is None and step.v is None:
        return 0
    if step.k is None or step.v is None:
        raise ValueError("k and v must be given together")
    if step.cache_seqlens is None:
        raise ValueError("cache_seqlens must be given with k and v, to say where they go")
    for name, new, cache in (("k", step.k, step.k_cache), ("v", step.v, step.v_cache)):
        checks.dense_tensor(name, new, cache)
        tokens = step.k.shape[1] if name == "v" else None
        checks.shape(name, new, [(step.q.shape[0], tokens, *cache.shape[2:])])
        if new.dtype != cache.dtype:
            raise TypeError(f"{name} is {new.dtype}, but {name}_cache is {cache.dtype}")
    return step.k.shape[1]


def _check_rotary(step: _StepTensors) -> None:
    cos, sin, q = step.rotary_cos, step.rotary_sin, step.q
    if cos is None and sin is None:
        return
    if cos is None or sin is None or step.k is None:
        raise ValueError("rotary_cos and rotary_sin must come together, and with k and v")
    checks.float_tensor("rotary_cos", cos, q)
    checks.float_tensor("rotary_sin", sin, q)
    if cos.dim() != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > q.shape[3]:
        raise ValueError(
            f"rotary_cos {tuple(cos.shape)} and rotary_sin {tuple(sin.shape)} must both be "
            f"(positions, at most half the head dim of {q.shape[3]})"
        )


def _is_plain(step: _StepTensors) -> bool:
    """Whether it appends each sequence to its own row, with nothing else to prepare."""
    others = step.rotary_cos, step.cache_batch_idx, step.cache_leftpad, step.block_table
    return (
        step.k is not None
        and getattr(step.cache_seqlens, "dtype", None) in (torch.int32, torch.int64)
        and all([x is None for x in (*others, step.alibi_slopes)])  # noqa: C419
    )


def _run_natively(settings: _Settings, other_fields: tuple[Any, ...], step: _StepTensors) -> Any:
    """`_run` in one native call, since a short step would spend half its time on views."""
    problem = tuple.__new__(Problem, step[:3] + other_fields)
    out = cpu.flash_step(problem, step.k, step.v, step.cache_seqlens)
    if out is None:
        return _run(settings, step)  # which says what is wrong
    increment_version(step[1:3])
    return out


def _run_without_gradients(settings: _Settings, step: _StepTensors) -> Any:
    with torch.no_grad():
        return _run(settings, step)


def _run(settings: _Settings, step: _StepTensors) -> Any:
    q, k_cache, v_cache, k, v, cos, sin, starts, rows, first, table, slopes = step
    problem, run, capacity, tokens, is_traced, interleaved = settings
    name, room = "cache_seqlens", capacity
    if cos is not None and cos.shape[0] < capacity:
        name, room = f"(rotary_cos covers {cos.shape[0]} positions) {name}", cos.shape[0]
    lengths = _per_sequence(name, capacity if starts is None else starts, room - tokens, q)
    fields: dict[str, Any] = {}
    if rows is not None:
        rows = _per_sequence("cache_batch_idx", rows, k_cache.shape[0] - 1, q)
    if first is not None:
        first = _per_sequence("cache_leftpad", first, capacity, q)
        fields["mask"] = torch.arange(capacity, device=q.device) >= first[:, None, None, None]
        lengths = lengths.masked_fill(first < 0, -1)
    if slopes is not None:
        fields["alibi_slopes"] = convert("alibi_slopes", slopes, q)
    if table is not None:
        table = fields["page_table"] = indices.as_int64(table)
        if q.is_cpu != table.is_cpu:
            table = fields["page_table"] = indices.to_device(table, q.device)
        elif q.is_cpu and not is_traced:
            indices.check_pages(table, k_cache.shape[:2], lengths + tokens)
    if cos is not None:
        # Without causal or a window, flash-attn puts every query at the first new position.
        q_step = int(min(problem.left, problem.right) < UNBOUNDED)
        q = _rotated(q, cos, sin, lengths, q_step, interleaved)
        k = _rotated(k, cos, sin, lengths, 1, interleaved)

    if k is not None and not q.is_cpu:
        caches, new = ([x.transpose(1, 2) for x in pair] for pair in ((k_cache, v_cache), (k, v)))
        lengths = writing.scatter(caches, new, lengths, None, table, rows, capacity)
    elif k is not None:
        append = writing.traced_append if is_traced else writing.append
        append([k_cache, v_cache], [k, v], lengths, None, table, rows, capacity, True)
    if rows is None:
        if table is None and k_cache.shape[0] != q.shape[0]:
            k_cache, v_cache = k_cache[: q.shape[0]], v_cache[: q.shape[0]]
    elif capacity and (q.is_cpu or checks.is_page_size(capacity)) and not is_traced:
        fields["page_table"] = rows[:, None]  # the CPU kernels take pages of any size
    else:
        k_cache, v_cache, lengths = k_cache[rows], v_cache[rows], lengths.masked_fill(rows < 0, -1)
    q, k, v = q.transpose(1, 2), k_cache.transpose(1, 2), v_cache.transpose(1, 2)
    return conventions.results(run(replaced(problem, q=q, k=k, v=v, kv_lengths=lengths, **fields)))


def _per_sequence(name: str, values: int | Tensor, high: int, q: Tensor) -> Tensor:
    """A new int64 tensor on the device of q. A value on a GPU outside 0 to `high` becomes -1."""
    if not isinstance(values, Tensor):
        return torch.full(q.shape[:1], checks.integer(name, values, 0, high), device=q.device)
    if not values.is_cpu:
        return values.long().masked_fill((values < 0) | (values > high), -1)
    values = (_traced_copy if eager.is_traced() else _checked_copy)(values, name, high)
    return values if q.is_cpu else indices.to_device(values, q.device)


def _checked_copy(values: Tensor, name: str, high: int) -> Tensor:
    listed = values.tolist()
    indices.check_list(name, listed, 0, [high] * len(listed))
    return values.to(torch.int64, copy=True)


library.define("checked_copy(Tensor values, str name, SymInt high) -> Tensor")
library.impl("checked_copy", _checked_copy, "CPU")
torch.library.register_fake(
    "fastattn::checked_copy", lambda values, *_: values.to(torch.int64, copy=True), lib=library
)
_traced_copy = torch.ops.fastattn.checked_copy.default


def _rotated(
    x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, step: int, interleaved: bool
) -> Tensor:
    """Applies rotary positions to the leading columns of x (B,n,H,D), whose token i stands at
    starts + step * i."""
    count, pairs = cos.shape
    positions = starts[:, None] + step * torch.arange(x.shape[1], device=x.device)
    dtype = score_dtype(x.dtype)
    cos, sin = (table[positions.clamp(0, count - 1)][:, :, None].to(dtype) for table in (cos, sin))
    real = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    result = x.clone()
    result[..., real] = x[..., real] * cos - x[..., imaginary] * sin
    result[..., imaginary] = x[..., real] * sin + x[..., imaginary] * cos
    return result
