"""Finds a model in a folder or on the hub, and reads it from our format or transformers'."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

from fastattn.models import extra
from fastattn.models.config import GenerationConfig
from fastattn.models.io import checkpoint, conversion
from fastattn.models.io.checkpoint import naming_errors, read_json
from fastattn.models.io.stored import Stored

with extra.required():
    import huggingface_hub
    import safetensors.torch

_WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_GENERATION_NAMES = {
    "max_new_tokens": "max_new_tokens",
    "min_new_tokens": "min_new_tokens",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "forced_bos_token_id": "first_id",
    "num_beams": "beams",
    "length_penalty": "length_penalty",
    "do_sample": "sample",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}
# Settings that we do not have, with the value at which each does nothing.
_NEUTRAL = {
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "typical_p": 1,
    "min_p": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": [],
    "sequence_bias": [],
    "bad_words_ids": [],
    "force_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
}


def read(name: str | os.PathLike[str]) -> Stored:
    folder = Path(name) if Path(name).is_dir() else _download(os.fspath(name))
    if (folder / checkpoint.MANIFEST).exists():
        return checkpoint.read(folder)

    theirs, convert = _description(folder)
    generation_file = folder / "generation_config.json"
    if not generation_file.exists():
        generation_file = folder / "config.json"
    settings = {
        key: value for key, value in read_json(generation_file).items() if value is not None
    }
    with naming_errors(generation_file):
        generation = _generation(settings, generation_file)
    theirs |= {k: settings[k] for k in ("decoder_start_token_id", "eos_token_id") if k in settings}
    if isinstance(theirs.get("eos_token_id"), list) and len(theirs["eos_token_id"]) == 1:
        theirs["eos_token_id"] = theirs["eos_token_id"][0]
    weights = _weights(folder)
    with naming_errors(f"{folder / 'config.json'} with its weights"):
        config, weights = convert(theirs, weights)
    tokenizer_file = folder / "tokenizer.json"
    tokenizer = json.dumps(read_json(tokenizer_file)) if tokenizer_file.exists() else None
    return Stored(
        config=config,
        generation=generation,
        weights=weights,
        tokenizer=tokenizer,
        origin=str(folder / "config.json"),
    )


def _download(name: str) -> Path:
    def fetch(*patterns: str) -> Path:
        try:
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
        except (OSError, huggingface_hub.errors.HFValidationError) as error:
            raise FileNotFoundError(
                f"{name} is neither a folder nor a model that the hub can give: {error}"
            ) from error

    folder = fetch("config.json", checkpoint.MANIFEST)
    if (folder / checkpoint.MANIFEST).exists():
        return fetch("weights-*.safetensors", "tokenizer-*.json")
    _description(folder)  # refuses another architecture before its weights are fetched
    shards = "model-*.safetensors"
    return fetch(_WEIGHTS, _SHARD_INDEX, shards, "generation_config.json", "tokenizer.json")


def _description(folder: Path) -> tuple[dict[str, Any], conversion.Converter]:
    path = folder / "config.json"
    if not path.exists():
        raise FileNotFoundError(f"{folder} holds no model: no {checkpoint.MANIFEST} or config.json")
    theirs = {key: value for key, value in read_json(path).items() if value is not None}
    kind = str(theirs.get("model_type"))
    if kind not in conversion.CONVERTERS:
        raise ValueError(
            f"{path} describes a {kind} model; only T5, Flan-T5 and BART can be loaded"
        )
    return theirs, conversion.CONVERTERS[kind]


def _weights(folder: Path) -> conversion.Weights:
    if (folder / _WEIGHTS).exists():
        names = {_WEIGHTS}
    elif (folder / _SHARD_INDEX).exists():
        with naming_errors(folder / _SHARD_INDEX):
            shards = read_json(folder / _SHARD_INDEX)["weight_map"].values()
            names = {Path(shard).name for shard in shards}
    else:
        raise FileNotFoundError(
            f"{folder} has no {_WEIGHTS}. Pickled weights are never read: "
            "convert them with transformers' save_pretrained"
        )
    weights: conversion.Weights = {}
    for name in sorted(names):
        with naming_errors(folder / name):
            weights |= safetensors.torch.load_file(folder / name)
    return weights


def _generation(theirs: dict[str, Any], origin: Path) -> GenerationConfig:
    ours = {name: theirs[key] for key, name in _GENERATION_NAMES.items() if key in theirs}
    # Their max_length and min_length count the start token.
    if "max_length" in theirs:
        ours.setdefault("max_new_tokens", theirs["max_length"] - 1)
    ours.setdefault("min_new_tokens", max(theirs.get("min_length", 0) - 1, 0))
    ours["force_end"] = "forced_eos_token_id" in theirs
    ours["early_stopping"] = theirs.get("early_stopping") is True

    ignored = [key for key, neutral in _NEUTRAL.items() if theirs.get(key, neutral) != neutral]
    if theirs.get("early_stopping") == "never":
        ignored.append("early_stopping")
    if ours.get("sample"):
        ours.setdefault("top_k", 50)
        if ours.pop("beams", 1) > 1:
            ignored.append("num_beams")
    if ignored:
        warnings.warn(f"{origin}: generation will not apply {', '.join(ignored)}", stacklevel=2)
    return GenerationConfig(**ours)
