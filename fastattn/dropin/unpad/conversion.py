"""Finds the stacks and task heads of a model, and gives each a class that unpads its calls."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import nn

from fastattn import _torch
from fastattn.core import eager
from fastattn.dropin.unpad import heads, hf_stacks, torch_stacks
from fastattn.hf.switching import transformers_models
from fastattn.host import subclasses

# It takes the module, the call's arguments by name, and the stock forward.
Runner = Callable[[Any, heads.Arguments, Callable[..., Any]], Any]
Plan = dict[nn.Module, Runner]


def plan(model: nn.Module) -> Plan:
    """The modules to convert. It changes nothing, and raises if a stack cannot be unpadded."""
    found: Plan = {}
    for module in model.modules():
        if stacks := _family_of(module):
            if reason := stacks.refusal(module, _torch.submodules(module)):
                _refuse(module, reason)
            found[module] = stacks.run
        elif isinstance(module, nn.Transformer):
            found[module] = heads.run_torch_transformer
    for module in transformers_models(model):
        if module not in found:
            inside = [part for part in transformers_models(module) if part in found]
            if not any(part.config.model_type == module.config.model_type for part in inside):
                _refuse(module, f"it is not one of {_supported()}, or a task head on one")
            found[module] = heads.run_hf_head
    if not any(map(_family_of, found)):
        _refuse(model, f"it holds none of {_supported()}")
    return found


def convert(modules: Plan) -> None:
    for module, runner in modules.items():
        subclasses.add(module, Unpadding(runner))


def restore(model: nn.Module) -> None:
    for module in model.modules():
        for recipe in subclasses.recipes_of(subclasses.class_of(module)):
            if isinstance(recipe, Unpadding):
                subclasses.remove(module, recipe)


def _family_of(module: nn.Module) -> Any:
    if isinstance(module, nn.TransformerEncoder):
        return torch_stacks
    return hf_stacks if hf_stacks.is_one_of(module) else None


def _supported() -> str:
    return ", ".join(["nn.TransformerEncoder", *hf_stacks.ENCODERS, *hf_stacks.DECODERS])


def _refuse(module: nn.Module, reason: str) -> NoReturn:
    raise ValueError(
        f"fastattn cannot unpad {type(module).__name__}: {reason}. "
        "Nothing was changed, and patch(model) still converts its attention"
    )


@dataclass(frozen=True)
class Unpadding:
    """The recipe for a module whose calls go through `runner`. Pickled models name both."""

    runner: Runner

    def __call__(self, base: Any) -> dict[str, Any]:
        parameters = list(inspect.signature(base.forward).parameters.values())[1:]
        positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        runner = self.runner

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            # The packed length depends on the mask's values, which a traced graph must not.
            if eager.is_traced() or heads.padding_is_read.get():
                return base.forward(self, *args, **kwargs)

            def stock(replaced: heads.Arguments | None = None) -> Any:
                if replaced is None:
                    return base.forward(self, *args, **kwargs)
                return base.forward(self, **replaced)

            given = dict(zip(positional, args, strict=False), **kwargs)
            if len(given) != len(args) + len(kwargs):
                return stock()  # which names the argument that is extra or repeated
            return runner(self, {name: v for name, v in given.items() if v is not None}, stock)

        return {"forward": forward}


def _new_unpadding(original: Any, runner: Runner) -> Any:
    """Models that release 0.2.0 pickled refer to this function."""
    return object.__new__(subclasses.subclass(original, (Unpadding(runner),)))
