"""The buffer behind one layer's keys or values in `Cache`.

To its callers it is `torch.cat` and `index_select`: a tensor that it has returned never changes
while someone holds it. It falls back on those two wherever writing in place would not be the same.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn import _torch

_SPARE_TOKENS = 64  # a new buffer has room for these, and for an eighth of its tokens


class Lineage(NamedTuple):
    """Which row first wrote each token. Beams that agree in this hold the same keys there."""

    writers: Tensor | None = None  # (B,n), on the CPU, and never changed
    first: int = 0  # the column of `writers` for the first token held
    known: int = 0  # how many of the tokens held it covers; each row wrote the rest itself
    length: int = 0

    def reordered(self, rows: Tensor) -> tuple["Lineage", int]:
        """The lineage once row i is the old `rows[i]`, and how many leading tokens need no copy."""
        own = torch.arange(len(rows), dtype=torch.int32, device="cpu")
        before = own[:, None].expand(-1, self.length - self.known)
        if self.writers is not None:
            before = torch.cat([self.writers[:, self.first : self.first + self.known], before], 1)
        after = before[rows.cpu()]
        changed = (after != before).any(0).nonzero()
        unchanged = int(changed[0]) if len(changed) else self.length
        return Lineage(after, 0, self.length, self.length), unchanged


class Storage:
    """The caller keeps the view of the tokens that it holds, and hands it in with each call."""

    def __init__(self) -> None:
        self.buffer: Tensor | None = None  # (B,H,capacity,D)
        self.start = 0  # of the view that `append` last returned
        self.written = 0  # no view that was given out reaches past this token
        self.last: Tensor | None = None  # that view
        self.last_kind: tuple[Any, ...] = ()  # of the tokens that it appended
        self.room = 0  # for this many more such steps
        self.writers: Tensor | None = None  # as in `Lineage`
        self.known = range(0)  # the tokens of the buffer that the columns of `writers` stand for

    def append(self, held: Tensor, new: Tensor, in_place: bool) -> Tensor:
        """`torch.cat([held, new], -2)`. `in_place` is what `can_write` says of this step."""
        kind = new.shape, new.dtype, new.device, torch.is_inference_mode_enabled()
        # Decoding repeats the last step, which needs no checks until the buffer is full.
        if not (in_place and held is self.last and kind == self.last_kind and self.room > 0):
            self.last = None
            if not in_place or not _fit_together(held, new):
                self.buffer = None
                return torch.cat([held, new], dim=-2)
            self._make_room(held, new.shape[2])
            self.last_kind = kind
        assert self.buffer is not None
        count = kind[0][2]
        self.buffer.narrow(2, self.written, count).copy_(new)
        self.written += count
        self.room -= 1
        self.last = self.buffer.narrow(2, self.start, self.written - self.start)
        return self.last

    def _make_room(self, held: Tensor, count: int) -> None:
        """Afterwards `held` is the tokens from `start` to `written`, and `count` more fit."""
        length, start = held.shape[2], self._start_of(held)
        if start is None or not self._is_free(start + length, count):
            self._move(held, start, length + count + (length + count) // 8 + _SPARE_TOKENS)
            start = 0
        assert self.buffer is not None
        self.start, self.written = start, start + length
        self.room = (self.buffer.shape[2] - self.written) // max(count, 1)
        self.known = range(self.known.start, min(self.known.stop, self.written))  # after a crop

    def renew(self, held: Tensor) -> Tensor:
        """A new view in place of `held`, which then lives on only if someone else holds it."""
        view = held[:]
        self.last = view if held is self.last else None
        return view

    def reorder(
        self, held: Tensor, rows: Tensor, follow: Callable[[Lineage], tuple[Lineage, int]]
    ) -> Tensor:
        """`held.index_select(0, rows)`, which copies only the tokens since the beams parted.

        `held` must come from `renew`.
        """
        rows = rows.to(held.device)
        if not can_write(held) or held.dim() != 4 or len(rows) != len(held) or not held.numel():
            self.buffer = self.last = None
            return held.index_select(0, rows)
        start, length = self._start_of(held), held.shape[2]
        lineage, unchanged = follow(self._lineage(start, length))
        if start is None or (unchanged < length and self._is_shared()):
            held = held.index_select(0, rows)
            self.buffer, self.last, self.written, start = held.detach(), None, length, 0
        elif unchanged < length:
            tail = held[:, :, unchanged:]
            tail.copy_(tail.index_select(0, rows))
        self.writers, self.known = lineage.writers, range(start, start + length)
        return held

    def _lineage(self, start: int | None, length: int) -> Lineage:
        if start is None or start not in self.known:
            return Lineage(length=length)
        known = min(length, self.known.stop - start)
        return Lineage(self.writers, start - self.known.start, known, length)

    def _start_of(self, held: Tensor) -> int | None:
        """Where `held` starts, if it is a run of tokens in a buffer that we may write to."""
        buffer = self.buffer
        if buffer is None or held.stride() != buffer.stride() or held.dtype != buffer.dtype:
            return None
        (batch, heads, length, dim), size = held.shape, buffer.shape
        start, rest = divmod(held.data_ptr() - buffer.data_ptr(), dim * held.element_size())
        if rest or not 0 <= start <= size[2] - length or size != (batch, heads, size[2], dim):
            return None
        return None if buffer.is_inference() and not torch.is_inference_mode_enabled() else start

    def _is_free(self, end: int, count: int) -> bool:
        assert self.buffer is not None
        return end + count <= self.buffer.shape[2] and (
            end == self.written or not self._is_shared()
        )

    def _is_shared(self) -> bool:
        """Whether any tensor uses the buffer's memory, other than it and the caller's view."""
        assert self.buffer is not None
        memory = self.buffer.untyped_storage()  # which is the third user
        return _torch.storage_use_count(_torch.storage_address(memory)) > 3

    def _move(self, held: Tensor, start: int | None, capacity: int) -> None:
        batch, heads, length, dim = held.shape
        buffer = held.new_empty(batch, heads, capacity, dim)
        buffer[:, :, :length] = held
        buffer[:, :, length:] = 0  # torch.save writes a view's whole buffer
        known = range(0) if start is None else self.known
        self.known = range(known.start - (start or 0), known.stop - (start or 0))
        self.buffer, self.written = buffer, length


def can_write(tensor: Tensor) -> bool:
    """Autograd and tracers need the old tokens to stay as they are."""
    if torch.is_grad_enabled() or _torch.is_jit_tracing() or _torch.are_transforms_active():
        return False
    return type(tensor) is Tensor and not tensor.is_meta


def _fit_together(held: Tensor, new: Tensor) -> bool:
    old, added = held.shape, new.shape
    if len(old) != 4 or len(added) != 4 or old != (added[0], added[1], old[2], added[3]):
        return False
    return held.dtype == new.dtype and held.device == new.device and 0 not in old
