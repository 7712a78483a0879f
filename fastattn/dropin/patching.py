"""Converts an existing model in place."""

import functools
import warnings
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from fastattn.dropin import unpad as unpadding
from fastattn.hf import switching
from fastattn.nn import MultiheadAttention

Model = TypeVar("Model", bound=torch.nn.Module)


def patch(model: Model, unpad: bool = False) -> Model:
    """Run `model`'s attention on our kernels, and return it. Its parameters stay the same objects.

    This converts every `nn.MultiheadAttention`, and so the `nn.Transformer*` classes, and switches
    transformers models to `attn_implementation="fastattn"`. It warns if it finds neither.
    With `unpad`, the layers run on real tokens alone, and hidden states at padding are zeros.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    stacks = unpadding.plan(model) if unpad else {}
    modules = [m for m in model.modules() if isinstance(m, torch.nn.MultiheadAttention)]
    switched = switching.switch(model).switched
    for module in modules:
        if not isinstance(module, MultiheadAttention):
            _convert(module)
    unpadding.convert(stacks)
    if not modules and not switched:
        warnings.warn(
            f"fastattn.patch found nothing to convert in {type(model).__name__}. If it calls "
            "F.scaled_dot_product_attention itself, run it under `with fastattn.override_sdpa():`",
            stacklevel=2,
        )
    return model


def _convert(module: Any) -> None:
    # Changing the class keeps the module's identity, hooks and attributes.
    if parametrize.is_parametrized(module):
        # Such a module has a class of its own, which torch later strips by taking its base.
        own: Any = type(module)
        own.__bases__ = (_converted_class(own.__base__),)
    else:
        module.__class__ = _converted_class(module.__class__)
    module._set_up(module.num_heads)
    module._was_converted = True


@functools.cache
def _converted_class(original: Any) -> Any:
    """A subclass keeps its own methods, and reaches ours where it would have reached torch's."""
    if original is torch.nn.MultiheadAttention:
        return MultiheadAttention

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find a class made here by its name.
        return _new_converted, (original,), original.__reduce_ex__(self, protocol)[2]

    return type(original.__name__, (original, MultiheadAttention), {"__reduce_ex__": reduce})


def _new_converted(original: Any) -> Any:
    return object.__new__(_converted_class(original))
