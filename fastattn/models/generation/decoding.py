"""Runs the decoder one token at a time, for sentences that come and go."""

import functools
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fastattn.core.arguments import Packing
from fastattn.functional import attend_packed
from fastattn.layers import product
from fastattn.layers.planned import Attention, plan, stand_in
from fastattn.models.architecture.network import EncoderDecoder
from fastattn.models.architecture.packing import pack
from fastattn.models.generation.prefix_tree import Hypothesis, PrefixTreeCache


class IncrementalDecoder:
    """Decodes step by step, and holds the keys and values of at most `batch_size` sentences.

    In cross-attention a sentence's hypotheses stand as its queries, so they share the source's
    keys, and a sentence that is finished or has not begun just has no queries.
    """

    def __init__(
        self, model: EncoderDecoder, sources: Sequence[Sequence[int]], batch_size: int
    ) -> None:
        self._model, self._sources, self._batch_size = model, sources, batch_size
        self._device, self._options = model.device, model.decoder.attention_options()
        self._cache = PrefixTreeCache(model.decoder, batch_size, self._device)
        self._encoded: list[int] = []  # the sentences that the source keys belong to
        self._source_keys: list[Tensor] = []  # (2 * key heads, tokens, head dim) for each layer
        self._source_heads: list[Sequence[Tensor]] = []  # their halves, as (1, heads, tokens, dim)
        self._encode_more(set())

    def step(self, hypotheses: Sequence[Hypothesis]) -> Tensor:
        """The fp32 logits of each hypothesis's next token.

        The hypotheses are in the order of their sentences, and sentences begin in that order too.
        """
        while hypotheses[-1].sentence > self._encoded[-1]:
            self._encode_more({hypothesis.sentence for hypothesis in hypotheses})
        self._cache.begin_step(hypotheses)
        ids, positions = self._tensor(
            [[h.history[-1] for h in hypotheses], [len(h.history) - 1 for h in hypotheses]]
        )
        decoder, packing = self._model.decoder, self._packing(hypotheses)
        x = decoder.embed(ids, positions)
        layers = list(decoder.layers)
        planned = self._planned(x, packing, len(layers)) or [None] * len(layers)
        for index, (layer, (k, v)) in enumerate(zip(layers, self._source_heads, strict=True)):
            attend_self = functools.partial(self._cache.attend, index)
            attend_source = functools.partial(self._attend_source, k, v, packing)
            x = layer(x, attend_self, attend_source, planned[index])
        return self._model.logits(decoder.finish(x)).float()

    def _attend_source(self, k: Tensor, v: Tensor, packing: Packing, q: Tensor) -> Tensor:
        out = attend_packed(q.transpose(0, 1)[None], k, v, packing, False, self._options)
        return out[0].transpose(0, 1)

    def _encode_more(self, unfinished: set[int]) -> None:
        """Add the keys of the next batch of sources, and drop those of finished sentences."""
        model, first = self._model, self._encoded[-1] + 1 if self._encoded else 0
        added = range(first, min(first + self._batch_size, len(self._sources)))
        memory = model.encoder.packed(pack([self._sources[s] for s in added], model.device))
        owners = [s for s in self._encoded for _ in self._sources[s]]
        kept = self._tensor([token for token, s in enumerate(owners) if s in unfinished])
        old, self._source_keys, self._source_heads = self._source_keys, [], []
        for layer in model.decoder.each_layer():
            # Every step reads these again, so each head's tokens lie together.
            parts = [old.pop(0).index_select(1, kept)] if old else []
            parts.append(layer.cross_attention.keys_and_values(memory).transpose(0, 1))
            self._source_keys.append(torch.cat(parts, 1))
        self._source_heads = [keys[None].chunk(2, 1) for keys in self._source_keys]
        self._encoded = [*(s for s in self._encoded if s in unfinished), *added]

    def _packing(self, hypotheses: Sequence[Hypothesis]) -> Packing:
        counts = Counter(hypothesis.sentence for hypothesis in hypotheses)
        queries = [counts[s] for s in self._encoded]
        keys = [len(self._sources[s]) for s in self._encoded]
        edges = self._tensor([list(accumulate(side, initial=0)) for side in (queries, keys)])
        return Packing(edges[0], edges[1], max(queries), max(keys))

    def _planned(self, x: Tensor, packing: Packing, layers: int) -> list[Any] | None:
        """Plans each layer's two attentions at this step. None if they cannot run fused."""
        own = None if product.why_torch(x) else self._cache.planned(x.dtype, layers)
        if own is None:
            return None
        config = self._model.config
        q = stand_in((1, config.heads, len(x), config.head_width), x.dtype)
        problem = plan(q, self._source_heads[0][0], self._options, packing)
        sources = (Attention(problem, (k, v, 0)) for k, v in self._source_heads if problem)
        return list(zip(own, sources, strict=False))

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)
