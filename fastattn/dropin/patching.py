"""Converts an existing model or pipeline in place, and back."""

import warnings
from typing import Any, TypeVar

import torch
from torch.nn import Module

from fastattn.core import checks
from fastattn.core.problem import PRECISIONS
from fastattn.dropin import callers, checkpoints, classes, linears, switch, torch_layers
from fastattn.dropin import unpad as unpadding
from fastattn.dropin.torch_descriptions import LAYERS
from fastattn.hf import registration, switching
from fastattn.host import changes, families, marks, subclasses
from fastattn.layers import fusing

Model = TypeVar("Model")


def patch(
    model: Model,
    unpad: bool = False,
    precision: str | None = None,
    *,
    fuse: bool = True,
    weights: str | None = None,
) -> Model:
    """Run `model` on our kernels, and return it. Its parameters stay the same objects.

    This converts `nn.MultiheadAttention` (and so `nn.Transformer*`), transformers models, and
    modules that call torch's `scaled_dot_product_attention`. It warns of attention that it cannot
    convert. On a CPU, known layers also run fused, and other linear layers on the faster product.

    Args:
        model: a module, or a pipeline that holds modules. It is changed in place.
        unpad: run the layers on real tokens alone. Hidden states at padding are then zeros.
        precision: that of `fastattn.attention`, for all of the model's calls.
        fuse: false converts attention alone.
        weights: with "int8", calls on a CPU that need no gradient read 8-bit copies of the linear
            layers' weights. That is not exact.

    Raises:
        ValueError: with `unpad`, for a model that cannot be unpadded. Nothing is changed then.
    """
    checks.choice("precision", precision, PRECISIONS)
    checks.choice("weights", weights, ("int8",))
    if not checks.flag("fuse", fuse) and weights:
        raise ValueError('weights="int8" needs our linear kernel, which fuse=False leaves out')
    root = _as_module(model)
    stacks = unpadding.plan(root) if unpad else {}
    layers = switching.switch(root)
    switched = {part for path in layers.switched for part in root.get_submodule(path).modules()}
    if fuse:  # a fused layer attends on our kernels, whatever code its own attention has
        switched |= {
            part for x in root.modules() if _has_own_attention_fused(x) for part in x.modules()
        }
    modules = {path: module for path, module in root.named_modules() if module not in switched}
    found = {module for module in modules.values() if callers.calls_sdpa(module)}
    kept = [
        path
        for path in layers.kept
        if path in modules and found.isdisjoint(root.get_submodule(path).modules())
    ]
    switched_off = {module for module in found if callers.is_switched_off(module)}
    kept += [path for path, module in modules.items() if module in switched_off]
    is_converted = bool(found - switched_off or switched)
    for path, module in modules.items():
        if isinstance(module, torch.nn.MultiheadAttention):
            is_converted = True
            # A wrapped `forward` may lead to torch's method, and so to torch's function.
            classes.convert(module, calls_sdpa=module in found or "forward" in vars(module))
        elif module in found:
            classes.convert(module, calls_sdpa=True)
        elif subclasses.original_of(type(module)) in LAYERS:
            continue
        elif type(module).__module__.startswith("transformers."):
            continue  # `switch` has judged it
        elif callers.has_own_attention(module):
            kept.append(path)
        elif callers.is_named_attention(module):
            classes.convert(module, calls_sdpa=True)
    unpadding.convert(stacks)
    for module in root.modules():
        _set_fusing(module, fuse)
    marks.mark(
        root.modules(), _hold_for(root, fuse), precision, weights or ("exact" if fuse else None)
    )
    if kept or not is_converted:
        warnings.warn(_what_is_left(root, kept, is_converted), stacklevel=2)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, and return `model`. What was never patched is left as it is."""
    root = _as_module(model)
    switching.unswitch(root)
    marks.unmark(root.modules())
    for module in root.modules():
        classes.restore(module)
        fusing.forget(module)
        changes.release(module)
    changes.undo_unused()
    return model


def _set_fusing(module: Module, fuse: bool) -> None:
    fusing.forget(module)
    kind = subclasses.original_of(type(module))
    if kind in LAYERS:
        (subclasses.add if fuse else subclasses.remove)(module, torch_layers.fused)
    elif families.family_of_layer(kind):
        from fastattn.hf.fused import fused  # it imports transformers

        (subclasses.add if fuse else subclasses.remove)(module, fused)
    elif families.loops_over_layers(module):
        from fastattn.hf.speculation import speculating

        (subclasses.add if fuse else subclasses.remove)(module, speculating)


def _has_own_attention_fused(module: Module) -> bool:
    family = families.family_of_layer(subclasses.original_of(type(module)))
    return family is not None and not family.layout.has_interface


def _hold_for(root: Module, fuse: bool) -> changes.Hold:
    """The process-wide changes that the converted model needs."""
    needed = [checkpoints.CHANGE, *(linears.changes_for(root) if fuse else ())]
    recipes = {
        x for each in root.modules() for x in subclasses.recipes_of(subclasses.class_of(each))
    }
    if classes.with_our_sdpa in recipes:
        needed += switch.CHANGES
    if switching.transformers_models(root):
        needed.append(registration.CHANGE)
    return changes.Hold(*dict.fromkeys(change.name for change in needed))


def _as_module(model: Any) -> Module:
    """The model, or a module that holds the models of a transformers or diffusers pipeline."""
    if isinstance(model, Module):
        return model
    parts = {n: x for n, x in getattr(model, "__dict__", {}).items() if isinstance(x, Module)}
    if not parts:
        raise TypeError(
            "model must be a torch.nn.Module or a pipeline that holds some, "
            f"not {type(model).__name__}"
        )
    holder = type(type(model).__name__, (Module,), {"__module__": type(model).__module__})()
    for name, part in parts.items():
        holder.add_module(name, part)
    return holder


def _what_is_left(root: Module, kept: list[str], is_converted: bool) -> str:
    name = type(root).__name__
    if not kept:
        return (
            f"fastattn.patch found nothing to convert in {name}. If it reaches "
            "F.scaled_dot_product_attention by a way that patch cannot see, call fastattn.enable()"
        )
    paths: dict[str, list[str]] = {}
    for path in dict.fromkeys(kept):
        paths.setdefault(type(root.get_submodule(path)).__name__, []).append(path or name)
    kinds = [
        f"{kind} ({first}{f' and {len(rest)} more' if rest else ''})"
        for kind, (first, *rest) in paths.items()
    ]
    extent = "converted only part of" if is_converted else "found nothing to convert in"
    return (
        f"fastattn.patch {extent} {name}. These use attention code of their own, or are scripted "
        f"or traced, and run as before: {', '.join(kinds)}"
    )
