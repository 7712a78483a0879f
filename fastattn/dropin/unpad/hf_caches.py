"""Fills a decoder's cache from a packed run, in the padded layout that later calls expect."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from fastattn.dropin.unpad.heads import Arguments
from fastattn.host import stock

NAMES = ("cache", "past_key_values")  # the second is the older


def given(arguments: Arguments) -> Any:
    return next((arguments[name] for name in NAMES if name in arguments), None)


def is_wanted(model: Any, arguments: Arguments) -> bool:
    # transformers drops the cache when it checkpoints gradients.
    checkpoints = getattr(model, "gradient_checkpointing", False) and torch.is_grad_enabled()
    wants_cache = arguments.get("use_cache", getattr(model.config, "use_cache", False))
    return bool(wants_cache) and not (checkpoints and model.training)


def can_fill(cache: Any) -> bool:
    from transformers import DynamicCache

    is_known = stock.is_from(type(cache), ("transformers.cache_utils", "fastattn."))
    is_plain = is_known and isinstance(cache, DynamicCache) and not cache.offloading
    return is_plain and cache.get_seq_length() == 0


def new(config: Any = None) -> Any:
    """A new `DynamicCache`. Without a config it has no sliding window, and so keeps every token."""
    from transformers import DynamicCache

    return DynamicCache(config=config)


@functools.cache
def argument_name(kind: Any) -> str:
    return next(name for name in NAMES if name in inspect.signature(kind.forward).parameters)


def tokens_in(cache: Any) -> dict[int, tuple[Tensor, Tensor]]:
    """Each layer's keys and values as (tokens,H,D), from a cache of one row."""
    return {
        index: (layer.keys[0].transpose(0, 1), layer.values[0].transpose(0, 1))
        for index, layer in enumerate(cache.layers)
        if layer.is_initialized
    }
