"""What both caches share: the lengths, the checks and the public methods.

The lengths exist twice. The host's list lets a call be checked, and refused, before anything is
written. A compiled function or a CUDA graph can use only the device's tensor, so once either has
seen a cache, its list is read back before each use.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from fastattn.autograd import function
from fastattn.core import checks, indices
from fastattn.core.arguments import Indices
from fastattn.core.problem import MAX_HEAD_DIM, MAX_LENGTH, Problem

_POSITIONAL_OPTIONS = ("window", "alibi_slopes", "relative_bias")


class CacheFullError(ValueError):
    """The cache has no room for a request, and is as it was before."""


class Cache(ABC):
    _k: Tensor
    _v: Tensor

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        capacity: int,
        head_dim: int,
        value_dim: int | None,
        dtype: torch.dtype | None,
        device: torch.device | str | None,
    ) -> None:
        self.kv_heads = checks.integer("kv_heads", kv_heads, 1, MAX_LENGTH)
        self.capacity = checks.integer("capacity", capacity, 0, MAX_LENGTH)
        self.head_dim = checks.integer("head_dim", head_dim, 1, MAX_HEAD_DIM)
        value_dim = head_dim if value_dim is None else value_dim
        self.value_dim = checks.integer("value_dim", value_dim, 1, MAX_HEAD_DIM)
        self.dtype = dtype or torch.get_default_dtype()
        if self.dtype not in checks.FLOAT_DTYPES:
            raise TypeError(f"dtype must be one of {checks.FLOAT_DTYPES}, not {dtype}")
        self._lengths = [0] * checks.integer("batch", batch, 0, MAX_LENGTH)
        self._device_lengths = torch.zeros(batch, dtype=torch.int64, device=device)
        self.device = self._device_lengths.device
        self._host_may_lag = False
        self._last_padded_append: tuple[int, Tensor] | None = None

    @property
    def batch(self) -> int:
        return self._device_lengths.shape[0]

    @property
    def lengths(self) -> list[int]:
        """How many tokens each sequence holds."""
        return list(self._host_lengths())

    @property
    def positions(self) -> Tensor:
        """The lengths as a (B,) tensor on the cache's device: where each next token stands."""
        return self._device_lengths.clone()

    def append(self, k: Tensor, v: Tensor, lengths: Indices | None = None) -> None:
        """Add k (B,Hk,n,D) and v (B,Hk,n,Dv), or the first lengths[b] tokens of each row."""
        tokens = self._check_new(k, v)
        counts = None if lengths is None else indices.as_tensor("lengths", lengths, k, k.shape[:1])
        if self._is_recording():
            self._append_on_device(k, v, counts)
            return
        old = self._host_lengths()
        if counts is None:
            new = [length + tokens for length in old]
        else:
            added = counts.tolist()
            indices.check_list("lengths", added, 0, [tokens] * len(old))
            new = [length + count for length, count in zip(old, added, strict=True)]
        self._make_room(new)
        if (
            counts is None
            and old
            and old.count(old[0]) == len(old)
            and self._write_at(old[0], k, v)
        ):
            self._device_lengths.add_(tokens)
            self._last_padded_append = None
        else:
            self._append_on_device(k, v, counts)
        self._lengths = new

    def attend(self, q: Tensor, *, return_lse: bool = False, **options: Any) -> Any:
        """`fastattn.attention` over the cached tokens, with the last query at the last key.

        A mask or bias has a column for each key of the longest sequence. After an append with
        `lengths`, queries that have positions and as many rows are taken to be padded alike.
        """
        if "kv_lengths" in options:
            raise TypeError("the cache sets kv_lengths itself: call truncate to shorten it")
        if self._last_padded_append is not None and _relies_on_alignment(options):
            tokens, counts = self._last_padded_append
            if isinstance(q, Tensor) and q.dim() == 4 and q.shape[2] == tokens:
                options["q_lengths"] = counts
        lengths = None if self._is_recording() else self._host_lengths()
        longest = self.capacity if lengths is None else min(max(lengths or [0]), self.capacity)
        width = self._width(longest)
        for name in ("mask", "bias"):
            if options.get(name) is not None:
                options[name] = _fit(name, options[name], 0 if lengths is None else longest, width)
        if lengths is None or lengths.count(width) != len(lengths):
            options["kv_lengths"] = self._device_lengths
        problem = self._problem(q, width, options)
        if problem.q_offset is not None and options.get("q_offset") is None:
            problem = problem._replace(q_offset=None)
        return function.run(problem, return_lse)

    def reorder(self, order: Indices) -> None:
        """Sequence b becomes what sequence order[b] was. Any may be repeated or left out."""
        old = self._host_lengths()
        sources = indices.as_tensor("order", order, self._k, (None,)).tolist()
        indices.check_list("order", sources, 0, [len(old) - 1] * len(sources))
        self._replace(sources, [old[source] for source in sources])

    def truncate(self, lengths: int | Indices) -> None:
        """Keep only the first lengths[b] tokens of each sequence, or at most an int's worth."""
        old = self._host_lengths()
        if isinstance(lengths, int):
            new = [min(length, checks.integer("lengths", lengths, 0)) for length in old]
        else:
            new = indices.as_tensor("lengths", lengths, self._k, (len(old),)).tolist()
        indices.check_list("lengths", new, 0, old)
        self._replace(list(range(len(old))), new)

    def _replace(self, sources: list[int], lengths: list[int]) -> None:
        self._rearrange(sources, lengths)
        self._device_lengths = updated(self._device_lengths, self._on_device(lengths))
        self._lengths, self._last_padded_append = lengths, None

    def _append_on_device(self, k: Tensor, v: Tensor, counts: Tensor | None) -> None:
        tokens = k.shape[2]
        steps = torch.arange(tokens, device=self.device)
        # Padding, and whatever a recorded call adds past the end, is sent to position `capacity`.
        positions = (self._device_lengths[:, None] + steps).clamp_(max=self.capacity)
        self._last_padded_append = None
        if counts is not None:
            counts = counts.to(self.device).clamp(0, tokens)
            positions.masked_fill_(steps >= counts[:, None], self.capacity)
            self._last_padded_append = tokens, counts
        blocks, rows = self._locate(positions)
        self._k[blocks, :, rows] = k.transpose(1, 2)
        self._v[blocks, :, rows] = v.transpose(1, 2)
        self._device_lengths += tokens if counts is None else counts

    def _check_new(self, k: Tensor, v: Tensor) -> int:
        for name, tensor, width in (("k", k, self.head_dim), ("v", v, self.value_dim)):
            checks.tensor_beside(name, tensor, tensor)
            shape = tensor.shape
            if len(shape) != 4 or shape != (self.batch, self.kv_heads, k.shape[2], width):
                tokens = k.shape[2] if name == "v" else None
                checks.shape(name, tensor, [(self.batch, self.kv_heads, tokens, width)])
            if tensor.dtype != self.dtype:
                raise TypeError(f"{name} is {tensor.dtype}, but the cache holds {self.dtype}")
            if tensor.device != self.device:
                raise ValueError(f"{name} is on {tensor.device}, but the cache on {self.device}")
            if tensor.requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    f"{name} requires a gradient, but a cache has no backward: "
                    "call it under torch.no_grad()"
                )
        return k.shape[2]

    def _is_recording(self) -> bool:
        recording = torch.compiler.is_compiling() or (
            self._k.is_cuda and torch.cuda.is_current_stream_capturing()
        )
        if recording:
            self._host_may_lag = True
        return recording

    def _host_lengths(self) -> list[int]:
        if self._host_may_lag:
            self._lengths = self._device_lengths.tolist()
        return self._lengths

    def _on_device(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def _new_storage(self, blocks: int, rows: int) -> tuple[Tensor, Tensor]:
        k, v = (
            torch.empty(blocks, self.kv_heads, rows, width, dtype=self.dtype, device=self.device)
            for width in (self.head_dim, self.value_dim)
        )
        return k, v

    def _make_room(self, lengths: list[int]) -> None:
        """Get ready for the sequences to reach `lengths`, or raise with nothing changed."""
        if max(lengths, default=0) > self.capacity:
            raise CacheFullError(
                f"the cache is full: sequence {lengths.index(max(lengths))} would hold "
                f"{max(lengths)} tokens, but capacity is {self.capacity}"
            )

    @abstractmethod
    def _write_at(self, start: int, k: Tensor, v: Tensor) -> bool:
        """Write every sequence at one position, if the layout has a quick way to."""

    @abstractmethod
    def _locate(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Where (B,n) positions lie on axes 0 and 2 of the storage. `capacity` is a spare place."""

    @abstractmethod
    def _width(self, longest: int) -> int:
        """The S of a call that covers `longest` keys."""

    @abstractmethod
    def _problem(self, q: Tensor, width: int, options: dict[str, Any]) -> Problem: ...

    @abstractmethod
    def _rearrange(self, sources: list[int], lengths: list[int]) -> None:
        """Give sequence b the first lengths[b] tokens of sources[b], or raise and do nothing."""


def updated(tensor: Tensor, values: Tensor) -> Tensor:
    """In place where the shape allows, since a CUDA graph may hold the address."""
    return tensor.copy_(values) if tensor.shape == values.shape else values


def _relies_on_alignment(options: dict[str, Any]) -> bool:
    if options.get("q_lengths") is not None or options.get("q_offset") is not None:
        return False
    return options.get("causal") or any(options.get(n) is not None for n in _POSITIONAL_OPTIONS)


def _fit(name: str, tensor: Any, longest: int, width: int) -> Any:
    """A mask or bias, cut or padded to `width` keys."""
    if not isinstance(tensor, Tensor) or tensor.dim() != 4 or tensor.shape[3] == 1:
        return tensor
    keys = tensor.shape[3]
    if keys < longest:
        raise ValueError(f"{name} covers {keys} keys, but a cached sequence has {longest}")
    if keys >= width:
        return tensor[..., :width]
    return torch.nn.functional.pad(tensor, (0, width - keys))
