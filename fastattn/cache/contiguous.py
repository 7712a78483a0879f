"""A cache that gives each sequence one block of memory."""

from typing import Any

import torch
from torch import Tensor

from fastattn.cache.base import BaseCache
from fastattn.cache.paged import RingCache


class KVCache(BaseCache):
    """Keys and values of `batch` sequences, each with room for `capacity` tokens.

    An append never moves the past. A reorder copies the sequences that change place.

    Args:
        quantize: "int8" holds 8-bit keys and values, with a scale for each token of each head.
        window: each query sees its own key and this many before it, and the cache forgets older
            ones, so it never fills. `capacity` is then the most tokens of one append.
        latent: the values are the first `value_dim` features of the keys, and are not stored again.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is KVCache and kwargs.get("window") is not None:
            return RingCache(*args, **kwargs)
        return super().__new__(cls)

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        capacity: int,
        head_dim: int,
        value_dim: int | None = None,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        quantize: str | None = None,
        window: int | None = None,
        latent: bool = False,
    ) -> None:
        if window is not None:
            raise TypeError("a subclass with a window must derive from PagedKVCache")
        sizes = batch, kv_heads, capacity, head_dim, value_dim
        super().__init__(*sizes, dtype, device, quantize, None, latent)
        self._keep(self._new_storage(batch, capacity + 1))

    def _shorten(self, lengths: list[int]) -> None:
        """Does nothing: each sequence keeps its block."""

    def _write_at(self, start: int, new: tuple[Tensor, ...]) -> bool:
        for storage, tensor in zip(self._covered(None)[1], new, strict=True):
            storage.narrow(2, start, tensor.shape[2]).copy_(tensor)
        return True

    def _width(self, longest: int) -> int:
        return longest

    def _covered(self, width: int | None) -> tuple[Tensor | None, tuple[Tensor, ...]]:
        storage = self._storage()
        # Rows of sequences that were dropped stay allocated, for a later reorder to use.
        if self._k.shape[0] != len(self._lengths):
            storage = tuple([tensor[: self.batch] for tensor in storage])
        if width is not None:
            storage = tuple([tensor.narrow(2, 0, width) for tensor in storage])
        return None, storage

    def _rearrange(self, sources: list[int], lengths: list[int]) -> None:
        old = self._storage()
        grows = len(sources) > self._k.shape[0]
        new = self._new_storage(len(sources), self.capacity + 1) if grows else old
        moved = [b for b, source in enumerate(sources) if grows or source != b]
        if moved:
            used = max(lengths[b] for b in moved)
            targets, origins = self._on_device(moved), self._on_device([sources[b] for b in moved])
            # Every allocation, which may fail, comes before the first write.
            copies = [tensor[:, :, :used].index_select(0, origins) for tensor in old]
            for tensor, copy in zip(new, copies, strict=True):
                tensor[:, :, :used].index_copy_(0, targets, copy)
        self._keep(new)


KVCache.register(RingCache)
