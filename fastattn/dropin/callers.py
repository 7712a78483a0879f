"""Finds out from a module's code how it computes attention. Nothing is run."""

import contextlib
import dis
import functools
import inspect
import re
from collections.abc import Iterator, Set
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.nn import Module

from fastattn import _torch
from fastattn.dropin import flex

_SDPA = "scaled_dot_product_attention"
# torch's two functions, and two callers of the first: torch's, and diffusers' table of back ends.
_LEAD_TO_SDPA = {_SDPA, flex.NAME, "multi_head_attention_forward", "dispatch_attention_fn"}
_OTHER_KERNELS = re.compile(r"flash_attn|memory_efficient_attention|sageattn")
_ATTENTION = re.compile("attention|attn", re.IGNORECASE)
_FLAG = re.compile("fused_attn|flash|sdpa")
_SOFTMAXES = {"softmax", "Softmax"}
_PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum", "@"}
_DEPTH = 3  # of helper functions


def calls_sdpa(module: Module) -> bool:
    """Whether a method, or a callable that it holds (a diffusers processor), reaches SDPA."""
    return bool(_names_of_module(module) & _LEAD_TO_SDPA)


def calling_methods(kind: type) -> dict[str, FunctionType]:
    """The ordinary methods that reach torch's function, with `forward` in any case."""
    found = {name: inspect.getattr_static(kind, name) for name in ("forward", *_methods(kind))}
    return {
        name: method
        for name, method in found.items()
        if isinstance(method, FunctionType)
        and (name == "forward" or _names_of(method, _DEPTH) & _LEAD_TO_SDPA)
    }


def is_named_attention(module: Module) -> bool:
    """Whether it is an innermost module named like attention. Its code may hide what it calls."""
    is_named = (_ATTENTION.search(type(part).__name__) for part in module.modules())
    return bool(next(is_named) and not any(is_named) and _methods(type(module)))


def is_switched_off(module: Module) -> bool:
    """Whether it has an SDPA path, which flags such as timm's `fused_attn` turn off."""
    names = _names_of_module(module)
    flags = [x for name, x in vars(module).items() if name in names and _FLAG.search(name)]
    return bool(flags and names & _SOFTMAXES) and all(flag is False for flag in flags)


def has_own_attention(module: Module) -> bool:
    """Whether it seems to compute attention without torch's function."""
    if isinstance(module, (torch.jit.ScriptModule, torch.fx.GraphModule)):
        with contextlib.suppress(RuntimeError, AttributeError):  # a container has no graph
            return _SDPA in str(module.graph)
        return False
    names: Set[str] = _names_of_module(module)
    if names & _LEAD_TO_SDPA:
        return False
    if is_named_attention(module) and any(map(_OTHER_KERNELS.search, names)):
        return True
    if not is_named_attention(module):
        names = _names_of(_methods(type(module)).get("forward"), 0)
    has_softmax = names & _SOFTMAXES or any(type(m) is torch.nn.Softmax for m in module.children())
    return bool(has_softmax and names & _PRODUCTS)


def _names_of_module(module: Module) -> set[str]:
    methods = _methods(type(module))
    if not methods:
        return set()
    held = [value for value in vars(module).values() if callable(value)]
    kind: Any = type(module)
    return set().union(_names_of_class(kind), *(_names_of(x, _DEPTH) for x in held))


@functools.cache
def _names_of_class(kind: Any) -> frozenset[str]:
    return frozenset().union(*(_names_of(method, _DEPTH) for method in _methods(kind).values()))


def _methods(kind: type) -> dict[str, Any]:
    """The methods of a class that neither torch nor fastattn defined."""
    if issubclass(kind, (torch.jit.ScriptModule, torch.fx.GraphModule)):
        return {}
    return {
        name: member
        for base in reversed(kind.__mro__)
        if base is not object and not _is_library(base.__module__)
        for name, member in vars(base).items()
        if isinstance(member, (FunctionType, staticmethod, classmethod))
        and (name == "__call__" or not name.startswith("__"))
    }


def _is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in ("torch", "fastattn")


def _names_of(target: Any, depth: int) -> frozenset[str]:
    """The names that a callable's code mentions, and that of the functions which it names."""
    if target is _torch.torch_sdpa:
        return frozenset([_SDPA])
    if isinstance(target, functools.partial):
        return _names_of(target.func, depth)
    if isinstance(target, (MethodType, staticmethod, classmethod)):
        return _names_of(target.__func__, depth)
    if isinstance(target, FunctionType):
        return _names_of_function(target, depth)
    if callable(target) and not isinstance(target, (type, Module)):
        kind: Any = type(target)
        return _names_of_class(kind)
    return frozenset()


@functools.lru_cache(4096)
def _names_of_function(function: FunctionType, depth: int) -> frozenset[str]:
    function = inspect.unwrap(function)
    if isinstance(function, FunctionType) and function.__module__ == flex.MODULE:
        return frozenset([function.__name__])  # under another name, or compiled
    if not isinstance(function, FunctionType) or _is_library(function.__module__):
        return frozenset()
    names = frozenset(_names_in(function.__code__))
    found = [function.__globals__.get(name) for name in names]
    # `vars`, since asking a lazy module for an attribute would import something.
    found += [vars(x).get(name) for x in found if isinstance(x, ModuleType) for name in names]
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:
            continue  # it is not filled yet
    helpers = (
        [x for x in found if isinstance(x, (FunctionType, functools.partial))] if depth else []
    )
    helpers += [x for x in found if x is _torch.torch_sdpa]
    return names.union(*(_names_of(helper, depth - 1) for helper in helpers))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    if not _SOFTMAXES.isdisjoint(code.co_names) or "transpose" in code.co_names:
        steps = dis.get_instructions(code)
        yield from ("@" for step in steps if step.argrepr == "@" or "MATRIX" in step.opname)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
