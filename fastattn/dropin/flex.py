"""Puts our kernels under torch's `flex_attention`, which on a CPU has no backward pass.

That function is plain Python, and has raised before it reaches the dispatcher. So its code object
is replaced, which every import of it and every `torch.compile` of it sees.
"""

import importlib.abc
import importlib.util
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastattn import _torch
from fastattn.dropin import compiling
from fastattn.flex import flex_attention
from fastattn.host import changes, route, scope
from fastattn.host.changes import Change

MODULE, NAME = "torch.nn.attention.flex_attention", "flex_attention"
_NOT_ON_A_CPU = "off the CPU, torch has a kernel of its own for it"

# Of torch's module, in whose globals `_stand_in` runs.
fastattn_divert: Callable[..., Any]
fastattn_original: Callable[..., Any]


def _stand_in(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    return fastattn_divert(fastattn_original, (query, key, value, *args), kwargs)  # noqa: F821


def _divert(theirs: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    reason = None if isinstance(args[0], Tensor) and args[0].is_cpu else _NOT_ON_A_CPU
    if not is_dynamo_compiling():
        return route.divert(NAME, flex_attention, theirs, args, kwargs, reason)
    mode = compiling.active_mode()
    if reason or (mode is None and not _is_switched()):
        return theirs(*args, **kwargs)
    asked = (mode.precision if mode is not None else None) or scope.enabled_precision
    return flex_attention(*args, **kwargs, precision=route.usable(asked, args[:3]))


@_torch.constant_when_compiled
def _is_switched() -> bool:
    """Whether a switch is on at compile time. The results are the same if it is later off."""
    return route.why_not_switched(scope.current()) is None


def _replace_code(change: Change, module: ModuleType) -> None:
    function = getattr(module, NAME)
    original = FunctionType(function.__code__, function.__globals__, NAME, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    change.set_attribute(module, "fastattn_divert", _divert)
    change.set_attribute(module, "fastattn_original", original)
    change.set_attribute(function, "__signature__", inspect.signature(function))
    for name, value in (("__code__", _stand_in.__code__), ("__defaults__", None)):
        change.on_undo(setattr, function, name, getattr(function, name))
        setattr(function, name, value)


class _AtImport(importlib.abc.MetaPathFinder):
    """Replaces torch's function once its module is imported, which loads torch's compiler."""

    def __init__(self, change: Change) -> None:
        self._change, self._is_searching = change, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != MODULE or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def execute_and_replace(module: ModuleType) -> None:
            execute(module)
            with changes.lock:
                if self in sys.meta_path:
                    _replace_code(self._change, module)

        spec.loader.exec_module = execute_and_replace
        return spec


def _install(change: Change) -> None:
    if MODULE in sys.modules:
        _replace_code(change, sys.modules[MODULE])
    else:
        finder = _AtImport(change)
        sys.meta_path.insert(0, finder)
        change.on_undo(sys.meta_path.remove, finder)


CHANGE = Change(NAME, _install)
