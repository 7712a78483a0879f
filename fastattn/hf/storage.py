"""The buffers in which one layer of `Cache` grows."""

import functools
from typing import Any

import torch
from torch import Tensor

from fastattn import _torch
from fastattn.core import eager


class Kinship:
    """How many leading tokens each pair of rows has in common, because a reorder copied them."""

    def __init__(self, common: Tensor | None = None) -> None:
        self._common = common  # (B,B) on the CPU. None where nothing is known

    # A model's layers all ask the same in turn, so they share each answer.
    @functools.lru_cache(maxsize=4)  # noqa: B019
    def reordered(self, rows: tuple[int, ...], length: int) -> tuple["Kinship", int]:
        """The kinship once row i is the old `rows[i]`, and how many leading tokens need no copy."""
        index = torch.tensor(rows, device="cpu")
        common = self._common
        if common is None:
            common = index.new_zeros(len(rows), len(rows), dtype=torch.int32)
        common = common.clamp(max=length).fill_diagonal_(length)[index]
        return Kinship(common[:, index]), int(common.diagonal().min())

    @functools.lru_cache(maxsize=4)  # noqa: B019
    def cropped(self, length: int) -> "Kinship":
        return self if self._common is None else Kinship(self._common.clamp(max=length))


_UNRELATED = Kinship()


class Buffers:
    """Keys and values (B,H,capacity,D), of which rows `start` to `end` are in use.

    Appends write to `keys` and `values`. The views for attention come from aliases that count
    their versions apart, so an append does not invalidate a view that autograd has saved, and an
    edit through a view shows.
    """

    def __init__(self, keys: Tensor, values: Tensor, capacity: int) -> None:
        """Copies `keys` and `values` in."""
        self.start, self.end, self.capacity = 0, keys.shape[2], capacity
        self.keys, self.values = _with_room(keys, capacity), _with_room(values, capacity)
        with torch.inference_mode(False):
            self._viewed = self.keys.data, self.values.data
        (batch, heads, _, dim), (_, value_heads, _, value_dim) = keys.shape, values.shape
        strides, value_strides = self.keys.stride(), self.values.stride()
        self._layout = batch, heads, dim, strides, value_heads, value_dim, value_strides
        self.last_kind: tuple[Any, ...] = ()  # of the tokens that were last appended
        self._kinship, self._versions = _UNRELATED, (0, 0)
        self._dropped = 0  # tokens before row 0, which the kinship still counts

    def views(self, start: int | None = None) -> tuple[Tensor, Tensor]:
        """The tokens in use, or those from row `start` on."""
        start = self.start if start is None else start
        (keys, values), length = self._viewed, self.end - start
        batch, heads, dim, strides, value_heads, value_dim, value_strides = self._layout
        return (  # as `narrow`, in half its time
            keys.as_strided((batch, heads, length, dim), strides, start * dim),
            values.as_strided(
                (batch, value_heads, length, value_dim), value_strides, start * value_dim
            ),
        )

    def released(self) -> tuple[Tensor, Tensor]:
        """The tokens in use as ordinary tensors. The buffers must not be used again."""
        if self.end - self.start == self.keys.shape[2]:
            return self._viewed
        with torch.inference_mode(False):
            keys, values = [x.clone(memory_format=torch.contiguous_format) for x in self.views()]
        return keys, values

    def moved(self, capacity: int) -> "Buffers":
        new = Buffers(*self.views(), capacity)
        new._kinship, new._dropped = self._known_kinship(), self._dropped + self.start
        return new

    def crop(self, start: int, end: int) -> None:
        if end < self.end and self._is_viewed():
            self.capacity = end  # so the next append moves, and overwrites nothing
        self._kinship = self._kinship.cropped(self._dropped + end)
        self.start, self.end = start, end

    def reordered(self, rows: Tensor) -> "Buffers":
        """Row i becomes the old `rows[i]`. It copies only the tokens since the beams parted."""
        new = self.moved(self.keys.shape[2]) if self._is_viewed() else self
        length = new._dropped + new.end
        kinship, same = new._known_kinship().reordered(tuple(rows.tolist()), length)
        first = max(same - new._dropped, new.start)
        if first < new.end:
            tails = [x.narrow(2, first, new.end - first) for x in (new.keys, new.values)]
            copies = [tail.index_select(0, rows.to(tail.device)) for tail in tails]
            for tail, copy in zip(tails, copies, strict=True):
                tail.copy_(copy)
        new._kinship = kinship
        return new

    def _known_kinship(self) -> Kinship:
        versions = _torch.tensor_version(self._viewed[0]), _torch.tensor_version(self._viewed[1])
        if versions != self._versions:
            self._kinship, self._versions = _UNRELATED, versions
        return self._kinship

    def _is_viewed(self) -> bool:
        """Whether someone still holds a view that attention was given."""
        storages = self.keys.untyped_storage(), self.values.untyped_storage()
        # A storage is held by a buffer, its alias and the object above.
        return any(_torch.storage_use_count(_torch.storage_address(x)) > 3 for x in storages)


class Storage:
    """Caches that release 0.2.0 pickled refer to this class."""


def can_write() -> bool:
    """Whether buffers may be written in place, which autograd and tracers do not allow."""
    return not (torch.is_grad_enabled() or eager.is_traced() or _torch.is_dual_level_open())


def can_follow(held: Tensor, new: Tensor) -> bool:
    """Whether one buffer can hold both, and give what `torch.cat` gives."""
    if type(held) is not Tensor or type(new) is not Tensor or held.dim() != 4 or new.dim() != 4:
        return False
    (batch, heads, _, dim), added = held.shape, new.shape
    if added != (batch, heads, added[2], dim) or not batch * heads * dim or new.is_meta:
        return False
    return held.dtype == new.dtype and held.device == new.device


def _with_room(held: Tensor, capacity: int) -> Tensor:
    batch, heads, length, dim = held.shape
    with torch.inference_mode(False):  # or it could not be written to outside that mode
        buffer = held.new_empty(batch, heads, capacity, dim)
    buffer[:, :, :length] = held
    return buffer
