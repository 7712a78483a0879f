"""Brings the attention function those arguments of a layer that the layer does not pass on.

Layers do pass on the keywords that they do not know, so the argument goes along under a new name.
"""

import functools
import inspect
import sys
from types import MethodType
from typing import Any

import torch

from fastattn.hf._transformers import implementation
from fastattn.hf.names import backend_of

_PREFIX = "fastattn_"
_wrappers: dict[Any, Any] = {}  # by the function that each wraps


def find(kwargs: dict[str, Any], name: str) -> Any:
    return kwargs.get(_PREFIX + name)


def wrap_layers_in(model: torch.nn.Module) -> None:
    """The model may have no layers yet."""
    for cls in type(model).__mro__:
        wrap_layers_of(cls.__module__)
    # accelerate's hooks (`device_map`) hold on to the method as it was when the model was loaded.
    for layer in model.modules():
        for name in ("forward", "_old_forward"):
            wrapper = _wrappers.get(getattr(vars(layer).get(name), "__func__", None))
            if wrapper is not None:
                setattr(layer, name, MethodType(wrapper, layer))


@functools.cache
def wrap_layers_of(module_name: str) -> None:
    """Wraps the few layers in this Python module that need it."""
    for cls in list(getattr(sys.modules.get(module_name), "__dict__", {}).values()):
        is_own = isinstance(cls, type) and cls.__module__ == module_name
        if is_own and issubclass(cls, torch.nn.Module) and "forward" in vars(cls):
            places = _withheld(cls.forward)
            if places:
                _wrappers[cls.forward] = cls.forward = _passing_on(cls.forward, places)


def _withheld(forward: Any) -> dict[str, int]:
    """The names of the arguments, with their positions."""
    code = getattr(inspect.unwrap(forward), "__code__", None)
    if code is None or "ALL_ATTENTION_FUNCTIONS" not in code.co_names:
        return {}
    if not code.co_flags & inspect.CO_VARKEYWORDS:
        return {}
    wanted = ["output_attentions"] + ["attention_mask"] * ("block_indices" in code.co_varnames)
    parameters = list(inspect.signature(forward).parameters)[1:]
    return {name: parameters.index(name) for name in wanted if name in parameters}


def _passing_on(forward: Any, places: dict[str, int]) -> Any:
    @functools.wraps(forward)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        for name, place in places.items():
            value = args[place] if place < len(args) else kwargs.get(name)
            if value is not None and value is not False and _is_ours(self):
                kwargs[_PREFIX + name] = value
        return forward(self, *args, **kwargs)

    return wrapper


def _is_ours(layer: Any) -> bool:
    return hasattr(layer, "config") and implementation(layer.config) in backend_of
