"""Tells whether a model wants attention weights, which `eager` returns without being asked."""

import functools
import inspect
from typing import Any

from torch.compiler import is_dynamo_compiling

from fastattn.hf import model_classes
from fastattn.hf._transformers import active_collector


def are_wanted(module: Any, kwargs: dict[str, Any]) -> bool:
    asked = kwargs.get("output_attentions") or model_classes.withheld_argument(
        kwargs, "output_attentions"
    )
    return bool(asked) or are_collected() or _was_asked(module)


def are_collected() -> bool:
    """Whether transformers' hooks are collecting the weights, which is how most models get them."""
    # A compiled region can read the collector only if it was set in a compiled region too.
    if is_dynamo_compiling() and not active_collector.compiling:
        return False
    collected = active_collector.get()
    return bool(collected) and any("attentions" in key for key in collected)


def _was_asked(module: Any) -> bool:
    """Whether the calling `forward` got `output_attentions`, which it did not pass on."""
    if is_dynamo_compiling() or not _takes_the_argument(module.__class__):
        return False
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "forward":
        frame = frame.f_back
    return frame is not None and bool(frame.f_locals.get("output_attentions"))


@functools.lru_cache(256)
def _takes_the_argument(layer_class: Any) -> bool:
    forward = getattr(layer_class, "forward", None)
    return forward is not None and "output_attentions" in inspect.signature(forward).parameters
