"""Caches of keys and values for generation."""

from fastattn.cache.base import CacheFullError
from fastattn.cache.contiguous import KVCache
from fastattn.cache.paged import PagedKVCache

__all__ = ["CacheFullError", "KVCache", "PagedKVCache"]
