"""Runs one call of a described transformers layer."""

import contextlib
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers import EncoderDecoderCache

from fastattn.backends import cpu
from fastattn.core.errors import Refusal
from fastattn.core.problem import Problem
from fastattn.hf._transformers import update_cache
from fastattn.hf.attention import attention_forward, plan_attention
from fastattn.hf.cache import Cache
from fastattn.hf.describing import Description, Heads
from fastattn.hf.growing import GrowingLayer, GrowingSlidingLayer
from fastattn.hf.quantized import QuantizedLayer
from fastattn.hf.storage import can_write
from fastattn.layers import description
from fastattn.layers.heads import Rotary, prepare_heads, split_heads
from fastattn.layers.planned import Attention

Keywords = dict[str, Any]

_WRITTEN_IN_PLACE = (GrowingLayer, GrowingSlidingLayer, QuantizedLayer)


class LayerCall(NamedTuple):
    """The arguments of a layer's `forward`."""

    x: Tensor
    mask: Any
    tables: Any  # the cosines and sines of rotary positions
    cache: Any
    memory: Tensor | None  # what cross-attention attends to
    memory_mask: Any
    keywords: Keywords  # the rest, which go to attention


def run(found: Description, call: LayerCall) -> Tensor:
    """Runs the layer in one native call, or where that cannot attend, with attention in Python."""
    planner = Planner(call)
    stored = _keys_of_memory(found.cross, call) if found.cross else None
    cross = planner.cross_attention(found.cross, *stored) if found.cross and stored else ()
    if cross is not None and (own := planner.self_attention(found)):
        return cpu.run_layer(call.x, found.layer, (own, *cross))

    def attend_to_self(projected: Tensor) -> Tensor:
        q, k, v = split_heads(projected, found.own.counts, found.own.dim)
        if found.rotation or found.own.norms:
            prepare_heads((q, k, v), planner.rotary if found.rotation else None, found.own.norms)
        if planner.cache is not None:
            k, v = update_cache(planner.cache, k, v, found.own.layer_index, call.keywords)
        return _attend(found.own, q, k, v, call.mask, call.keywords)

    def attend_to_memory(heads: Heads, k: Tensor, v: Tensor, projected: Tensor) -> Tensor:
        (q,) = split_heads(projected, heads.counts[:1], heads.dim)
        return _attend(heads, q, k, v, call.memory_mask, call.keywords)

    others = [partial(attend_to_memory, found.cross, *stored)] if found.cross and stored else []
    return description.run(found.layer, call.x, attend_to_self, *others)


class Planner:
    """Plans the attention of layers that get the same call, to run inside their native calls."""

    def __init__(self, call: LayerCall) -> None:
        self._call, cache, tables = call, call.cache, call.tables
        self._batch, self._length, _ = call.x.shape
        self._dtype = call.x.dtype
        self.cache = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
        self.rotary = tables and Rotary(tables[0], tables[1], tables[0].shape[-1])
        is_ours = type(self.cache) is Cache and "update" not in vars(self.cache)
        is_writable = is_ours and not self.cache.offloading and can_write()
        self._cache_layers = self.cache.layers if is_writable else ()
        # The last layer's kind of attention, and what follows from it.
        self._kind = ""
        self._key_count: int | None = None
        self._problem: Problem | None = None

    def self_attention(self, found: Description) -> Attention | None:
        """Plans it and claims the new tokens' rows in the cache, or gives None and claims none."""
        heads = found.own
        if heads.kind != self._kind:
            self._new_keys = self._batch, heads.counts[1], self._length, heads.dim
            self._kind, self._key_count = heads.kind, None
        stored = destination = None
        key_count = self._length
        if self.cache is not None:
            index, layers = heads.layer_index, self._cache_layers
            layer: Any = layers[index] if index is not None and index < len(layers) else None
            if type(layer) not in _WRITTEN_IN_PLACE:
                return None
            if (claimed := layer.claim(self._new_keys, self._dtype)) is None:
                return None
            destination, first = claimed
            stored = destination.keys, destination.values, first
            key_count += destination.rows - first
        if key_count != self._key_count:
            sizes, call = (self._batch, self._length, key_count), self._call
            self._key_count, self._problem = key_count, None
            # The layer then attends in Python, which raises the same if the call is a real one.
            with contextlib.suppress(Refusal, RuntimeError):
                self._problem = plan_attention(heads, sizes, self._dtype, call.mask, call.keywords)
        rotary = self.rotary if found.rotation else None
        attention = Attention(self._problem, stored, rotary, heads.norms, destination)
        # A cap on the scores depends on their level, which an int8 cache's offsets change.
        is_shifted = destination is not None and destination.key_offsets is not None
        if self._problem is None or (is_shifted and heads.softcap is not None):
            self.give_back(found, attention)
            return None
        return attention

    def give_back(self, found: Description, attention: Attention) -> None:
        """Undoes the claim of `self_attention`."""
        if attention.stored and attention.destination:
            layer = self._cache_layers[found.own.layer_index]
            layer.give_back(attention.destination.rows, attention.stored[2])

    def cross_attention(self, heads: Heads, k: Tensor, v: Tensor) -> tuple[Attention] | None:
        is_plain = type(k) is type(v) is Tensor and k.stride(3) == v.stride(3) == 1
        if not is_plain or len(k) != self._batch:
            return None
        sizes, call = (self._batch, self._length, k.shape[2]), self._call
        problem = plan_attention(heads, sizes, self._dtype, call.memory_mask, call.keywords)
        return problem and (Attention(problem, (k, v, 0)),)


def _attend(heads: Heads, q: Tensor, k: Tensor, v: Tensor, mask: Any, keywords: Keywords) -> Tensor:
    options: Keywords = keywords | {"scaling": heads.scaling, "backend": heads.backend}
    if heads.softcap is not None:
        options["softcap"] = heads.softcap
    return attention_forward(heads.module, q, k, v, mask, **options)[0].flatten(2)


def _keys_of_memory(heads: Heads, call: LayerCall) -> tuple[Tensor, Tensor]:
    """Cross-attention's keys and values: projected at the first step, and then from the cache."""
    index, cache = heads.layer_index, call.cache
    if isinstance(cache, EncoderDecoderCache):
        was_filled, cache.is_updated[index] = cache.is_updated.get(index), True
        cache = cache.cross_attention_cache
        if was_filled and cache:
            layer = cache.layers[index]  # a read would make beam search copy it at every step
            return layer.peek() if type(layer) is GrowingLayer else (layer.keys, layer.values)
    assert call.memory is not None
    k, v = split_heads(cpu.linear(call.memory, heads.memory), heads.counts[1:], heads.dim)
    return (k, v) if cache is None else update_cache(cache, k, v, index, call.keywords)
