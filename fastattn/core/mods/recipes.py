"""Serialises a recipe, so that an unfused function can pass through operators and exports.

Reading such a text can name only torch's own functions, or what this process has written.
"""

import functools
import json
import operator
from typing import Any

import torch
from torch import overrides

from fastattn.core.mods.own_gradients import with_slope
from fastattn.core.mods.steps import Recipe, Step

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_OURS: dict[str, Any] = {"...": Ellipsis, "with_slope": with_slope}
_written: dict[str, Any] = {}


def to_text(recipe: Recipe) -> str:
    return json.dumps(recipe, default=_named, separators=(",", ":"))


@functools.lru_cache(256)
def parse(text: str) -> Recipe:
    """The inverse of `to_text`. Raises ValueError for anything else."""
    try:
        steps, *rest = _as_tuples(json.loads(text, object_hook=_found))
        return Recipe(tuple(Step(*step) for step in steps), *rest)
    except TypeError as error:
        raise ValueError(f"a score program is damaged: {error}") from error


def _named(value: Any) -> dict[str, str]:
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, complex):
        return {"complex": str(value)}
    for table in (_OURS, _torch_names()):
        for name, known in table.items():
            if type(known) is type(value) and known == value:
                return {"name": name}
    name = f"{getattr(value, '__name__', type(value).__name__)} at {id(value):#x}"
    _written[name] = value
    return {"name": name}


def _found(named: dict[str, str]) -> Any:
    if "device" in named:
        return torch.device(named["device"])
    if "complex" in named:
        return complex(named["complex"])
    for table in (_OURS, _written, _torch_names()):
        if named.get("name") in table:
            return table[named["name"]]
    raise ValueError(f"a stored program calls {named.get('name')}, which this process lacks")


@functools.cache
def _torch_names() -> dict[str, Any]:
    groups = overrides.get_overridable_functions().values()
    makers = [getattr(torch.Tensor, name) for name in dir(torch.Tensor) if name.startswith("new_")]
    functions = [*(x for group in groups for x in group), *makers]
    names = {overrides.resolve_name(x): x for x in functions}
    names |= {str(x): x for x in vars(torch).values() if isinstance(x, _TORCH_CONSTANTS)}
    # A strict export records these in the place of a tensor's special methods.
    special = [
        name for name in vars(operator) if name.startswith("__") and hasattr(torch.Tensor, name)
    ]
    names |= {f"operator.{name}": getattr(operator, name) for name in special}
    return {name: x for name, x in names.items() if name is not None}


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
