"""Records what a mask or score function does, by running it once on scalars.

That is how a function's captured tensors and numbers are found, however it reaches them. It takes
some microseconds an operation, and torch.compile follows the same code.
"""

import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastattn import _torch
from fastattn.core import eager
from fastattn.core.mods import captures

_READ_A_VALUE = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy")

# The form of an argument: ("value", number), ("tensor", place in `tensors`, rank, dtype),
# ("int", place in `integers`), ("float", place in `floats`), ("tuple", *forms) or
# ("fixed", itself).
Form = tuple[Any, ...]


class Step(NamedTuple):
    name: str
    arguments: tuple[Form, ...]
    keywords: tuple[tuple[str, Form], ...]
    results: tuple[tuple[int, torch.dtype], ...]  # the rank and dtype of each value that it gives


class Trace(NamedTuple):
    """Values are numbered from the function's arguments on, in the order of their making."""

    steps: tuple[Step, ...]
    result: Form
    functions: list[Callable[..., Any]]  # of the steps
    tensors: list[Tensor]
    integers: list[int]
    floats: list[float]
    # The function itself, if it does what the steps cannot show, such as defining its own gradient.
    opaque: Callable[..., Any] | None


_MOST_TRACES = 256
# Each without its tensors, and with their places among those that its function reaches.
_traces: dict[Hashable, tuple[Trace, list[int]]] = {}


def trace(
    function: Callable[..., Any], device: torch.device, score_dtype: torch.dtype | None = None
) -> Trace:
    """With no `score_dtype`, this is a mask function, which takes the four indices alone."""
    described = None if eager.is_traced() else captures.describe(function)
    if described is None:
        return _record(function, device, score_dtype)[0]
    description, reached = described
    state = torch.get_default_dtype(), torch.is_grad_enabled(), eager.autocast_dtype(device.type)
    key = description, device, score_dtype, state
    if (known := _traces.get(key)) is not None:
        return known[0]._replace(tensors=[reached[place] for place in known[1]])
    traced, is_complete = _record(function, device, score_dtype)
    places: list[Any] = [_last_place(reached, tensor) for tensor in traced.tensors]
    if is_complete and None not in places:
        if len(_traces) >= _MOST_TRACES:
            _traces.clear()
        _traces[key] = traced._replace(tensors=[]), places
    return traced


def _record(
    function: Callable[..., Any], device: torch.device, score_dtype: torch.dtype | None
) -> tuple[Trace, bool]:
    """Also gives whether the steps hold all that the function did with tensors."""
    name = "mask_mod" if score_dtype is None else "score_mod"
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {type(function).__name__}")
    dtypes = [torch.int64] * 4 if score_dtype is None else [score_dtype] + [torch.int64] * 4
    arguments = [torch.zeros((), dtype=dtype, device=device) for dtype in dtypes]
    recorder = _Recorder(name, arguments)
    with recorder:
        result = function(*arguments)
    if not isinstance(result, Tensor) or result.numel() != 1:
        found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result)
        raise TypeError(f"{name} must return a tensor with one element, not {found}")
    if score_dtype is None and result.dtype != torch.bool:
        raise TypeError(f"mask_mod must return a bool tensor, not one of {result.dtype}")
    form = recorder.form_of(result)
    for tensor in recorder.tensors:
        if tensor.device != device and not (tensor.is_cpu and tensor.dim() == 0):
            raise ValueError(f"{name} reads a tensor on {tensor.device}, but q is on {device}")
    captured = recorder.tensors, recorder.integers, recorder.floats
    opaque = function if recorder.is_opaque else None
    traced = Trace(tuple(recorder.steps), form, recorder.functions, *captured, opaque)
    return traced, recorder.is_complete and opaque is None


def replay(traced: Trace, *arguments: Tensor) -> Tensor:
    """The function at every point of its arguments, which broadcast against each other."""
    rank = max(x.dim() for x in arguments)
    if rank == 0:
        return _replay_on_scalars(traced, arguments)
    padded = [x[(None,) * (rank - x.dim())] for x in arguments]
    axes = tuple(None if len(x) == 1 else 0 for x in padded)
    parts = [x[0] if axis is None else x for x, axis in zip(padded, axes, strict=True)]
    if 0 not in axes:
        return replay(traced, *parts)[None]
    return torch.vmap(lambda *xs: replay(traced, *xs), axes)(*parts)


def _replay_on_scalars(traced: Trace, arguments: Sequence[Tensor]) -> Tensor:
    if traced.opaque is not None:
        with _ScalarIndexing():
            return traced.opaque(*arguments).reshape(())
    values = list(arguments)
    sources: dict[str, Any] = {
        "value": values,
        "tensor": traced.tensors,
        "int": traced.integers,
        "float": traced.floats,
    }

    def argument(form: Form) -> Any:
        if form[0] == "tuple":
            return tuple(map(argument, form[1:]))
        if form[0] == "slice":
            return slice(*map(argument, form[1:]))
        return form[1] if form[0] == "fixed" else sources[form[0]][form[1]]

    for step, function in zip(traced.steps, traced.functions, strict=True):
        given = [argument(form) for form in step.arguments]
        keywords = {name: argument(form) for name, form in step.keywords}
        values += _tensors_in(
            (_look_up if step.name == "__getitem__" else function)(*given, **keywords)
        )
    return argument(traced.result).reshape(())


def _look_up(table: Tensor, index: Any) -> Tensor:
    """Python would read the value of a scalar index, which vmap forbids."""
    axis = 0
    indices = index if isinstance(index, tuple) else (index,)
    for place, each in enumerate(indices):
        if isinstance(each, Tensor) and each.dim() == 0:
            table = table[(slice(None),) * axis + (each.long()[None],)].squeeze(axis)
        elif each is Ellipsis:
            axis = table.dim() - sum(x is not None for x in indices[place + 1 :])
        else:
            table = table[(slice(None),) * axis + (each,)]
            axis += each.dim() if isinstance(each, Tensor) else not isinstance(each, int)
    return table


def _tensors_in(result: Any) -> list[Tensor]:
    results = result if isinstance(result, (tuple, list)) else (result,)
    return [x for x in results if isinstance(x, Tensor)]


class _ScalarIndexing(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return (_look_up if func.__name__ == "__getitem__" else func)(*args, **(kwargs or {}))


class _Recorder(TorchFunctionMode):
    def __init__(self, name: str, arguments: list[Tensor]) -> None:
        super().__init__()
        self.name, self.values = name, list(arguments)
        self.steps: list[Step] = []
        self.functions: list[Callable[..., Any]] = []
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []
        self.floats: list[float] = []
        self.is_opaque, self.is_complete = False, True
        self._grad_mode = torch.is_grad_enabled()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        if not self._has_value([*args, *kwargs.values()]):
            self.is_complete = False
            return func(*args, **kwargs)  # it is the same for every score
        if name in _READ_A_VALUE:
            raise TypeError(
                f"{self.name} cannot turn its arguments into Python values, as `if`, `and`, `or` "
                "and a list's index do: use torch.where, & and |, and index tensors"
            )
        if name == "where" and func is not torch.where and len(args) > 1:
            func, args = torch.where, (args[1], args[0], *args[2:])
        is_in_place = name[:3] == "__i" if name.endswith("__") else name.endswith("_")
        writes_elsewhere = (is_in_place and not self._has_value(args[0])) or "out" in kwargs
        if name == "__setitem__" or writes_elsewhere or torch.is_grad_enabled() != self._grad_mode:
            self.is_opaque = True
        if name == "__getitem__":
            # An index need not be in range at the first score, which may be hidden.
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            result = args[0][tuple([self._at_zero(index) for index in indices])]
        elif "div" in name or "mod" in name or "remainder" in name:
            # Nor need a divisor differ from 0 there.
            kept = int(is_in_place)
            result = func(*args[:kept], *[_as_one(x) for x in args[kept:]], **kwargs)
        else:
            result = func(*args, **kwargs)
        results = _tensors_in(result)
        if results:
            arguments = tuple([self.form_of(x) for x in args])
            if "pow" in name or name == "unbind":  # the number decides which instructions serve
                arguments = tuple(
                    [self.form_of(x) if torch.is_tensor(x) else ("fixed", x) for x in args]
                )
            keywords = tuple([(key, self.form_of(x)) for key, x in kwargs.items()])
            kinds = tuple([(x.dim(), x.dtype) for x in results])
            self.steps.append(Step(name, arguments, keywords, kinds))
            self.functions.append(func)
            self.values += results
        self.is_complete = self.is_complete and len(results) > 0
        return result

    def form_of(self, argument: Any) -> Form:
        if isinstance(argument, Tensor):
            if (number := _last_place(self.values, argument)) is not None:
                return "value", number
            place = _last_place(self.tensors, argument)
            if place is None:
                place = _appended(self.tensors, argument)
            return "tensor", place, argument.dim(), argument.dtype
        if isinstance(argument, (tuple, list)):
            return "tuple", *[self.form_of(x) for x in argument]
        if isinstance(argument, slice):
            return "slice", *[
                self.form_of(x) for x in (argument.start, argument.stop, argument.step)
            ]
        if isinstance(argument, bool):
            return "fixed", argument
        if isinstance(argument, (numbers.Integral, torch.SymInt)):
            return "int", _appended(self.integers, argument)
        if isinstance(argument, (numbers.Real, torch.SymFloat)):
            return "float", _appended(self.floats, argument)
        return "fixed", argument

    def _has_value(self, argument: Any) -> bool:
        if isinstance(argument, (tuple, list)):
            return any([self._has_value(x) for x in argument])  # noqa: C419
        return isinstance(argument, Tensor) and _last_place(self.values, argument) is not None

    def _at_zero(self, index: Any) -> Any:
        if not (isinstance(index, Tensor) and index.dim() == 0):
            return index
        if index.is_floating_point() or index.dtype == torch.bool:
            raise TypeError(f"{self.name} indexes a tensor with {index.dtype}, not with integers")
        return 0


@_torch.constant_when_compiled
def _name_of(function: Any) -> str:
    return function.__name__


def _as_one(argument: Any) -> Any:
    return torch.ones_like(argument) if isinstance(argument, Tensor) else argument


def _last_place(tensors: list[Tensor], tensor: Tensor) -> int | None:
    """The last, since an operation in place gives the same tensor a new value."""
    for place in range(len(tensors) - 1, -1, -1):
        if tensors[place] is tensor:
            return place
    return None


def _appended(items: list[Any], item: Any) -> int:
    items.append(item)
    return len(items) - 1
