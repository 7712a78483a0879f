"""Runs the base model of a transformers architecture on packed chunks, through its own forward.

Each token keeps the position id that it had in the padded batch. The rows' boundaries travel to
attention in an argument, so threads and checkpoint replay need no care.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastattn.dropin.unpad import hf_caches, safeguards
from fastattn.dropin.unpad.chunks import (
    PackedChunk,
    PaddedBatch,
    is_dense_tensor,
    is_small_and_full,
)
from fastattn.dropin.unpad.heads import Arguments
from fastattn.hf.names import backend_of
from fastattn.hf.sequences import SequenceIds, Unpadded
from fastattn.host import route, stock, subclasses
from fastattn.host.families import Family, family_of, part_at

_PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")
# Heads pass their whole `**kwargs` down, and these are for the loss alone.
_FOR_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch")
_UNDERSTOOD = ("attention_mask", "output_hidden_states", *_FOR_THE_LOSS, *hf_caches.NAMES)


class _BoundariesLost(Exception):
    """An attention layer of a packed run was not told where the rows end."""


def refusal(model: Any) -> str | None:
    """Why this model cannot be unpadded at all, or None."""
    family = _family(model)
    if not stock.is_from(type(model).forward, family.source):
        return "it has a forward of its own"
    if model.config.chunk_size_feed_forward:
        return "its config sets chunk_size_feed_forward"
    for layer in family.layers_of(model):
        attention = part_at(layer, family.layout.attention_module)
        for part, name in ((layer, family.layer), (attention, family.attention)):
            kind = subclasses.original_of(type(part))
            if kind is not family.class_named(name):
                return f"its {kind.__name__} is not transformers' own {name}"
        sizes = vars(attention)
        if reason := safeguards.too_wide(sizes.get("head_dim") or sizes["attention_head_size"]):
            return reason
    return None


def run(model: Any, arguments: Arguments, forward: Callable[..., Any]) -> Any:
    """Runs the model packed where it can. `forward()` makes the call as it was given, and
    `forward(arguments)` makes another."""
    batch = _batch_of(model, arguments)
    if isinstance(batch, str):
        safeguards.runs_padded(model, batch)
        return forward()
    as_dict = arguments | {"return_dict": True}
    if not batch.gains_from_packing():
        safeguards.runs_padded(model, "it has too little padding to repay the packing")
        out = forward(as_dict)
        _replace_states(out, [batch.zero_padding(states) for states in _states(out)])
    elif reason := refusal(model) or _unknown_part(model):
        safeguards.runs_padded(model, reason, warn=True)
        return forward()
    else:
        try:
            out = _run_packed(model, as_dict, forward, batch)
        except _BoundariesLost:
            safeguards.runs_padded(model, "an attention layer did not get the boundaries", True)
            return forward()
        route.note(model, "unpadded", None)
    wants_tuple = arguments.get("return_dict", model.config.return_dict) is False
    return out.to_tuple() if wants_tuple else out


def _family(model: Any) -> Family:
    family = family_of(model.__class__)
    assert family is not None
    return family


def _unknown_part(model: Any) -> str | None:
    family = _family(model)
    activations = (part_at(layer, family.layout.activation) for layer in family.layers_of(model))
    reason = next(filter(None, map(safeguards.unknown_activation, activations)), None)
    sources = family.source, "transformers.activations"
    return reason or safeguards.unknown_part(model, sources, model.config)


def _batch_of(model: Any, arguments: Arguments) -> PaddedBatch | str:
    """The batch, or why packing it would change more than the hidden states of the padding."""
    tokens: Any = arguments.get("input_ids", arguments.get("inputs_embeds"))
    mask: Any = arguments.get("attention_mask")
    if not (is_dense_tensor(tokens) and is_dense_tensor(mask)):
        return "it needs tokens and an attention mask, as plain tensors on a CPU or a CUDA GPU"
    if mask.dim() != 2 or mask.shape != tokens.shape[:2]:
        return "its attention mask does not have the shape of its tokens"
    if is_small_and_full(mask):
        return "it has no padding"
    dtype = next(model.parameters()).dtype
    if tokens.is_cuda and dtype == torch.float64:
        return "there is no packed kernel for fp64 on a GPU"
    if reason := _why_not_these_arguments(model, arguments, mask.shape):
        return reason
    config = model.config
    batch = PaddedBatch(mask.to(tokens.device, torch.bool), config.hidden_size, dtype)
    if not batch.tokens:
        return "it has no real token"
    if not _family(model).is_decoder and not batch.real[:, 0].all():
        return "poolers and classifiers read its first column, which holds padding"
    if getattr(config, "sliding_window", None) and batch.has_holes():
        return "its sliding window counts the padding between real tokens"
    if _rescales_rotary_positions(config, arguments.get("position_ids"), mask.shape[1]):
        return "its rotary frequencies depend on the whole batch"
    return batch


def _why_not_these_arguments(model: Any, arguments: Arguments, shape: torch.Size) -> str | None:
    config, cache = model.config, hf_caches.given(arguments)
    for name, value in arguments.items():
        if name in _PER_TOKEN:
            if not is_dense_tensor(value) or value.shape[:2] not in (shape, (1, shape[1])):
                return f"{name} is not a plain tensor with an entry for each token"
        elif name not in _UNDERSTOOD and not isinstance(value, bool | int | float | str):
            return f"{name} may be laid out by position"
    if config._attn_implementation not in backend_of:
        return f"its attention implementation is {config._attn_implementation!r}"
    if arguments.get("output_attentions", config.output_attentions):
        return "attention weights are laid out by position"
    if _family(model).is_decoder:
        is_fine = cache is None or hf_caches.can_fill(cache)
        return None if is_fine else "its cache is not an empty DynamicCache"
    wants_cache = getattr(config, "is_decoder", False) and hf_caches.is_wanted(model, arguments)
    return "it is an encoder that fills a cache" if wants_cache or cache is not None else None


def _rescales_rotary_positions(config: Any, positions: Tensor | None, length: int) -> bool:
    """Whether dynamic RoPE is past its limit, where the batch's last position rescales it."""
    given = getattr(config, "rope_parameters", None) or {}
    for rope in (given, *(inner for inner in given.values() if isinstance(inner, dict))):
        kind = rope.get("rope_type", "")
        if "dynamic" in kind or kind == "longrope":
            limit = config.max_position_embeddings
            limit = min(limit, rope.get("original_max_position_embeddings", limit))
            if (length if positions is None else int(positions.max()) + 1) >= limit:
                return True
    return False


def _run_packed(
    model: Any, arguments: Arguments, forward: Callable[..., Any], batch: PaddedBatch
) -> Any:
    family, cache = _family(model), hf_caches.given(arguments)
    if cache is None and family.is_decoder and hf_caches.is_wanted(model, arguments):
        cache = hf_caches.new(model.config)
    per_token = {name: arguments[name] for name in _PER_TOKEN if name in arguments}
    if "position_ids" not in per_token:
        per_token["position_ids"] = _default_positions(model, arguments, batch)
    per_token = {n: t.expand(*batch.real.shape, *t.shape[2:]) for n, t in per_token.items()}
    others = {name: value for name, value in arguments.items() if name not in hf_caches.NAMES}
    attention = {part_at(x, family.layout.attention_module) for x in family.layers_of(model)}
    out: Any = None
    cached: dict[int, tuple[Tensor, Tensor]] = {}

    def run_chunk(chunk: PackedChunk) -> list[Tensor]:
        nonlocal out, cached
        packed: Arguments = {name: chunk.pack(tensor)[None] for name, tensor in per_token.items()}
        # Without a mask, transformers would build a dense one from the position ids.
        packed["attention_mask"] = torch.ones_like(chunk.rows, dtype=torch.bool)[None]
        unpadded = Unpadded(SequenceIds(chunk.rows[None], chunk.rows[None], chunk.packing))
        scratch = None if cache is None else hf_caches.new()
        if scratch is not None:
            packed[hf_caches.argument_name(model.__class__)] = scratch
        out = forward(others | packed | {"fastattn_unpadded": unpadded})
        if unpadded.reached != attention:
            raise _BoundariesLost
        cached = {} if scratch is None else hf_caches.tokens_in(scratch)
        return [*(x.squeeze(0) for x in _states(out)), *(x for kv in cached.values() for x in kv)]

    padded = batch.run(run_chunk)
    for index in reversed(cached):
        values, keys = padded.pop().transpose(1, 2), padded.pop().transpose(1, 2)
        cache.update(keys, values, index)
    _replace_states(out, padded)
    if cache is not None:
        out[next(name for name in hf_caches.NAMES if name in out.keys())] = cache  # noqa: SIM118
    if getattr(out, "pooler_output", None) is not None:
        out.pooler_output = model.pooler(out.last_hidden_state)
    return out


def _default_positions(model: Any, arguments: Arguments, batch: PaddedBatch) -> Tensor:
    embeddings = getattr(model, "embeddings", None)
    if not hasattr(embeddings, "create_position_ids_from_input_ids"):
        return torch.arange(batch.real.shape[1], device=batch.device)[None]
    # RoBERTa and its kin count from their padding id, and skip tokens that have that id.
    assert embeddings is not None
    source = "input_ids" if "input_ids" in arguments else "inputs_embeds"
    create = getattr(embeddings, f"create_position_ids_from_{source}")
    return create(arguments[source], embeddings.padding_idx)


def _states(out: Any) -> list[Tensor]:
    """Each distinct hidden state. The last of `hidden_states` is usually `last_hidden_state`."""
    listed = (out.last_hidden_state, *(out.hidden_states or ()))
    return list({id(states): states for states in listed if states is not None}.values())


def _replace_states(out: Any, replacements: list[Tensor]) -> None:
    by_id = dict(zip(map(id, _states(out)), replacements, strict=True))
    if out.hidden_states is not None:
        out.hidden_states = tuple(by_id.get(id(states)) for states in out.hidden_states)
    out.last_hidden_state = replacements[0]
