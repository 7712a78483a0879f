"""Switches loaded transformers models to fastattn and back. It does not import transformers."""

import inspect
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from fastattn.hf import registration
from fastattn.hf.names import NAME, backend_of
from fastattn.host import changes

_BEFORE = "_implementations_before_fastattn"  # pickled models have this attribute
_switched: weakref.WeakSet[Module] = weakref.WeakSet()  # some may share a config


class Layers(NamedTuple):
    """The attention layers of transformers models, by their names in `named_modules`."""

    switched: list[str]
    kept: list[str]  # they have attention code of their own, which transformers cannot swap


def switch(model: Module, name: str = NAME) -> Layers:
    """Switch every transformers model inside `model` to the attention implementation `name`."""
    found = transformers_models(model)
    if not found:
        return Layers([], [])
    for submodel in found:
        registration.CHANGE.hold(submodel)
    from fastattn.hf._transformers import can_switch, implementation, set_implementation

    with changes.lock:
        first = _first_implementations()
        for submodel in found:
            before = [(x, first.get(id(x), implementation(x))) for x in _configs_in(submodel)]
            vars(submodel).setdefault(_BEFORE, before)
            _switched.add(submodel)
    for submodel in found:
        if implementation(submodel.config) != name and can_switch(submodel):
            submodel.set_attn_implementation(name)
        if implementation(submodel.config) == name:
            for config in _copied_configs(submodel):
                set_implementation(config, name)
                registration.watch(config)
    layers = Layers([], [])
    inside = {module for submodel in found for module in submodel.modules()}
    for path, layer in _attention_layers(model, ""):
        if layer in inside:
            is_ours = any(
                _uses_interface(module) and implementation(module.config) == name
                for module in layer.modules()
            )
            (layers.switched if is_ours else layers.kept).append(path)
    return layers


def unswitch(model: Module) -> None:
    """Give every transformers model inside `model` the attention that it had before `switch`."""
    found = [submodel for submodel in transformers_models(model) if _BEFORE in vars(submodel)]
    if not found:
        return
    from fastattn.hf._transformers import implementation, set_implementation

    with changes.lock:
        _switched.difference_update(found)
        still_in_use = _first_implementations()
        for submodel in found:
            before = {id(config): (config, name) for config, name in vars(submodel).pop(_BEFORE)}
            _, own = before.get(id(submodel.config), (None, None))
            for config in _copied_configs(submodel):  # of a layer that was copied since
                if implementation(config) in backend_of:
                    before.setdefault(id(config), (config, own))
            for config, name in before.values():
                if id(config) not in still_in_use:
                    set_implementation(config, name)


def transformers_models(model: Module) -> list[Any]:
    if "transformers.modeling_utils" not in sys.modules:
        return []
    pretrained = sys.modules["transformers.modeling_utils"].PreTrainedModel
    return [module for module in model.modules() if isinstance(module, pretrained)]


def _first_implementations() -> dict[int, str | None]:
    """What each config of a switched model had before, by the config's id."""
    return {id(config): name for model in _switched for config, name in vars(model)[_BEFORE]}


def _configs_in(model: Any) -> list[Any]:
    configs = [inner for each in transformers_models(model) for inner in _configs(each.config)]
    return configs + _copied_configs(model)


def _copied_configs(model: Any) -> list[Any]:
    """The configs of layers that were deep-copied, which transformers does not switch."""
    configs = [vars(module).get("config") for module in model.modules() if _uses_interface(module)]
    own = {id(inner) for each in transformers_models(model) for inner in _configs(each.config)}
    return [x for x in configs if type(x) is type(model.config) and id(x) not in own]


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for key in config.sub_configs:
        if (inner := getattr(config, key, None)) is not None:
            yield from _configs(inner)


def _attention_layers(module: Module, path: str) -> Iterator[tuple[str, Module]]:
    """The attention layers, known only by their names, with their paths. Not torch's own."""
    if type(module).__name__.endswith("Attention") or _uses_interface(module):
        if not any(isinstance(inner, torch.nn.MultiheadAttention) for inner in module.modules()):
            yield path, module
        return
    for name, child in module.named_children():
        yield from _attention_layers(child, f"{path}.{name}" if path else name)


def _uses_interface(module: Module) -> bool:
    forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
    names = forward.__code__.co_names if hasattr(forward, "__code__") else ()
    return "ALL_ATTENTION_FUNCTIONS" in names and hasattr(module, "config")
