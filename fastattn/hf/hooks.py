"""Wraps the three methods of transformers that know only its own attention implementations.

Each wrapper passes a model on any other implementation straight through.
"""

import functools
import inspect
import sys
from typing import Any

import transformers
from transformers import GenerationMixin, PreTrainedModel

from fastattn._private import Missing
from fastattn.hf import _transformers, layer_arguments
from fastattn.hf.cache import use_for_generation
from fastattn.hf.names import backend_of
from fastattn.hf.weights import are_collected


def install() -> None:
    def is_ours(model: Any) -> bool:
        return _transformers.implementation(model.config) in backend_of

    def choose_implementation(model: Any, requested_attention: Any, *args: Any, **more: Any) -> Any:
        if requested_attention in backend_of:
            requested_attention = _implementation_for(model, requested_attention)
        return _transformers.choose_implementation(model, requested_attention, *args, **more)

    def prepare_cache(model: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(_transformers.prepare_cache).bind(model, *args, **kwargs).arguments
        given = dict(call["model_kwargs"])
        result = _transformers.prepare_cache(model, *args, **kwargs)
        if is_ours(model) and call["generation_config"].cache_implementation is None:
            use_for_generation(model.config, call["model_kwargs"], given)
        return result

    def switch_for_batching(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if not is_ours(model):
            _transformers.switch_for_batching(manager, model, *args, **kwargs)
        elif not _transformers.layers_update_the_paged_cache():
            raise ValueError(
                f"generate_batch cannot use fastattn in transformers {transformers.__version__}: "
                "upgrade transformers (5.27 can), or call generate"
            )

    # Where a method is missing, transformers goes its own way, which gives no wrong result.
    if not isinstance(_transformers.choose_implementation, Missing):
        PreTrainedModel.get_correct_attn_implementation = choose_implementation  # type: ignore[method-assign, assignment]
    if not isinstance(_transformers.prepare_cache, Missing):
        _transformers.replace_prepare_cache(GenerationMixin, prepare_cache)
    if not isinstance(_transformers.switch_for_batching, Missing):
        manager: Any = transformers.ContinuousBatchingManager
        manager.switch_to_cb_friendly_attn = switch_for_batching


def _implementation_for(model: Any, name: str) -> str | None:
    """What a model that is asked to use `name` gets."""
    layer_arguments.wrap_layers_in(model)
    tables = [
        table
        for cls in type(model).__mro__
        for key, table in getattr(sys.modules.get(cls.__module__), "__dict__", {}).items()
        if key.endswith("ATTENTION_CLASSES") and "eager" in table
    ]
    for table in tables:
        table.setdefault(name, _layer_class(table["eager"], table.get("sdpa")))
    # Only transformers' own classes are sure to have the source from which it judges this.
    is_stock = type(model).__module__.startswith("transformers.")
    return "eager" if is_stock and not tables and not _transformers.can_switch(model) else name


@functools.cache
def _layer_class(eager: Any, sdpa: Any) -> Any:
    """A layer that is as fast as the `sdpa` class, and gives the weights that `eager` gives."""
    if sdpa is None or not issubclass(sdpa, eager):
        return eager
    signature = inspect.signature(eager.forward)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        asked = signature.bind(self, *args, **kwargs).arguments.get("output_attentions")
        return (eager if asked or are_collected() else sdpa).forward(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find a class made here by its name.
        return new_layer, (eager, sdpa), sdpa.__reduce_ex__(self, protocol)[2]

    return type(sdpa.__name__, (sdpa,), {"forward": forward, "__reduce_ex__": reduce})


def new_layer(eager: Any, sdpa: Any) -> Any:
    """Pickled models refer to this function, so it must keep its name and place."""
    return object.__new__(_layer_class(eager, sdpa))
