"""Switches loaded transformers models to fastattn and back. It does not import transformers."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from fastattn.hf.names import NAME
from fastattn.hf.registration import register

_BEFORE = "_implementations_before_fastattn"


class Layers(NamedTuple):
    """The attention layers of transformers models, by their names in `named_modules`."""

    switched: list[str]
    kept: list[str]  # they have attention code of their own, which transformers cannot swap


def switch(model: Module, name: str = NAME) -> Layers:
    """Switch every transformers model inside `model` to the attention implementation `name`."""
    found = transformers_models(model)
    if not found:
        return Layers([], [])
    if name == NAME:
        register()
    from fastattn.hf._transformers import can_switch, implementation

    for submodel in found:
        before = [(config, implementation(config)) for config in _configs(submodel.config)]
        vars(submodel).setdefault(_BEFORE, before)
    for submodel in found:
        if implementation(submodel.config) != name and can_switch(submodel):
            submodel.set_attn_implementation(name)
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
    for submodel in transformers_models(model):
        from fastattn.hf._transformers import set_implementation

        for config, name in vars(submodel).pop(_BEFORE, ()):
            set_implementation(config, name)


def transformers_models(model: Module) -> list[Any]:
    if "transformers.modeling_utils" not in sys.modules:
        return []
    pretrained = sys.modules["transformers.modeling_utils"].PreTrainedModel
    return [module for module in model.modules() if isinstance(module, pretrained)]


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for key in config.sub_configs:
        if (inner := getattr(config, key, None)) is not None:
            yield from _configs(inner)


def _attention_layers(module: Module, path: str) -> Iterator[tuple[str, Module]]:
    """transformers marks them in no way, but names them all alike. torch's own are left out."""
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
