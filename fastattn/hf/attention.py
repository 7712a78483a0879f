"""The function that a transformers model calls in each attention layer."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fastattn.autograd import function
from fastattn.backends import handover
from fastattn.core import checks
from fastattn.core.arguments import build_problem, precision_of
from fastattn.core.mods import validation
from fastattn.core.mods.cells import Cells
from fastattn.functional import attention
from fastattn.hf import masks, packing, selection
from fastattn.hf.masks import Options
from fastattn.hf.quantized import QuantizedStates, as_floats
from fastattn.hf.weights import are_wanted
from fastattn.inspection import attention_weights, attention_with_weights
from fastattn.reference import formula

# The `eager` of these layers returns weights that sum to one, and leaves the sinks to the output.
_WEIGHTS_COME_BEFORE_SINKS = ("GraniteSWAAttention", "GraniteMoeSWAAttention")


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    backend: str | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes (B,H,L,D). Gives (B,L,H,Dv), and the weights where the caller asked for them."""
    q, k, v = _with_one_batch_size(query, key, value)
    row_sinks, indices = kwargs.get("sinks"), kwargs.get("indices")
    block_indices = kwargs.get("block_indices")
    if block_indices is not None and attention_mask is None:
        attention_mask = selection.withheld_mask(module, q, k, kwargs)
    options = _options(module, q, k, attention_mask, kwargs)
    if block_indices is not None:
        selection.keep_blocks(options, module, block_indices, q, k)
    wants_weights = are_wanted(module, kwargs)
    is_simple = row_sinks is None and indices is None and not wants_weights
    dropout = dropout if getattr(module, "training", True) else 0.0  # some layers leave this to us
    rates = {"scale": scaling, "dropout_p": dropout, "precision": precision_of(module)}

    if "write_index" in kwargs:  # only `generate_batch` passes it
        has_no_window = q.shape[2] > 1 and "window" not in options
        if not is_simple or "bias" in options or block_indices is not None or has_no_window:
            raise NotImplementedError(f"generate_batch cannot run {type(module).__name__}")
        options |= {**rates, "backend": backend}
        offsets = packing.given_offsets(kwargs)
        return packing.attend_continuous_batch(q, k, v, offsets, options), None
    sequences = packing.find_sequences(module, attention_mask, options, q, k, kwargs)
    if isinstance(k, QuantizedStates) or isinstance(v, QuantizedStates):
        if type(k) is type(v) and is_simple and not sequences and not torch.is_grad_enabled():
            return _attend_quantized(q, k, v, options | rates, backend), None
        k, v = as_floats(k), as_floats(v)
    if sequences:
        if sequences.offsets and is_simple and not ("mask" in options or "bias" in options):
            options |= {**rates, "backend": backend}
            return packing.attend_packed(q, k, v, sequences.offsets, options), None
        shared = attention_mask if block_indices is None else None
        packing.hide_other_sequences(options, shared, sequences, q, k)
    if indices is not None:
        selection.keep_keys(options, indices, q, k)

    if backend is None and is_simple and (call := _call_for_torch(q, k, v, options, dropout)):
        return sdpa_attention_forward(module, q, k, v, dropout=dropout, scaling=scaling, **call)
    options |= rates
    if backend is None and is_simple and handover.is_for_another_runtime():
        # torch's function has no soft cap or sinks.
        problem = build_problem(q, k, v, **masks.with_bool_mask(options, q, k))
        out, _ = formula.attend(problem, problem.score_dtype)
        return out.to(q.dtype).transpose(1, 2).contiguous(), None
    if wants_weights and type(module).__name__ in _WEIGHTS_COME_BEFORE_SINKS:
        sinks = options.pop("sinks")[:, None, None]
        out, weights = _attend_through_weights(q, k, v, None, options, backend)
        _, lse = _attend(q, k, v, options, backend, with_lse=True)
        return out * _share_beside(sinks, lse).transpose(1, 2).to(out.dtype), weights
    if wants_weights:
        return _attend_through_weights(q, k, v, row_sinks, options, backend)
    if row_sinks is None:
        out = _attend(q, k, v, options, backend)
    else:
        out, lse = _attend(q, k, v, options, backend, with_lse=True)
        out = out * _share_beside(row_sinks, lse).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, backend: str | None, with_lse: Any = False
) -> Any:
    """`attention`, whose mask may also be a block mask that is already prepared."""
    mask = options.get("mask")
    if not isinstance(mask, Cells):
        return attention(q, k, v, backend=backend, return_lse=with_lse, **options)
    checks.dense_tensor("attention_mask", mask.cells, q)
    problem = build_problem(q, k, v, backend=backend, **(options | {"mask": None}))
    problem = problem._replace(mask_cells=mask.cells, mask_bits=mask.bits)
    validation.check(problem)
    return function.run(problem, with_lse=with_lse)


def _options(
    module: torch.nn.Module, q: Tensor, k: Tensor, mask: Tensor | None, kwargs: dict[str, Any]
) -> Options:
    if mask is not None:
        # As in `eager`, a mask is the whole rule: it holds causality and the sliding window.
        options = masks.options_of_mask(mask, q, k)
    else:
        options = masks.options_of_hints(module, q.shape[2], kwargs)
    if (position_bias := kwargs.get("position_bias")) is not None:
        position_bias = masks.as_rank_4(position_bias)
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if kwargs.get("softcap") is not None:
        options["softcap"] = kwargs["softcap"]
    if kwargs.get("s_aux") is not None:
        options["sinks"] = kwargs["s_aux"].flatten()
    return options


def _with_one_batch_size(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Learned queries come with a batch of one."""
    of_q, of_k = q.shape, k.shape
    if len(of_q) != 4 or len(of_k) != 4:
        raise ValueError(f"q and k must be (B,H,L,D), not {tuple(of_q)} and {tuple(of_k)}")
    if of_q[0] == of_k[0]:
        return q, k, v
    shape = (max(of_q[0], of_k[0]), -1, -1, -1)
    return q.expand(shape), k.expand(shape), v.expand(shape)


def _call_for_torch(
    q: Tensor, k: Tensor, v: Tensor, options: Options, dropout_p: float
) -> dict[str, Any] | None:
    """The arguments for transformers' own `sdpa`, where that is the better choice."""
    if "softcap" in options or "sinks" in options:
        return None
    queries, keys = q.shape[2], k.shape[2]
    left, right = options.get("window", (None, None))
    offset = options.get("q_offset", keys - queries)
    is_per_sequence = isinstance(offset, Tensor) and offset.dim() > 0  # a traced size has no axis
    work: handover.Work = "masked"
    if not ("mask" in options or left is not None or is_per_sequence):
        if "bias" in options:
            work = handover.work_of(options["bias"])
        elif right is None or offset >= keys - 1:
            work = "dense"
        elif offset == 0 and queries > 1:
            work = "causal"
    if not handover.why_torch(q, k, v, work, dropout_p):
        return None
    if work in ("dense", "causal"):
        return {"attention_mask": None, "is_causal": work == "causal"}
    options = masks.with_bool_mask(options, q, k)
    first = offset[:, None, None, None] if is_per_sequence else offset
    i, j = (torch.arange(length, device=q.device) for length in (queries, keys))
    distance = masks.as_rank_4(j - i[:, None] - first)
    visible = options["mask"].bool() if "mask" in options else j >= 0
    visible = visible & (distance >= (-math.inf if left is None else -left))
    visible = visible & (distance <= (math.inf if right is None else right))
    return {"attention_mask": visible, "position_bias": options.get("bias")}


def _attend_quantized(q: Tensor, k: Any, v: Any, options: Options, backend: str | None) -> Tensor:
    scales: Options = {"k_scales": k.scales, "v_scales": v.scales}
    return _attend(q, k.codes, v.codes, options | scales, backend).transpose(1, 2).contiguous()


def _attend_through_weights(
    q: Tensor, k: Tensor, v: Tensor, row_sinks: Tensor | None, options: Options, backend: str | None
) -> tuple[Tensor, Tensor]:
    """Where gradients are recorded, they pass through the weights, as attribution needs."""
    options = masks.with_bool_mask(options, q, k)
    if row_sinks is None:
        out, weights = attention_with_weights(q, k, v, **options)
    else:
        _, lse = attention(q, k, v, backend=backend, return_lse=True, **options)
        weights = attention_weights(q, k, **options)
        weights = weights * _share_beside(row_sinks, lse).to(weights.dtype)
        out = weights @ v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)
    return out.transpose(1, 2).contiguous(), weights


def _share_beside(row_sinks: Tensor, lse: Tensor) -> Tensor:
    """What is left to the keys when each query has a sink of its own, given as (B,H,L,1)."""
    return torch.sigmoid(lse[..., None] - row_sinks)
