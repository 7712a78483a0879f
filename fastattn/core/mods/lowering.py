"""Lowers a traced function to a program.

A step that has no instructions, or none exact enough, can still be fused if it varies along one
line of scores alone: with the query, the key or their distance. torch then computes that `Line`
before the kernel runs, and the program looks it up.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fastattn import _torch
from fastattn.core.mods import analysis, gradients, operations, program, recipes, steps, tables
from fastattn.core.mods.builder import Builder, Value
from fastattn.core.mods.operations import CannotFuse, Fixed, Operand
from fastattn.core.mods.program import BY_DISTANCE, BY_KEY, BY_QUERY, BY_SCORE
from fastattn.core.mods.steps import Form, Recipe, Step, TensorType, Trace

MOST_INSTRUCTIONS, MOST_MASK_INSTRUCTIONS = 1024, 4096
MOST_TILES = 128  # that the CPU kernels hold at a time
_WIDEST_ROW_ON_A_LINE = 8  # torch sums a wider one faster than the instructions for its elements
_DOT_PRODUCTS = ("dot", "vdot", "inner", "matmul", "linalg_vecdot")
_NORMS = ("norm", "linalg_norm", "linalg_vector_norm")
_REDUCTIONS = ("sum", "mean", "any", "all", *_NORMS)
_PLACES = {0: None, BY_QUERY: "query", BY_KEY: "key", BY_DISTANCE: "distance"}


class Line(NamedTuple):
    """A value for torch to compute, as a (B,H,N) tensor that follows the captured ones.

    A distance below 0 counts from the end. If the line can meet a fault, a second tensor follows,
    with each element's own index, or N where it met one.
    """

    number: int
    varies: int
    steps: tuple[int, ...]  # the places of those that it needs
    arguments: tuple[bool, ...]  # whether it reads each of the function's
    can_fault: bool


class Lowered(NamedTuple):
    text: str  # of the program, or if there is none, of the recipe
    obstacle: str | None  # what cannot be fused
    lines: tuple[Line, ...]
    is_trained: tuple[bool, ...]  # for each captured tensor, whether a gradient reaches it
    is_pointwise: bool  # whether the function does the same on whole tensors as on each element


class _Part(NamedTuple):
    """A captured tensor with some of its axes indexed."""

    place: int
    axes: tuple[int, ...]  # those that are left
    address: Value


class _Row(NamedTuple):
    """A computed value with one axis."""

    element: Callable[[int], Value]
    factors: tuple[Form, ...] = ()  # if it is a product


class _Foreign(NamedTuple):
    """A value with an axis, which only torch can compute."""

    obstacle: str


def lower(traced: Trace, has_offset: bool = False) -> Lowered:
    """Lowers a trace. With `has_offset`, the function's query is a position, not an index."""
    plain = tuple([tuple(step) for step in traced.recipe.steps]), *traced.recipe[1:]
    text, obstacle, lines, *facts = _constant_lowered(plain, has_offset)
    return Lowered(text, obstacle, tuple([Line(*line) for line in lines]), *facts)


@_torch.constant_when_compiled
def _constant_lowered(plain: Any, has_offset: bool) -> Any:
    # torch reads the default when it promotes the operands of a comparison.
    key = plain, has_offset, torch.get_default_dtype()
    try:
        hash(key)
    except TypeError:  # an argument of the user's
        return _lowered.__wrapped__(*key)
    return _lowered(*key)


@functools.lru_cache(256)
def _lowered(plain: Any, has_offset: bool, _: torch.dtype) -> Any:
    recipe = Recipe(tuple(Step(*step) for step in plain[0]), *plain[1:])
    facts = analysis.reaches_the_result(recipe), analysis.is_pointwise(recipe)
    try:
        lowering = _Lowering(recipe, has_offset)
        text = program.to_text(lowering.finish())
    except CannotFuse as obstacle:
        return recipes.to_text(recipe), str(obstacle), (), *facts
    return text, None, tuple(map(tuple, lowering.lines)), *facts


class _Lowering:
    def __init__(self, recipe: Recipe, has_offset: bool) -> None:
        self.recipe, self.build = recipe, Builder()
        self.is_mask, self.dtype = recipe.score_dtype is None, recipe.score_dtype or torch.float32
        self.lines: list[Line] = []
        self.tensors = list(recipe.tensors)

        names = ("score", "batch", "head", "query", "key")[-recipe.arguments :]
        self.values: list[Any] = [self.build.emit(name) for name in names]
        if has_offset:
            self.values[-2] = self.build.add(self.values[-2], self.build.emit("offset"))
        self.kinds: list[TensorType] = [
            (0, self.dtype if x == "score" else torch.int64) for x in names
        ]
        self.varies = [self.build.instructions[value].varies for value in self.values]

        _refuse_writes_to_views(recipe)
        needed, inexact = recipe.sources(recipe.result), analysis.approximations_that_decide(recipe)
        for place, (numbers, step) in enumerate(recipe.numbered()):
            self.kinds += step.results
            if any(("value", number) in needed for number in numbers):
                self._take(numbers, step, place in inexact)
            else:
                self.values += [None] * len(numbers)
                self.varies += [0] * len(numbers)

    def finish(self) -> program.Program:
        result = self._operand(self.recipe.result, "the result", 0).value
        if self.is_mask:
            self.build.emit("visible", result)
        else:
            result = self.build.cast(result, "f")
            self.build.emit("result", result)
            gradients.append_backward(self.build, result)
        made = self.build.finish()
        # A value that varies along one side takes a tile too, once a whole tile reads it.
        operands = {n for x in made if x.varies == BY_SCORE for n in x.operands}
        tiles = max(sum(made[n].varies == side for n in operands) for side in (BY_QUERY, BY_KEY))
        tiles = 0 if self.is_mask else tiles + max(program.tile_numbers(made))
        most = MOST_MASK_INSTRUCTIONS if self.is_mask else MOST_INSTRUCTIONS
        if len(made) > most or tiles > MOST_TILES:
            raise CannotFuse(f"{len(self.recipe.steps)} operations, which are too many")
        return made

    def _take(self, numbers: range, step: Step, is_inexact: bool) -> None:
        varies = 0
        for source, number in step.operands():
            varies |= self.varies[number] if source == "value" else 0
        varies = BY_SCORE if varies.bit_count() > 1 else varies
        try:
            if is_inexact:
                name = operations.canonical(step.name)[0]
                raise CannotFuse(f"{name} on the way to a comparison, a rounding or an index")
            values = self._lowered(step, varies)
        except CannotFuse as obstacle:
            if self.is_mask or varies == BY_SCORE:
                raise
            values = [
                _Foreign(str(obstacle)) if rank else self._by_torch(number, varies)
                for number, (rank, _) in zip(numbers, step.results, strict=True)
            ]
        for value in values:
            is_scalar = isinstance(value, int)
            if step.is_detached and not is_scalar:
                value = _Foreign("no_grad on more than one number")
            elif step.is_detached:
                self.build.emit("own_gradient")
                value = self.build.with_rule(value, lambda _: ())
            self.values.append(value)
            self.varies.append(self.build.instructions[value].varies if is_scalar else varies)

    def _lowered(self, step: Step, varies: int) -> list[Any]:
        name, (rank, dtype) = operations.canonical(step.name)[0], step.results[0]
        if not step.arguments:
            raise CannotFuse(f"{name} with these arguments")
        first, rest = step.arguments[0], step.arguments[1:]
        if name == "getitem":
            return [self._indexed(first, rest[0][1:] if rest[0][0] == "tuple" else rest)]
        if name == "unbind" and rest in ((), (("fixed", 0),)) and not step.keywords:
            return [self._indexed(first, (("fixed", row),)) for row in range(len(step.results))]
        if len(step.results) > 1 or rank > 1:
            raise CannotFuse(f"{name} on more than one number")
        if name == "unsqueeze":
            return [_Row(lambda _: self._operand(first, name).value)]
        if name in (*_REDUCTIONS, *_DOT_PRODUCTS) and rank == 0 and step.widths[0]:
            if varies != BY_SCORE and not self.is_mask and step.widths[0] > _WIDEST_ROW_ON_A_LINE:
                raise CannotFuse(name)
            return [self._reduced(name, step)]
        if rank == 0:
            return [self._element(step, None)]
        if name == "to" and dtype == self.dtype and self._row_of_floats(first):
            return [self._row_of_floats(first)]  # the table holds it in that dtype
        is_product = name == "mul" and dtype == self.dtype and len(set(step.widths)) == 1
        element = functools.cache(functools.partial(self._element, step))
        return [_Row(element, step.arguments if is_product else ())]

    def _element(self, step: Step, column: int | None) -> Value:
        """The step's result, or one element of it."""
        name = operations.canonical(step.name)[0]
        given = [
            self._operand(form, name, None if column is None or not width else column % width)
            for form, width in zip(step.arguments, step.widths, strict=True)
        ]
        keywords = {key: self._operand(form, name) for key, form in step.keywords}
        dtypes = step.results[0][1], self.dtype
        return operations.lower(self.build, step.name, dtypes, given, keywords)

    def _reduced(self, name: str, step: Step) -> Value:
        build, first, width = self.build, step.arguments[0], step.widths[0]
        dtype, is_dot = step.results[0][1], name in _DOT_PRODUCTS
        if is_dot and step.widths != (width, width):
            raise CannotFuse(f"{name} with these arguments")
        row = self.values[first[1]] if first[0] == "value" else None
        factors = step.arguments if is_dot else row.factors if isinstance(row, _Row) else ()
        parts = [self._row_of_floats(form) for form in factors]
        has_instruction = (is_dot or name == "sum") and parts and None not in parts
        kind = operations.kind_of(dtype, self.dtype)
        if has_instruction and kind == "f" and width <= program.LONGEST_DOT:
            rows = [x for part in parts if part for x in (part.address, self._axis(part, 0)[1])]
            total = build.emit("dot", *rows, build.number(width, "i"))
            return operations.narrowed(build, total, dtype, self.dtype)

        orders = [*step.arguments[1:2], *(x for key, x in step.keywords if key in ("p", "ord"))]
        is_other_norm = name in _NORMS and any(
            form not in (("fixed", None), ("fixed", "fro"), ("fixed", 2)) for form in orders
        )
        if width > MOST_INSTRUCTIONS or is_other_norm or (name in _NORMS and kind != "f"):
            raise CannotFuse(f"{name} of such a row")
        do = operations.Operations(build, dtype, self.dtype)
        terms: list[Any] = [do.to(self._operand(first, name, n)) for n in range(width)]
        if is_dot or name in _NORMS:
            other = step.arguments[int(is_dot)]
            terms = [do.mul(x, self._operand(other, name, n)) for n, x in enumerate(terms)]
        combine: Any = {"any": do.logical_or, "all": do.logical_and}.get(name, do.add)
        total = functools.reduce(combine, terms)
        if name == "mean":
            total = do.div(total, Fixed(width))
        elif name in _NORMS:  # whose gradient at 0 is 0
            is_zero = do.eq(total, Fixed(0))
            total = do.where(is_zero, total, build.emit("sqrt", do.where(is_zero, Fixed(1), total)))
        return operations.narrowed(build, build.cast(total, kind), dtype, self.dtype)

    def _operand(self, form: Form, user: str, column: int | None = None) -> Any:
        """An argument as an `Operand`, or a `Fixed` if no number. `column` indexes a row."""
        build = self.build
        match form:
            case "value" | "tensor" as source, number:
                rank, dtype = (self.kinds if source == "value" else self.tensors)[number]
                if rank == 0 or (rank == 1 and column is not None):
                    indices = (("fixed", column),) if rank else ()
                    return Operand(self._indexed(form, indices), dtype, rank)
            case "int", place:
                return Operand(self._constant(self.recipe.float_count + place), torch.int64, None)
            case "float", place:
                return Operand(build.emit("as_double", self._constant(place)), torch.float64, None)
            case "fixed", itself:
                return Fixed(itself)
            case ("tuple",):
                return Fixed(())
        raise CannotFuse(f"{user} on more than one number")

    def _whole(self, form: Form) -> Any:
        if form[0] == "value":
            return self.values[form[1]]
        rank = self.tensors[form[1]][0]
        return _Part(form[1], tuple(range(rank)), self._layout(form[1], tables.START))

    def _row_of_floats(self, form: Form) -> _Part | None:
        part = self._whole(form) if form[0] in ("value", "tensor") else None
        if not isinstance(part, _Part) or len(part.axes) != 1:
            return None
        return part if operations.kind_of(self.tensors[part.place][1], self.dtype) == "f" else None

    def _indexed(self, table: Form, indices: tuple[Form, ...]) -> Any:
        part = self._whole(table)
        if isinstance(part, _Foreign):
            raise CannotFuse(part.obstacle)
        match part, indices:
            case int(), ():
                return part
            case _Row(), (("fixed", int(column)),) if column >= 0:
                return part.element(column)
        if not isinstance(part, _Part):
            raise CannotFuse("indexing of a value that it computed")
        kept = 0
        for place, form in enumerate(indices):
            if form == ("fixed", Ellipsis):
                kept = len(part.axes) - len(indices[place + 1 :])
            elif form == ("slice", *[("fixed", None)] * 3):
                kept += 1
            elif form[0] == "fixed" and type(form[1]) is int:
                part = self._at(part, kept, self.build.number(form[1], "i"))
            elif form[0] in ("slice", "tuple", "fixed"):
                raise CannotFuse("indexing with a slice")
            else:
                part = self._at(part, kept, self._operand(form, "indexing").value)
        return part if part.axes else self._load(part)

    def _at(self, part: _Part, axis: int, index: Value) -> _Part:
        address = self.build.emit("index", part.address, index, *self._axis(part, axis))
        return _Part(part.place, part.axes[:axis] + part.axes[axis + 1 :], address)

    def _axis(self, part: _Part, axis: int) -> list[Value]:
        """The size and the stride of one of the axes that are left."""
        first = tables.FIRST_AXIS + 2 * part.axes[axis]
        return [self._layout(part.place, first + n) for n in (0, 1)]

    def _load(self, part: _Part) -> Value:
        build, kind = self.build, operations.kind_of(self.tensors[part.place][1], self.dtype)
        if kind == "d":
            of_bits = build.add(part.address, self._layout(part.place, tables.SHIFT))
            return build.emit("load_double", part.address, of_bits)
        value = build.emit("load_float" if kind == "f" else "load_integer", part.address)
        return build.cast(value, kind)

    def _by_torch(self, number: int, varies: int) -> Value:
        recipe, sources = self.recipe, self.recipe.sources(("value", number))
        needed = [
            (place, step)
            for place, (numbers, step) in enumerate(recipe.numbered())
            if any(("value", n) in sources for n in numbers)
        ]
        arguments = tuple(("value", n) in sources for n in range(recipe.arguments))
        can_fault = any(
            x.name == "__getitem__"
            or (steps.divides(x.name) and not x.results[0][1].is_floating_point)
            for _, x in needed
        )
        self.lines.append(Line(number, varies, tuple(n for n, _ in needed), arguments, can_fault))
        first, name = len(self.tensors), _PLACES[varies]
        self.tensors += [(3, self.kinds[number][1]), *[(3, torch.int32)] * can_fault]
        value = self.build.number(0, "i") if name is None else self.build.emit(name)
        for place in reversed(range(first, len(self.tensors))):
            part = self._whole(("tensor", place))
            for index in (self.build.emit("batch"), self.build.emit("head"), value):
                part = self._at(part, 0, index)
            value = self._load(part)
        return value

    def _layout(self, place: int, entry: int) -> Value:
        first = self.recipe.float_count + self.recipe.integer_count
        return self._constant(tables.layouts(first, self.tensors)[place] + entry)

    def _constant(self, place: int) -> Value:
        return self.build.emit("integer_constant", number=place)


def _refuse_writes_to_views(recipe: Recipe) -> None:
    """Raises `CannotFuse` for a write in place that may also show through a view."""

    def may_give_a_view(step: Step) -> bool:
        name = operations.canonical(step.name)[0]
        if name == "getitem":
            return step.arguments[0][0] == "value"
        return name == "detach" or not operations.is_known(name)

    if any(step.is_in_place for step in recipe.steps) and any(map(may_give_a_view, recipe.steps)):
        raise CannotFuse("a write in place, beside what may be a view")
