"""Finds a model in a folder or on the hub, and reads it from our format or transformers'."""

import contextlib
import difflib
import json
import os
from pathlib import Path
from typing import Any

from fastattn.models import extra
from fastattn.models.io import checkpoint, conversion, generation_settings
from fastattn.models.io.checkpoint import naming_errors, read_json
from fastattn.models.io.stored import Stored

with extra.required():
    import huggingface_hub
    import safetensors.torch

_WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
# What transformers' clean_up_tokenization_spaces closes up, in its order.
_SPACED_MARKS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def read(name: str | os.PathLike[str]) -> Stored:
    folder = Path(name) if Path(name).is_dir() else _download(os.fspath(name))
    if (folder / checkpoint.MANIFEST).exists():
        return checkpoint.read(folder)

    theirs, convert = _description(folder)
    config_file, generation_file = folder / "config.json", folder / "generation_config.json"
    if generation_file.exists():
        settings = read_json(generation_file)
    else:
        generation_file, settings = config_file, generation_settings.among(theirs)
    for key in ("decoder_start_token_id", "eos_token_id"):
        for source in (theirs, settings):
            if source.get(key) is not None:
                theirs[key] = generation_settings.single(source[key])
    weights = _weights(folder)
    with naming_errors(f"{config_file} with its weights"):
        config, weights = convert(theirs, weights)
    with naming_errors(f"the generation settings of {folder}"):
        generation, tasks = generation_settings.convert(
            settings, theirs.get("task_specific_params", {}), config.end_id, str(generation_file)
        )
    return Stored(
        config=config,
        generation=generation,
        tasks=tasks,
        weights=weights,
        tokenizer=_tokenizer(folder),
        origin=str(config_file),
    )


def _tokenizer(folder: Path) -> str | None:
    """The tokenizer's JSON, with the clean-up of spaces that its config asks for as a decoder."""
    path, config = folder / "tokenizer.json", folder / "tokenizer_config.json"
    if not path.exists():
        return None
    description = read_json(path)
    cleans = config.exists() and read_json(config).get("clean_up_tokenization_spaces")
    with naming_errors(path):
        # transformers leaves BPE out, since its spaces are those of the real text.
        if cleans and description["decoder"] and "merges" not in description["model"]:
            steps = [description["decoder"], {"type": "Fuse"}]
            for mark in _SPACED_MARKS:
                steps += [{"type": "Replace", "pattern": {"String": mark}, "content": mark.strip()}]
            description["decoder"] = {"type": "Sequence", "decoders": steps}
    return json.dumps(description)


def _download(name: str) -> Path:
    if Path(name).exists():
        raise NotADirectoryError(f"{name} is a file: name the folder that holds the model")

    def fetch(*patterns: str) -> Path:
        # Every model has one of the first two. The hub logs a warning when no file matches.
        wanted = ["config.json", checkpoint.MANIFEST, *patterns]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))

    try:
        folder = fetch()
    except (OSError, huggingface_hub.errors.HFValidationError) as error:
        raise FileNotFoundError(_not_found(name, error)) from error
    if (folder / checkpoint.MANIFEST).exists():
        return fetch("weights-*.safetensors", "tokenizer-*.json")
    _description(folder)  # refuses another architecture before its weights are fetched
    with contextlib.suppress(OSError):  # offline, a cached model that lacks it still loads
        fetch("tokenizer_config.json")
    shards = "model-*.safetensors"
    return fetch(_WEIGHTS, _SHARD_INDEX, shards, "generation_config.json", "tokenizer.json")


def _not_found(name: str, error: Exception) -> str:
    """One line in the place of the hub's many. Most often, a folder's name was mistyped."""
    errors, message = huggingface_hub.errors, f"{name} is neither a folder nor a model on the hub"
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is a gated model: ask for access on the hub, and run hf auth login"
    if not isinstance(error, (errors.RepositoryNotFoundError, errors.HFValidationError)):
        message = f"{name} is not a folder, and it could not be fetched from the hub"
        message += f" ({error.strerror})" if isinstance(error, OSError) and error.strerror else ""
    folders = {path.name: path for path in Path(name).parent.glob("*/") if path.is_dir()}
    for near in difflib.get_close_matches(Path(name).name, folders, 1):
        message += f": did you mean {folders[near]}?"
    return message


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
