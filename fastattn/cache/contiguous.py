"""A cache that gives each sequence one block of memory."""

from typing import Any

import torch
from torch import Tensor

from fastattn.cache.base import Cache


class KVCache(Cache):
    """Keys and values of `batch` sequences, each with room for `capacity` tokens.

    An append never moves the past. A reorder copies the sequences that change place. With
    `quantize="int8"` it holds 8-bit keys and values, with a scale for each token of each head.
    """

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
    ) -> None:
        super().__init__(batch, kv_heads, capacity, head_dim, value_dim, dtype, device, quantize)
        self._keep(self._new_storage(batch, capacity + 1))

    def _shorten(self, lengths: list[int]) -> None:
        """Each sequence keeps its block."""

    def _write_at(self, start: int, new: tuple[Tensor, ...]) -> bool:
        for storage, tensor in zip(self._operands(None)[1:], new, strict=True):
            storage.narrow(2, start, tensor.shape[2]).copy_(tensor)
        return True

    def _locate(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return torch.arange(self.batch, device=self.device)[:, None], positions

    def _width(self, longest: int) -> int:
        return longest

    def _operands(self, width: int | None) -> tuple[Any, ...]:
        storage = self._storage()
        # Rows of sequences that were dropped stay allocated, for a later reorder to use.
        if self._k.shape[0] != self._device_lengths.shape[0]:
            storage = tuple([tensor[: self.batch] for tensor in storage])
        if width is not None:
            storage = tuple([tensor.narrow(2, 0, width) for tensor in storage])
        return None, *storage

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
