"""Appends to an int8 cache and attends over it, with the keys' offsets taken out."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastattn.cache import calls, offsets, quantization, writing
from fastattn.cache.store import Store
from fastattn.core.arguments import from_options
from fastattn.core.problem import score_dtype


class _Prompt(NamedTuple):
    """The append that an int8 cache took its offsets from, before any mask was known."""

    k: Tensor
    is_first: Tensor  # (B,n): which tokens are real, and began their sequence
    lengths: list[int]  # after it


class RoundedStore(Store):
    _offsets: Tensor | None = None  # (B,Hk,1,D)
    _prompt: _Prompt | None = None
    _may_be_empty = True  # whether any sequence may hold no token

    def _append_int8(
        self, new: tuple[Tensor, ...], counts: Tensor | None, is_plain: bool
    ) -> Tensor | None:
        """Takes out the offsets, quantizes and appends. Gives `counts` on the device."""
        k, taken_out, is_first = new[0], self._offsets, None
        if is_plain and self._may_be_empty and not self._is_recording():
            is_first = self._first_tokens(k, counts)
        if is_first is not None:
            taken_out = self._offsets_with(k, is_first, is_first)
        new = (k if taken_out is None else k.float() - taken_out), *new[1:]
        if self._is_on_cpu:
            self._append_on_cpu(tuple(map(quantization.as_dense_fp32, new)), counts, is_plain)
        else:
            codes, scales = zip(*map(quantization.quantize, new), strict=True)
            counts = self._append_on_gpu(codes + scales, counts)
        self._prompt = None
        if is_first is not None:
            self._keep_offsets(taken_out)
            self._prompt = _Prompt(k.clone(), is_first, self._host_lengths())
        return counts

    def _first_tokens(self, k: Tensor, counts: Tensor | None) -> Tensor | None:
        """Marks (B,n) the real tokens of new sequences. None if they can have no offsets."""
        self._may_be_empty = 0 in self._host_lengths()
        # A CUDA graph that was captured without offsets would go on ignoring them.
        is_fixed = self._offsets is None and self._host_may_lag and not self._is_on_cpu
        if not self._may_be_empty or is_fixed or not offsets.are_possible(k):
            return None
        ends = k.shape[2] if counts is None else counts.to(self.device)[:, None]
        is_real = torch.arange(k.shape[2], device=self.device) < ends
        return is_real & (self._device_lengths == 0)[:, None]

    def _offsets_with(self, k: Tensor, is_first: Tensor, seen: Tensor) -> Tensor:
        """The offsets, updated for the sequences that begin with `k`."""
        found = offsets.of_keys(k, seen)
        if self.latent:
            found[..., : self.value_dim] = 0  # these are values too
        if self._offsets is None:
            return found
        return torch.where(is_first[:, :1, None, None], found, self._offsets)

    def _keep_offsets(self, values: Any) -> None:
        if self._offsets is not None and self._host_may_lag and not self._is_on_cpu:
            self._offsets.copy_(values)  # a CUDA graph may hold the address
        else:
            with torch.inference_mode(False):
                self._offsets = values.clone() if values.any() else None

    def _attend_int8(
        self, q: Tensor, width: int | None, lengths: Tensor | None, options: dict[str, Any]
    ) -> Any:
        table, storage = self._covered(width)
        k, v, k_scales, v_scales = self._with_values(storage) if self.latent else storage
        scales = {"k_scales": k_scales, "v_scales": v_scales}

        def run(options: dict[str, Any], k: Tensor, v: Tensor, table: Tensor | None) -> Any:
            plans = calls.CONTIGUOUS if table is None else calls.PAGED
            arguments = q, k, v, table, lengths, options.pop("return_lse")
            return plans.call(arguments, options)

        exact = None
        if not is_compiling() and self._prompt is not None and not self._is_recording():
            calls.check_batch(q, self.batch)
            given = {name: x for name, x in options.items() if name != "return_lse"}
            problem = from_options(q, k, v, given | scales, None, table, cast=False)
            exact = self._settle_offsets(self._prompt, problem.mask, problem.bias, q.shape[2])
        if exact is None and self._offsets is None:
            return run(options | scales, k, v, table)
        if exact is None and self._offsets is not None and not offsets.need_whole_keys(options):
            return offsets.attend(lambda x: run(x | scales, k, v, table), q, self._offsets, options)
        if width is None:
            width = self._narrowed({})[0]
        k, v = self._as_floats(width, slice(None))
        if exact is not None:
            start = k[:, :, : exact.k.shape[2]]
            count = start.shape[2]
            start.copy_(exact.k[:, :, :count].where(exact.is_first[:, None, :count, None], start))
        return run(options, k.to(q.dtype), v.to(q.dtype), None)

    def _settle_offsets(self, prompt: _Prompt, mask: Any, bias: Any, queries: int) -> Any:
        """Takes the offsets again, from only the tokens that the prompt's first call shows.

        It gives the prompt if this call must read its exact keys. Its early queries may not see
        the later tokens, which must not reach them through the offsets either.
        """
        k, is_first, lengths = prompt
        self._prompt = None
        if lengths != self._host_lengths():  # a CUDA graph has appended since
            return None
        seen = is_first & offsets.seen_keys(mask, bias, k)
        if not torch.equal(seen, is_first):
            self._keep_offsets(self._offsets_with(k, is_first, seen))
            new = quantization.quantize(k if self._offsets is None else k.float() - self._offsets)
            starts, counts = torch.zeros_like(self._device_lengths), is_first.sum(1)
            storage = self._k, self._scales[0]
            writing.scatter(storage, new, starts, counts, self._table, None, self._limit)
        earliest = seen & (seen.cumsum(1) == 1)
        return prompt if queries > 1 and offsets.of_keys(k, earliest).any() else None

    def _as_floats(self, width: int, rows: slice) -> tuple[Tensor, Tensor]:
        """The first `width` keys and values of some sequences, as (b,Hk,width,D). May be views."""
        table, storage = self._covered(width)
        if table is None:
            storage = tuple([x[rows] for x in storage])
        else:
            storage = tuple([x[table[rows]].transpose(1, 2).flatten(2, 3) for x in storage])
        k, v, *scales = self._with_values(storage) if self.latent else storage
        if not scales:
            return k, v
        dtype = score_dtype(self.dtype)
        k, v = k.to(dtype) * scales[0], v.to(dtype) * scales[1]
        if self._offsets is not None:
            k += self._offsets[rows]
        return k.to(self.dtype), v.to(self.dtype)
