"""Runs the base model of a transformers architecture on packed chunks, through its own forward.

Each token keeps the position id that it had in the padded batch, and `cu_seq_lens_q` keeps the
rows apart. All of it travels in arguments, so threads and checkpoint replay need no care.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastattn.dropin.unpad import safeguards
from fastattn.dropin.unpad.chunks import Chunk, PaddedBatch, is_dense_tensor, is_small_and_full
from fastattn.dropin.unpad.heads import Arguments
from fastattn.hf.names import backend_of

# In these, only attention mixes tokens, and only position ids say where a token stands.
ENCODERS = (
    "BertModel",
    "CamembertModel",
    "DistilBertModel",
    "ElectraModel",
    "ModernBertModel",
    "RobertaModel",
    "XLMRobertaModel",
)
DECODERS = (
    "Gemma2Model",
    "Gemma3TextModel",
    "GemmaModel",
    "GraniteModel",
    "LlamaModel",
    "MistralModel",
    "Olmo2Model",
    "Phi3Model",
    "Qwen2Model",
    "Qwen3Model",
    "SmolLM3Model",
)

_PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")
# Heads pass their whole `**kwargs` down, and these are for the loss alone.
_FOR_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch")
_UNDERSTOOD = ("attention_mask", "output_hidden_states", *_FOR_THE_LOSS)


def is_one_of(model: nn.Module, architectures: tuple[str, ...] = ENCODERS + DECODERS) -> bool:
    return any(
        kind.__name__ in architectures and safeguards.is_from(kind, "transformers.models.")
        for kind in type(model).__mro__
    )


def refusal(model: Any, parts: list[nn.Module]) -> str | None:
    if not safeguards.is_from(type(model).forward, "transformers.models."):
        return "it has a forward of its own"
    if model.config.chunk_size_feed_forward:
        return "its config sets chunk_size_feed_forward"
    attention = [type(part).forward for part in parts if "is_causal" in vars(part)]
    own_attention = sum(safeguards.is_from(forward, "transformers.") for forward in attention)
    if own_attention < sum(map(_is_layer, map(type, parts))):
        return "one of its attention layers is not transformers' own"
    return safeguards.unsuitable_part(parts)


@functools.lru_cache(256)
def _is_layer(kind: type) -> bool:
    return any(base.__name__ == "GradientCheckpointingLayer" for base in kind.__mro__)


def run(model: Any, arguments: Arguments, forward: Callable[..., Any]) -> Any:
    """`forward()` makes the call as it was given, and `forward(arguments)` makes another."""
    batch = _batch_of(model, arguments)
    if batch is None:
        return forward()
    gains = batch.gains_from_packing()
    if not (gains or batch.padding) or not _is_exact_packed(model, arguments, batch):
        return forward()
    if gains and not safeguards.can_run_packed(model, refusal):
        return forward()
    as_dict = arguments | {"return_dict": True}
    if gains:
        out = _run_packed(model, as_dict, forward, batch)
    else:
        out = forward(as_dict)
        _replace_states(out, [batch.zero_padding(states) for states in _states(out)])
    wants_tuple = arguments.get("return_dict", model.config.return_dict) is False
    return out.to_tuple() if wants_tuple else out


def _batch_of(model: Any, arguments: Arguments) -> PaddedBatch | None:
    """None unless the call is a batch of tokens with a padding mask, and nothing more."""
    tokens = arguments.get("input_ids", arguments.get("inputs_embeds"))
    mask = arguments.get("attention_mask")
    if not (is_dense_tensor(tokens) and is_dense_tensor(mask)):
        return None
    assert tokens is not None
    assert mask is not None
    if mask.dim() != 2 or mask.shape != tokens.shape[:2] or is_small_and_full(mask):
        return None
    if _fills_a_cache(model, arguments):
        return None
    dtype = next(model.parameters()).dtype
    if tokens.is_cuda and dtype == torch.float64:
        return None
    return PaddedBatch(mask.to(tokens.device, torch.bool), model.config.hidden_size, dtype)


def _fills_a_cache(model: Any, arguments: Arguments) -> bool:
    if is_one_of(model, ENCODERS) and not getattr(model.config, "is_decoder", False):
        return False
    # transformers drops the cache when it checkpoints gradients.
    checkpoints = getattr(model, "gradient_checkpointing", False) and torch.is_grad_enabled()
    wants_cache = arguments.get("use_cache", getattr(model.config, "use_cache", False))
    return wants_cache and not (checkpoints and model.training)


def _is_exact_packed(model: Any, arguments: Arguments, batch: PaddedBatch) -> bool:
    """Whether packing leaves everything as it is, but for the hidden states of the padding."""
    config, (rows, length) = model.config, batch.real.shape
    for name, value in arguments.items():
        if name in _PER_TOKEN:
            if not is_dense_tensor(value) or value.shape[:2] not in ((rows, length), (1, length)):
                return False
        elif name not in _UNDERSTOOD and not isinstance(value, bool | int | float | str):
            return False  # It is a cache, an encoder's states, or a packing of the caller's own.
    if config._attn_implementation not in backend_of or not batch.tokens:
        return False
    if arguments.get("output_attentions", config.output_attentions):
        return False
    if is_one_of(model, ENCODERS) and not batch.real[:, 0].all():
        return False  # Poolers and classifiers read the first column, padding or not.
    if getattr(config, "sliding_window", None) and batch.has_holes():
        return False  # A window counts the padding inside it.
    return not _rescales_rotary_positions(config, arguments.get("position_ids"), length)


def _rescales_rotary_positions(config: Any, positions: Tensor | None, length: int) -> bool:
    """Past a limit, these kinds of RoPE choose their frequencies by the batch's last position."""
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
    per_token = {name: arguments[name] for name in _PER_TOKEN if name in arguments}
    if "position_ids" not in per_token:
        per_token["position_ids"] = _default_positions(model, arguments, batch)
    per_token = {n: t.expand(*batch.real.shape, *t.shape[2:]) for n, t in per_token.items()}
    out: Any = None

    def run_chunk(chunk: Chunk) -> list[Tensor]:
        nonlocal out
        packed: Arguments = {name: chunk.pack(tensor)[None] for name, tensor in per_token.items()}
        # Without a mask, transformers would build a dense one from the position ids.
        packed["attention_mask"] = torch.ones_like(chunk.rows, dtype=torch.bool)[None]
        packed |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), chunk.cu_seqlens)
        packed |= dict.fromkeys(("max_length_q", "max_length_k"), chunk.longest)
        # Without this, attention would have to guess whether the offsets are meant for its layer.
        packed["fastattn_rows"] = chunk.rows[None]
        out = forward(arguments | packed)
        return [states.squeeze(0) for states in _states(out)]

    padded = batch.run(run_chunk)
    _replace_states(out, padded)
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
