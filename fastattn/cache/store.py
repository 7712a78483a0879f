"""What both caches are built on: the lengths, the storage and the writes to it.

On a GPU the lengths exist twice. The host's list lets a call be checked, and refused, before
anything is written. A compiled function or a CUDA graph can use only the device's tensor, so once
either has seen a cache, its list is read back before each use. Such a recorded append cannot raise:
a sequence that it cannot serve is marked by a length of -1 - n, where n tokens are still good, and
the kernels give NaN for a negative length.

These lengths count the tokens that are held. Under a window, `_forgotten` more came before them.
"""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from fastattn.cache import fitting, writing
from fastattn.cache.writing import CacheFullError
from fastattn.core import checks, indices
from fastattn.core.mods.block_masks import is_block_mask
from fastattn.core.problem import MAX_HEAD_DIM, MAX_LENGTH


class Store(ABC):
    _k: Tensor
    _v: Any  # None in a latent cache
    _scales: tuple[Tensor, ...] = ()  # those of k and v, if they are int8
    _table: Tensor | None = None
    _forgotten: Tensor  # (B,), under a window
    quantize: str | None = None
    window: int | None = None
    latent = False

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        capacity: int,
        head_dim: int,
        value_dim: int | None,
        dtype: torch.dtype | None,
        device: torch.device | str | None,
        quantize: str | None,
        window: int | None,
        latent: bool,
    ) -> None:
        self.quantize = checks.choice("quantize", quantize, ("int8",))
        self.kv_heads = checks.integer("kv_heads", kv_heads, 1, MAX_LENGTH)
        self.capacity = checks.integer("capacity", capacity, 0, MAX_LENGTH)
        self._limit = self.capacity  # of the tokens that a sequence holds
        self.head_dim = checks.integer("head_dim", head_dim, 1, MAX_HEAD_DIM)
        value_dim = head_dim if value_dim is None else value_dim
        self.value_dim = checks.integer("value_dim", value_dim, 1, MAX_HEAD_DIM)
        self.latent = checks.flag("latent", latent)
        if latent and value_dim > head_dim:
            raise ValueError(f"a latent cache's value_dim {value_dim} exceeds head_dim {head_dim}")
        self.dtype = dtype or torch.get_default_dtype()
        if self.dtype not in checks.FLOAT_DTYPES:
            raise TypeError(f"dtype must be one of {checks.FLOAT_DTYPES}, not {dtype}")
        self._lengths = [0] * checks.integer("batch", batch, 0, MAX_LENGTH)
        self.device = torch.empty(0, device=device).device
        self._device_lengths = self._on_device(self._lengths)
        if window is not None:
            self.window = checks.integer("window", window, 0, MAX_LENGTH)
            self._forgotten = self._on_device(self._lengths)
        self._is_on_cpu = self._host_may_lag = self.device.type == "cpu"
        self._last_padded_append: tuple[int, Tensor] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        def writable(value: Any) -> Any:
            return value.clone() if isinstance(value, Tensor) and value.is_inference() else value

        with torch.inference_mode(False):
            vars(self).update({name: writable(value) for name, value in state.items()})
            self._scales = tuple(map(writable, self._scales))
        self._limit = state.get("_limit", self.capacity)
        self.device = self._device_lengths.device
        self._is_on_cpu = self.device.type == "cpu"
        self._host_may_lag |= self._is_on_cpu

    @property
    def batch(self) -> int:
        return self._device_lengths.shape[0]

    @property
    def lengths(self) -> list[int]:
        """How many tokens each sequence has been given, with those that a window has forgotten."""
        pairs = zip(self._host_lengths(), self._host_forgotten(), strict=True)
        return [valid_length(length) + forgotten for length, forgotten in pairs]

    @property
    def positions(self) -> Tensor:
        """The lengths as a (B,) tensor on the cache's device: where each next token stands."""
        lengths = torch.maximum(self._device_lengths, ~self._device_lengths)
        return lengths if self.window is None else lengths + self._forgotten

    def _append_on_cpu(
        self, new: tuple[Tensor, ...], counts: Tensor | None, is_plain: bool
    ) -> None:
        call = self._storage(), new, self._device_lengths, counts, self._table, None, self._limit
        if is_plain and writing.append(*call, False) is None:
            return
        if not is_compiling():
            self._make_room(self._lengths_after(new[0].shape[2], counts))
        elif self.window is not None:
            self._slide_on_device()
        (writing.append if is_plain else writing.traced_append)(*call, False)

    def _append_on_gpu(self, new: tuple[Tensor, ...], counts: Tensor | None) -> Tensor | None:
        """Appends in tensor operations. Gives `counts` on the device."""
        tokens, is_recording = new[0].shape[2], self._is_recording()
        if not is_recording:
            after = self._make_room(self._lengths_after(tokens, counts))
            is_level = counts is None and len(set(after)) == 1
            if is_level and self._write_at(after[0] - tokens, new):
                self._device_lengths.add_(tokens)
                self._lengths = after
                return None
        elif self.window is not None:
            self._slide_on_device()
        if counts is not None and counts.is_cpu:
            counts = indices.to_device(counts, self.device)
        call = self._storage(), new, self._device_lengths, counts, self._table, None, self._limit
        self._device_lengths.copy_(writing.scatter(*call))
        if not is_recording:
            self._lengths = after
        return counts

    def _with_values(self, storage: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """A latent cache's storage with its values added, as views of the keys."""
        k, *scales = storage
        return k, k.narrow(3, 0, self.value_dim), *scales, *scales

    def _lengths_after(self, tokens: int, counts: Tensor | None) -> list[int]:
        old = self._host_lengths()
        if min(old, default=0) < 0:
            b = old.index(min(old))
            raise CacheFullError(
                f"sequence {b} had no room for a compiled or captured append: "
                f"truncate it to at most the {self.lengths[b]} tokens that it holds"
            )
        if counts is None:
            return [length + tokens for length in old]
        added = counts.tolist()
        indices.check_list("lengths", added, 0, [tokens] * len(old))
        return [length + count for length, count in zip(old, added, strict=True)]

    def _narrowed(self, options: dict[str, Any]) -> tuple[int, Tensor | None]:
        """How many keys a call covers, and their lengths. It fits the mask and bias to those."""
        covered = {name: fitting.keys_of(options.get(name)) for name in ("mask", "bias")}
        tables = {name: keys for name, keys in covered.items() if keys is not None}
        lengths: Tensor | None = self._device_lengths
        if self._is_recording():
            longest = min([self._limit, *tables.values()])
            width = self._width(longest)
            if tables:  # a sequence that they do not cover must fail, as it would eagerly
                lengths = self._device_lengths.masked_fill(
                    self._device_lengths > longest, width + 1
                )
        else:
            known = self._host_lengths()
            longest = max([0, *known])
            # A block mask cannot be cut, so the call covers as many keys as it does.
            uncut = tables["mask"] if is_block_mask(options.get("mask")) else 0
            width = self._width(max(longest, min(uncut, self.capacity)))
            # On a GPU this would be another variant than the one that a graph then captures.
            if self._is_on_cpu and known.count(width) == len(known):
                lengths = None
        for name in tables:
            options[name] = fitting.fitted(name, options[name], longest, width)
        return width, lengths

    def _is_recording(self) -> bool:
        recording = is_compiling() or (self._k.is_cuda and torch.cuda.is_current_stream_capturing())
        if recording and not self._is_on_cpu:
            self._host_may_lag = True
        return recording

    def _host_lengths(self) -> list[int]:
        return self._device_lengths.tolist() if self._host_may_lag else self._lengths

    def _host_forgotten(self) -> list[int]:
        return [0] * len(self._lengths) if self.window is None else self._forgotten.tolist()

    def _storage(self) -> tuple[Tensor, ...]:
        """The stored tensors: keys and any values, and then the scales of each."""
        return (self._k, *self._scales) if self.latent else (self._k, self._v, *self._scales)

    def _keep(self, storage: tuple[Tensor, ...]) -> None:
        if self.latent:
            self._k, self._v, self._scales = storage[0], None, storage[1:]
        else:
            self._k, self._v, self._scales = storage[0], storage[1], storage[2:]

    # A tensor made under inference mode could not be written to outside it.
    def _on_device(self, values: list[int]) -> Tensor:
        with torch.inference_mode(False):
            return torch.tensor(values, dtype=torch.int64, device=self.device)

    def _new_storage(self, blocks: int, rows: int) -> tuple[Tensor, ...]:
        empty = partial(torch.empty, blocks, self.kv_heads, rows, device=self.device)
        dtype = torch.int8 if self.quantize else self.dtype
        widths = [self.head_dim] if self.latent else [self.head_dim, self.value_dim]
        with torch.inference_mode(False):
            scales = [empty(1, dtype=torch.float32) for _ in widths if self.quantize]
            return *[empty(width, dtype=dtype) for width in widths], *scales

    def _make_room(self, lengths: list[int]) -> list[int]:
        """Get ready for the sequences to reach `lengths`, or raise with nothing changed.

        It gives those lengths, less any tokens that it has forgotten.
        """
        writing.refuse_overflow(lengths, self.capacity)
        return lengths

    def _slide_on_device(self) -> None:
        """Under a window, forget old tokens with nothing read back from the device."""
        raise NotImplementedError

    @abstractmethod
    def _shorten(self, lengths: list[int]) -> None:
        """Give up the room past `lengths`, or raise and do nothing."""

    @abstractmethod
    def _write_at(self, start: int, new: tuple[Tensor, ...]) -> bool:
        """Write every sequence at one position, if the layout has a quick way to."""

    @abstractmethod
    def _width(self, longest: int) -> int:
        """The number of keys, S, in a call that must cover `longest` of them."""

    @abstractmethod
    def _covered(self, width: int | None) -> tuple[Tensor | None, tuple[Tensor, ...]]:
        """The page table and the storage, for the first `width` keys or for all."""

    @abstractmethod
    def _rearrange(self, sources: list[int], lengths: list[int]) -> None:
        """Give sequence b the first lengths[b] tokens of sources[b], or raise and do nothing."""


def valid_length(length: int) -> int:
    """The number of valid tokens, from a length that may be marked as -1 - n."""
    return length if length >= 0 else ~length


def updated(tensor: Tensor, values: Tensor) -> Tensor:
    """`tensor` with new values, in place if possible: a CUDA graph may hold the address."""
    return tensor.copy_(values) if tensor.shape == values.shape else values


def write_indices(tensor: Tensor, where: Any, values: Any) -> None:
    """`tensor[where] = values`, which takes NumPy a fifth of torch's time."""
    if tensor.is_cpu:
        tensor.numpy()[where] = values
        increment_version(tensor)  # a query's backward pass may have saved it
    else:
        tensor[where] = torch.tensor(values, dtype=tensor.dtype, device=tensor.device)
