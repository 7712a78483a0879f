"""Converts one of torch's attention modules, or a module that calls torch's function, and back."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from fastattn import _torch
from fastattn.dropin import callers, checkpoints, hook, switch
from fastattn.dropin.compiling import CompiledScope
from fastattn.host import marks, subclasses
from fastattn.host.scope import Scope
from fastattn.host.subclasses import class_of, set_class
from fastattn.nn import MultiheadAttention, _stay_in_use


def convert(module: Any, calls_sdpa: bool) -> None:
    """Converts a module in place. With `calls_sdpa`, its calls of torch's function become ours."""
    is_torchs = isinstance(module, torch.nn.MultiheadAttention)
    if is_torchs and not isinstance(module, MultiheadAttention):
        if class_of(module) is torch.nn.MultiheadAttention:
            set_class(module, MultiheadAttention)
        else:  # a subclass keeps its own methods, and reaches ours where it reached torch's
            subclasses.add(module, MultiheadAttention)
        module._set_up(module.num_heads)
        module._was_converted = True
    if calls_sdpa:
        subclasses.add(module, with_our_sdpa)
        if "forward" in vars(module):
            subclasses.add(module, with_our_sdpa_around_hooks)


def restore(module: Any) -> None:
    subclasses.remove(module)
    if vars(module).pop("_was_converted", False):
        del module.num_kv_heads
        _torch.remove_forward_pre_hook(module, _stay_in_use)
        if class_of(module) is MultiheadAttention:
            set_class(module, torch.nn.MultiheadAttention)


def with_our_sdpa(base: Any) -> dict[str, Any]:
    """The recipe for a module in whose methods torch's function is ours."""
    return {name: _in_scope(method) for name, method in callers.calling_methods(base).items()}


def with_our_sdpa_around_hooks(base: Any) -> dict[str, Any]:
    """The recipe that scopes `__call__` too, since a wrapper of `forward` may keep calling the old
    class's method."""
    return {"__call__": _in_scope(base.__call__)}


def _in_scope(method: Callable[..., Any]) -> Callable[..., Any]:
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            with CompiledScope(marks.precision_of(self)):
                return method(self, *args, **kwargs)
        if not (hook.CHANGE.is_made and checkpoints.CHANGE.is_made):
            for change in switch.CHANGES:  # an old pickle has no `Hold`
                change.hold(self)
        with Scope(marks.precision_of(self), is_patch=True):
            return method(self, *args, **kwargs)

    return run


def new_converted(make: Any, arguments: list[Any], calls_sdpa: bool) -> Any:
    """Unpickles a converted module of release 0.2.0, whose files name this function."""
    module = make(*arguments)
    is_torchs = isinstance(module, torch.nn.MultiheadAttention)
    recipes: list[subclasses.Recipe] = [with_our_sdpa] if calls_sdpa else []
    if is_torchs and not isinstance(module, MultiheadAttention):
        recipes.insert(0, MultiheadAttention)
    module.__class__ = subclasses.subclass(module.__class__, tuple(recipes))
    return module
