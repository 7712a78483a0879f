"""A cache that gives each sequence one block of memory."""

from typing import Any

import torch
from torch import Tensor

from fastattn.cache.base import Cache
from fastattn.core.arguments import build_problem
from fastattn.core.problem import Problem


class KVCache(Cache):
    """Keys and values of `batch` sequences, each with room for `capacity` tokens.

    An append never moves the past. A reorder copies the sequences that change place.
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
    ) -> None:
        super().__init__(batch, kv_heads, capacity, head_dim, value_dim, dtype, device)
        self._k, self._v = self._new_storage(batch, capacity + 1)

    def _write_at(self, start: int, k: Tensor, v: Tensor) -> bool:
        self._tokens(self._k, start, k.shape[2]).copy_(k)
        self._tokens(self._v, start, k.shape[2]).copy_(v)
        return True

    def _locate(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return torch.arange(self.batch, device=self.device)[:, None], positions

    def _width(self, longest: int) -> int:
        return longest

    def _problem(self, q: Tensor, width: int, options: dict[str, Any]) -> Problem:
        k, v = self._tokens(self._k, 0, width), self._tokens(self._v, 0, width)
        return build_problem(q, k, v, **options)

    def _tokens(self, storage: Tensor, start: int, count: int) -> Tensor:
        # Rows of sequences that were dropped stay allocated, for a later reorder to use.
        if storage.shape[0] != self.batch:
            storage = storage[: self.batch]
        return storage.narrow(2, start, count)

    def _rearrange(self, sources: list[int], lengths: list[int]) -> None:
        old = self._k, self._v
        grows = len(sources) > self._k.shape[0]
        new = self._new_storage(len(sources), self.capacity + 1) if grows else old
        moved = [b for b, source in enumerate(sources) if grows or source != b]
        if moved:
            used = max(lengths[b] for b in moved)
            targets, origins = self._on_device(moved), self._on_device([sources[b] for b in moved])
            for before, after in zip(old, new, strict=True):
                after[:, :, :used].index_copy_(
                    0, targets, before[:, :, :used].index_select(0, origins)
                )
        self._k, self._v = new
