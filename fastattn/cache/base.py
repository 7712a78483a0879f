"""What both caches share: the lengths, the checks and the public methods.

On a GPU the lengths exist twice. The host's list lets a call be checked, and refused, before
anything is written. A compiled function or a CUDA graph can use only the device's tensor, so once
either has seen a cache, its list is read back before each use. Such a recorded append cannot raise:
a sequence that it cannot serve is marked by a length of -1 - n, where n tokens are still good, and
the kernels give NaN for a negative length.
"""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from fastattn.autograd import function
from fastattn.cache import fitting, quantization, writing
from fastattn.cache.writing import CacheFullError
from fastattn.core import checks, eager, indices
from fastattn.core.arguments import OPTION_FIELDS, OPTIONS, Indices, from_options
from fastattn.core.mods.block_masks import is_block_mask
from fastattn.core.plans import Call, Interface
from fastattn.core.problem import MAX_HEAD_DIM, MAX_LENGTH
from fastattn.functional import without_casting_keys

_POSITIONAL_OPTIONS = ("window", "alibi_slopes", "relative_bias", "score_mod")
# With none of these, the CPU kernels can be given all of the storage, and read only what is in use.
_OPTIONS_THAT_NEED_A_WIDTH = frozenset(("mask", "bias", "backend"))


class Cache(ABC):
    _k: Tensor
    _v: Tensor
    _scales: tuple[Tensor, ...] = ()  # those of k and v, if they are int8
    _table: Tensor | None = None
    quantize: str | None = None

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
    ) -> None:
        self.quantize = checks.choice("quantize", quantize, ("int8",))
        self.kv_heads = checks.integer("kv_heads", kv_heads, 1, MAX_LENGTH)
        self.capacity = checks.integer("capacity", capacity, 0, MAX_LENGTH)
        self.head_dim = checks.integer("head_dim", head_dim, 1, MAX_HEAD_DIM)
        value_dim = head_dim if value_dim is None else value_dim
        self.value_dim = checks.integer("value_dim", value_dim, 1, MAX_HEAD_DIM)
        self.dtype = dtype or torch.get_default_dtype()
        if self.dtype not in checks.FLOAT_DTYPES:
            raise TypeError(f"dtype must be one of {checks.FLOAT_DTYPES}, not {dtype}")
        self._lengths = [0] * checks.integer("batch", batch, 0, MAX_LENGTH)
        self.device = torch.empty(0, device=device).device
        self._device_lengths = self._on_device(self._lengths)
        self._is_on_cpu = self._host_may_lag = self.device.type == "cpu"
        self._last_padded_append: tuple[int, Tensor] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        def writable(value: Any) -> Any:
            return value.clone() if isinstance(value, Tensor) and value.is_inference() else value

        with torch.inference_mode(False):
            vars(self).update({name: writable(value) for name, value in state.items()})
            self._scales = tuple(map(writable, self._scales))
        self.device = self._device_lengths.device
        self._is_on_cpu = self.device.type == "cpu"
        self._host_may_lag |= self._is_on_cpu

    @property
    def batch(self) -> int:
        return self._device_lengths.shape[0]

    @property
    def lengths(self) -> list[int]:
        """How many tokens each sequence holds."""
        return [held(length) for length in self._host_lengths()]

    @property
    def positions(self) -> Tensor:
        """The lengths as a (B,) tensor on the cache's device: where each next token stands."""
        return torch.maximum(self._device_lengths, ~self._device_lengths)

    def append(self, k: Tensor, v: Tensor, lengths: Indices | None = None) -> None:
        """Add k (B,Hk,n,D) and v (B,Hk,n,Dv), or the first lengths[b] tokens of each row."""
        is_ordinary = eager.are_ordinary((k, v))
        tokens = self._check_new(k, v, is_ordinary)
        counts = None
        if lengths is not None:
            counts = indices.as_tensor("lengths", lengths, k, k.shape[:1]).clone()
        new: tuple[Tensor, ...] = (k, v)
        if self.quantize:
            (k, k_scales), (v, v_scales) = quantization.quantize(k), quantization.quantize(v)
            new = k, v, k_scales, v_scales
        if self._is_on_cpu:
            self._append_on_cpu(new, counts, is_ordinary)
        else:
            counts = self._append_on_gpu(new, counts)
        self._last_padded_append = None if counts is None else (tokens, counts)

    def attend(self, q: Tensor, *, return_lse: bool = False, **options: Any) -> Any:
        """`fastattn.attention` over the cached tokens, with the last query at the last key.

        A mask, `BlockMask` or bias covers at least the keys of the longest sequence. After an
        append with `lengths`, a q of the same padded length is taken to have the same padding, if
        the call uses positions (`causal`, `window`, ALiBi, a relative bias or a `score_mod`).
        """
        if "kv_lengths" in options:
            raise TypeError("the cache sets kv_lengths itself: call truncate to shorten it")
        if self._last_padded_append is not None and _relies_on_alignment(options):
            tokens, counts = self._last_padded_append
            if isinstance(q, Tensor) and q.dim() == 4 and q.shape[2] == tokens:
                options["q_lengths"] = counts
        width: int | None = None
        lengths: Tensor | None = self._device_lengths
        if not self._is_on_cpu or any([x in _OPTIONS_THAT_NEED_A_WIDTH for x in options]):  # noqa: C419
            width, lengths = self._narrowed(options)
        table, k, v, *scales = self._operands(width)
        if scales:
            options["k_scales"], options["v_scales"] = scales
        interface = _CONTIGUOUS if table is None else _PAGED
        return interface.call((q, k, v, table, lengths, return_lse), options)

    def reorder(self, order: Indices) -> None:
        """Sequence b becomes what sequence order[b] was. Any may be repeated or left out."""
        old = self._host_lengths()
        sources = indices.as_tensor("order", order, self._k, (None,)).tolist()
        indices.check_list("order", sources, 0, [len(old) - 1] * len(sources))
        new = [old[source] for source in sources]
        lengths = self._on_device(new)
        self._rearrange(sources, [held(length) for length in new])
        self._device_lengths = updated(self._device_lengths, lengths)
        self._lengths, self._last_padded_append = new, None

    def truncate(self, lengths: int | Indices) -> None:
        """Keep only the first lengths[b] tokens of each sequence. An int caps them all."""
        old = self._host_lengths()
        if isinstance(lengths, int):
            most = checks.integer("lengths", lengths, 0)
            new = [most if most <= held(length) else length for length in old]
        else:
            new = indices.as_tensor("lengths", lengths, self._k, (len(old),)).tolist()
            indices.check_list("lengths", new, 0, [held(length) for length in old])
        self._shorten(new)
        write_indices(self._device_lengths, slice(None), new)
        self._lengths, self._last_padded_append = new, None

    def _check_new(self, k: Tensor, v: Tensor, is_ordinary: bool) -> int:
        batch = self._device_lengths.shape[0]
        for name, tensor, width in (("k", k, self.head_dim), ("v", v, self.value_dim)):
            if not is_ordinary or tensor is None:
                checks.dense_tensor(name, tensor, tensor)
            shape = tensor.shape
            if len(shape) != 4 or shape != (batch, self.kv_heads, k.shape[2], width):
                tokens = k.shape[2] if name == "v" else None
                checks.shape(name, tensor, [(batch, self.kv_heads, tokens, width)])
            if tensor.dtype != self.dtype:
                raise TypeError(f"{name} is {tensor.dtype}, but the cache holds {self.dtype}")
            if tensor.device != self.device:
                raise ValueError(f"{name} is on {tensor.device}, but the cache on {self.device}")
            if tensor.requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    f"{name} requires a gradient, but a cache has no backward: "
                    "call it under torch.no_grad()"
                )
        return shape[2]

    def _append_on_cpu(
        self, new: tuple[Tensor, ...], counts: Tensor | None, is_ordinary: bool
    ) -> None:
        call = self._storage(), new, self._device_lengths, counts, self._table, None, self.capacity
        if is_ordinary and writing.append(*call, False) is None:
            return
        if not is_compiling():
            self._make_room(self._lengths_after(new[0].shape[2], counts))
        (writing.append if is_ordinary else writing.traced_append)(*call, False)

    def _append_on_gpu(self, new: tuple[Tensor, ...], counts: Tensor | None) -> Tensor | None:
        """Gives `counts` on the device."""
        tokens, is_recording = new[0].shape[2], self._is_recording()
        if not is_recording:
            old, after = self._host_lengths(), self._lengths_after(tokens, counts)
            self._make_room(after)
            if counts is None and len(set(old)) == 1 and self._write_at(old[0], new):
                self._device_lengths.add_(tokens)
                self._lengths = after
                return None
        if counts is not None and counts.is_cpu:
            counts = indices.to_device(counts, self.device)
        self._scatter(new, counts)
        if not is_recording:
            self._lengths = after
        return counts

    def _scatter(self, new: tuple[Tensor, ...], counts: Tensor | None) -> None:
        """An append that reads nothing back from the device."""
        tokens, old = new[0].shape[2], self._device_lengths
        ends = old + (tokens if counts is None else counts)
        fits = (old >= 0) & (ends >= old) & (ends <= old + tokens) & self._has_room(ends)
        positions = old[:, None] + torch.arange(tokens, device=self.device)
        # Padding, and the tokens of a sequence that does not fit, go to a spare place.
        is_kept = fits[:, None] & (positions < ends[:, None])
        blocks, rows = self._locate(torch.where(is_kept, positions, self.capacity))
        for storage, tensor in zip(self._storage(), new, strict=True):
            storage[blocks, :, rows] = tensor.transpose(1, 2)
        old.copy_(torch.where(fits, ends, torch.minimum(old, ~old)))

    def _lengths_after(self, tokens: int, counts: Tensor | None) -> list[int]:
        old = self._host_lengths()
        if min(old, default=0) < 0:
            b = old.index(min(old))
            raise CacheFullError(
                f"sequence {b} had no room for a compiled or captured append: "
                f"truncate it to at most the {held(old[b])} tokens that it holds"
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
            longest = min([self.capacity, *tables.values()])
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

    def _storage(self) -> tuple[Tensor, ...]:
        return self._k, self._v, *self._scales

    def _keep(self, storage: tuple[Tensor, ...]) -> None:
        self._k, self._v, self._scales = storage[0], storage[1], storage[2:]

    # A tensor made under inference mode could not be written to outside it.
    def _on_device(self, values: list[int]) -> Tensor:
        with torch.inference_mode(False):
            return torch.tensor(values, dtype=torch.int64, device=self.device)

    def _new_storage(self, blocks: int, rows: int) -> tuple[Tensor, ...]:
        empty = partial(torch.empty, blocks, self.kv_heads, rows, device=self.device)
        dtype = torch.int8 if self.quantize else self.dtype
        with torch.inference_mode(False):
            scales = [empty(1, dtype=torch.float32) for _ in "kv" if self.quantize]
            return empty(self.head_dim, dtype=dtype), empty(self.value_dim, dtype=dtype), *scales

    def _make_room(self, lengths: list[int]) -> None:
        """Get ready for the sequences to reach `lengths`, or raise with nothing changed."""
        writing.refuse_overflow(lengths, self.capacity)

    def _has_room(self, lengths: Tensor) -> Tensor:
        """Whether each sequence can reach its length without `_make_room`."""
        return lengths <= self.capacity

    @abstractmethod
    def _shorten(self, lengths: list[int]) -> None:
        """Give up the room past `lengths`, or raise and do nothing."""

    @abstractmethod
    def _write_at(self, start: int, new: tuple[Tensor, ...]) -> bool:
        """Write every sequence at one position, if the layout has a quick way to."""

    @abstractmethod
    def _locate(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Where (B,n) positions lie on axes 0 and 2 of the storage. `capacity` is a spare place."""

    @abstractmethod
    def _width(self, longest: int) -> int:
        """The S of a call that covers `longest` keys."""

    @abstractmethod
    def _operands(self, width: int | None) -> tuple[Any, ...]:
        """The page table and the storage, for the first `width` keys or for all."""

    @abstractmethod
    def _rearrange(self, sources: list[int], lengths: list[int]) -> None:
        """Give sequence b the first lengths[b] tokens of sources[b], or raise and do nothing."""


def held(length: int) -> int:
    """The tokens that are good in a sequence of this length, which may be marked."""
    return length if length >= 0 else ~length


def updated(tensor: Tensor, values: Tensor) -> Tensor:
    """In place where the shape allows, since a CUDA graph may hold the address."""
    return tensor.copy_(values) if tensor.shape == values.shape else values


def write_indices(tensor: Tensor, where: Any, values: Any) -> None:
    """`tensor[where] = values`, which takes NumPy a fifth of torch's time."""
    if tensor.is_cpu:
        tensor.numpy()[where] = values
        increment_version(tensor)  # a query's backward pass may have saved it
    else:
        tensor[where] = torch.tensor(values, dtype=tensor.dtype, device=tensor.device)


def _validate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
    lengths: Tensor | None,
    return_lse: bool,
    /,
    **options: Any,
) -> Any:
    batch = (k if table is None else table).shape[0]
    if isinstance(q, Tensor) and q.dim() == 4 and q.shape[0] != batch:
        raise ValueError(f"q {tuple(q.shape)} must have the cache's batch of {batch}")

    def attend(q: Tensor) -> Call:
        given = options | {"kv_lengths": lengths}
        problem = from_options(q, k, v, given, None, table, cast=False, aligns_ends=True)
        if problem.q_lengths is not None or problem.q_offsets is not None:
            return function.call(problem, return_lse)
        # The cache's own lengths and pages need no check.
        return Call(problem, function.runner(problem, checks.flag("return_lse", return_lse)))

    return without_casting_keys(q, k, attend)


_ARGUMENTS = ("q", "k", "v", "page_table", "kv_lengths", "return_lse")
_KEYWORDS = tuple(name for name in OPTIONS if name not in _ARGUMENTS)
_CONTIGUOUS = Interface(_validate, _ARGUMENTS, _KEYWORDS, OPTION_FIELDS)
_PAGED = Interface(_validate, _ARGUMENTS, _KEYWORDS, OPTION_FIELDS, free="L")


def _relies_on_alignment(options: dict[str, Any]) -> bool:
    if options.get("q_lengths") is not None or options.get("q_offset") is not None:
        return False
    return options.get("causal") or any(options.get(n) is not None for n in _POSITIONAL_OPTIONS)
