"""Identifies a GPU, and finds the folder that keeps its tuning and its verdicts."""

import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

import torch

FOLDER_VARIABLE = "FASTATTN_CACHE_DIR"


class Card(NamedTuple):
    name: str
    architecture: str  # as "sm_90" or "gfx942"

    @property
    def file_name(self) -> str:
        return re.sub(r"[^a-z0-9_]+", "-", f"{self.name} {self.architecture}".lower()).strip("-")


@functools.cache
def at(device: torch.device) -> Card | None:
    """The card of a device. None off a GPU, and for a GPU that is only being traced for."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return None
    found = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Card(found.name, found.gcnArchName.partition(":")[0])
    return Card(found.name, f"sm_{found.major}{found.minor}")


def folder(card: Card) -> Path:
    """The card's cache folder, which may not exist or be writable."""
    if given := os.environ.get(FOLDER_VARIABLE):
        return Path(given, card.file_name)
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "fastattn", card.file_name)
