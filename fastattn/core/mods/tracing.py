"""Records what a mask or score function does, by running it once on scalars.

That is how a function's captured tensors and numbers are found, however it reaches them. It takes
some microseconds an operation, and torch.compile follows the same code.
"""

import contextlib
import numbers
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from fastattn import _torch
from fastattn.core import eager
from fastattn.core.errors import ArgumentTypeError, ArgumentValueError
from fastattn.core.mods import own_gradients, steps
from fastattn.core.mods.steps import Form, Recipe, Step, Trace

# What these give is no tensor, and yet is the same for every score.
_DESCRIBE = frozenset(
    [
        *("dtype", "device", "shape", "ndim", "layout", "is_cpu", "is_cuda", "size", "dim"),
        *("numel", "__len__", "is_floating_point", "is_complex", "result_type"),
    ]
)
_HARMLESS = frozenset(["requires_grad", "__repr__", "__format__", "__hash__"])
_LARGEST_FIXED_EXPONENT = 8

_MOST_TRACES = 256
# Each without its tensors, and with their places among those that its function reaches.
_traces: dict[Hashable, tuple[Trace, list[int]]] = {}


def trace(
    function: Callable[..., Any], device: torch.device, score_dtype: torch.dtype | None = None
) -> Trace:
    """Traces a score function, or with no `score_dtype` a mask function of the four indices."""
    return trace_with_places(function, device, score_dtype)[0]


def trace_with_places(
    function: Callable[..., Any], device: torch.device, score_dtype: torch.dtype | None = None
) -> tuple[Trace, list[int] | None]:
    """As `trace`, and also the places of its tensors among those of `extension.describe`.

    The places are None unless the trace holds for every function of the same description.
    """
    described = None if eager.is_traced() else eager.extension.describe(function)
    if described is None:
        return _record(function, device, score_dtype)[0], None
    description, reached = described
    key = (
        description,
        device,
        score_dtype,
        torch.is_grad_enabled(),
        eager.autocast_dtype(device.type),
    )
    if (known := _traces.get(key)) is not None:
        return known[0]._replace(tensors=[reached[place] for place in known[1]]), known[1]
    traced, is_complete = _record(function, device, score_dtype)
    places: list[Any] = [_last_place(reached, tensor) for tensor in traced.tensors]
    if not is_complete or None in places:
        return traced, None
    if len(_traces) >= _MOST_TRACES:
        _traces.clear()
    _traces[key] = traced._replace(tensors=[]), places
    return traced, places


def hides_a_gradient(function: Callable[..., Any], score: Tensor) -> bool:
    """Whether a score function has a custom gradient, which the compiler hides from a trace.

    It shows a mode the forward pass of an autograd Function alone, with gradients switched off.
    """
    counters = _Counter(), _Counter()
    for counter in counters:
        with torch.set_grad_enabled(counter is counters[0]):
            counter.grad_mode = torch.is_grad_enabled()
            indices = [torch.zeros((), dtype=torch.int64, device=score.device) for _ in range(4)]
            own = score.clone()
            with counter:
                function(own, *indices)
    return counters[0].calls != counters[1].calls


def _record(
    function: Callable[..., Any], device: torch.device, score_dtype: torch.dtype | None
) -> tuple[Trace, bool]:
    """Traces the function, and says whether the steps hold all that it did with tensors."""
    name = "mask_mod" if score_dtype is None else "score_mod"
    if not callable(function):
        raise ArgumentTypeError(f"{name} must be a function, not {type(function).__name__}")
    dtypes = [torch.int64] * 4 if score_dtype is None else [score_dtype] + [torch.int64] * 4
    arguments = [torch.zeros((), dtype=dtype, device=device) for dtype in dtypes]
    recorder = Recorder(name, arguments)
    # Under a transform, a mode sees an autograd Function as one call.
    with contextlib.nullcontext() if is_dynamo_compiling() else _torch.idle_transform(), recorder:
        result = function(*arguments)
    if not isinstance(result, Tensor) or result.numel() != 1:
        found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result)
        raise ArgumentTypeError(f"{name} must return a tensor with one element, not {found}")
    if score_dtype is None and result.dtype != torch.bool:
        raise ArgumentTypeError(f"mask_mod must return a bool tensor, not one of {result.dtype}")
    form = recorder.form_of(result)
    for tensor in recorder.tensors:
        if tensor.device != device and not (tensor.is_cpu and tensor.dim() == 0):
            raise ArgumentValueError(
                f"{name} reads a tensor on {tensor.device}, but q is on {device}"
            )
    kinds = tuple([(x.dim(), x.dtype) for x in recorder.tensors])
    counts = len(recorder.integers), len(recorder.floats)
    recipe = Recipe(tuple(recorder.steps), form, score_dtype, kinds, *counts)
    return Trace(recipe, recorder.tensors, recorder.integers, recorder.floats), recorder.is_complete


class Recorder(TorchFunctionMode):
    """A mode that notes each torch call on the traced arguments as a `Step`."""

    def __init__(self, name: str, arguments: list[Tensor]) -> None:
        super().__init__()
        self.name, self.values = name, list(arguments)
        self.steps: list[Step] = []
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []
        self.floats: list[float] = []
        self.is_complete = True
        self.mapped: list[Any] = []  # the autograd Functions whose vmap rules are running
        self._grad_mode = torch.is_grad_enabled()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, (name, is_random) = kwargs or {}, _name_and_randomness(func)
        if is_random and kwargs.get("training", True) and kwargs.get("p") != 0:
            raise RuntimeError(f"{self.name} calls {name}, but it may draw no random numbers")
        if name in _DESCRIBE:
            return func(*args, **kwargs)
        if not self.has_value([*args, *kwargs.values()]):
            self.is_complete = False
            return func(*args, **kwargs)  # it is the same for every score
        if name == "custom_function_call":
            self.is_complete = False
            if (inlined := own_gradients.inlined(self, args[0], args[1:])) is not None:
                return inlined
        if name == "where" and func is not torch.where and len(args) > 1:
            func, args = torch.where, (args[1], args[0], *args[2:])
        if name in ("__truediv__", "__itruediv__") and not isinstance(args[0], Tensor):
            name, func, args = "__rdiv__", Tensor.__rdiv__, args[::-1]
        is_in_place = _is_in_place(name, args, kwargs)
        if (is_in_place and not self.has_value(args[0])) or kwargs.get("out") is not None:
            raise ArgumentTypeError(
                f"{self.name} cannot write a value for each score to one tensor"
            )
        result = _run_on_zeros(self.name, name, func, args, kwargs)
        results = [args[0]] if is_in_place else steps.tensors_in(result)
        if not results and name not in _HARMLESS:
            raise ArgumentTypeError(
                f"{self.name} cannot turn its arguments into Python values, as `if`, `and`, `or` "
                "and a list's index do: use torch.where, & and |, and index tensors"
            )
        if not results:
            self.is_complete = False
            return result
        is_lookup = name == "__getitem__"
        widths = [0 if is_lookup or not _is_row(x) else int(x.shape[0]) for x in args]
        self.steps.append(
            Step(
                name,
                func,
                tuple([self._form_in(name, x, args[0]) for x in args]),
                tuple([(key, self._form_in(name, x, None)) for key, x in kwargs.items()]),
                tuple([(x.dim(), x.dtype) for x in results]),
                tuple(widths),
                is_in_place,
                self._grad_mode and not torch.is_grad_enabled(),
            )
        )
        self.values += results
        return result

    def form_of(self, argument: Any) -> Form:
        if isinstance(argument, Tensor):
            if (number := _last_place(self.values, argument)) is not None:
                return "value", number
            place = _last_place(self.tensors, argument)
            return "tensor", _appended(self.tensors, argument) if place is None else place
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

    def has_value(self, argument: Any) -> bool:
        if isinstance(argument, (tuple, list)):
            return any([self.has_value(x) for x in argument])  # noqa: C419
        return isinstance(argument, Tensor) and _last_place(self.values, argument) is not None

    def _form_in(self, name: str, argument: Any, first: Any) -> Form:
        """The form of an argument. A number that selects the instructions is "fixed"."""
        if type(argument) in (int, float):
            is_simple = "pow" in name and abs(argument) <= _LARGEST_FIXED_EXPONENT
            is_entry = name == "__getitem__" and _is_row(first)
            if (
                (is_simple and argument * 2 % 1 == 0)
                or is_entry
                or name == "unbind"
                or "norm" in name
            ):
                return "fixed", argument
        return self.form_of(argument)


class _Counter(TorchFunctionMode):
    """Counts the calls in `grad_mode`. The compiler allows no side effect in the others."""

    def __init__(self) -> None:
        super().__init__()
        self.calls, self.grad_mode = 0, False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if torch.is_grad_enabled() == self.grad_mode:
            self.calls += 1
        return _run_on_zeros("score_mod", _name_and_randomness(func)[0], func, args, kwargs or {})


def _run_on_zeros(user: str, name: str, func: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Runs one operation with safe indices and divisors. At the first score, which may be hidden,
    an index may be out of range and a divisor 0."""
    if name == "__getitem__":
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        found = args[0][tuple([_at_zero(user, index) for index in indices])]
        return found.clone() if found.dim() < 2 else found  # so that no write reaches the table
    is_in_place = _is_in_place(name, args, kwargs)
    if is_in_place and args[0].dim() > 1:
        return args[0]
    if steps.divides(name):
        kept = int(is_in_place)
        return func(*args[:kept], *[_as_one(x) for x in args[kept:]], **kwargs)
    return func(*args, **kwargs)


def _at_zero(user: str, index: Any) -> Any:
    if not (isinstance(index, Tensor) and index.dim() == 0):
        return index
    if index.is_floating_point() or index.dtype == torch.bool:
        raise ArgumentTypeError(f"{user} indexes a tensor with {index.dtype}, not with integers")
    return 0


@_torch.constant_when_compiled
def _name_and_randomness(function: Any) -> tuple[str, bool]:
    """A function's or property's name, and whether it draws random numbers."""
    name = function.__name__
    if name == "__get__":
        return getattr(function.__self__, "__name__", name), False
    module = getattr(function, "__module__", None) or "torch"
    if module == "_operator":  # as a strict export gives them
        return f"__{name.rstrip('_')}__", False
    if hasattr(function, "overloads") and not str(function).startswith("aten."):
        return str(function), False  # another library's operator, whatever it is called
    if module.partition(".")[0] not in ("torch", "fastattn"):
        return f"{module}.{name}", False
    if name not in _is_random:
        packet = getattr(torch.ops.aten, name, None) if not name.startswith("__") else None
        tags = [getattr(packet, x).tags for x in packet.overloads()] if packet else []
        is_tagged = any(torch.Tag.nondeterministic_seeded in x for x in tags)
        _is_random[name] = is_tagged or "dropout" in name or "gumbel" in name
    return name, _is_random[name]


_is_random: dict[str, bool] = {}


def _is_in_place(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not args or not isinstance(args[0], Tensor):
        return False
    if name.endswith("__"):
        is_other = name in ("__invert__", "__int__", "__index__", "__iter__")
        return name == "__setitem__" or (name[:3] == "__i" and not is_other)
    return name.endswith("_") or kwargs.get("inplace") is True


def _is_row(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.dim() == 1


def _as_one(argument: Any) -> Any:
    return torch.ones_like(argument) if isinstance(argument, Tensor) else argument


def _last_place(tensors: list[Tensor], tensor: Tensor) -> int | None:
    """The last place of `tensor` in the list, since an operation in place adds it again."""
    for place in range(len(tensors) - 1, -1, -1):
        if tensors[place] is tensor:
            return place
    return None


def _appended(items: list[Any], item: Any) -> int:
    items.append(item)
    return len(items) - 1
