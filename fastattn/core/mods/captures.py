"""Describes all that a function can read, so that a trace of it can serve again.

Only functions that reach nothing but tensors, constants and other such functions are described.
One that reaches any other object, whose state could change unseen, is traced at every call.
"""

import functools
import math
from collections.abc import Hashable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

_CONSTANTS = (int, float, bool, str, type(None), torch.dtype)
_MOST_VALUES = 256  # this also ends a recursive function's description
# The attributes and builtins that hold no state of their own. A recorder sees those of tensors.
_STATELESS = frozenset(
    [name for name in (*dir(Tensor), *dir(math)) if not name.startswith("_")]
    + [name for name, value in vars(torch).items() if isinstance(value, torch.dtype)]
    + ["range", "zip"]
)


def describe(function: Any) -> tuple[Hashable, list[Tensor]] | None:
    """A key that is equal where two functions do the same, and the tensors that it reaches."""
    key: list[Hashable] = []
    tensors: list[Tensor] = []
    values = [function]
    for value in values:  # which grows
        kind = type(value)
        if kind is FunctionType:
            inner = _reached_by(value)
            if inner is None:
                return None
            key.append((value.__code__, tuple(inner)))
            values += inner.values()
        elif kind in _CONSTANTS or value is torch or value is math:
            key.append(repr(value) if kind in _CONSTANTS else value)  # 1, 1.0 and True differ
        elif kind is tuple:
            key.append(len(value))
            values += value
        elif kind in (Tensor, torch.nn.Parameter) and not value.__dict__:
            tensors.append(value)
            first = next(place for place, x in enumerate(tensors) if x is value)
            key.append((first, value.dtype, value.device, value.shape))
        else:
            return None
        if len(values) > _MOST_VALUES:
            return None
    return tuple(key), tensors


def _reached_by(function: FunctionType) -> dict[Any, Any] | None:
    reached: dict[Any, Any] = {}
    for name in _names_in(function.__code__):
        if name in function.__globals__:
            reached[name] = function.__globals__[name]
        elif name not in _STATELESS:
            return None
    try:
        reached.update(enumerate([cell.cell_contents for cell in function.__closure__ or ()]))
    except ValueError:  # a variable of its closure has no value yet
        return None
    if function.__defaults__:
        reached[()] = function.__defaults__
    return None if function.__kwdefaults__ or function.__dict__ else reached


@functools.lru_cache(256)
def _names_in(code: CodeType) -> tuple[str, ...]:
    """Its globals and attributes, with those of the functions that it defines."""
    inner = [name for x in code.co_consts if isinstance(x, CodeType) for name in _names_in(x)]
    return *code.co_names, *inner
