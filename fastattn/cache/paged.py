"""A cache whose sequences draw pages from one pool."""

from collections import Counter
from itertools import chain

import torch
from torch import Tensor

from fastattn.cache import windows
from fastattn.cache.base import BaseCache
from fastattn.cache.store import updated, valid_length, write_indices
from fastattn.cache.writing import CacheFullError
from fastattn.core import checks
from fastattn.core.problem import MAX_LENGTH, ceil_div

_NO_PAGE = -1
_ANY_NUMBER = 2**62


class PagedKVCache(BaseCache):
    """Keys and values of `batch` sequences of up to `capacity` tokens, in pages read in place.

    Sequences share the full pages of a common past, so a reorder copies at most one page for
    each repeat. `page_size` is a power of two from 16. `pages` fixes the size of the pool; by
    default it has room for every sequence at its capacity. It has the other
    arguments and the methods of `KVCache`.
    """

    _table: Tensor
    _may_share = True  # whether a page may have several owners
    _may_hold_surplus = False  # whether `truncate` has left sequences pages that they do not need
    # These are for a window, under which a recorded append reuses its sequence's oldest page.
    _reserved = _ALWAYS_RESERVED = 0  # the tokens that such appends must find room for
    _recyclable: Tensor  # (B,) how many pages each may reuse before it meets a shared one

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
        window: int | None = None,
        latent: bool = False,
    ) -> None:
        sizes = batch, kv_heads, capacity, head_dim, value_dim
        super().__init__(*sizes, dtype, device, quantize, window, latent)
        self.page_size = checks.integer("page_size", page_size, 16, MAX_LENGTH)
        if not checks.is_page_size(page_size):
            raise ValueError(f"page_size must be a power of two from 16, not {page_size}")
        if window is not None:
            self._limit += self._kept + page_size - 1
        self._pool_is_fixed = pages is not None
        pages = batch * self._pages_for(self._limit) if pages is None else pages
        self.pages = checks.integer("pages", pages, 0, MAX_LENGTH)
        self._keep(self._new_storage(self.pages, self.page_size))
        self._owned: list[list[int]] = [[] for _ in range(batch)]
        self._free = list(reversed(range(self.pages)))
        self._table = self._table_of(self._owned)
        self._may_share = False
        if window is not None:
            self._recyclable = self._on_device(self._lengths)
            self._rearrange(list(range(batch)), self._lengths)

    @property
    def free_pages(self) -> int:
        self._release_surplus()
        return len(self._free)

    def reserve(self, tokens: int) -> None:
        """Take the pages for `tokens` more tokens now, as a compiled or captured append cannot."""
        tokens = checks.integer("tokens", tokens, 0)
        if self.window is None:
            self._release_surplus()
            self._make_room(self._lengths_after(tokens, None))
        else:
            self._slide(self._lengths_after(0, None), max(tokens, self._reserved))

    @property
    def _kept(self) -> int:
        """How many of the tokens before an append a window must not forget."""
        return (self.window or 0) + windows.SPARE_TOKENS

    def _make_room(self, lengths: list[int]) -> list[int]:
        if self.window is not None:
            is_short = self._surplus(lengths, -1) or max(lengths, default=0) > self._limit
            return self._slide(lengths, self._reserved) if is_short else lengths
        super()._make_room(lengths)
        wanted = self._surplus(lengths, -1)
        if wanted:
            self._check_free(sum([count for _, count in wanted]), len(self._free))
        for b, count in wanted:
            owned, taken = self._owned[b], self._free[: -count - 1 : -1]
            write_indices(self._table, (b, slice(len(owned), len(owned) + count)), taken)
            owned += taken
            del self._free[-count:]
        return lengths

    def _slide(self, ends: list[int], reserved: int) -> list[int]:
        """Forget the pages behind the window, and take those for `ends`. Gives the ends anew."""
        size, old = self.page_size, self._host_lengths()
        shifts = [max(length - self._kept, 0) // size * size for length in old]
        owned = [
            pages[shift // size : self._pages_for(length)]
            for pages, shift, length in zip(self._pages_in_order(), shifts, old, strict=True)
        ]
        lengths, ends = (
            [n - shift for n, shift in zip(x, shifts, strict=True)] for x in (old, ends)
        )
        moved = self._on_device(shifts)
        self._install(owned, lengths, ends, reserved)
        self._device_lengths.sub_(moved)
        self._forgotten.add_(moved)
        self._lengths = lengths
        return ends

    def _slide_on_device(self) -> None:
        table, size = self._table, self.page_size
        pages = ((self._device_lengths - self._kept) // size).clamp(min=0).minimum(self._recyclable)
        owned = (table != _NO_PAGE).sum(1, keepdim=True).clamp(min=1)
        slots = torch.arange(table.shape[1], device=self.device)
        sources = torch.where(slots < owned, (slots + pages[:, None]) % owned, slots)
        table.copy_(table.gather(1, sources))
        self._recyclable.sub_(pages)
        self._device_lengths.sub_(pages * size)
        self._forgotten.add_(pages * size)

    def _pages_in_order(self) -> list[list[int]]:
        """Each sequence's pages in order. Recorded appends may have rotated those of `_owned`."""
        if self.window is None or not self._host_may_lag:
            return self._owned
        rows = self._table[:, : max(map(len, self._owned), default=0)].tolist()
        return [row[: len(pages)] for row, pages in zip(rows, self._owned, strict=True)]

    def _shorten(self, lengths: list[int]) -> None:
        if self._may_share or self.window is not None:
            self._rearrange(list(range(len(lengths))), [valid_length(length) for length in lengths])
        elif self._pool_is_fixed:
            self._release(lengths)
        else:  # nobody else can need the pages, and the next append often takes them again
            self._may_hold_surplus = True

    def _release_surplus(self) -> None:
        if self._may_hold_surplus:
            self._release(self._host_lengths())
            self._may_hold_surplus = False

    def _release(self, lengths: list[int]) -> None:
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
            if (count := sign * (len(owned) + -valid_length(lengths[b]) // size)) > 0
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

    def _width(self, longest: int) -> int:
        return self._pages_for(longest) * self.page_size

    def _covered(self, width: int | None) -> tuple[Tensor | None, tuple[Tensor, ...]]:
        table = self._table if width is None else self._table[:, : width // self.page_size]
        return table, self._storage()

    def _rearrange(self, sources: list[int], lengths: list[int]) -> None:
        pages = self._pages_in_order()
        owned = [
            pages[source][: self._pages_for(length)]
            for source, length in zip(sources, lengths, strict=True)
        ]
        self._install(owned, lengths, lengths, self._ALWAYS_RESERVED)

    def _install(
        self, owned: list[list[int]], lengths: list[int], ends: list[int], reserved: int
    ) -> None:
        """Give the sequences these pages, or raise and do nothing.

        Args:
            owned: the pages that hold each sequence's tokens. A shared one is copied if the
                sequence will write to it.
            lengths: how many tokens those hold.
            ends: the lengths to add pages for.
            reserved: under a window, how many more tokens recorded appends must find room for.
        """
        users = Counter(chain.from_iterable(owned))
        to_copy, to_add = [], []
        for pages, length, end in zip(owned, lengths, ends, strict=True):
            recycled = max(end + reserved - self._kept, 0) // self.page_size if reserved else 0
            last = [len(pages) - 1] if length % self.page_size else []
            for slot in {*range(min(recycled, len(pages))), *last}:
                if users[pages[slot]] > 1:
                    users[pages[slot]] -= 1
                    to_copy.append((pages, slot))
            ring = self._limit - self.capacity + min(reserved, self.capacity)
            most = max(end, min(end + reserved, ring))
            to_add += [pages] * (self._pages_for(most) - len(pages))
        pools, pool_size = self._storage(), self.pages
        if not self._pool_is_fixed and len(owned) * self._pages_for(self._limit) > pool_size:
            pool_size = len(owned) * self._pages_for(self._limit)
            pools = self._grown(pool_size)
        released = set(chain.from_iterable(self._owned)).difference(users)
        gained = [*reversed(range(self.pages, pool_size)), *released]
        needed = len(to_copy) + len(to_add)
        self._check_free(needed, len(self._free) + len(gained))
        # The list of free pages is as long as the pool, so only its end is touched.
        kept = max(len(self._free) - needed, 0)
        free = self._free[kept:] + gained
        origins = self._on_device([pages[slot] for pages, slot in to_copy])
        for pages, slot in to_copy:
            pages[slot] = free.pop()
        for pages in to_add:
            pages.append(free.pop())
        table = self._table_of(owned)

        # Every allocation, which may fail, comes before the first write.
        if to_copy:
            targets = self._on_device([pages[slot] for pages, slot in to_copy])
            copies = [pool.index_select(0, origins) for pool in pools]
            for pool, copy in zip(pools, copies, strict=True):
                pool.index_copy_(0, targets, copy)
        self._keep(pools)
        self.pages, self._owned, self._reserved = pool_size, owned, reserved
        self._free[kept:] = free
        self._table = updated(self._table, table)
        self._may_share, self._may_hold_surplus = max(users.values(), default=0) > 1, False
        if self.window is not None:
            private = [
                next((slot for slot, page in enumerate(pages) if users[page] > 1), _ANY_NUMBER)
                for pages in owned
            ]
            self._recyclable = updated(self._recyclable, self._on_device(private))

    def _grown(self, pages: int) -> tuple[Tensor, ...]:
        pools = self._new_storage(pages, self.page_size)
        used = self._on_device(list(set(chain.from_iterable(self._owned))))
        for new, old in zip(pools, self._storage(), strict=True):
            new[used] = old[used]
        return pools

    def _table_of(self, owned: list[list[int]]) -> Tensor:
        slots = self._limit // self.page_size + 1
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


class RingCache(PagedKVCache):
    """What `KVCache` makes for a window: each sequence has a whole ring of its own pages."""

    _ALWAYS_RESERVED = MAX_LENGTH
