"""Checks of the options that several commands share."""

import argparse
import math
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import torch

from fastattn.text import is_unicode

_MODEL_DESCRIPTIONS = ("checkpoint.json", "config.json")  # ours and transformers'
_MODEL_FILES = re.compile(
    r"(checkpoint|(.+_)?config|tokenizer(-.+)?|special_tokens_map|added_tokens|vocab)\.json"
    r"|(vocab|merges)\.txt|.+\.(safetensors|bin|model|index\.json)"
)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def text(argument: str) -> str:
    """Normalises an argument as a file's line is: UTF-8, with each accent joined to its letter."""
    if not is_unicode(argument):
        raise argparse.ArgumentTypeError("it holds bytes that are not UTF-8")
    return unicodedata.normalize("NFC", argument)


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text)


def device(name: str, must_exist: bool = True) -> torch.device:
    """Parses `--device`. A GPU also becomes the current one."""
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise ValueError(f"--device must be cpu, cuda or cuda:N, not {name!r}")
    found = torch.device(name)
    if found.type == "cuda" and must_exist:
        count = torch.cuda.device_count()
        if (found.index or 0) >= count:
            raise ValueError(f"--device {name}: torch {torch.__version__} sees {count} GPUs")
        torch.cuda.set_device(found.index or 0)
    return found


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None] = ()) -> None:
    """Refuse, before any work is done, an output that cannot be written or would destroy a file."""
    taken = {_identity(path): f"would overwrite the input, {path}" for path in inputs if path}
    for path in filter(None, outputs):
        if path.is_dir():
            raise ValueError(f"{path} is a folder: name a file")
        if path.exists() and not path.is_file():
            continue  # a device or a pipe, which is written and not replaced
        real = Path(os.path.realpath(path))
        if _identity(path) in taken:
            raise ValueError(f"{path} {taken[_identity(path)]}")
        if _belongs_to_a_model(path) or _belongs_to_a_model(real):
            raise ValueError(f"{path} would take the place of a model's file: choose another name")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not all(os.access(each, os.W_OK) for each in (real, real.parent) if each.exists()):
            raise ValueError(f"{path} cannot be written")
        taken[_identity(path)] = "is named for two outputs"


def _identity(path: Path) -> object:
    """A value that is equal for all names of one file."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else os.path.realpath(path)


def _belongs_to_a_model(path: Path) -> bool:
    beside_a_model = any((path.parent / name).exists() for name in _MODEL_DESCRIPTIONS)
    return beside_a_model and _MODEL_FILES.fullmatch(path.name) is not None


def backends_for(device: torch.device) -> list[str]:
    return ["cpu"] if device.type == "cpu" else ["triton", "cuda"]
