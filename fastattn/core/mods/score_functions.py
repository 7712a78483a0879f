"""Adds a score function to a problem: its program, and the tables that this reads."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastattn import _torch
from fastattn.core import checks, eager
from fastattn.core.mods import lowering, recipes, replay, tables, tracing
from fastattn.core.mods.lowering import Line, Lowered
from fastattn.core.mods.program import BY_DISTANCE, BY_KEY, BY_QUERY
from fastattn.core.mods.steps import Trace
from fastattn.core.problem import Problem, first_positions, is_recipe

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
FIELDS = ("score_constants", "score_floats", "score_integers")

_warned_of: set[str] = set()


def added_to(p: Problem, function: ScoreMod) -> Problem:
    """The problem with `function` applied after its soft cap."""
    if p.is_empty:
        return p
    function, p = _after_cap(function, p.softcap), p._replace(softcap=0.0)
    if (
        torch.compiler.is_dynamo_compiling()
        and torch.is_grad_enabled()
        and not eager.is_exporting()
    ):
        product = (p.q[0, 0, 0, 0] * p.k[0, 0, 0, 0]).to(p.score_dtype)
        if callable(function) and tracing.hides_a_gradient(function, product):
            return _as_a_bias(p, function)
    traced = tracing.trace(function, p.q.device, p.score_dtype)
    lowered = lowering.lower(traced, has_offset=not _starts_at_zero(p))
    if not eager.is_traced():
        for tensor in traced.tensors:
            checks.storage("a tensor that score_mod reads", tensor)
    if lowered.obstacle is not None:
        _warn_or_refuse(p.backend, lowered.obstacle)
    fields: dict[str, Any] = dict(zip(FIELDS, _tables(p, traced, lowered), strict=True))
    return p._replace(
        score_program=lowered.text,
        # In 8 bits, each row of scores is shifted, which only a softmax would not notice.
        precision="high" if p.precision == "int8" else p.precision,
        backend=p.backend if lowered.obstacle is None else "reference",
        **fields,
    )


def obstacle_of(p: Problem) -> str | None:
    """Why the problem's score function is not fused."""
    if p.score_program is None or not is_recipe(p.score_program):
        return None
    return lowering.lower(Trace(recipes.parse(p.score_program), [], [], [])).obstacle


def binder(p: Problem, function: ScoreMod, softcap: float | None) -> Any:
    """Makes the function that fills `FIELDS` for a plan's later calls, or gives None.

    It takes the problem, the function and the tensors that the function reaches.
    """
    if p.is_empty:
        return lambda *_: (None, None, None)
    described = eager.extension.describe(function)
    traced, places = tracing.trace_with_places(
        _after_cap(function, softcap), p.q.device, p.score_dtype
    )
    if described is None or places is None:
        return None
    lowered = lowering.lower(traced, has_offset=not _starts_at_zero(p))
    if not places and not lowered.lines:
        constant = p.score_constants, None, None
        return lambda *_: constant
    if lowered.lines:
        return partial(_bind_with_lines, traced._replace(tensors=[]), places, lowered)
    tensor, table = traced.tensors[0], p.score_floats
    is_alone = len(places) == 1 and p.score_integers is None and lowered.is_trained[0]
    if is_alone and table is not None and tensor.is_contiguous() and _is_alike(tensor, table):
        constants, (place,) = p.score_constants, places  # the commonest kind needs no copy
        return lambda _, __, reached: (constants, reached[place].flatten(), None)
    return partial(_bind_tensors, p.score_constants, places, lowered.is_trained)


def _is_alike(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and a.device == b.device


def _bind_tensors(
    constants: Any, places: list[int], is_trained: tuple[bool, ...], p: Problem, *given: Any
) -> tuple[Tensor | None, ...]:
    tensors = _detach_untrained([given[1][place] for place in places], is_trained)
    return constants, *tables.joined(tensors, p.score_dtype, p.q.device)[1:]


def _bind_with_lines(
    traced: Trace, places: list[int], lowered: Lowered, p: Problem, *given: Any
) -> Any:
    return _tables(p, traced._replace(tensors=[given[1][place] for place in places]), lowered)


def _after_cap(function: ScoreMod, cap: float | None) -> ScoreMod:
    if not cap or not callable(function):
        return function
    return lambda score, b, h, i, j: function((score / cap).tanh() * cap, b, h, i, j)


def _as_a_bias(p: Problem, function: ScoreMod) -> Problem:
    """Leaves the function to torch's compiler. Its results are then a dense bias on zero scores."""
    with torch.no_grad():
        is_pointwise = lowering.lower(
            tracing.trace(function, p.q.device, p.score_dtype)
        ).is_pointwise
    if not is_pointwise:  # under vmap, the compiler would drop the function's own gradient
        return _added_eagerly(p, function)
    _warn_or_refuse(p.backend, "a gradient of its own under torch.compile")
    b, h, i, j = [torch.arange(n, device=p.q.device) for n in (p.batch, p.heads, p.max_q, p.max_k)]
    q, k = p.q.to(p.score_dtype), p.k.to(p.score_dtype)
    if p.cu_seqlens_q is not None and p.cu_seqlens_k is not None:
        q, k = [
            x[0][:, (edges.to(x.device)[:-1, None] + n).clamp(max=x.shape[2] - 1)].transpose(0, 1)
            for x, edges, n in ((q, p.cu_seqlens_q, i), (k, p.cu_seqlens_k, j))
        ]
    products = q @ k.repeat_interleave(p.heads // p.kv_heads, 1).mT * p.scale
    first = first_positions(p)
    i = i[:, None] + (first.to(i.device)[:, None, None, None] if torch.is_tensor(first) else first)
    indices = [x.expand_as(products) for x in (b[:, None, None, None], h[:, None, None], i, j)]
    bias = function(products, *indices).to(p.score_dtype).expand_as(products)
    return p._replace(scale=0.0, bias=bias if p.bias is None else bias + p.bias)


_added_eagerly = _torch.without_dynamo(added_to)


def _starts_at_zero(p: Problem) -> bool:
    return p.q_offsets is None and p.q_offset is not None and p.q_offset == 0


def _tables(p: Problem, traced: Trace, lowered: Lowered) -> tuple[Tensor | None, ...]:
    traced = traced._replace(tensors=_detach_untrained(traced.tensors, lowered.is_trained))
    tensors = list(traced.tensors)
    for line in lowered.lines:
        tensors += _line_tensors(p, traced, line)
    return tuple(tables.of(tensors, traced.integers, traced.floats, p.score_dtype, p.q.device))


def _detach_untrained(tensors: list[Tensor], is_trained: tuple[bool, ...]) -> list[Tensor]:
    """Detaches the tensors that the result does not depend on. Their gradient is then None, and no
    optimiser decays them."""
    pairs = zip(tensors, is_trained, strict=True)
    return [x.detach() if x.requires_grad and not flag else x for x, flag in pairs]


def _line_tensors(p: Problem, traced: Trace, line: Line) -> list[Tensor]:
    def numbers(*bounds: int) -> Tensor:
        return torch.arange(*bounds, device=p.q.device)

    i = numbers(p.max_q if line.varies == BY_QUERY else 1)
    j = numbers(p.max_k if line.varies == BY_KEY else 1)
    if line.varies == BY_DISTANCE:
        distances = torch.cat([numbers(p.max_k), numbers(1 - p.max_q, 0)])
        i, j = (-distances).clamp(min=0), distances.clamp(min=0)
    if line.arguments[3]:
        first = first_positions(p)
        i = i + (first.to(i.device)[:, None, None] if isinstance(first, Tensor) else first)
    b = numbers(p.batch if line.arguments[1] else 1)[:, None, None]
    h = numbers(p.heads if line.arguments[2] else 1)[:, None]
    score = torch.zeros((), dtype=p.score_dtype, device=p.q.device)
    values, *faults = replay.value_of(
        traced, ("value", line.number), line.steps, (score, b, h, i, j)
    )
    count, found = values.shape[2], [values]
    if line.can_fault:
        places = numbers(count).int()
        found.append(places.masked_fill(faults[0], count) if faults else places)
    return [x.expand(p.batch, p.heads, count) for x in found]


@_torch.constant_when_compiled
def _warn_once(obstacle: str) -> None:
    if obstacle not in _warned_of:
        _warned_of.add(obstacle)
        frame, level = inspect.currentframe(), 1
        while frame and frame.f_globals.get("__name__", "").startswith("fastattn."):
            frame, level = frame.f_back, level + 1
        message = f"score_mod uses {obstacle}, which cannot be fused: it runs in torch's operations"
        warnings.warn(message, stacklevel=level)


def _warn_or_refuse(backend: str | None, obstacle: str) -> None:
    if backend is None:
        _warn_once(obstacle)
    elif backend != "reference":
        raise RuntimeError(
            f"the {backend} back end cannot run this call: "
            f"score_mod uses {obstacle}, which cannot be fused"
        )
