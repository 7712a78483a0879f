"""Finds the stacks and task heads of a model, and gives each a class that unpads its calls."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from fastattn import _torch
from fastattn.core import eager
from fastattn.dropin import classes
from fastattn.dropin.unpad import heads, hf_stacks, torch_stacks
from fastattn.hf.switching import transformers_models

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
    # Unlike a forward stored on the instance, a class also serves copies and DataParallel replicas.
    for module, runner in modules.items():
        if not hasattr(module, "_class_before_unpad"):
            classes.set_class(module, _unpadding_class(classes.class_of(module), runner))


def restore(model: nn.Module) -> None:
    for module in model.modules():
        if original := vars(classes.class_of(module)).get("_class_before_unpad"):
            classes.set_class(module, original)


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


@functools.cache
def _unpadding_class(original: Any, runner: Runner) -> Any:
    parameters = list(inspect.signature(original.forward).parameters.values())[1:]
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    @functools.wraps(original.forward)  # Trainer and generate read the signature.
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # The packed length depends on the mask's values, which a traced graph must not.
        if eager.is_traced() or heads.padding_is_read.get():
            return original.forward(self, *args, **kwargs)

        def stock(replaced: heads.Arguments | None = None) -> Any:
            if replaced is None:
                return original.forward(self, *args, **kwargs)
            return original.forward(self, **replaced)

        given = dict(zip(positional, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs):
            return stock()  # which names the argument that is extra or repeated
        return runner(self, {name: v for name, v in given.items() if v is not None}, stock)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle would find the original class under this one's name.
        state = getattr(self, "__getstate__", vars(self).copy)()
        return _new_unpadding, (original, runner), state

    # transformers looks a model up by its class's name and module, so both stay as they are.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    members = {"forward": forward, "__reduce_ex__": reduce, "_class_before_unpad": original}
    return type(original)(original.__name__, (original,), names | members)


def _new_unpadding(original: Any, runner: Runner) -> Any:
    """Pickled models refer to this function and to the runners, so they must keep their names."""
    return object.__new__(_unpadding_class(original, runner))
