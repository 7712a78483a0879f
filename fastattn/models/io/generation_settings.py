"""transformers' stored generation settings, in the terms of our `GenerationConfig`."""

import warnings
from typing import Any

from fastattn.models.config import TRANSFORMERS_NAMES, GenerationConfig

_CONVERTED = {"max_length", "min_length", "early_stopping", "forced_eos_token_id"}
# These never change which tokens are produced, or belong to the model's own config.
_BOOKKEEPING = {
    "_commit_hash",
    "_from_model_config",
    "bos_token_id",
    "cache_implementation",
    "compile_config",
    "decoder_start_token_id",
    "disable_compile",
    "eos_token_id",
    "output_attentions",
    "output_hidden_states",
    "output_logits",
    "output_scores",
    "pad_token_id",
    "return_dict_in_generate",
    "transformers_version",
    "use_cache",
}
# Settings that we lack. These do nothing at 1, and any other does nothing when 0, off or empty.
_NEUTRAL_AT_ONE = {
    "encoder_repetition_penalty",
    "guidance_scale",
    "num_beam_groups",
    "num_return_sequences",
    "typical_p",
}
# The rest of the settings that a config.json may hold among the model's sizes.
_OTHERS_IN_A_CONFIG = {
    "bad_words_ids",
    "begin_suppress_tokens",
    "diversity_penalty",
    "encoder_no_repeat_ngram_size",
    "epsilon_cutoff",
    "eta_cutoff",
    "exponential_decay_length_penalty",
    "force_bos_token_to_be_generated",
    "force_words_ids",
    "forced_decoder_ids",
    "max_time",
    "min_p",
    "penalty_alpha",
    "prefix",
    "remove_invalid_values",
    "sequence_bias",
    "stop_strings",
    "suppress_tokens",
    "top_h",
}


def among(config: dict[str, Any]) -> dict[str, Any]:
    """The generation settings in a config.json, where older models keep them."""
    known = TRANSFORMERS_NAMES.keys() | _CONVERTED | _NEUTRAL_AT_ONE | _OTHERS_IN_A_CONFIG
    return {key: value for key, value in config.items() if key in known}


def convert(
    theirs: dict[str, Any], tasks: dict[str, Any], end_id: int, origin: str
) -> tuple[GenerationConfig, dict[str, GenerationConfig]]:
    """The default settings, and those of each task. Warns of every key that is not applied."""
    default, ignored = _convert(theirs, end_id)
    by_task = {}
    for name, changes in tasks.items():
        task, also_ignored = _convert(theirs | changes | {"prefix": None}, end_id)
        by_task[name] = task.updated(prefix=changes.get("prefix") or "")
        ignored += [f"{key} (of the task {name})" for key in also_ignored if key in changes]
    if ignored:
        warnings.warn(f"{origin}: generation will not apply {', '.join(ignored)}", stacklevel=2)
    return default, by_task


def single(ids: Any) -> Any:
    """transformers takes a token's id either bare or in a list."""
    return ids[0] if isinstance(ids, list) and len(ids) == 1 else ids


def _convert(theirs: dict[str, Any], end_id: int) -> tuple[GenerationConfig, list[str]]:
    theirs = {key: value for key, value in theirs.items() if value is not None}
    ours = {name: theirs[key] for key, name in TRANSFORMERS_NAMES.items() if key in theirs}
    known = TRANSFORMERS_NAMES.keys() | _CONVERTED | _BOOKKEEPING
    ignored = [key for key in theirs if key not in known and not _is_neutral(key, theirs[key])]

    # Their max_length and min_length count the start token.
    if "max_length" in theirs:
        ours.setdefault("max_new_tokens", theirs["max_length"] - 1)
    ours.setdefault("min_new_tokens", max(theirs.get("min_length", 0) - 1, 0))
    last = single(theirs.get("forced_eos_token_id"))
    if isinstance(last, list):
        ignored.append("forced_eos_token_id")
    elif last is not None:
        ours |= {"force_end": True} if last == end_id else {"last_id": last}
    ours["early_stopping"] = theirs.get("early_stopping") is True
    if theirs.get("early_stopping") == "never":
        ignored.append("early_stopping")
    if ours.get("sample"):
        ours.setdefault("top_k", 50)
        if ours.pop("beams", 1) > 1:
            ignored.append("num_beams")
    return GenerationConfig(**ours), ignored


def _is_neutral(key: str, value: Any) -> bool:
    if key in _NEUTRAL_AT_ONE:
        return value == 1
    return not (value.strip() if isinstance(value, str) else value)
