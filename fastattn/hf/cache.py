"""A transformers cache that grows in place."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from fastattn.core import checks
from fastattn.hf.quantized import QuantizedLayer
from fastattn.hf.storage import Lineage, Storage, can_write


class Cache(DynamicCache):
    """A `DynamicCache` that writes each new token beside the old ones and copies none of them.

    `layers[i].keys` and `.values` are views of its buffers. Layers of other kinds, such as those
    of linear attention, stay transformers' own.

    Args:
        config: the model's config, which says which layers have a sliding window. As for
            `DynamicCache`, it can also be each layer's keys and values.
        quantize: "int8" stores keys and values in 8 bits, which is not exact.
        options: those of `DynamicCache`.
    """

    quantize: str | None = None

    def __init__(
        self,
        config: PreTrainedConfig | Iterable[Any] | None = None,
        quantize: str | None = None,
        **options: Any,
    ) -> None:
        self.quantize = checks.choice("quantize", quantize, ("int8",))
        if quantize and not isinstance(config, PreTrainedConfig):
            raise TypeError("an int8 cache needs the model's config")
        if config is None or isinstance(config, PreTrainedConfig):
            super().__init__(config=config, **options)
        else:
            super().__init__(config, **options)
        self._replace_layers()
        if quantize:
            self._quantize_layers()

    def _replace_layers(self) -> None:
        self.layers = [_growing(layer) for layer in self.layers]
        if self.layer_class_to_replicate is DynamicLayer:
            self.layer_class_to_replicate = GrowingLayer

    def _quantize_layers(self) -> None:
        if not any(isinstance(layer, GrowingLayer) for layer in self.layers):
            kinds = ", ".join(sorted({type(layer).__name__ for layer in self.layers}))
            raise ValueError(f"this model has no layer that can be quantized, only: {kinds}")
        self.layers = [
            QuantizedLayer(layer) if isinstance(layer, GrowingLayer) else layer
            for layer in self.layers
        ]

    def reorder_cache(self, beam_idx: Any) -> None:
        lineages: dict[Any, Any] = {}  # most layers have the same one, so it is followed once
        for layer in self.layers:
            if isinstance(layer, GrowingLayer | QuantizedLayer):
                layer.reorder_cache(beam_idx, lineages)
            else:
                layer.reorder_cache(beam_idx)


class GrowingLayer(DynamicLayer):
    """Callers may assign `keys` and `values` as they like: the next update takes those up."""

    keys: Any
    values: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._drop_buffers()

    def _drop_buffers(self) -> None:
        self._keys, self._values = Storage(), Storage()

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        # The first tokens get no spare room, which cross-attention would never use.
        if not self.is_initialized or torch.compiler.is_compiling():
            return DynamicLayer.update(self, key_states, value_states)
        in_place = can_write(key_states)
        keys = self._keys.append(self.keys, key_states, in_place)
        values = self._values.append(self.values, value_states, in_place)
        self.keys, self.values = keys, values
        return keys, values

    def reorder_cache(self, beam_idx: Any, lineages: dict[Any, Any] | None = None) -> None:
        if self.get_seq_length() == 0:
            return
        if torch.compiler.is_compiling():
            super().reorder_cache(beam_idx)
            return
        lineages = {} if lineages is None else lineages

        def follow(lineage: Lineage) -> tuple[Lineage, int]:
            key = (id(lineage.writers), lineage.first, lineage.known, lineage.length)
            if key not in lineages:
                lineages[key] = lineage, lineage.reordered(beam_idx)  # held, so its id stays unique
            return lineages[key][1]

        self.keys, self.values = self._keys.renew(self.keys), self._values.renew(self.values)
        self.keys = self._keys.reorder(self.keys, beam_idx, follow)
        self.values = self._values.reorder(self.values, beam_idx, follow)

    def reset(self) -> None:
        super().reset()
        self._drop_buffers()

    def offload(self) -> None:
        super().offload()
        self._drop_buffers()


class GrowingSlidingLayer(GrowingLayer, DynamicSlidingWindowLayer):
    """The window moves along the buffer, and is copied to a new one when it reaches the end."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = super().update(key_states, value_states)
        self.cumulative_length += key_states.shape[-2]
        past = self.sliding_window - 1
        if getattr(self, "record_past", False):  # assisted decoding will crop
            visible = past + key_states.shape[-2]
            return keys[:, :, -visible:], values[:, :, -visible:]
        if (hidden := keys.shape[2] - past) > 0:
            self.keys, self.values = keys[:, :, hidden:], values[:, :, hidden:]
        return keys, values


def _growing(layer: Any) -> Any:
    """The same layer. Subclasses are left alone, since they have an `update` of their own."""
    classes: Any = {DynamicLayer: GrowingLayer, DynamicSlidingWindowLayer: GrowingSlidingLayer}
    if type(layer) in classes:
        layer.__class__ = classes[type(layer)]
        layer._drop_buffers()
    return layer


def use_for_generation(config: Any, model_kwargs: dict[str, Any], given: dict[str, Any]) -> None:
    """Turns the default cache that `generate` has just put into `model_kwargs` into ours."""
    for name, cache in model_kwargs.items():
        if cache is given.get(name):
            if isinstance(cache, Cache) and config.is_encoder_decoder:
                # The caller's cache is for the decoder's own tokens.
                model_kwargs[name] = EncoderDecoderCache(cache, Cache(config))
        elif isinstance(cache, EncoderDecoderCache):
            _convert(cache.self_attention_cache)
            _convert(cache.cross_attention_cache)
        else:
            _convert(cache)


def _convert(cache: Any) -> None:
    # `generate` would compile a model of only linear attention, were its cache of another class.
    if type(cache) is DynamicCache and not cache.is_compileable:
        cache.__class__ = Cache
        cache._replace_layers()  # type: ignore[attr-defined]
