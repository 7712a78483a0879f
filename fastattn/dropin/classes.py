"""Converts one module, and back, by changing its class.

That keeps its identity, parameters, hooks and attributes, and also serves its copies and replicas.
"""

import functools
from types import MethodType
from typing import Any

import torch
from torch.nn.utils import parametrize

from fastattn import _torch
from fastattn.dropin import callers, override
from fastattn.dropin.encoder_layer import TransformerEncoderLayer
from fastattn.nn import MultiheadAttention, _stay_in_use


def convert(module: Any, calls_sdpa: bool) -> None:
    """With `calls_sdpa`, its calls of torch's function become ours."""
    if hasattr(module, "_class_before_patch"):
        return
    was_torchs = isinstance(module, torch.nn.MultiheadAttention) and not (
        isinstance(module, MultiheadAttention)
    )
    if was_torchs or calls_sdpa:
        set_class(module, _converted_class(class_of(module), calls_sdpa))
    if was_torchs:
        module._set_up(module.num_heads)
        module._was_converted = True


def convert_encoder_layer(layer: torch.nn.TransformerEncoderLayer) -> None:
    set_class(layer, TransformerEncoderLayer)


def restore(module: Any) -> None:
    kind = class_of(module)
    original = vars(kind).get("_class_before_patch", kind)
    if kind is TransformerEncoderLayer:
        original = torch.nn.TransformerEncoderLayer
    if vars(module).pop("_was_converted", False):
        del module.num_kv_heads
        _torch.remove_forward_pre_hook(module, _stay_in_use)
        original = torch.nn.MultiheadAttention if original is MultiheadAttention else original
    if original is not kind:
        set_class(module, original)


def class_of(module: Any) -> Any:
    # A parametrized module has a class of its own, which torch later strips by taking its base.
    return type(module).__base__ if parametrize.is_parametrized(module) else type(module)


def set_class(module: Any, kind: type) -> None:
    # Offloading hooks keep the bound `forward` of the class that the module had.
    bound = {
        attribute: method.__name__
        for attribute, method in vars(module).items()
        if isinstance(method, MethodType) and method.__self__ is module
        if getattr(type(module), method.__name__, None) is method.__func__
    }
    if parametrize.is_parametrized(module):
        type(module).__bases__ = (kind,)
    else:
        module.__class__ = kind
    for attribute, name in bound.items():
        vars(module)[attribute] = MethodType(getattr(kind, name), module)


@functools.cache
def _converted_class(original: Any, calls_sdpa: bool) -> Any:
    """A subclass keeps its own methods, and reaches ours where it would have reached torch's."""
    if original in (torch.nn.MultiheadAttention, MultiheadAttention):
        return MultiheadAttention

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle would find the original class under this one's name.
        make, arguments, *state = original.__reduce_ex__(self, protocol)
        arguments = [original if argument is type(self) else argument for argument in arguments]
        return new_converted, (make, arguments, calls_sdpa), *state

    methods = callers.calling_methods(original) if calls_sdpa else {}
    members = {name: override.overridden(method) for name, method in methods.items()}
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    ours = {"__reduce_ex__": reduce, "_class_before_patch": original}
    is_torchs = issubclass(original, torch.nn.MultiheadAttention)
    bases = (original, MultiheadAttention) if is_torchs else (original,)
    return type(original)(original.__name__, bases, members | names | ours)


def new_converted(make: Any, arguments: list[Any], calls_sdpa: bool) -> Any:
    """Pickled models refer to this function, so it must keep its name and place."""
    module = make(*arguments)
    module.__class__ = _converted_class(module.__class__, calls_sdpa)
    return module
