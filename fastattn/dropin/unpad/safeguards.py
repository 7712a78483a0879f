"""The allow list of the parts that are known to treat each token on its own."""

import functools
import warnings
from typing import Any

from torch import nn
from torch.nn import functional as F

from fastattn import _torch
from fastattn.core.problem import MAX_GPU_HEAD_DIM
from fastattn.host import route, stock, subclasses

_TORCH = (nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear, nn.Embedding)
_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterDict)
_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh)
_FUNCTIONS = (F.relu, F.relu6, F.leaky_relu, F.elu, F.gelu, F.silu, F.mish, F.tanh)
_PEFT = {
    "peft.tuners.lora.layer": ("Linear", "Embedding"),
    "peft.tuners.lora.dora": ("DoraLinearLayer", "DoraEmbeddingLayer"),
    "peft.tuners.lora.variants": ("DoraLinearVariant", "DoraEmbeddingVariant"),
    "peft.utils.other": ("ModulesToSaveWrapper",),
}


def unknown_part(stack: nn.Module, sources: tuple[str, ...], config: Any = None) -> str | None:
    """Why some module of a stack might tell a packed batch from a padded one, or None.

    `sources` are the Python modules that define the architecture's own classes.
    """
    if stock.has_global_hooks(stock.SHAPE_BLIND_HOOKS):
        return "a global module hook would see packed tensors"
    for part in _torch.submodules(stack):
        kind: Any = subclasses.class_of(part) if _is_parametrized(part) else type(part)
        kind = subclasses.original_of(kind)
        variants = map(type, part.__dict__.get("lora_variant", {}).values())
        if not _is_known(kind, kind.forward, sources) or not all(map(_is_from_peft, variants)):
            return f"its {kind.__name__} is not known to treat each token on its own"
        if problem := stock.why_not_stock(part, kind, config, stock.SHAPE_BLIND_HOOKS):
            return f"its {kind.__name__} {problem}"
    return None


def unknown_activation(activation: Any) -> str | None:
    """Why an activation is not known to be pointwise. A module is left to `unknown_part`."""
    if isinstance(activation, nn.Module) or any(activation is known for known in _FUNCTIONS):
        return None
    return "its activation is not known to treat each token on its own"


def too_wide(head_dim: int) -> str | None:
    # The model may move to a GPU later.
    return f"its head dim is over {MAX_GPU_HEAD_DIM}" if head_dim > MAX_GPU_HEAD_DIM else None


def runs_padded(stack: nn.Module, reason: str, warn: bool = False) -> None:
    route.note(stack, "unpadded", reason)
    if warn:
        warn_of_padding(stack, reason)


def warn_of_padding(module: nn.Module, reason: str) -> None:
    """Warns, once, that a stack runs padded for a cause that the user can remove."""
    warnings.warn(f"fastattn runs {type(module).__name__} with its padding: {reason}", stacklevel=1)


def _is_parametrized(part: nn.Module) -> bool:
    return "parametrizations" in _torch.children_of(part)


@functools.lru_cache(1024)
def _is_known(kind: type, forward: Any, sources: tuple[str, ...]) -> bool:
    """Whether a class is on the allow list, with its `forward`, which some libraries replace."""
    is_torchs = kind in (*_TORCH, *_NORMS, *_CONTAINERS, *_ACTIVATIONS)
    is_listed = is_torchs or kind.__module__ in sources or _is_from_peft(kind)
    return is_listed and stock.is_from(forward, ("torch.nn.", "peft.", *sources))


def _is_from_peft(kind: type) -> bool:
    return kind.__name__ in _PEFT.get(kind.__module__, ())
