"""A transformers cache that grows in place."""

import copy
from collections.abc import Iterable
from typing import Any

from transformers import DynamicCache, EncoderDecoderCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer

from fastattn import _torch
from fastattn.core import checks
from fastattn.hf.growing import GrowingLayer, GrowingSlidingLayer, as_growing, as_stock
from fastattn.hf.quantized import QuantizedLayer

__all__ = ["Cache", "GrowingLayer", "GrowingSlidingLayer"]  # where pickles look for them


class Cache(DynamicCache):
    """A `DynamicCache` that writes each new token beside the old ones and copies none of them.

    Layers of other kinds, such as those of linear attention, stay transformers' own.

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
        self.layers = [as_growing(layer) for layer in self.layers]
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
            for layer in cache.cross_attention_cache.layers:
                if isinstance(layer, GrowingLayer):
                    layer.expects_reads = True
        else:
            _convert(cache)


def _convert(cache: Any) -> None:
    # `generate` would compile a model of only linear attention, were its cache of another class.
    if type(cache) is DynamicCache and not cache.is_compileable:
        cache.__class__ = Cache
        cache._replace_layers()  # type: ignore[attr-defined]


def _flatten(cache: Cache) -> tuple[list[Any], Cache | None]:
    """Flattens a cache for `torch.export` as one `DynamicCache`, if that has been registered."""
    if DynamicCache not in _torch.pytree_nodes:
        return [], cache
    stock: Any = copy.copy(cache)
    stock.__class__, stock.layers = DynamicCache, [as_stock(layer) for layer in cache.layers]
    return [stock], None


def _flatten_with_keys(cache: Cache) -> tuple[list[Any], Cache | None]:
    children, context = _flatten(cache)
    return [(_torch.SequenceKey(0), child) for child in children], context


def _unflatten(children: Iterable[Any], cache: Cache | None) -> Any:
    for cache in children:
        _convert(cache)
    return cache


_torch.register_pytree_node(
    Cache,
    _flatten,
    _unflatten,
    serialized_type_name="fastattn.hf.Cache",
    flatten_with_keys_fn=_flatten_with_keys,
)
