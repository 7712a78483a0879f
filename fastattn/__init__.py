"""Fused attention for PyTorch."""

import importlib
from types import ModuleType

from fastattn import nn
from fastattn.cache import CacheFullError, KVCache, PagedKVCache
from fastattn.dropin.patching import patch, unpatch
from fastattn.dropin.reporting import report
from fastattn.dropin.switch import disable, enable, override_sdpa
from fastattn.flex import create_block_mask, flex_attention, plot_mod
from fastattn.functional import attention, paged_attention, varlen_attention
from fastattn.inspection import Explanation, attention_weights, explain
from fastattn.sdpa import scaled_dot_product_attention

__version__ = "0.3.0"

__all__ = [
    "CacheFullError",
    "Explanation",
    "KVCache",
    "PagedKVCache",
    "attention",
    "attention_weights",
    "create_block_mask",
    "disable",
    "enable",
    "explain",
    "flex_attention",
    "nn",
    "override_sdpa",
    "paged_attention",
    "patch",
    "plot_mod",
    "report",
    "scaled_dot_product_attention",
    "unpatch",
    "varlen_attention",
]

_LOADED_ON_USE = ("compat", "distributed", "hf", "models")


def __getattr__(name: str) -> ModuleType:
    if name in _LOADED_ON_USE:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
