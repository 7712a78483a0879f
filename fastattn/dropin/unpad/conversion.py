"""Finds the stacks of a model and the modules that hold them, and converts their calls."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import nn

from fastattn.core import eager
from fastattn.dropin.unpad import heads, hf_stacks, safeguards, torch_stacks
from fastattn.hf.switching import transformers_models
from fastattn.host import subclasses
from fastattn.host.families import UNPADDED, family_of

# It takes the module, the call's arguments by name, and the stock forward.
Runner = Callable[[Any, heads.Arguments, Callable[..., Any]], Any]
Runners = dict[nn.Module, Runner]

_STACK_RUNNERS = (hf_stacks.run, torch_stacks.run)
_reached = ContextVar("reached", default=False)  # whether a wrapped `forward` has led to ours


def plan(model: nn.Module) -> Runners:
    """The modules to convert. It changes nothing, and raises if a stack cannot be unpadded."""
    found: Runners = {}
    for module in model.modules():
        if stacks := _stacks_of(module):
            if reason := stacks.refusal(module):
                _refuse(module, reason)
            found[module] = stacks.run
        elif reason := heads.why_padding_is_always_read(module):
            _refuse(module, reason)
        elif runner := heads.runner_for(module):
            found[module] = runner
    for module in transformers_models(model):
        if module not in found:
            inside = [part for part in transformers_models(module) if part in found]
            if not any(part.config.model_type == module.config.model_type for part in inside):
                _refuse(module, f"it is not one of {_supported()}, or a task head on one")
            found[module] = heads.run_hf_head
    if not any(map(_stacks_of, found)):
        _refuse(model, f"it holds none of {_supported()}")
    return found


def convert(modules: Runners) -> None:
    for module, runner in modules.items():
        if not _unpadding_of(module):
            subclasses.add(module, Unpadding(runner, was_wrapped="forward" in vars(module)))


def restore(model: nn.Module) -> None:
    for module in model.modules():
        for recipe in _unpadding_of(module):
            subclasses.remove(module, recipe)


@dataclass(frozen=True)
class Unpadding:
    """The recipe for a module whose calls go through `runner`. Pickled models name both."""

    runner: Runner
    # A wrapper of `forward` may go on calling the method of the class that the module had.
    was_wrapped: bool = False

    def __call__(self, base: Any) -> dict[str, Any]:
        parameters = list(inspect.signature(base.forward).parameters.values())[1:]
        positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        runner, is_stack = self.runner, self.runner in _STACK_RUNNERS

        def through_runner(method: Any, module: Any, args: Any, kwargs: Any) -> Any:
            # The packed length depends on the mask's values, which a traced graph must not.
            if reason := "it is being traced" if eager.is_traced() else heads.padding_is_read.get():
                if is_stack:
                    safeguards.runs_padded(module, reason)
                return method(module, *args, **kwargs)

            def stock(replaced: heads.Arguments | None = None) -> Any:
                if replaced is None:
                    return method(module, *args, **kwargs)
                return method(module, **replaced)

            given = dict(zip(positional, args, strict=False), **kwargs)
            if len(given) != len(args) + len(kwargs):
                return stock()  # which names the argument that is extra or repeated
            return runner(module, {name: v for name, v in given.items() if v is not None}, stock)

        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            if self.was_wrapped and not eager.is_traced():
                _reached.set(True)
            return through_runner(base.forward, module, args, kwargs)

        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_stack or eager.is_traced():
                return through_runner(base.__call__, module, args, kwargs)
            _reached.set(False)
            out = base.__call__(module, *args, **kwargs)
            if not _reached.get():
                safeguards.runs_padded(module, "its forward was wrapped before the patch", True)
            return out

        return {"forward": forward, "__call__": call} if self.was_wrapped else {"forward": forward}


def _unpadding_of(module: nn.Module) -> list[Unpadding]:
    recipes = subclasses.recipes_of(subclasses.class_of(module))
    return [recipe for recipe in recipes if isinstance(recipe, Unpadding)]


def _new_unpadding(original: Any, runner: Runner) -> Any:
    """Unpickles an unpadded module of release 0.2.0, whose files name this function."""
    return object.__new__(subclasses.subclass(original, (Unpadding(runner),)))


def _stacks_of(module: Any) -> Any:
    if family_of(module.__class__):
        return hf_stacks
    return torch_stacks if isinstance(module, nn.TransformerEncoder) else None


def _supported() -> str:
    return ", ".join(["nn.TransformerEncoder", *(str(family.stack) for family in UNPADDED)])


def _refuse(module: nn.Module, reason: str) -> NoReturn:
    raise ValueError(
        f"fastattn cannot unpad {type(module).__name__}: {reason}. "
        "Nothing was changed. To convert what can be, call patch without unpad=True"
    )
