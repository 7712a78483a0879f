"""A cache whose sequences draw pages from one pool."""

from collections import Counter
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fastattn.cache.base import Cache, CacheFullError, updated
from fastattn.core import checks
from fastattn.core.arguments import build_problem
from fastattn.core.problem import MAX_LENGTH, Problem, ceil_div

# As an index this is the spare page at the end of the pool. To the kernels it is a bad page.
_NO_PAGE = -1


class PagedKVCache(Cache):
    """Keys and values of `batch` sequences of up to `capacity` tokens, in pages read in place.

    Sequences share the full pages of a common past, so a reorder copies at most one page for
    each repeat. A page that can still be written to has one owner. `pages` fixes the size of the
    pool; by default it has room for every sequence at its capacity.
    """

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        capacity: int,
        head_dim: int,
        value_dim: int | None = None,
        *,
        page_size: int = 64,
        pages: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(batch, kv_heads, capacity, head_dim, value_dim, dtype, device)
        self.page_size = checks.integer("page_size", page_size, 16, MAX_LENGTH)
        if page_size & (page_size - 1):
            raise ValueError(f"page_size must be a power of two from 16, not {page_size}")
        self._pool_is_fixed = pages is not None
        pages = batch * self._pages_for(capacity) if pages is None else pages
        self.pages = checks.integer("pages", pages, 0, MAX_LENGTH)
        self._k, self._v = self._new_storage(self.pages + 1, self.page_size)
        self._owned: list[list[int]] = [[] for _ in range(batch)]
        self._free = list(reversed(range(self.pages)))
        self._table = self._table_of(self._owned)

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def reserve(self, tokens: int) -> None:
        """Take the pages for `tokens` more tokens now, since a recorded append cannot."""
        tokens = checks.integer("tokens", tokens, 0)
        self._make_room([length + tokens for length in self._host_lengths()])

    def _make_room(self, lengths: list[int]) -> None:
        super()._make_room(lengths)
        size = self.page_size
        missing = [
            (b, slot)
            for b, (length, owned) in enumerate(zip(lengths, self._owned, strict=True))
            if length > len(owned) * size
            for slot in range(len(owned), self._pages_for(length))
        ]
        if not missing:
            return
        self._check_free(len(missing), len(self._free))
        taken = [self._free.pop() for _ in missing]
        for (b, _), page in zip(missing, taken, strict=True):
            self._owned[b].append(page)
        rows, slots = (self._on_device(list(column)) for column in zip(*missing, strict=True))
        self._table[rows, slots] = self._on_device(taken)

    def _write_at(self, start: int, k: Tensor, v: Tensor) -> bool:
        slot, row = divmod(start, self.page_size)
        tokens = k.shape[2]
        if not 0 < tokens <= self.page_size - row:
            return False
        pages = self._table.select(1, slot)
        self._k.narrow(2, row, tokens).index_copy_(0, pages, k)
        self._v.narrow(2, row, tokens).index_copy_(0, pages, v)
        return True

    def _locate(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        pages = self._table.gather(1, positions // self.page_size)
        pages.masked_fill_(positions == self.capacity, _NO_PAGE)
        return pages, positions % self.page_size

    def _width(self, longest: int) -> int:
        return self._pages_for(longest) * self.page_size

    def _problem(self, q: Tensor, width: int, options: dict[str, Any]) -> Problem:
        if isinstance(q, Tensor) and q.dim() == 4 and q.shape[0] != self.batch:
            raise ValueError(f"q {tuple(q.shape)} must have the cache's batch of {self.batch}")
        if self._host_may_lag:
            # The last page may reach past the capacity, where nothing was written.
            lengths = self._device_lengths
            options["kv_lengths"] = lengths.masked_fill(lengths > self.capacity, width + 1)
        table = self._table.narrow(1, 0, width // self.page_size)
        return build_problem(q, self._k, self._v, None, table, **options)

    def _rearrange(self, sources: list[int], lengths: list[int]) -> None:
        owned = [
            self._owned[source][: self._pages_for(length)]
            for source, length in zip(sources, lengths, strict=True)
        ]
        users = Counter(chain.from_iterable(owned))
        to_copy = []
        for pages, length in zip(owned, lengths, strict=True):
            if length % self.page_size and pages and users[pages[-1]] > 1:
                users[pages[-1]] -= 1
                to_copy.append(pages)
        if not self._pool_is_fixed:
            self._grow(len(sources) * self._pages_for(self.capacity))
        released = set(chain.from_iterable(self._owned)).difference(users)
        self._check_free(len(to_copy), len(self._free) + len(released))

        self._free.extend(released)
        if to_copy:
            origins = self._on_device([pages[-1] for pages in to_copy])
            for pages in to_copy:
                pages[-1] = self._free.pop()
            targets = self._on_device([pages[-1] for pages in to_copy])
            for pool in (self._k, self._v):
                pool.index_copy_(0, targets, pool.index_select(0, origins))
        self._owned = owned
        self._table = updated(self._table, self._table_of(owned))

    def _grow(self, pages: int) -> None:
        if pages <= self.pages:
            return
        k, v = self._new_storage(pages + 1, self.page_size)
        used = self._on_device(list(set(chain.from_iterable(self._owned))))
        k[used], v[used] = self._k[used], self._v[used]
        self._free[:0] = reversed(range(self.pages, pages))
        self._k, self._v, self.pages = k, v, pages

    def _table_of(self, owned: list[list[int]]) -> Tensor:
        slots = self.capacity // self.page_size + 1
        table = torch.full((len(owned), slots), _NO_PAGE, device=self.device)
        used = max(map(len, owned), default=0)
        entries = [page for pages in owned for page in pages + [_NO_PAGE] * (used - len(pages))]
        table[:, :used] = self._on_device(entries).view(len(owned), used)
        return table

    def _pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_size)

    def _check_free(self, needed: int, free: int) -> None:
        if needed > free:
            raise CacheFullError(
                f"the cache is full: {needed} more pages are needed, "
                f"but {free} of {self.pages} are free"
            )
