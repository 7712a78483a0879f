"""Runs a trace's steps in torch's own operations, for a function that has no program."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fastattn.core.mods import steps
from fastattn.core.mods.steps import Form, Step, Trace


def run(traced: Trace, *arguments: Tensor) -> tuple[Tensor, ...]:
    """The function at every point of its arguments, and if it can meet a fault, where it did.

    As in a program, a fault is an index out of range or an integer divisor of 0.
    """
    return value_of(traced, traced.recipe.result, None, arguments)


def value_of(
    traced: Trace, form: Form, needed: Collection[int] | None, arguments: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """As `run`, for any scalar value. `needed` lists the steps to run, or is None for all."""
    return _at_every_point(lambda *at: _on_scalars(traced, form, needed, at), arguments)


def _at_every_point(function: Callable[..., Any], arguments: Sequence[Tensor]) -> Any:
    """Maps a function of scalars, which gives a tuple, over arguments that broadcast."""
    rank = max([x.dim() for x in arguments])
    padded = [x[(None,) * (rank - x.dim())] for x in arguments]
    sizes = [max([x.shape[axis] for x in padded]) for axis in range(rank)]
    for axis in reversed(range(rank)):
        axes = tuple([None if x.shape[axis] == 1 else 0 for x in padded])
        if 0 in axes:
            function = torch.vmap(function, axes)
    results = function(*[x.squeeze() for x in padded])
    return tuple([x.view(sizes) for x in results])


def _on_scalars(
    traced: Trace, wanted: Form, needed: Collection[int] | None, arguments: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    recipe = traced.recipe
    writes = any([step.is_in_place for step in recipe.steps])  # noqa: C419
    values: list[Any] = [x.clone() if writes else x for x in arguments]
    faults: list[Tensor] = []
    sources: dict[str, Any] = {
        "value": values,
        "tensor": traced.tensors,
        "int": traced.integers,
        "float": traced.floats,
    }
    for place, step in enumerate(recipe.steps):
        if needed is not None and place not in needed:
            values += [None] * len(step.results)
            continue
        given = [_argument(sources, form) for form in step.arguments]
        keywords = {name: _argument(sources, form) for name, form in step.keywords}
        with torch.no_grad() if step.is_detached else contextlib.nullcontext():
            values += _results(step, given, keywords, faults)
    while len(faults) > 1:
        faults.append(faults.pop() | faults.pop())
    return _argument(sources, wanted).reshape(()), *faults


def _argument(sources: dict[str, Any], form: Form) -> Any:
    if form[0] in ("tuple", "slice"):
        parts = tuple([_argument(sources, part) for part in form[1:]])
        return parts if form[0] == "tuple" else slice(*parts)
    return form[1] if form[0] == "fixed" else sources[form[0]][form[1]]


def _results(step: Step, given: list[Any], keywords: Any, faults: list[Tensor]) -> list[Tensor]:
    if step.name == "__getitem__":
        return [_look_up(given[0], given[1], faults)]
    if steps.divides(step.name) and len(given) > 1 and not step.results[0][1].is_floating_point:
        place = 0 if step.name.startswith("__r") else 1
        if isinstance(given[place], Tensor):
            is_zero = given[place] == 0
            faults.append(is_zero.any())
            given[place] = given[place].masked_fill(is_zero, 1)
    result = step.function(*given, **keywords)
    return [given[0]] if step.is_in_place else steps.tensors_in(result)


def _look_up(table: Tensor, index: Any, faults: list[Tensor]) -> Tensor:
    """`table[index]`, with scalar indices clamped and their faults noted. Python would read the
    value of a scalar index, which vmap forbids."""
    indices = index if isinstance(index, tuple) else (index,)
    axes, scalars, others, axis = [], [], [], 0
    for place, each in enumerate(indices):
        if isinstance(each, Tensor) and each.dim() == 0:
            size, each = table.shape[axis], each.long()
            inside = each.clamp(-size, size - 1)
            faults.append(inside != each)
            axes.append(axis)
            scalars.append(inside[None])
        else:
            others.append(each)
        if each is Ellipsis:
            axis = table.dim() - sum([x is not None for x in indices[place + 1 :]])
        elif each is not None:
            axis += 1
    if scalars:  # all at once, since one at a time would copy the axes that are still to come
        table = table.movedim(axes, list(range(len(axes))))[tuple(scalars)].squeeze(0)
    return table[tuple(others)] if others else table
