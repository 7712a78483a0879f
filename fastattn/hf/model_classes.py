"""Wraps the few methods of particular transformers models that would work against a patch.

Some layers do not pass an argument on to the attention function. They do pass on the keywords that
they do not know, so the argument goes along under a new name.
"""

import functools
import inspect
import sys
from types import MethodType
from typing import Any

import torch

from fastattn.hf._transformers import implementation, set_implementation
from fastattn.hf.names import backend_of
from fastattn.host.changes import Change

_PREFIX = "fastattn_"
# Their `generate` switches the model to `eager` for one request, and does not switch it back.
_SWITCH_TO_EAGER = ("WhisperGenerationMixin",)
_wrappers: dict[Any, Any] = {}  # by the function that each wraps
_wrapped_modules: dict[str, None] = {}


def withheld_argument(kwargs: dict[str, Any], name: str) -> Any:
    return kwargs.get(_PREFIX + name)


def wrap_classes_in(model: torch.nn.Module, change: Change) -> None:
    """Wraps the classes of the model's Python modules. The model may have no layers yet."""
    for cls in type(model).__mro__:
        wrap_classes_of(cls.__module__, change)
    # accelerate's hooks (`device_map`) hold on to the method as it was when the model was loaded.
    for layer in model.modules():
        for name in ("forward", "_old_forward"):
            wrapper = _wrappers.get(getattr(vars(layer).get(name), "__func__", None))
            if wrapper is not None:
                setattr(layer, name, MethodType(wrapper, layer))


def wrap_classes_of(module_name: str, change: Change) -> None:
    if module_name in _wrapped_modules or module_name not in sys.modules:
        return
    change.add_item(_wrapped_modules, module_name, None)
    for cls in list(vars(sys.modules[module_name]).values()):
        if not isinstance(cls, type):
            continue
        if cls.__name__ in _SWITCH_TO_EAGER and cls.__module__ != module_name:
            wrap_classes_of(cls.__module__, change)
        elif cls.__name__ in _SWITCH_TO_EAGER:
            change.set_attribute(cls, "generate", _switching_back(vars(cls)["generate"]))
        elif cls.__module__ == module_name and issubclass(cls, torch.nn.Module):
            forward = vars(cls).get("forward")
            if forward and (places := _withheld(forward)):
                change.add_item(_wrappers, forward, _passing_on(forward, places))
                change.set_attribute(cls, "forward", _wrappers[forward])


def _withheld(forward: Any) -> dict[str, int]:
    """The arguments that this `forward` does not pass on to attention, with their positions."""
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


def _switching_back(generate: Any) -> Any:
    @functools.wraps(generate)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        before = implementation(self.config)
        try:
            return generate(self, *args, **kwargs)
        finally:
            if before in backend_of and implementation(self.config) == "eager":
                set_implementation(self.config, before)

    return wrapper


def _is_ours(layer: Any) -> bool:
    return hasattr(layer, "config") and implementation(layer.config) in backend_of
