"""Runs the decoder one token at a time."""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastattn.cache import KVCache
from fastattn.functional import varlen_attention
from fastattn.models.packing import pack

if TYPE_CHECKING:
    from fastattn.models.model import Transformer


class Decoding:
    """The state of a batch of sentences. Each has a row at first, and later any number of them.

    A sentence's rows are neighbours, and in cross-attention they stand as its queries. So beams
    share the source's keys, and these never move: a finished sentence just has no queries.
    """

    def __init__(self, model: "Transformer", sources: Sequence[Sequence[int]], steps: int) -> None:
        self._model, self._position = model, 0
        self._source = pack(sources, model.device)
        memory = model.encoder.packed(self._source)
        self._source_keys = [
            [_head_by_head(t) for t in layer.cross_attention.keys_and_values(memory)]
            for layer in model.decoder.each_layer()
        ]
        c, dtype = model.config, self._source_keys[0][0].dtype
        self._caches = [
            KVCache(
                len(sources), c.key_heads, steps, c.head_width, dtype=dtype, device=model.device
            )
            for _ in self._source_keys
        ]
        self._self_options = model.decoder.self_attention_options()
        self.sentences = list(range(len(sources)))  # the sentence of each row

    def step(self, tokens: list[int]) -> Tensor:
        """Give each row its next token. Returns the fp32 logits of the one after."""
        decoder = self._model.decoder
        ids = torch.tensor(tokens, device=self._model.device)
        x = decoder.embed(ids, self._position, self._position + 1)
        cross_options = self._cross_options()
        for layer, cache, (k, v) in zip(
            decoder.layers, self._caches, self._source_keys, strict=True
        ):
            attend_source = functools.partial(varlen_attention, k=k, v=v, **cross_options)
            x = layer(x, functools.partial(self._attend_self, cache), attend_source)
        self._position += 1
        return self._model.logits(decoder.finish(x)).float()

    def keep(self, rows: list[int]) -> None:
        """Go on with these rows, which may repeat, and must leave the sentences in order."""
        if rows != list(range(len(self.sentences))):
            self.sentences = [self.sentences[row] for row in rows]
            order = torch.tensor(rows, dtype=torch.int64, device="cpu")
            for cache in self._caches:
                cache.reorder(order)

    def _attend_self(self, cache: KVCache, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cache.append(k.unsqueeze(2), v.unsqueeze(2))
        return cache.attend(q.unsqueeze(2), **self._self_options).squeeze(2)

    def _cross_options(self) -> dict[str, Any]:
        counts = [0] * len(self._source.edges)
        for sentence in self.sentences:
            counts[sentence + 1] += 1
        return {
            "cu_seqlens_q": torch.tensor(list(accumulate(counts)), device=self._model.device),
            "cu_seqlens_k": self._source.edges,
            "max_seqlen_q": max(counts),
            "max_seqlen_k": self._source.longest,
            **self._model.decoder.attention_options(),
        }


def _head_by_head(tensor: Tensor) -> Tensor:
    """Every step reads these again, so each head's tokens should lie together."""
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)
