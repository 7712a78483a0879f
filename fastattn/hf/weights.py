"""Tells whether a model wants attention weights, which `eager` returns without being asked."""

import inspect
from typing import Any

import torch

from fastattn.hf._transformers import active_collector


def are_wanted(kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("output_attentions")) or are_collected() or _layer_was_asked()


def are_collected() -> bool:
    """Most models take the weights from their layers through hooks."""
    # A compiled region can read the collector only if it was set in a compiled region too.
    if torch.compiler.is_compiling() and not active_collector.compiling:
        return False
    collected = active_collector.get()
    return bool(collected) and any("attentions" in key for key in collected)


def _layer_was_asked() -> bool:
    """Some layers, as Falcon's, take `output_attentions` and do not pass it on."""
    if torch.compiler.is_compiling():
        return False
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "forward":
        frame = frame.f_back
    if frame is None or "output_attentions" not in frame.f_code.co_varnames:
        return False
    return bool(frame.f_locals.get("output_attentions"))
