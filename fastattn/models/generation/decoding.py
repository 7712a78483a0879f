"""Runs the decoder one token at a time, for sentences that come and go."""

import functools
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn.cache import KVCache
from fastattn.functional import varlen_attention
from fastattn.models.architecture.network import EncoderDecoder
from fastattn.models.architecture.packing import pack


class Hypothesis(NamedTuple):
    """One output in the making. Beam search has several for a sentence."""

    sentence: int
    history: list[int]  # begins with the start token
    parent: int | None = None  # which of the last step's hypotheses it continues
    log_probability: float = 0.0


class IncrementalDecoder:
    """The keys and values of the sentences in hand.

    In cross-attention a sentence's hypotheses stand as its queries, so they share the source's
    keys. In self-attention each has a slot of the cache, and keeps its parent's where it can.
    """

    def __init__(
        self,
        model: EncoderDecoder,
        sources: Sequence[Sequence[int]],
        *,
        batch_size: int,
        beams: int,
        max_steps: int,
    ) -> None:
        self._model, self._sources, self._batch_size = model, sources, batch_size
        self._self_options = model.decoder.self_attention_options()
        self._slots: list[int] = []  # of the last step's hypotheses
        self._encoded: list[int] = []  # the sentences that the source keys belong to
        self._source_keys: list[Tensor] = []  # (2 * key heads, tokens, head dim) for each layer
        self._encode_more(set())
        shape = (batch_size * beams, model.config.key_heads, max_steps, model.config.head_width)
        self._caches = [
            KVCache(*shape, dtype=keys.dtype, device=keys.device) for keys in self._source_keys
        ]

    def step(self, hypotheses: Sequence[Hypothesis]) -> Tensor:
        """The fp32 logits of each hypothesis's next token.

        The hypotheses are in the order of their sentences, and sentences begin in that order too.
        """
        while hypotheses[-1].sentence > self._encoded[-1]:
            self._encode_more({hypothesis.sentence for hypothesis in hypotheses})
        by_slot = self._take_slots(hypotheses)
        ids, positions, to_slots, to_hypotheses = self._tensor(
            [
                [hypotheses[i].history[-1] for i in by_slot],
                [len(hypotheses[i].history) - 1 for i in by_slot],
                by_slot,
                self._slots,
            ]
        )
        options = self._cross_options(hypotheses)

        def attend_source(keys: Tensor, q: Tensor) -> Tensor:
            k, v = keys.transpose(0, 1).chunk(2, 1)
            out: Any = varlen_attention(q.index_select(0, to_hypotheses), k, v, **options)
            return out.index_select(0, to_slots)

        decoder = self._model.decoder
        x = decoder.embed(ids, positions)
        for layer, cache, keys in zip(decoder.layers, self._caches, self._source_keys, strict=True):
            attend_self = functools.partial(self._attend_self, cache)
            x = layer(x, attend_self, functools.partial(attend_source, keys))
        return self._model.logits(decoder.finish(x.index_select(0, to_hypotheses))).float()

    def _attend_self(self, cache: KVCache, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cache.append(k.unsqueeze(2), v.unsqueeze(2))
        return cache.attend(q.unsqueeze(2), **self._self_options).squeeze(2)

    def _take_slots(self, hypotheses: Sequence[Hypothesis]) -> list[int]:
        """Give each hypothesis a slot that holds its past. Returns the hypothesis in each slot."""
        pasts = [
            None if hypothesis.parent is None else self._slots[hypothesis.parent]
            for hypothesis in hypotheses
        ]
        heirs = {
            past: i for i, past in enumerate(pasts) if past is not None and past < len(hypotheses)
        }
        others = iter(sorted(set(range(len(hypotheses))).difference(heirs.values())))
        by_slot = [
            heirs[slot] if slot in heirs else next(others) for slot in range(len(hypotheses))
        ]
        self._slots = sorted(range(len(hypotheses)), key=by_slot.__getitem__)

        held = self._caches[0].batch
        # A new sentence takes whatever its slot holds, and truncates it to nothing.
        order = [
            min(slot, held - 1) if (past := pasts[i]) is None else past
            for slot, i in enumerate(by_slot)
        ]
        origins, lengths = torch.tensor(
            [order, [len(hypotheses[i].history) - 1 for i in by_slot]], device="cpu"
        )
        moves, begins = order != list(range(held)), None in pasts
        for cache in self._caches:
            if moves:
                cache.reorder(origins)
            if begins:
                cache.truncate(lengths)
        return by_slot

    def _encode_more(self, unfinished: set[int]) -> None:
        """Add the keys of the next batch of sources, and drop those of finished sentences."""
        model, first = self._model, self._encoded[-1] + 1 if self._encoded else 0
        added = range(first, min(first + self._batch_size, len(self._sources)))
        memory = model.encoder.packed(pack([self._sources[s] for s in added], model.device))
        owners = [s for s in self._encoded for _ in self._sources[s]]
        kept = self._tensor([token for token, s in enumerate(owners) if s in unfinished])
        old, self._source_keys = self._source_keys, []
        for layer in model.decoder.each_layer():
            # Every step reads these again, so each head's tokens lie together.
            parts = [old.pop(0).index_select(1, kept)] if old else []
            parts.append(layer.cross_attention.keys_and_values(memory).transpose(0, 1))
            self._source_keys.append(torch.cat(parts, 1))
        self._encoded = [*(s for s in self._encoded if s in unfinished), *added]

    def _cross_options(self, hypotheses: Sequence[Hypothesis]) -> dict[str, Any]:
        counts = Counter(hypothesis.sentence for hypothesis in hypotheses)
        queries = [counts[s] for s in self._encoded]
        keys = [len(self._sources[s]) for s in self._encoded]
        edges = self._tensor([list(accumulate(side, initial=0)) for side in (queries, keys)])
        return {
            "cu_seqlens_q": edges[0],
            "cu_seqlens_k": edges[1],
            "max_seqlen_q": max(queries),
            "max_seqlen_k": max(keys),
            **self._model.decoder.attention_options(),
        }

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._model.device)
