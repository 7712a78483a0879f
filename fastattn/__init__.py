"""Fused attention for PyTorch."""

from fastattn.cache import CacheFullError, KVCache, PagedKVCache
from fastattn.functional import attention, paged_attention, varlen_attention
from fastattn.inspection import Explanation, attention_weights, explain

__version__ = "0.1.0"

__all__ = [
    "CacheFullError",
    "Explanation",
    "KVCache",
    "PagedKVCache",
    "attention",
    "attention_weights",
    "explain",
    "paged_attention",
    "varlen_attention",
]
