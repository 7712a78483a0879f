"""Wraps the three methods of transformers that know only its own attention implementations.

Each wrapper passes a model on any other implementation straight through.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers

from fastattn.hf import _transformers, model_classes
from fastattn.hf.cache import use_for_generation
from fastattn.hf.names import backend_of
from fastattn.hf.weights import are_collected
from fastattn.host import subclasses
from fastattn.host.changes import Change, lock


def install(change: Change, watch: Callable[[Any], None]) -> None:
    """Wraps the methods. `watch` is told of each config that asks for our implementation."""

    def is_ours(model: Any) -> bool:
        return _transformers.implementation(model.config) in backend_of

    def choose_implementation(theirs: Any) -> Any:
        def choose(model: Any, requested_attention: Any, *args: Any, **more: Any) -> Any:
            if requested_attention in backend_of:
                with lock:
                    watch(model.config)
                    requested_attention = _implementation_for(model, requested_attention, change)
            return theirs(model, requested_attention, *args, **more)

        return choose

    def prepare_cache(theirs: Any) -> Any:
        signature = inspect.signature(_transformers.prepare_cache)

        def prepare(model: Any, *args: Any, **kwargs: Any) -> Any:
            call = signature.bind(model, *args, **kwargs).arguments
            given = dict(call["model_kwargs"])
            result = theirs(model, *args, **kwargs)
            if is_ours(model) and call["generation_config"].cache_implementation is None:
                use_for_generation(model.config, call["model_kwargs"], given)
            if is_ours(model):
                _restore_mask(call["model_kwargs"], call["generation_config"], call["batch_size"])
            return result

        return prepare

    def switch_for_batching(theirs: Any) -> Any:
        def switch(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
            if not is_ours(model):
                theirs(manager, model, *args, **kwargs)
            elif not _transformers.layers_update_the_paged_cache():
                raise ValueError(
                    "generate_batch cannot use fastattn in transformers "
                    f"{transformers.__version__}: upgrade transformers (5.27 can), or call generate"
                )

        return switch

    wrappers = choose_implementation, prepare_cache, switch_for_batching
    for (owner_name, name), wrap in zip(_transformers.WRAPPED, wrappers, strict=True):
        owner = getattr(transformers, owner_name, None)
        # Where a method is missing, transformers goes its own way, which gives no wrong result.
        if hasattr(owner, name):
            change.set_attribute(owner, name, wrap(getattr(owner, name)))


def _restore_mask(model_kwargs: dict[str, Any], settings: Any, batch: int) -> None:
    """Puts back a mask of ones that `generate` dropped, or falling positions would pack it."""
    positions = model_kwargs.get("position_ids")
    length = _transformers.dropped_mask_length(settings)
    if positions is None or not length or model_kwargs.get("attention_mask") is not None:
        return
    if settings.use_cache and (positions.diff() < 0).any():
        rows = batch * max(settings.num_beams, settings.num_return_sequences)
        model_kwargs["attention_mask"] = positions.new_ones(rows, length)


def _implementation_for(model: Any, name: str, change: Change) -> str | None:
    """The implementation that a model gets when it asks for `name`: "eager" if it cannot switch."""
    model_classes.wrap_classes_in(model, change)
    tables = [
        table
        for cls in type(model).__mro__
        for key, table in getattr(sys.modules.get(cls.__module__), "__dict__", {}).items()
        if key.endswith("ATTENTION_CLASSES") and "eager" in table
    ]
    for table in tables:
        change.add_item(table, name, _layer_class(table["eager"], table.get("sdpa")))
    # Only transformers' own classes are sure to have the source from which it judges this.
    is_stock = type(model).__module__.startswith("transformers.")
    return "eager" if is_stock and not tables and not _transformers.can_switch(model) else name


@dataclass(frozen=True)
class WithEagerWeights:
    """The recipe for a layer that is as fast as its `sdpa` class, and gives `eager`'s weights."""

    eager: Any
    permanent = True  # the model was built with it, so `unpatch` leaves it

    def __call__(self, sdpa: Any) -> dict[str, Any]:
        eager, signature = self.eager, inspect.signature(self.eager.forward)

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            asked = signature.bind(self, *args, **kwargs).arguments.get("output_attentions")
            return (eager if asked or are_collected() else sdpa).forward(self, *args, **kwargs)

        return {"forward": forward}


def _layer_class(eager: Any, sdpa: Any) -> Any:
    if sdpa is None or not issubclass(sdpa, eager):
        return eager
    return subclasses.subclass(sdpa, (WithEagerWeights(eager),))


def new_layer(eager: Any, sdpa: Any) -> Any:
    """Unpickles an attention layer of release 0.2.0, whose files name this function."""
    return object.__new__(_layer_class(eager, sdpa))
