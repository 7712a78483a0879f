"""A traced function: its calls of torch, and the tensors and numbers that it reads."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The form of an argument: ("value", number), ("tensor", place in `tensors`), ("int", place in
# `integers`), ("float", place in `floats`), ("tuple", *forms), ("slice", *forms) or
# ("fixed", itself).
Form = tuple[Any, ...]
TensorType = tuple[int, torch.dtype]  # a tensor's rank and dtype


class Step(NamedTuple):
    """One call of a torch function."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Form, ...]
    keywords: tuple[tuple[str, Form], ...]
    results: tuple[TensorType, ...]
    widths: tuple[int, ...]  # the length of each argument that is a row, and 0 for any other
    is_in_place: bool
    is_detached: bool  # it ran under `no_grad`

    def operands(self) -> list[Form]:
        """The values and captured tensors that it takes."""
        return list(_leaves(("tuple", *self.arguments, *[form for _, form in self.keywords])))


class Recipe(NamedTuple):
    """The structure of a trace, without its tensors and numbers. It alone decides the program.

    Values are numbered from the function's arguments on, in the order of their making.
    """

    steps: tuple[Step, ...]
    result: Form
    score_dtype: torch.dtype | None  # None for a mask function, which takes the indices alone
    tensors: tuple[TensorType, ...]
    integer_count: int
    float_count: int

    @property
    def arguments(self) -> int:
        return 4 if self.score_dtype is None else 5

    def numbered(self) -> list[tuple[range, Step]]:
        """Each step, paired with the numbers of its values."""
        found, first = [], self.arguments
        for step in self.steps:
            found.append((range(first, first + len(step.results)), step))
            first += len(step.results)
        return found

    def sources(
        self, form: Form, follow: Callable[[Step], list[Form]] = Step.operands
    ) -> set[Form]:
        """`form`, and the values and tensors from which it is computed."""
        found = {form}
        for numbers, step in reversed(self.numbered()):
            if any(("value", number) in found for number in numbers):
                found.update(follow(step))
        return found


class Trace(NamedTuple):
    recipe: Recipe
    tensors: list[Tensor]
    integers: list[int]
    floats: list[float]


def tensors_in(result: Any) -> list[Tensor]:
    results = result if isinstance(result, (tuple, list)) else (result,)
    return [x for x in results if isinstance(x, Tensor)]


def divides(name: str) -> bool:
    return "div" in name or "mod" in name or "remainder" in name


def _leaves(form: Form) -> Iterator[Form]:
    if form[0] in ("value", "tensor"):
        yield form
    elif form[0] == "tuple":
        for part in form[1:]:
            yield from _leaves(part)
