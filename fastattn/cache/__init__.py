"""Caches of keys and values for generation."""

from fastattn.cache.contiguous import KVCache
from fastattn.cache.paged import PagedKVCache
from fastattn.cache.quantization import quantize
from fastattn.cache.writing import CacheFullError

__all__ = ["CacheFullError", "KVCache", "PagedKVCache", "quantize"]
