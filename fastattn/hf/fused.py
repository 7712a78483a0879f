"""Decides whether a call of one of transformers' layers runs fused."""

import inspect
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from fastattn.hf import layer_calls, speculation
from fastattn.hf.describing import ROTATION, Description, describe
from fastattn.hf.layer_calls import Keywords, LayerCall
from fastattn.hf.lazy_mask import LazyMask
from fastattn.hf.weights import are_collected
from fastattn.host import route
from fastattn.host.families import Family, family_of_layer
from fastattn.host.subclasses import original_of
from fastattn.layers import fusing
from fastattn.layers.parts import NotFused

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
    returns_tuple = family.layout.returns_tuple

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return base.forward(self, *args, **kwargs)
        ahead = speculation.current.get()
        out = ahead.take(self, args, kwargs) if ahead else None
        if out is None:
            call = _bound(names, args, kwargs)
            if call is None or (found := _description(self, family, call)) is None:
                return base.forward(self, *args, **kwargs)
            out = (
                ahead.run(self, found, call, args, kwargs)
                if ahead
                else layer_calls.run(found, call)
            )
        return (out,) if returns_tuple else out

    return {"forward": forward}


def _bound(names: list[str], args: tuple[Any, ...], kwargs: Keywords) -> LayerCall | None:
    """Binds a call's arguments, or gives None for those that the layer's own code must refuse."""
    given = dict(zip(names, args, strict=False), **kwargs)
    if len(given) != len(args) + len(kwargs) or not isinstance(given.get("hidden_states"), Tensor):
        return None
    pop = given.pop
    cache, older = pop("cache", None), pop("past_key_values", None)
    return LayerCall(
        pop("hidden_states"),
        pop("attention_mask", None),
        pop("position_embeddings", None),
        older if cache is None else cache,
        pop("encoder_hidden_states", None),
        pop("encoder_attention_mask", None),
        given,
    )


def _description(layer: Any, family: Family, call: LayerCall) -> Description | None:
    """Gives the layer's description, or None if this call needs the layer's own code."""
    x, mask, tables, cache, memory, memory_mask, keywords = call
    masks = [m for m in (mask, memory_mask) if m is not None and type(m) is not LazyMask]
    others = (*(tables or ()), *masks, memory, keywords.get("position_bias"))
    why_not = None
    if keywords.get("output_attentions") or are_collected():
        why_not = "its attention weights are wanted"
    elif x.dim() != 3 or (memory is None) != (family.layout.cross_attention is None):
        why_not = "its inputs are not those of its kind"
    elif cache is not None and is_grad_enabled():
        why_not = "gradients are on, and its cache may need them"
    if why_not:
        route.note(layer, "fused", why_not)
        return None
    found = fusing.description_of(layer, x, partial(_compared, family, tables), others)
    if found is not None and found.rotation:
        rotation = vars(sys.modules[family.source]).get(ROTATION)
        if found.rotation is not rotation or tables is None:
            fusing.forget(layer)
            return None
    return found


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

    call = LayerCall(sample, None, tables, None, memory, None, keywords)
    fusing.compare(layer, found._replace(link=None), partial(layer_calls.run, found, call), own)
    return found
