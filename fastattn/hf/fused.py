"""Runs a call of one of transformers' layers fused. The model keeps its own loop over them."""

import inspect
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from transformers import EncoderDecoderCache

from fastattn.backends import cpu
from fastattn.hf._transformers import update_cache
from fastattn.hf.attention import attention_forward, plan_attention
from fastattn.hf.cache import Cache
from fastattn.hf.describing import ROTATION, Description, Heads, describe
from fastattn.hf.growing import GrowingLayer, GrowingSlidingLayer
from fastattn.hf.lazy_mask import LazyMask
from fastattn.hf.weights import are_collected
from fastattn.host import route
from fastattn.host.families import Family, family_of_layer
from fastattn.host.subclasses import original_of
from fastattn.layers import fusing
from fastattn.layers.description import run
from fastattn.layers.heads import Destination, Rotary, prepare_heads, split_heads
from fastattn.layers.parts import NotFused
from fastattn.layers.planned import Attention, stand_in

Keywords = dict[str, Any]

# The parameters of a layer's `forward` whose meaning we know. Its other keywords go to attention.
_PARAMETERS = {
    *("self", "hidden_states", "attention_mask", "position_embeddings", "position_ids"),
    *("cache", "past_key_values", "use_cache", "encoder_hidden_states", "encoder_attention_mask"),
    *("position_bias", "output_attentions", "kwargs"),
}


def fused(base: Any) -> dict[str, Any]:
    """The recipe for a layer in the table of families. Pickled models refer to it."""
    family = family_of_layer(original_of(base))
    assert family is not None
    names = list(inspect.signature(base.forward).parameters)[1:]
    source = vars(sys.modules[family.source])

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            call = dict(zip(names, args, strict=False), **kwargs)
            if len(call) == len(args) + len(kwargs):
                out = _call(self, family, source, call)
                if out is not None:
                    return (out,) if family.layout.returns_tuple else out
        return base.forward(self, *args, **kwargs)

    return {"forward": forward}


def _call(layer: Any, family: Family, source: Keywords, call: Keywords) -> Tensor | None:
    """None if the layer must run its own code. What stays in `call` is for attention."""
    pop = call.pop
    x, mask, tables = (
        pop("hidden_states", None),
        pop("attention_mask", None),
        pop("position_embeddings", None),
    )
    cache, older = pop("cache", None), pop("past_key_values", None)
    cache = older if cache is None else cache
    memory, memory_mask = pop("encoder_hidden_states", None), pop("encoder_attention_mask", None)
    if not isinstance(x, Tensor):
        return None
    masks = [m for m in (mask, memory_mask) if m is not None and type(m) is not LazyMask]
    others = (*(tables or ()), *masks, memory, call.get("position_bias"))
    why_not = None
    if call.get("output_attentions") or are_collected():
        why_not = "its attention weights are wanted"
    elif x.dim() != 3 or (memory is None) != (family.layout.cross_attention is None):
        why_not = "its inputs are not those of its kind"
    elif cache is not None and is_grad_enabled():
        why_not = "gradients are on, and its cache may need them"
    if why_not:
        route.note(layer, "fused", why_not)
        return None
    found = fusing.description_of(layer, x, partial(_compared, family, tables), others)
    if found is None:
        return None
    if found.rotation and (found.rotation is not source.get(ROTATION) or tables is None):
        fusing.forget(layer)
        return None
    return _run(found, x, mask, tables, cache, call, memory, memory_mask)


def _run(
    found: Description,
    x: Tensor,
    mask: Any,
    tables: Any,
    cache: Any,
    keywords: Keywords,
    memory: Tensor | None = None,
    memory_mask: Any = None,
) -> Tensor:
    layer, own, cross, rotation = found
    batch, length, _ = x.shape
    rotary = Rotary(tables[0], tables[1], tables[0].shape[-1]) if rotation else None
    own_cache = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
    stored = destination = problem = None
    seen = length
    if own_cache is not None and (growing := _growing_layer(own_cache, own.layer_index)):
        like = stand_in((batch, own.counts[1], length, own.dim), x.dtype)
        if claimed := growing.claim(like, like):
            buffers, row, first = claimed
            stored = buffers.keys, buffers.values, first
            destination = Destination(buffers.keys, buffers.values, row)
            own_cache, seen = None, row + length - first
    if own_cache is None:
        problem = plan_attention(own, (batch, length, seen), x.dtype, mask, keywords)
    attentions: Any = (Attention(problem, stored, rotary, own.norms, destination),)
    if cross is not None and memory is not None:
        keys, values = _keys_of_memory(cross, memory, cache, keywords)
        is_plain = type(keys) is type(values) is Tensor and keys.stride(3) == values.stride(3) == 1
        if problem and is_plain and len(keys) == batch:
            problem = plan_attention(
                cross, (batch, length, keys.shape[2]), x.dtype, memory_mask, keywords
            )
        else:
            problem = None
        attentions += (Attention(problem, (keys, values, 0)),)
    if problem:
        return cpu.run_layer(x, layer, attentions)
    calls: Any = zip((own, cross), attentions, (mask, memory_mask), (own_cache, None), strict=False)
    return run(layer, x, *[partial(_attend, keywords, *each) for each in calls])


def _attend(
    keywords: Keywords, heads: Heads, steps: Attention, mask: Any, cache: Any, projected: Tensor
) -> Tensor:
    """The same steps in Python, for what only `attention_forward` or the cache itself can do."""
    q, *new = split_heads(projected, heads.counts[: 1 if heads.memory else 3], heads.dim)
    if steps.rotary or steps.norms or steps.destination:
        prepare_heads((q, *new), steps.rotary, steps.norms, steps.destination)
    k, v = steps.stored[:2] if steps.stored else new
    if steps.stored and steps.destination:
        rows = slice(steps.stored[2], steps.destination.rows + q.shape[2])
        k, v = k[:, :, rows], v[:, :, rows]
    if cache is not None:
        k, v = update_cache(cache, k, v, heads.layer_index, keywords)
    options: Keywords = keywords | {"scaling": heads.scaling, "backend": heads.backend}
    if heads.softcap is not None:
        options["softcap"] = heads.softcap
    return attention_forward(heads.module, q, k, v, mask, **options)[0].flatten(2)


def _growing_layer(cache: Any, index: int | None) -> GrowingLayer | None:
    if type(cache) is not Cache or cache.offloading or "update" in cache.__dict__:
        return None
    layer: Any = cache.layers[index] if index is not None and index < len(cache.layers) else None
    return layer if type(layer) in (GrowingLayer, GrowingSlidingLayer) else None


def _keys_of_memory(heads: Heads, memory: Tensor, cache: Any, keywords: Keywords) -> Any:
    """They are projected at the first step, and then come from the cache."""
    index = heads.layer_index
    if isinstance(cache, EncoderDecoderCache):
        was_filled, cache.is_updated[index] = cache.is_updated.get(index), True
        cache = cache.cross_attention_cache
        if was_filled and cache:
            layer = cache.layers[index]  # a read would make beam search copy it at every step
            return layer.peek() if type(layer) is GrowingLayer else (layer.keys, layer.values)
    k, v = split_heads(cpu.linear(memory, heads.memory), heads.counts[1:], heads.dim)
    return (k, v) if cache is None else update_cache(cache, k, v, index, keywords)


def _compared(family: Family, tables: Any, layer: Any, x: Tensor) -> Description:
    forward = family.class_named(family.layer).forward
    if unknown := inspect.signature(forward).parameters.keys() - _PARAMETERS:
        raise NotFused(f"its forward takes {min(unknown)}, which we do not know")
    found = describe(layer, family)
    sample = fusing.sample_of(x, found.layer[0].inner.weights[0].matrix.shape[1])
    given: Keywords = {"attention_mask": None}
    steps = torch.arange(sample.shape[1], dtype=torch.float32, device="cpu")
    if tables is not None:  # those of the call may not turn at all, as at position 0
        angles = steps[None, :, None] * torch.linspace(1, 2, tables[0].shape[-1], device="cpu")
        tables = given["position_embeddings"] = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    elif found.rotation:
        raise fusing.Undecided("it got no rotary positions")
    memory = None
    if found.cross:
        memory = given["encoder_hidden_states"] = sample.flip(2)
    keywords: Keywords = {}
    if "position_bias" in inspect.signature(forward).parameters:
        keywords["position_bias"] = (steps[:, None] * steps).sin().to(x.dtype)

    def own() -> Tensor:
        out = forward(layer, sample, **given, **keywords)
        return out[0] if family.layout.returns_tuple and isinstance(out, tuple) else out

    fusing.compare(
        layer, found, lambda: _run(found, sample, None, tables, None, keywords, memory), own
    )
    return found
