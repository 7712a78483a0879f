"""The layers of `Cache`, which append in place.

A layer's tokens are either in its buffers, which only attention sees, or in two ordinary tensors.
Reading or assigning `keys` or `values` makes them ordinary, and the next append takes them in
again. So whatever is done to those tensors, it is done as to a `DynamicLayer`'s.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from fastattn.hf.storage import Buffers, can_follow, can_write
from fastattn.layers.heads import Destination
from fastattn.layers.planned import stand_in

_SPARE_TOKENS = 64  # new buffers have room for these, and for an eighth of their tokens

Reserved = tuple[Tensor, Tensor, int, Tensor, Tensor]
Claim = tuple[Destination, int]  # where new tokens go, and the first row that they attend to


def _observed(name: str) -> Any:
    """The property for `keys` or for `values`."""

    def read(layer: "GrowingLayer") -> Tensor | None:
        layer._leave_buffers()
        layer.expects_reads = True
        return getattr(layer, name)

    def assign(layer: "GrowingLayer", states: Tensor | None) -> None:
        layer._leave_buffers()
        setattr(layer, name, states)

    return property(read, assign)


class GrowingLayer(DynamicLayer):
    """A `DynamicLayer` that copies no old token for a new one."""

    keys = _observed("_keys")
    values = _observed("_values")
    _keys: Any = None
    _values: Any = None
    _buffers: Buffers | None = None
    cumulative_length: int  # of a sliding layer
    # A layer that is read at every step gets no spare room, so a read copies nothing.
    expects_reads = False

    def __getstate__(self) -> dict[str, Any]:
        self._leave_buffers()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores this class's state, a `DynamicLayer`'s, or that of release 0.2.0's layers."""
        state = dict(state)
        if "keys" in state:
            state["_keys"], state["_values"] = state.pop("keys"), state.pop("values")
        self.__dict__ = state

    def reserve(self, key_states: Tensor, value_states: Tensor) -> Reserved | None:
        """Does what `update` does, but leaves it to the caller to write the new tokens.

        Returns:
            The key and value buffers, the row in them for the first new token, and the keys and
            values that attention reads. None, with nothing changed, if it cannot work in place.
        """
        if not can_write():
            return None
        k, v = key_states, value_states
        kind = k.shape, v.shape, k.dtype, v.dtype, k.device, v.device, type(k), type(v)
        if (claimed := self._claim(kind, k, v)) is None:
            return None
        buffers, row, first = claimed
        return buffers.keys, buffers.values, row, *buffers.views(first)

    def claim(self, shape: tuple[int, ...], dtype: torch.dtype) -> Claim | None:
        """Takes rows for new CPU tokens, which the caller must write. `can_write` must hold."""
        if (claimed := self._claim((shape, dtype))) is None:
            return None
        buffers, row, first = claimed
        return Destination(buffers.keys, buffers.values, row), first

    def give_back(self, row: int, first: int) -> None:
        """Undoes the last `claim`, which gave these rows."""
        buffers: Any = self._buffers
        if self.is_sliding:
            self.cumulative_length -= buffers.end - row
        buffers.start, buffers.end = min(buffers.start, first), row

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        reserved = self.reserve(key_states, value_states)
        if reserved is None:
            return self._concatenate(key_states, value_states)
        key_buffer, value_buffer, row, keys, values = reserved
        count = key_states.shape[2]
        key_buffer.narrow(2, row, count).copy_(key_states)
        value_buffer.narrow(2, row, count).copy_(value_states)
        return keys, values

    def peek(self) -> tuple[Tensor, Tensor]:
        """`keys` and `values` for attention, which must neither change nor keep them."""
        return (self._keys, self._values) if self._buffers is None else self._buffers.views()

    def get_seq_length(self) -> int:
        if self._buffers is not None:
            return self._buffers.end - self._buffers.start
        return self._keys.shape[-2] if self.is_initialized and self._keys.numel() else 0

    def reorder_cache(self, beam_idx: Any) -> None:
        buffers = self._buffers
        if buffers is not None and can_write() and beam_idx.shape == buffers.keys.shape[:1]:
            self._buffers = buffers.reordered(beam_idx)
        else:
            super().reorder_cache(beam_idx)

    def crop(self, *args: Any, **kwargs: Any) -> None:
        buffers = self._buffers
        if buffers is None or torch.compiler.is_compiling():
            super().crop(*args, **kwargs)
            return
        # transformers' own rule slices the views, and shows which rows remain.
        (self._keys, self._values), self._buffers = buffers.views(), None
        try:
            super().crop(*args, **kwargs)
            start, length = self._keys.storage_offset() // self._keys.shape[3], self._keys.shape[2]
        finally:
            self._hold(buffers)
        buffers.crop(start, start + length)

    def reset(self) -> None:
        super().reset()
        self.expects_reads = False

    def _claim(self, kind: tuple[Any, ...], *tokens: Tensor) -> tuple[Buffers, int, int] | None:
        """Takes rows, and gives the buffers, the first new row and the first row to attend to."""
        buffers, shape = self._buffers, kind[0]
        # Decoding repeats the last step, which needs no checks until the buffers are full.
        if (
            buffers is None
            or kind != buffers.last_kind
            or buffers.end + shape[2] > buffers.capacity
        ):
            if (buffers := self._make_room(*tokens or (stand_in(*kind),) * 2)) is None:
                return None
            buffers.last_kind = kind
        row = buffers.end
        buffers.end = row + shape[2]
        return buffers, row, self._slide(buffers, row) if self.is_sliding else buffers.start

    def _concatenate(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Runs transformers' own update, and takes the keys back if it refuses the values."""
        keys, seen = self.keys, self.get_seq_length()
        try:
            return super().update(k, v)
        except RuntimeError:
            if keys is not None:
                self._keys = keys
            if self.is_sliding:
                self.cumulative_length = seen
            raise

    def _make_room(self, k: Tensor, v: Tensor) -> Buffers | None:
        """Grows the buffers to hold these tokens. None if they do not match the old ones."""
        if not _are_paired(k, v):
            return None
        keys, values = self.peek()
        if not self.is_initialized or keys.shape == values.shape == (0,):
            keys, values = k[:, :, :0], v[:, :, :0]
        if not (can_follow(keys, k) and can_follow(values, v) and _are_paired(keys, values)):
            return None
        buffers, count = self._buffers, k.shape[2]
        if buffers is None or buffers.end + count > buffers.capacity:
            capacity = used = keys.shape[2] + count
            # A prompt that is longer than the window is let go at the next step.
            if not self.expects_reads and count <= getattr(self, "sliding_window", count):
                capacity += used // 8 + _SPARE_TOKENS
            buffers = buffers.moved(capacity) if buffers else Buffers(keys, values, capacity)
            for buffer in (buffers.keys, buffers.values):
                buffer[:, :, used:] = 0  # torch.save writes a view's whole buffer
            if not self.is_initialized:
                self.lazy_initialization(k, v)
            self._hold(buffers)
        return buffers

    def _slide(self, buffers: Buffers, row: int) -> int:
        """Moves a window past the tokens from `row` on. Gives the first row that they see."""
        past = self.sliding_window - 1  # type: ignore[attr-defined]
        self.cumulative_length += buffers.end - row
        if getattr(self, "record_past", False):  # assisted decoding will crop
            return max(buffers.start, row - past)
        first, buffers.start = buffers.start, max(buffers.start, buffers.end - past)
        return first

    def _hold(self, buffers: Buffers) -> None:
        self._buffers, self._keys, self._values, self.expects_reads = buffers, None, None, False

    def _leave_buffers(self) -> None:
        if self._buffers is not None:
            (self._keys, self._values), self._buffers = self._buffers.released(), None


def _are_paired(k: Tensor, v: Tensor) -> bool:
    return k.dim() == v.dim() == 4 and k.shape[::2] == v.shape[::2]


class GrowingSlidingLayer(GrowingLayer, DynamicSlidingWindowLayer):
    """A growing layer whose window slides along the buffers, and is copied at their end."""

    get_seq_length = DynamicSlidingWindowLayer.get_seq_length


_GROWING: Any = {DynamicLayer: GrowingLayer, DynamicSlidingWindowLayer: GrowingSlidingLayer}


def as_growing(layer: Any) -> Any:
    """Converts a stock layer in place. A subclass is left alone, since it has its own `update`."""
    if type(layer) in _GROWING:
        layer.__class__ = _GROWING[type(layer)]
        layer.__setstate__(vars(layer))
    return layer


def as_stock(layer: Any) -> Any:
    """Converts a growing layer to transformers' own, with the same tensors."""
    for theirs, ours in _GROWING.items():
        if type(layer) is ours:
            twin, state = object.__new__(theirs), layer.__getstate__()
            own = {name: x for name, x in state.items() if name not in vars(GrowingLayer)}
            vars(twin).update(own, keys=layer.keys, values=layer.values)
            return twin
    return layer
