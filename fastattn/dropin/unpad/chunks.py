"""Packs the real tokens of a padded batch, runs them a chunk at a time, and pads the results."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn.core import eager
from fastattn.core.arguments import Packing
from fastattn.core.problem import ceil_div

_L2_BYTES = int(torch.cpu.get_capabilities().get("l2_cache_size") or 2**20)
# A thread's share of the last-level cache is about this many times its L2 cache.
_CACHE_BYTES_A_THREAD = 4 * _L2_BYTES
# With fewer rows than this, a matrix product waits for its weights to be read and rearranged.
_FEWEST_TOKENS = 1024
# Packing costs each layer about the time in which a thread does this many multiply-adds.
_COST_OF_PACKING = 2**24
_THREADS_LIKE_A_GPU = 128  # an estimate


class PackedChunk(NamedTuple):
    """The real tokens of some consecutive rows, as a packed batch."""

    rows: Tensor  # (tokens,): where each token lies in the padded batch
    columns: Tensor
    packing: Packing

    def pack(self, padded: Tensor) -> Tensor:
        """Gathers (B,L,...) into (tokens,...)."""
        return padded[self.rows, self.columns]


class PaddedBatch:
    """Which tokens of a batch are real. Making one waits for the mask's device, once."""

    def __init__(self, real: Tensor, width: int, dtype: torch.dtype) -> None:
        """`real` is a (B,L) bool tensor. The stack's hidden states have this width and dtype."""
        self.device, self.real = real.device, real.cpu()
        self.lengths: list[int] = self.real.sum(1).tolist()
        self.tokens = sum(self.lengths)
        self.padding = real.numel() - self.tokens
        self.width = width
        self.chunk_count = ceil_div(self.tokens, _tokens_a_chunk(real, width * dtype.itemsize))

    def gains_from_packing(self) -> bool:
        saved = 12 * self.width**2 * self.padding  # multiply-adds in each layer
        threads = torch.get_num_threads() if self.device.type == "cpu" else _THREADS_LIKE_A_GPU
        return self.chunk_count > 1 or saved >= _COST_OF_PACKING * threads

    def has_holes(self) -> bool:
        """Whether any row has padding between two real tokens."""
        runs = self.real[:, 0] + (self.real[:, 1:] & ~self.real[:, :-1]).sum(1)
        return bool((runs > 1).any())

    def run(self, stack: Callable[[PackedChunk], Sequence[Tensor]]) -> list[Tensor]:
        """Gives each (tokens,...) result of `stack` as (B,L,...), with zeros at the padding."""
        padded: list[Tensor] = []
        for chunk in self._chunks():
            results = stack(chunk)
            padded = padded or [r.new_zeros(*self.real.shape, *r.shape[1:]) for r in results]
            for whole, result in zip(padded, results, strict=True):
                flat = chunk.rows * self.real.shape[1] + chunk.columns
                whole.flatten(0, 1).index_copy_(0, flat.to(whole.device), result)
        return padded

    def zero_padding(self, padded: Tensor) -> Tensor:
        """Zeroes the padding of a (B,L,width) result, as a packed run would have."""
        return padded.where(self.real.to(padded.device)[..., None], 0)

    def _chunks(self) -> Iterator[PackedChunk]:
        """Cuts the batch into chunks of whole rows, of about equal size."""
        rows, columns = self.real.nonzero().T.to(self.device)
        edges = [0, *itertools.accumulate(length for length in self.lengths if length)]

        def chunk_of(span: tuple[int, int]) -> int:
            return sum(span) * self.chunk_count // (2 * self.tokens)

        for _, group in itertools.groupby(itertools.pairwise(edges), chunk_of):
            spans = list(group)
            first, last = spans[0][0], spans[-1][1]
            cu_seqlens = torch.tensor([0, *(end - first for _, end in spans)], device=self.device)
            longest = max(end - start for start, end in spans)
            packing = Packing(cu_seqlens, cu_seqlens, longest, longest)
            yield PackedChunk(rows[first:last], columns[first:last], packing)


def _tokens_a_chunk(real: Tensor, bytes_a_token: int) -> int:
    """How many tokens keep the widest activation, four times the hidden state, in the cache."""
    if not real.is_cpu or torch.is_grad_enabled():
        # A GPU wants large launches. Training keeps every activation, so chunks would not help it.
        return max(1, real.numel())
    cache_bytes = _CACHE_BYTES_A_THREAD * torch.get_num_threads()
    return max(_FEWEST_TOKENS, cache_bytes // (4 * bytes_a_token))


def is_small_and_full(mask: Tensor) -> bool:
    """Whether a mask has no padding and fits one chunk, as with a single sentence."""
    return mask.is_cpu and mask.numel() <= _FEWEST_TOKENS and bool(mask.all())


def is_dense_tensor(value: Any) -> bool:
    """Whether `value` is an ordinary tensor with values, on a device that our kernels serve."""
    if type(value) not in (Tensor, torch.nn.Parameter) or value.is_nested:
        return False
    return value.is_cpu or (value.is_cuda and not eager.is_capturing(value.device))
