"""The function that a transformers model calls in each attention layer."""

from typing import Any

import torch
from torch import Tensor

from fastattn.core import eager
from fastattn.core.problem import Problem
from fastattn.hf import masks, packing, quantized, selection
from fastattn.hf.describing import Heads
from fastattn.hf.lazy_mask import LazyMask, cached_on
from fastattn.hf.quantized import QuantizedStates, as_floats
from fastattn.hf.weights import are_wanted
from fastattn.host import route
from fastattn.host.on_torch import Options, with_bool_mask
from fastattn.layers.planned import plan, stand_in

# The `eager` of these layers returns weights that sum to one, and leaves the sinks to the output.
_WEIGHTS_COME_BEFORE_SINKS = ("GraniteSWAAttention", "GraniteMoeSWAAttention")
# The keywords that `plan_attention` serves, or that mean nothing to attention.
_PLANNED = frozenset(
    [
        "is_causal",
        "position_bias",
        "position_ids",
        "cache_position",
        "use_cache",
        "return_dict",
        "output_attentions",
        "output_hidden_states",
    ]
)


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
    """Attends on (B,H,L,D) tensors. Gives (B,L,H,Dv), and the weights if they are wanted."""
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
    options |= {"scale": scaling, "dropout_p": dropout, "backend": backend}

    if "write_index" in kwargs:  # only `generate_batch` passes it
        is_causal = getattr(module, "is_causal", False)
        if not (is_simple and is_causal and packing.can_pack(q, k, v, options)):
            raise NotImplementedError(f"generate_batch cannot run {type(module).__name__}")
        return packing.attend_continuous_batch(module, q, k, v, options, kwargs), None
    sequences = packing.find_sequences(module, attention_mask, options, q, k, kwargs)
    if isinstance(k, QuantizedStates) or isinstance(v, QuantizedStates):
        is_plain = is_simple and not sequences and not torch.is_grad_enabled()
        if is_plain and quantized.are_read_in_place(k, v, options):
            out = quantized.attend_in_place(module, q, k, v, options)
            return out.transpose(1, 2).contiguous(), None
        k, v = as_floats(k), as_floats(v)
    quantized.settle_offsets(k, options)
    if sequences:
        if sequences.packing and is_simple and packing.can_pack(q, k, v, options):
            return packing.attend_packed(module, q, k, v, options, sequences.packing), None
        shared = attention_mask if block_indices is None else None
        packing.hide_other_sequences(options, shared, sequences, q, k)
    if indices is not None:
        selection.keep_keys(options, indices, q, k)

    if wants_weights:
        out, weights = _attend_through_weights(module, q, k, v, options, row_sinks)
    elif row_sinks is not None:
        out, lse = route.attend(module, q, k, v, options | {"return_lse": True})
        out, weights = out * _sink_rescale(row_sinks, lse).to(out.dtype), None
    else:
        out, weights = route.attend(module, q, k, v, options), None
    return out.transpose(1, 2).contiguous(), weights


def plan_attention(
    heads: Heads, sizes: tuple[int, int, int], dtype: torch.dtype, mask: Any, kwargs: dict[str, Any]
) -> Problem | None:
    """The problem that `attention_forward` would run at these sizes, if it is that simple."""
    if not _PLANNED.issuperset(kwargs):
        return None
    module, counts, dim, scaling, softcap, backend, *_ = heads
    precision = route.precision(module, ())

    def find() -> Problem | None:
        batch, queries, keys = sizes
        q = stand_in((batch, counts[0], queries, dim), dtype)
        k = stand_in((batch, counts[1], keys, dim), dtype)
        options = _options(module, q, k, mask, kwargs | {"softcap": softcap})
        if packing.find_sequences(module, mask, options, q, k, kwargs):
            return None
        return plan(q, k, options | {"scale": scaling, "backend": backend, "precision": precision})

    # A mask that something has read may have been changed, and another bias makes another problem.
    if type(mask) is not LazyMask or mask.built is not None or "position_bias" in kwargs:
        return find()
    kind = sizes, dtype, counts, dim, scaling, softcap, backend, precision, eager.is_observed()
    return cached_on(mask, kind, kwargs.get("position_ids"), find)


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
    """Expands q, k and v to one batch size. Learned queries come with a batch of one."""
    of_q, of_k = q.shape, k.shape
    if len(of_q) != 4 or len(of_k) != 4:
        raise ValueError(f"q and k must be (B,H,L,D), not {tuple(of_q)} and {tuple(of_k)}")
    if of_q[0] == of_k[0]:
        return q, k, v
    shape = (max(of_q[0], of_k[0]), -1, -1, -1)
    return q.expand(shape), k.expand(shape), v.expand(shape)


def _attend_through_weights(
    module: Any, q: Tensor, k: Tensor, v: Tensor, options: Options, row_sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Attends through explicit weights, whose gradients attribution needs."""
    options = with_bool_mask(options, q, k)
    come_before_sinks = type(module).__name__ in _WEIGHTS_COME_BEFORE_SINKS
    if come_before_sinks:
        row_sinks = options.pop("sinks")[:, None, None]
    out, weights = route.attend_with_weights(module, q, k, v, options | {"backend": None})
    if row_sinks is None:
        return out, weights
    _, lse = route.attend(module, q, k, v, options | {"return_lse": True, "dropout_p": 0.0})
    rescale = _sink_rescale(row_sinks, lse)
    if come_before_sinks:
        return out * rescale.to(out.dtype), weights
    weights = weights * rescale.to(weights.dtype)
    return weights @ v.repeat_interleave(q.shape[1] // v.shape[1], dim=1), weights


def _sink_rescale(row_sinks: Tensor, lse: Tensor) -> Tensor:
    """The share of each row's weight that its sink, given as (B,H,L,1), leaves to the keys."""
    return torch.sigmoid(lse[..., None] - row_sinks)
