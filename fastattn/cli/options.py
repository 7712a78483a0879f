"""Checks of the options that several commands share."""

import argparse
import math
import os
import re
from pathlib import Path

import torch


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text)


def device(name: str, must_exist: bool = True) -> torch.device:
    """A GPU also becomes the current one."""
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise ValueError(f"--device must be cpu, cuda or cuda:N, not {name!r}")
    found = torch.device(name)
    if found.type == "cuda" and must_exist:
        count = torch.cuda.device_count()
        if (found.index or 0) >= count:
            raise ValueError(f"--device {name}: torch {torch.__version__} sees {count} GPUs")
        torch.cuda.set_device(found.index or 0)
    return found


def require_writable(path: Path | None) -> None:
    """Refuse now, not when the work is done."""
    if path is None:
        return
    if path.is_dir():
        raise ValueError(f"{path} is a folder: name a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"{path} cannot be written")


def backends_for(device: torch.device) -> list[str]:
    return ["cpu"] if device.type == "cpu" else ["triton", "cuda"]
