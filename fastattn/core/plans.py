"""Cached plans, which let a call skip validation when one just like it has passed.

A call's signature, made by csrc/plans, holds all that the validator looks at: types, dtypes,
devices, shapes, the options' values and autograd's state. Of a score function, it holds the code
and all that this can reach. Query and key lengths are left out where the interface allows, so that
decoding hits one plan on every token.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastattn.core import eager
from fastattn.core.arguments import convert
from fastattn.core.mods import block_masks, score_functions
from fastattn.core.problem import FIELDS, Field

# What an argument may be beside a tensor or a value. A list of indices counts by its length, and a
# block mask just by being one.
_ALSO_TAKES = ("nothing", "indices", "mask", "score_mod")
_MOST_PLANS = 512  # for each interface
_caches: list[dict[bytes, "Plan"]] = []


class BoundCall(NamedTuple):
    """A validated call: a `Problem` or another named tuple, bound to the function that runs it."""

    record: Any
    run: Callable[[Any], Any]


class CallOnViews(NamedTuple):
    """A call in which some fields hold views of their arguments, as in another rank."""

    call: BoundCall
    # By field, as `Source.convert`. With None, the plan's calls take the argument as it is.
    views: Mapping[str, Callable[[Any, Tensor], Tensor] | None]


class Role(NamedTuple):
    """How an argument enters a signature."""

    number: int
    # Its axes of queries and of keys, counted back from the end. 0 if the size itself counts.
    query_axis: int
    key_axis: int
    takes: int  # its place in `_ALSO_TAKES`


class Source(NamedTuple):
    """The argument that fills a tensor field."""

    field: int
    argument: int
    convert: Callable[[Any, Tensor], Tensor] | None  # takes the argument and the first field


class Binder(NamedTuple):
    """The function or block mask that fills several fields."""

    fields: tuple[int, ...]
    argument: int
    # Takes the record, the argument and the tensors that the call's function reaches.
    values: Callable[[Any, Any, list[Tensor]], tuple[Tensor | None, ...]]


class Plan(NamedTuple):
    """A call without its tensors and lengths."""

    constants: Any  # the record, with None for its tensors
    sources: tuple[Source, ...]
    queries_field: int | None  # takes the number of queries
    keys_field: int | None
    run: Callable[[Any], Any]
    binders: tuple[Binder, ...]


def forget() -> None:
    """Drop every plan, so that each call is validated and routed anew."""
    for cache in _caches:
        cache.clear()


class PlanCache:
    """The cached plans of one public function.

    Args:
        validate: takes the arguments, raises if one is wrong, and gives a `BoundCall`. Each tensor
            of its record must be an argument, or `arguments.convert` of one. Where that is not so,
            it gives a `CallOnViews`, or runs the call itself and gives the result.
        positional: the names of the arguments that come by position.
        keywords: the names of the others.
        fields: the fields that an argument may fill, where that is not the field of its name.
        free: the lengths that may vary within a plan, of "L" and "S".
    """

    def __init__(
        self,
        validate: Callable[..., Any],
        positional: tuple[str, ...],
        keywords: tuple[str, ...] = (),
        fields: Mapping[str, tuple[str, ...]] | None = None,
        free: str = "LS",
    ) -> None:
        self._validate, self._positional, self._free = validate, positional, free
        names = positional + keywords
        self._fields = {name: (fields or {}).get(name, (name,)) for name in names}
        roles = {name: self._role(number, name) for number, name in enumerate(names)}
        self._by_position = tuple(roles[name] for name in positional)
        self._by_keyword = {name: roles[name] for name in keywords}
        self._plans: dict[bytes, Plan] = {}
        _caches.append(self._plans)

    def call(self, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        """Runs the call by its cached plan, or else validates it and caches one."""
        if not is_dynamo_compiling():
            result = eager.extension.run(
                self._by_position, self._by_keyword, arguments, options, self._plans
            )
            if result is not None:
                return result
        call = self._validate(*arguments, **options)
        call, views = call if isinstance(call, CallOnViews) else (call, {})
        if not isinstance(call, BoundCall):
            return call
        if not is_dynamo_compiling():
            self._remember(arguments, options, call, views)
        return call.run(call.record)

    def _role(self, number: int, name: str) -> Role:
        field = FIELDS.get(self._fields[name][0], Field())
        rank = 4 - field.axes.count(".")
        axes = (field.axis(letter) if letter in self._free else None for letter in "LS")
        query_axis, key_axis = (0 if axis is None else axis - rank for axis in axes)
        takes = "indices" if field.kind == "indices" else name if name in _ALSO_TAKES else "nothing"
        return Role(number, query_axis, key_axis, _ALSO_TAKES.index(takes))

    def _remember(
        self, arguments: tuple[Any, ...], options: Mapping[str, Any], call: BoundCall, views: Any
    ) -> None:
        record, names = call.record, call.record._fields
        # A signature holds the autocast state of these two kinds of device only.
        if not (record[0].is_cpu or record[0].is_cuda):
            return
        key = eager.extension.signature(self._by_position, self._by_keyword, arguments, options)
        if key is None:
            return
        given = [*zip(self._positional, arguments, strict=False), *options.items()]
        places = {
            field: (place, value)
            for place, (name, value) in enumerate(given)
            for field in self._fields[name]
        }
        binders = _binders(record, given)
        if binders is None:
            return
        sources, bound = [], [field for binder in binders for field in binder.fields]
        for index, (name, tensor) in enumerate(zip(names, record, strict=True)):
            if isinstance(tensor, Tensor) and index not in bound:
                # A seed that is no argument is drawn anew for each call.
                place, value = places.get(name, (0, None))
                converter = None if tensor is value else partial(convert, name)
                sources.append(Source(index, place, views.get(name, converter)))
        queries_field, keys_field = (
            names.index(name) if letter in self._free and name in names else None
            for letter, name in (("L", "max_q"), ("S", "max_k"))
        )
        constants = record._make(None if isinstance(x, Tensor) else x for x in record)
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        lengths = queries_field, keys_field
        self._plans[key] = Plan(constants, tuple(sources), *lengths, call.run, binders)


def _binders(record: Any, given: list[tuple[str, Any]]) -> tuple[Binder, ...] | None:
    """The binders of the block mask and score function. None if each call must trace anew."""
    binders = []
    for place, (name, value) in enumerate(given):
        if name == "mask" and block_masks.is_block_mask(value):
            fields: tuple[str, ...] = block_masks.FIELDS
            values = partial(block_masks.bind, name)
        elif name == "score_mod" and value is not None:
            fields = score_functions.FIELDS
            values = score_functions.binder(record, value, dict(given).get("softcap"))
        else:
            continue
        if values is None or not set(fields) <= set(record._fields):
            return None
        binders.append(Binder(tuple(map(record._fields.index, fields)), place, values))
    return tuple(binders)
