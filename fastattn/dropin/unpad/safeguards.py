"""Finds code inside a layer stack that could tell a packed batch from a padded one."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from fastattn import _torch
from fastattn.core.problem import MAX_GPU_HEAD_DIM

# These of torch's modules combine values across tokens.
_MIXING = (
    nn.Conv1d,
    nn.Conv2d,
    nn.BatchNorm1d,
    nn.SyncBatchNorm,
    nn.InstanceNorm1d,
    nn.GroupNorm,
    nn.RNNBase,
    nn.Dropout1d,
)
# Hooks from here do not look at shapes: they collect hidden states, or ask for gradients.
_HARMLESS_HOOKS = (
    "fastattn.",
    "transformers.utils.output_capturing",
    "transformers.modeling_utils",
)


def unsuitable_part(modules: list[nn.Module]) -> str | None:
    """Which of a stack's modules may not treat each token on its own, and why."""
    for kind in dict.fromkeys(map(type, modules)):
        if problem := _problem_with(kind):
            return f"its {kind.__name__} {problem}"
    for module in modules:
        attributes = vars(module)
        head_dim = attributes.get("head_dim") or attributes.get("attention_head_size", 0)
        if head_dim > MAX_GPU_HEAD_DIM:  # The model may move to a GPU later.
            return f"its head dim is over {MAX_GPU_HEAD_DIM}"
    return None


@functools.lru_cache(256)
def _problem_with(kind: Any) -> str | None:
    if issubclass(kind, _MIXING):
        return "mixes tokens"
    if is_from(kind.forward, "torch.", "transformers.", "fastattn."):
        return None
    # A quantised or LoRA layer stands in for a Linear, and takes one tensor as that does.
    parameters = inspect.signature(kind.forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return None if len(named) == 2 else "has a forward of its own"


def is_from(definition: Any, *packages: str) -> bool:
    return (getattr(definition, "__module__", None) or "").startswith(packages)


def can_run_packed(stack: nn.Module, refusal: Callable[[Any, list[nn.Module]], str | None]) -> bool:
    """Checked at each call, since hooks and modules can be added after `patch`."""
    parts = _torch.submodules(stack)
    reason = refusal(stack, parts) or _hooked_part(parts)
    if reason:
        warn_of_padding(stack, reason)
    return reason is None


def _hooked_part(parts: list[nn.Module]) -> str | None:
    if not all(is_from(hook, *_HARMLESS_HOOKS) for hook in _torch.module_hooks()):
        return "a global module hook would see packed tensors"
    for part in parts:
        for hook in _torch.module_hooks(part):
            if not is_from(hook, *_HARMLESS_HOOKS):
                return f"a hook on its {type(part).__name__} would see packed tensors"
    return None


def warn_of_padding(module: nn.Module, reason: str) -> None:
    """For causes that the user can remove. Python shows each such warning once."""
    warnings.warn(f"fastattn runs {type(module).__name__} with its padding: {reason}", stacklevel=1)
