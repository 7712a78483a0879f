"""Analyses a whole recipe: which steps must be exact, and which tensors get a gradient."""

import torch

from fastattn.core.mods import operations
from fastattn.core.mods.steps import Form, Recipe, Step

# These move elements, and compute nothing.
REARRANGEMENTS = ("getitem", "unbind", "unsqueeze")


def approximations_that_decide(recipe: Recipe) -> set[int]:
    """The places of the approximate steps whose rounding error could change a discrete result.

    A comparison, a rounding or a cast to an integer turns an error in the last bit into a key that
    is lost, or into another entry of a table.
    """
    decisive: set[Form] = set()
    found = set()
    for place, (numbers, step) in reversed(list(enumerate(recipe.numbered()))):
        name, dtype = operations.canonical(step.name)[0], step.results[0][1]
        is_decisive = any(("value", number) in decisive for number in numbers)
        decides = not dtype.is_floating_point or name in operations.DISCONTINUOUS
        if decides or (is_decisive and _is_exact(name, dtype)):
            decisive.update(_read_by(step))
        elif is_decisive:
            found.add(place)
    return found


def reaches_the_result(recipe: Recipe) -> tuple[bool, ...]:
    """For each captured tensor, whether autograd would give it a gradient, be it zero."""

    def differentiated(step: Step) -> list[Form]:
        is_real = any(x.is_floating_point or x.is_complex for _, x in step.results)
        is_cut = step.is_detached or step.name in ("detach", "data")
        return _read_by(step) if is_real and not is_cut else []

    sources = recipe.sources(recipe.result, differentiated)
    return tuple(("tensor", place) in sources for place in range(len(recipe.tensors)))


def is_pointwise(recipe: Recipe) -> bool:
    """Whether the function is pointwise. Another library's scalar operator counts as such."""

    def holds_for(step: Step) -> bool:
        name = operations.canonical(step.name)[0]
        is_reduction = name in ("minimum", "maximum") and len(step.operands()) < 2
        is_known = operations.is_known(name) or name == "getitem" or "." in name
        return is_known and not is_reduction and [rank for rank, _ in step.results] == [0]

    return all(map(holds_for, recipe.steps))


def _is_exact(name: str, dtype: torch.dtype) -> bool:
    # In 16 bits, how torch rounds an operand depends on its layout.
    is_rounded_once = name in operations.ARITHMETIC and dtype.itemsize > 2
    return is_rounded_once or name in operations.CHOICES or name in REARRANGEMENTS


def _read_by(step: Step) -> list[Form]:
    """The operands whose values count, and not just their dtypes."""
    name, operands = operations.canonical(step.name)[0], step.operands()
    if name in operations.CONSTANTS:
        return operands[1:]
    return operands[:1] if name == "to" else operands
