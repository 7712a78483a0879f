"""The public methods of both caches, and their checks."""

from typing import Any

import torch
from torch import Tensor

from fastattn.cache import calls, windows
from fastattn.cache.rounded import RoundedStore
from fastattn.cache.store import updated, valid_length, write_indices
from fastattn.cache.writing import CacheFullError
from fastattn.core import checks, eager, indices
from fastattn.core.arguments import Indices

_POSITIONAL_OPTIONS = ("window", "alibi_slopes", "relative_bias", "score_mod")
# With none of these, the CPU kernels can be given all of the storage, and read only what is in use.
_OPTIONS_THAT_NEED_A_WIDTH = frozenset(("mask", "bias", "backend"))
_NAME_POSITIONS = frozenset(("mask", "bias", "q_offset", "score_mod"))


class BaseCache(RoundedStore):
    def append(self, k: Tensor, v: Tensor | None = None, lengths: Indices | None = None) -> None:
        """Add k (B,Hk,n,D) and v (B,Hk,n,Dv), or the first lengths[b] tokens of each row.

        A latent cache takes no v.
        """
        is_plain = eager.is_plain_eager((k, v))
        new = self._checked(k, v, is_plain)
        counts = None
        if lengths is not None:
            counts = indices.as_tensor("lengths", lengths, k, k.shape[:1]).clone()
        if self.quantize:
            counts = self._append_int8(new, counts, is_plain)
        elif self._is_on_cpu:
            self._append_on_cpu(new, counts, is_plain)
        else:
            counts = self._append_on_gpu(new, counts)
        self._last_padded_append = None if counts is None else (k.shape[2], counts)

    def attend(self, q: Tensor, *, return_lse: bool = False, **options: Any) -> Any:
        """`fastattn.attention` over the cached tokens, with the last query at the last key.

        A mask, `BlockMask` or bias covers at least the keys of the longest sequence. After an
        append with `lengths`, a q of the same padded length is taken to have the same padding, if
        the call uses positions (`causal`, `window`, ALiBi, a relative bias or a `score_mod`).
        """
        if "kv_lengths" in options:
            raise TypeError("the cache sets kv_lengths itself: call truncate to shorten it")
        if self.window is not None:
            windows.limit_reach(options, self.window)
        if self._last_padded_append is not None and _relies_on_alignment(options):
            tokens, counts = self._last_padded_append
            if isinstance(q, Tensor) and q.dim() == 4 and q.shape[2] == tokens:
                options["q_lengths"] = counts
        width: int | None = None
        lengths: Tensor | None = self._device_lengths
        if self.window is not None:
            width, lengths = self._in_window(q, options)
        elif not self._is_on_cpu or (options and _needs_a_width(options)):
            width, lengths = self._narrowed(options)
        if self.quantize:
            return self._attend_int8(q, width, lengths, options | {"return_lse": return_lse})
        table, storage = self._covered(width)
        k, v = self._with_values(storage) if self.latent else storage
        plans = calls.CONTIGUOUS if table is None else calls.PAGED
        return plans.call((q, k, v, table, lengths, return_lse), options)

    def read(self, b: int) -> tuple[Tensor, Tensor]:
        """Copies of sequence b's keys (Hk,n,D) and values (Hk,n,Dv), within any window."""
        b = checks.integer("b", b, 0, self.batch - 1)
        end = valid_length(self._host_lengths()[b])
        start = 0 if self.window is None else max(end - self.window, 0)
        k, v = self._as_floats(self._width(end), slice(b, b + 1))
        return k[0, :, start:end].clone(), v[0, :, start:end].clone()

    def reorder(self, order: Indices) -> None:
        """Sequence b becomes what sequence order[b] was. Any may be repeated or left out."""
        old = self._host_lengths()
        sources = indices.as_tensor("order", order, self._k, (None,)).tolist()
        indices.check_list("order", sources, 0, [len(old) - 1] * len(sources))
        new = [old[source] for source in sources]
        names = ["_device_lengths"] + ["_forgotten"] * (self.window is not None)
        names += ["_offsets"] * (self._offsets is not None)
        with torch.inference_mode(False):
            rows = self._on_device(sources)
            moved = {name: getattr(self, name)[rows] for name in names}
        self._rearrange(sources, [valid_length(length) for length in new])
        for name, values in moved.items():
            setattr(self, name, updated(getattr(self, name), values))
        self._lengths, self._last_padded_append, self._prompt = new, None, None

    def truncate(self, lengths: int | Indices) -> None:
        """Keep only the first lengths[b] tokens of each sequence. An int caps them all."""
        old = self._host_lengths()
        if self.window is not None:
            new = self._truncated_in_window(lengths)
        elif isinstance(lengths, int):
            most = checks.integer("lengths", lengths, 0)
            new = [most if most <= valid_length(length) else length for length in old]
        else:
            new = self._checked_lengths(lengths)
        self._shorten(new)
        write_indices(self._device_lengths, slice(None), new)
        self._lengths, self._last_padded_append, self._prompt = new, None, None
        if 0 in new:
            self._may_be_empty = True
            for state in (getattr(self, "_forgotten", None), self._offsets):
                if state is not None:
                    state[self._device_lengths == 0] = 0

    def _checked(self, k: Tensor, v: Any, is_plain: bool) -> tuple[Tensor, ...]:
        """Checks an append's arguments, and gives the tensors to store."""
        if self.latent:
            if v is not None:
                raise TypeError("a latent cache takes no v: its values are a part of k")
            new: tuple[Tensor, ...] = (self._checked_one("k", k, None, is_plain),)
        else:
            k = self._checked_one("k", k, None, is_plain)
            new = k, self._checked_one("v", v, k.shape[2], is_plain)
        if self.window is not None and k.shape[2] > self.capacity:
            raise CacheFullError(
                f"one append takes at most the capacity of {self.capacity} tokens, "
                f"not {k.shape[2]}: append and attend in pieces"
            )
        return new

    def _checked_one(self, name: str, x: Tensor, tokens: int | None, is_plain: bool) -> Tensor:
        if not is_plain or x is None:
            checks.dense_tensor(name, x, x)
        shape, width = x.shape, self.head_dim if tokens is None else self.value_dim
        batch, heads = len(self._lengths), self.kv_heads
        is_right = len(shape) == 4 and (tokens is None or shape[2] == tokens)
        if not is_right or shape != (batch, heads, shape[2], width):
            checks.shape(name, x, [(batch, heads, tokens, width)])
        if x.device != self.device:
            raise ValueError(f"{name} is on {x.device}, but the cache on {self.device}")
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, but a cache has no backward: "
                "call it under torch.no_grad()"
            )
        if x.dtype is self.dtype:
            return x
        is_castable = x.is_floating_point() and torch.float64 not in (x.dtype, self.dtype)
        if not (is_castable and eager.autocast_dtype(self.device.type)):
            raise TypeError(f"{name} is {x.dtype}, but the cache holds {self.dtype}")
        return x.to(self.dtype)

    def _checked_lengths(self, lengths: Indices) -> list[int]:
        listed: list[int] = indices.as_tensor("lengths", lengths, self._k, (self.batch,)).tolist()
        indices.check_list("lengths", listed, 0, self.lengths)
        return listed

    def _truncated_in_window(self, lengths: int | Indices) -> list[int]:
        """The number of tokens that each sequence holds after `truncate`, under a window."""
        if isinstance(lengths, int):
            wanted = [checks.integer("lengths", lengths, 0)] * self.batch
        else:
            wanted = self._checked_lengths(lengths)
        new = []
        states = zip(wanted, self._host_lengths(), self._host_forgotten(), strict=True)
        for b, (most, length, forgotten) in enumerate(states):
            least = forgotten + (self.window or 0) + 1
            if forgotten and 0 < most < least:
                raise ValueError(
                    f"sequence {b} cannot go back to {most} tokens, since the cache has forgotten "
                    f"its first {forgotten}: keep at least {least}, or none"
                )
            new.append(
                max(most - forgotten, 0) if most - forgotten <= valid_length(length) else length
            )
        return new

    def _in_window(self, q: Tensor, options: dict[str, Any]) -> tuple[int | None, Tensor | None]:
        """As `_narrowed`, under a window."""
        width = None if self._is_on_cpu and not _needs_a_width(options) else self._narrowed({})[0]
        lengths = self._device_lengths
        if not isinstance(q, Tensor) or q.dim() != 4 or q.shape[0] != len(self._lengths):
            return width, lengths  # the validator says what is wrong
        if q.shape[2] == 1 and not any([name in _NAME_POSITIONS for name in options]):  # noqa: C419
            return width, lengths
        is_recording = self._is_recording()
        refusals = windows.shift_options(q, options, lengths, self._forgotten, width or 0)
        for reason, is_hit in refusals.items():
            if is_recording:
                lengths = lengths.masked_fill(is_hit, -1)
            elif is_hit.any():
                raise ValueError(f"sequence {is_hit.tolist().index(True)} is refused: {reason}")
        return width, lengths


def _needs_a_width(options: dict[str, Any]) -> bool:
    return any([name in _OPTIONS_THAT_NEED_A_WIDTH for name in options])  # noqa: C419


def _relies_on_alignment(options: dict[str, Any]) -> bool:
    if options.get("q_lengths") is not None or options.get("q_offset") is not None:
        return False
    return options.get("causal") or any(options.get(n) is not None for n in _POSITIONAL_OPTIONS)
