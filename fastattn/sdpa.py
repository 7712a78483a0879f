"""torch's `scaled_dot_product_attention` on our kernels."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from fastattn import _torch
from fastattn.autograd import function
from fastattn.backends import cpu, torch_kernels
from fastattn.core import checks, eager
from fastattn.core.arguments import convert, from_options
from fastattn.core.errors import ArgumentTypeError, ArgumentValueError
from fastattn.core.plans import BoundCall, CallOnViews, PlanCache
from fastattn.core.problem import Problem, replaced
from fastattn.functional import varlen_attention

# From this release on, torch also fuses inputs of rank 3, and one key head without `enable_gqa`.
_TORCH_FUSES_MORE_SHAPES = torch.__version__ >= "2.14"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    backend: str | None = None,
    precision: str | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with the same arguments and meaning.

    query is (...,L,D), key (...,S,D) and value (...,S,Dv), and their leading axes broadcast. A bool
    `attn_mask` is true where attention is allowed, and a float one is added to the scores. With
    `is_causal`, query i sees keys 0 to i. Jagged nested tensors run as a packed batch.
    """
    arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, backend
    return _PLANS.call((*arguments, precision), {})


def _validate(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    backend: str | None,
    precision: str | None,
) -> BoundCall | CallOnViews | Tensor:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor):
            raise ArgumentTypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dim() < 2:
            raise ArgumentValueError(
                f"{name} must be (..., length, head dim), not {tuple(tensor.shape)}"
            )
    options: dict[str, Any] = {
        "causal": checks.flag("is_causal", is_causal),
        "q_offset": 0,
        "dropout_p": dropout_p,
        "scale": scale.item() if isinstance(scale, Tensor) else scale,
        "backend": backend,
        "precision": precision,
    }
    if query.layout == torch.jagged:
        if attn_mask is not None:
            raise ArgumentValueError("attn_mask cannot be given with nested tensors")
        return _jagged(query, key, value, enable_gqa, options)
    if attn_mask is not None and is_causal_bias(attn_mask):
        options["q_offset"] = _causal_offset(attn_mask, query.size(-2), key.size(-2), is_causal)
        options["causal"], attn_mask = True, None

    q, k, v, leading = _as_rank_4(query, key, value, enable_gqa)
    if attn_mask is not None:
        mask = _mask_as_rank_4(attn_mask, query, (*leading, q.shape[2], k.shape[2]))
        options["mask" if mask.dtype == torch.bool else "bias"] = mask
    problem, run = function.call(from_options(q, k, v, options))
    is_as_given = q is query and k is key and v is value
    has_fused_shapes = is_as_given or _torch_reshapes_to_fuse(query, key, value)
    is_fused = has_fused_shapes and _torch_fuses(problem, attn_mask, query.dim())
    if run is function.output_on_cpu and not (is_as_given or isinstance(scale, Tensor)):
        keeps_shapes = query.shape[:-2] == leading and key.shape[:-2] == value.shape[:-2]
        keeps_dtypes = query.dtype is key.dtype is value.dtype is problem.q.dtype
        if keeps_shapes and keeps_dtypes and len(leading) <= 2:
            # A view costs a tenth of a small call, and the CPU kernels need none.
            is_like_q = is_fused or (query.is_contiguous() and query.size(-1) == value.size(-1))
            run = partial(_without_views, len(leading) + 2, None if is_like_q else value.size(-1))
            return CallOnViews(BoundCall(problem, run), dict.fromkeys("qkv"))
    if is_fused and query.is_cuda:
        mask_rank = 0 if attn_mask is None else attn_mask.dim()
        run = partial(_as_torch_on_a_gpu, run, mask_rank)
    elif function.needs_gradient(problem):
        run = partial(_keeping_what_torch_keeps, run, is_fused)
    elif not is_fused:
        run = partial(_contiguously, run)
    if len(leading) != 2:
        run = partial(_with_leading_axes, run, leading)
    if isinstance(scale, Tensor):
        return run(problem)  # its value is in no signature
    if is_as_given:
        return BoundCall(problem, run)
    given = {"q": (query, problem.q), "k": (key, problem.k), "v": (value, problem.v)}
    views = {name: _viewer(name, *pair) for name, pair in given.items()}
    return CallOnViews(BoundCall(problem, run), views) if all(views.values()) else run(problem)


_PLANS = PlanCache(
    _validate,
    (
        "q",
        "k",
        "v",
        "attn_mask",
        "dropout_p",
        "is_causal",
        "scale",
        "enable_gqa",
        "backend",
        "precision",
    ),
    fields={"attn_mask": ("mask", "bias")},
)


def _viewer(name: str, given: Tensor, used: Tensor) -> Any:
    """A function that views a tensor like `given` as `used`, or None if no view can."""
    if eager.is_traced() or given.dim() > 4:
        return None
    sizes, (batch, heads) = (1, 1, *given.shape)[-4:-2], used.shape[:2]
    if sizes[1] not in (1, heads):
        return None
    if used.dtype != given.dtype:
        return lambda x, q: convert(name, x, q).expand(batch, heads, *x.shape[-2:])
    if sizes != (batch, heads):
        return lambda x, _: x.expand(batch, heads, x.size(-2), x.size(-1))
    return _WITH_RANK_4[given.dim()]


_WITH_RANK_4 = {2: lambda x, _: x[None, None], 3: lambda x, _: x.unsqueeze(0), 4: lambda x, _: x}


def _without_views(rank: int, width: int | None, problem: Problem) -> Tensor:
    """Runs the CPU kernel on tensors of the caller's rank. The output is laid out like q, or given
    a `width`, is contiguous with that head dim.

    The first call has the validator's rank-4 views, and those of its plan have none.
    """
    q = problem.q if problem.q.dim() == rank else problem.q[(0,) * (4 - rank)]
    out = torch.empty_like(q) if width is None else None
    if out is None or out.stride(-1) != 1:
        out = q.new_empty((*q.shape[:-1], width or q.size(-1)))
    cpu.forward_into(out, problem)
    return out


def _with_leading_axes(run: function.Runner, leading: tuple[int, ...], problem: Problem) -> Tensor:
    out = run(problem)
    return out.squeeze(0) if len(leading) == 1 else out.reshape(*leading, *out.shape[2:])


def _torch_reshapes_to_fuse(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether torch's fused kernels take these valid inputs, which lack a batch or share a head."""
    if not (_TORCH_FUSES_MORE_SHAPES and q.dim() == k.dim() == v.dim() and q.dim() in (3, 4)):
        return False
    has_one_batch_size = q.shape[:-3] == k.shape[:-3] == v.shape[:-3]
    return has_one_batch_size and q.shape[-3] >= k.shape[-3] == v.shape[-3]


def _torch_fuses(p: Problem, attn_mask: Tensor | None, rank: int) -> bool:
    """Whether torch would run a fused kernel, and not its formula, given shapes that one takes."""
    if not (p.q.stride(3) == p.k.stride(3) == p.v.stride(3) == 1):
        return False
    if not p.q.is_cpu:
        return p.q.dtype != torch.float64
    if attn_mask is not None and (attn_mask.requires_grad or (rank == 4 and attn_mask.dim() == 3)):
        return False
    return p.seed is None and p.q.shape[3] == p.v.shape[3]


def _as_torch_on_a_gpu(run: function.Runner, mask_rank: int, problem: Problem) -> Tensor:
    """Runs with the output layout of the GPU kernel that torch picks at these lengths."""
    kernel = torch_kernels.chosen_for(problem, mask_rank)
    is_fused = kernel != SDPBackend.MATH
    if function.needs_gradient(problem):
        out = _keeping_what_torch_keeps(run, is_fused, problem)
    else:
        out = run(problem) if is_fused else _contiguously(run, problem)
    if kernel == SDPBackend.EFFICIENT_ATTENTION:  # (B,L,H,D) in memory, whatever q's layout
        return out.transpose(1, 2).contiguous().transpose(1, 2)
    return out


def _contiguously(run: function.Runner, problem: Problem) -> Tensor:
    """Runs with a contiguous output, as torch's formula gives, since callers go on to `view` it."""
    return run(problem).contiguous()


def _keeping_what_torch_keeps(run: function.Runner, is_fused: bool, problem: Problem) -> Tensor:
    """Runs on copies of all that torch would not save for its backward pass, since callers may
    change those in place.

    That is any bool mask, and where it runs its formula, a float mask and the output too.
    """
    if problem.mask is not None:
        problem = replaced(problem, mask=problem.mask.clone())
    if is_fused:
        return run(problem)
    if problem.bias is not None:
        problem = replaced(problem, bias=problem.bias.clone())
    return run(problem).clone(memory_format=torch.contiguous_format)


def is_causal_bias(mask: Any) -> bool:
    # Importing torch's CausalBias would load its compiler.
    return type(mask) is not Tensor and hasattr(mask, "seq_len_kv")


def _causal_offset(bias: Any, queries: int, keys: int, is_causal: bool) -> int:
    if is_causal:
        raise ArgumentValueError("attn_mask is a CausalBias, so is_causal must be False")
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return 0
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ArgumentValueError(
            f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but there are {queries} and {keys}"
        )
    return keys - queries


def _as_rank_4(
    q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...]]:
    """Broadcasts q, k and v to rank 4, and also gives the leading shape of the output."""
    if q.dim() == k.dim() == v.dim() == 4:
        batch, heads, _, _ = q.shape
        k_batch, kv_heads, _, _ = k.shape
        v_batch, v_heads, _, _ = v.shape
        if batch == k_batch == v_batch and kv_heads == v_heads and (enable_gqa or heads == v_heads):
            return q, k, v, (batch, heads)
    given = q, k, v
    rank = max(q.dim(), k.dim(), v.dim())
    q, k, v = (_with_rank(tensor, max(rank, 4)) for tensor in given)
    leading = []
    for axis in range(q.dim() - 2):
        sizes = [tensor.shape[axis] for tensor in (q, k, v) if tensor.shape[axis] != 1]
        grouped = enable_gqa and axis == q.dim() - 3
        full = q.shape[axis] if grouped else sizes[0] if sizes else 1
        if any(size != full and not (grouped and size and full % size == 0) for size in sizes):
            shapes = "query {}, key {} and value {}".format(*(tuple(t.shape) for t in given))
            raise ArgumentValueError(
                f"{shapes} must broadcast in their leading axes. Key and value may have fewer "
                "heads with enable_gqa=True, if theirs divide the query's"
            )
        leading.append(full)
    *batches, heads = leading
    kv_heads = k.shape[-3] if v.shape[-3] == 1 else v.shape[-3]
    if k.shape[-3] != 1 and k.shape[-3] != kv_heads:
        kv_heads = math.lcm(k.shape[-3], kv_heads)
        k, v = (t.repeat_interleave(kv_heads // t.shape[-3], -3) for t in (k, v))
    q, k, v = (
        tensor.expand(*batches, count, -1, -1).flatten(0, -4)
        for tensor, count in ((q, heads), (k, kv_heads), (v, kv_heads))
    )
    return q, k, v, tuple(leading[len(leading) - (rank - 2) :])


def _mask_as_rank_4(mask: Tensor, q: Tensor, scores_shape: tuple[int, ...]) -> Tensor:
    checks.dense_tensor("attn_mask", mask, q)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ArgumentTypeError(f"attn_mask must be bool or float, not {mask.dtype}")
    sizes, extra = mask.shape, len(scores_shape) - mask.dim()
    if extra < 0 or any(n != 1 and n != scores_shape[extra + i] for i, n in enumerate(sizes)):
        raise ArgumentValueError(f"attn_mask {tuple(sizes)} does not broadcast to {scores_shape}")
    mask = _with_rank(mask, max(len(scores_shape), 4))
    if len(scores_shape) <= 4:
        return mask
    if any(size != 1 for size in mask.shape[:-3]):
        mask = mask.expand(*scores_shape[:-3], -1, -1, -1)
    return mask.flatten(0, -4)


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


def _jagged(q: Any, k: Any, v: Any, enable_gqa: bool, options: dict[str, Any]) -> Tensor:
    for name, tensor in (("query", q), ("key", k), ("value", v)):
        if tensor.layout != torch.jagged or tensor.dim() != q.dim() or q.dim() not in (3, 4):
            raise ArgumentTypeError(
                f"{name} must be jagged like the rest: (batch, [heads,] length, dim)"
            )
        if _torch.jagged_shape(tensor)[0] != tensor.dim() - 2:
            raise ArgumentValueError(
                f"{name} {tuple(tensor.shape)} must be ragged in its length axis"
            )
    if k.size(-2) != v.size(-2) and not _same_extents(k, v):
        raise ArgumentValueError(
            f"key {tuple(k.shape)} and value {tuple(v.shape)} must agree in offsets"
        )
    if q.size(0) != k.size(0):
        raise ArgumentValueError(
            f"query {tuple(q.shape)} and key {tuple(k.shape)} must agree in batch"
        )
    packed = [_with_rank(tensor.values(), 3).transpose(0, 1) for tensor in (q, k, v)]
    if not enable_gqa and packed[1].shape[1] not in (1, packed[0].shape[1]):
        raise ArgumentValueError(
            f"query {tuple(q.shape)} and key {tuple(k.shape)} need enable_gqa=True"
        )
    _, shortest, longest = _torch.jagged_shape(q)
    if q.lengths() is None and k.lengths() is None:
        edges = q.offsets(), k.offsets()
        options |= {"max_seqlen_q": longest, "max_seqlen_k": _torch.jagged_shape(k)[2]}
    else:
        edges, lengths = zip(_around_holes(q), _around_holes(k), strict=True)
        options["q_lengths"], options["kv_lengths"] = lengths
    out = varlen_attention(packed[0], packed[1], packed[2], *edges, **options)
    assert isinstance(out, Tensor)
    nested = torch.nested.nested_tensor_from_jagged(
        out if q.dim() == 4 else out[:, 0],
        q.offsets(),
        q.lengths(),
        min_seqlen=shortest,
        max_seqlen=longest,
    )
    return nested.transpose(1, 2) if q.dim() == 4 else nested


def _same_extents(k: Any, v: Any) -> bool:
    return all(map(torch.equal, _around_holes(k), _around_holes(v)))


def _around_holes(nested: Any) -> tuple[Tensor, Tensor]:
    """A jagged tensor's offsets and lengths. An empty sequence owns any hole at the start."""
    offsets, lengths = nested.offsets(), nested.lengths()
    edges = pad(pad(offsets[:-1], (1, 0)), (0, 1), value=nested.values().shape[-2])
    return edges, pad(offsets.diff() if lengths is None else lengths, (1, 0))
