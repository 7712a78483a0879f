"""A cache whose sequences draw pages from one pool."""

from collections import Counter
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fastattn.cache.base import Cache, held, updated, write_indices
from fastattn.cache.writing import CacheFullError
from fastattn.core import checks
from fastattn.core.problem import MAX_LENGTH, ceil_div

# As an index this is the spare page at the end of the pool. To the kernels it is a bad page.
_NO_PAGE = -1


class PagedKVCache(Cache):
    """Keys and values of `batch` sequences of up to `capacity` tokens, in pages read in place.

    Sequences share the full pages of a common past, so a reorder copies at most one page for
    each repeat. `page_size` is a power of two from 16. `pages` fixes the size of the pool; by
    default it has room for every sequence at its capacity. It has the methods of `KVCache`.
    """

    _table: Tensor
    _may_share = True  # whether a page may have several owners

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
        quantize: str | None = None,
    ) -> None:
        super().__init__(batch, kv_heads, capacity, head_dim, value_dim, dtype, device, quantize)
        self.page_size = checks.integer("page_size", page_size, 16, MAX_LENGTH)
        if not checks.is_page_size(page_size):
            raise ValueError(f"page_size must be a power of two from 16, not {page_size}")
        self._pool_is_fixed = pages is not None
        pages = batch * self._pages_for(capacity) if pages is None else pages
        self.pages = checks.integer("pages", pages, 0, MAX_LENGTH)
        self._keep(self._new_storage(self.pages + 1, self.page_size))
        self._owned: list[list[int]] = [[] for _ in range(batch)]
        self._free = list(reversed(range(self.pages)))
        self._table = self._table_of(self._owned)
        self._may_share = False

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def reserve(self, tokens: int) -> None:
        """Take the pages for `tokens` more tokens now, as a compiled or captured append cannot."""
        tokens = checks.integer("tokens", tokens, 0)
        self._make_room(self._lengths_after(tokens, None))

    def _make_room(self, lengths: list[int]) -> None:
        super()._make_room(lengths)
        wanted = self._surplus(lengths, -1)
        if wanted:
            self._check_free(sum([count for _, count in wanted]), len(self._free))
        for b, count in wanted:
            owned, taken = self._owned[b], self._free[: -count - 1 : -1]
            write_indices(self._table, (b, slice(len(owned), len(owned) + count)), taken)
            owned += taken
            del self._free[-count:]

    def _has_room(self, lengths: Tensor) -> Tensor:
        last_slots = (lengths - 1).clamp(0, self.capacity) // self.page_size
        has_page = self._table.gather(1, last_slots[:, None])[:, 0] != _NO_PAGE
        return super()._has_room(lengths) & (has_page | (lengths == 0))

    def _shorten(self, lengths: list[int]) -> None:
        if self._may_share:
            self._rearrange(list(range(len(lengths))), [held(length) for length in lengths])
            return
        for b, count in self._surplus(lengths, 1):
            owned = self._owned[b]
            write_indices(self._table, (b, slice(len(owned) - count, len(owned))), _NO_PAGE)
            self._free += owned[-count:]
            del owned[-count:]

    def _surplus(self, lengths: list[int], sign: int) -> list[tuple[int, int]]:
        """Each sequence with more pages than its length needs (with -1, fewer), and how many."""
        size = self.page_size
        return [
            (b, count)
            for b, owned in enumerate(self._owned)
            if (count := sign * (len(owned) + -held(lengths[b]) // size)) > 0
        ]

    def _write_at(self, start: int, new: tuple[Tensor, ...]) -> bool:
        slot, row = divmod(start, self.page_size)
        tokens = new[0].shape[2]
        if not 0 < tokens <= self.page_size - row:
            return False
        pages = self._table.select(1, slot)
        for pool, tensor in zip(self._storage(), new, strict=True):
            pool.narrow(2, row, tokens).index_copy_(0, pages, tensor)
        return True

    def _locate(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        pages = self._table.gather(1, positions // self.page_size)
        pages.masked_fill_(positions == self.capacity, _NO_PAGE)
        return pages, positions % self.page_size

    def _width(self, longest: int) -> int:
        return self._pages_for(longest) * self.page_size

    def _operands(self, width: int | None) -> tuple[Any, ...]:
        table = self._table if width is None else self._table[:, : width // self.page_size]
        return table, *self._storage()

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
        pools, pool_size = self._storage(), self.pages
        if not self._pool_is_fixed and len(sources) * self._pages_for(self.capacity) > pool_size:
            pool_size = len(sources) * self._pages_for(self.capacity)
            pools = self._grown(pool_size)
        released = set(chain.from_iterable(self._owned)).difference(users)
        gained = [*reversed(range(self.pages, pool_size)), *released]
        self._check_free(len(to_copy), len(self._free) + len(gained))
        # The list of free pages is as long as the pool, so only its end is touched.
        kept = max(len(self._free) - len(to_copy), 0)
        free = self._free[kept:] + gained
        origins = self._on_device([sequence[-1] for sequence in to_copy])
        for sequence in to_copy:
            sequence[-1] = free.pop()
        table = self._table_of(owned)

        # Every allocation, which may fail, comes before the first write.
        if to_copy:
            targets = self._on_device([sequence[-1] for sequence in to_copy])
            copies = [pool.index_select(0, origins) for pool in pools]
            for pool, copy in zip(pools, copies, strict=True):
                pool.index_copy_(0, targets, copy)
        self._keep(pools)
        self.pages, self._owned = pool_size, owned
        self._free[kept:] = free
        self._table = updated(self._table, table)
        self._may_share = max(users.values(), default=0) > 1

    def _grown(self, pages: int) -> tuple[Tensor, ...]:
        pools = self._new_storage(pages + 1, self.page_size)
        used = self._on_device(list(set(chain.from_iterable(self._owned))))
        for new, old in zip(pools, self._storage(), strict=True):
            new[used] = old[used]
        return pools

    def _table_of(self, owned: list[list[int]]) -> Tensor:
        slots = self.capacity // self.page_size + 1
        with torch.inference_mode(False):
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
