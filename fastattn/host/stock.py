"""Tells whether a module is exactly what its library made, so that we know what it computes.

Ask at each call, since hooks and parts can be added after `patch`.
"""

from typing import Any

from torch import Tensor
from torch.nn import Parameter

from fastattn import _torch

# Hooks from here do not look at shapes: they collect hidden states, or ask for gradients.
SHAPE_BLIND_HOOKS = (
    "fastattn.",
    "transformers.utils.output_capturing",
    "transformers.modeling_utils",
)
_PLAIN = (Parameter, Tensor, type(None))


def why_not_stock(
    module: Any, kind: type, config: Any = None, hooks_from: tuple[str, ...] = ("fastattn.",)
) -> str | None:
    """What sets this one module apart from a plain `kind`, as "has a hook", or None.

    Args:
        kind: the exact class. A subclass from `subclasses` counts as its original.
        config: if the module has a config, it must be this object.
        hooks_from: the Python modules whose hooks do no harm.
    """
    own = type(module)
    if own is not kind and own.__dict__.get("_fastattn_original") is not kind:
        is_parametrized = "parametrizations" in getattr(module, "_modules", ())
        return "is parametrized" if is_parametrized else f"is not a plain {kind.__name__}"
    state = module.__dict__
    if "forward" in state:
        return "has a wrapped forward"
    if _torch.is_compiled(state):
        return "is compiled"
    if _torch.has_hooks(state) and _any_foreign(_torch.module_hooks(module), hooks_from):
        return "has a hook"
    for parameter in _torch.parameters_of(module).values():
        if type(parameter) not in _PLAIN:
            return f"holds a {type(parameter).__name__}"
    if config is not None and state.get("config", config) is not config:
        return "has a config of its own"
    return None


def has_global_hooks(hooks_from: tuple[str, ...] = ("fastattn.",)) -> bool:
    """Whether a hook is set for all modules."""
    return _any_foreign(_torch.module_hooks(), hooks_from)


def is_from(definition: Any, packages: str | tuple[str, ...]) -> bool:
    return (getattr(definition, "__module__", None) or "").startswith(packages)


def _any_foreign(hooks: list[object], hooks_from: tuple[str, ...]) -> bool:
    return not all(is_from(hook, hooks_from) for hook in hooks)
