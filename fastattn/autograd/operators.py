"""The `torch.library` operators, through which tracers and tensor subclasses reach the kernels.

The forward one takes the fields of a `Problem`. Before those, the backward one takes `Upstream`'s,
and the tangent one takes a tangent for each differentiable field. rules.py gives them their
derivatives, and vmap.py their batching rules.
"""

from functools import partial
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from fastattn.backends import choice
from fastattn.core import arguments, buffers, checks, indices
from fastattn.core.plans import BoundCall, PlanCache
from fastattn.core.problem import DIFFERENTIABLE, FIELDS, TENSORS, TYPES, Problem, Result, Wanted
from fastattn.reference import derivatives


class Upstream(NamedTuple):
    """What a backward pass takes beside the problem."""

    out: Tensor
    stats: Tensor
    d_out: Tensor
    d_lse: Tensor | None
    wanted: list[bool]


_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    bool: "bool",
    str | None: "str?",
    list[bool]: "bool[]",
}

library = torch.library.Library("fastattn", "DEF")


def split(args: tuple[Any, ...]) -> tuple[Upstream, Problem]:
    """Splits the backward operator's arguments."""
    count = len(Upstream._fields)
    return Upstream(*args[:count]), Problem(*args[count:])


def _rechecked(*fields: Any) -> BoundCall:
    problem = arguments.recheck(Problem(*fields))
    # Under a transform the validator does not look at memory, but down here it is real.
    for name in TENSORS:
        checks.storage(name, getattr(problem, name))
    return BoundCall(problem, partial(_run_forward, indices.are_present(problem)))


def _run_forward(has_indices: bool, problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    if has_indices:
        indices.check_values(problem)
    out, stats, _ = choice.forward(problem, True)
    assert stats is not None
    return out, stats.sum(0), stats


# The lengths are arguments here, so each has its own plan.
_FORWARD = PlanCache(_rechecked, Problem._fields, free="")


def compute_forward(*fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The forward operator's kernel. Gives the output, the log-sum-exp and the stats."""
    return _FORWARD.call(fields, {})


def _fake_forward(*fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    problem = Problem(*fields)
    stats = buffers.new_stats(problem)
    return buffers.new_output(problem), stats.new_empty(stats.shape[1:]), stats


def _compute_backward(*args: Any) -> tuple[Tensor, ...]:
    """The backward operator's kernel. A gradient that is not wanted is an empty tensor."""
    (out, stats, d_out, d_lse, flags), given = split(args)
    problem, wanted = _rechecked(*given).record, Wanted(*flags)
    for name, tensor in (("the output", out), ("its gradient", d_out), ("its stats", stats)):
        checks.storage(name, tensor)
    if wanted.bias:
        problem = problem._replace(bias=given.bias)
    found = choice.backward(problem, Result(out, stats.contiguous()), d_out, d_lse, wanted)
    return tuple(
        out.new_empty(0) if gradient is None or not want else _laid_out(name, gradient)
        for name, want, gradient in zip(Wanted._fields, wanted, found, strict=True)
    )


def _laid_out(name: str, gradient: Tensor) -> Tensor:
    return gradient if FIELDS[name].kind == "operand" else gradient.contiguous()


def _fake_backward(*args: Any) -> tuple[Tensor, ...]:
    upstream, problem = split(args)

    def room_for(name: str) -> Tensor:
        source = getattr(problem, name)
        if FIELDS[name].kind == "operand":
            return buffers.new_like(problem, source)
        return source.new_empty(source.shape)

    wanted = zip(Wanted._fields, upstream.wanted, strict=True)
    return tuple(room_for(name) if want else problem.q.new_empty(0) for name, want in wanted)


def split_tangents(args: tuple[Any, ...]) -> tuple[dict[str, Tensor], Problem]:
    """Splits the tangent operator's arguments into the tangents that are given, and the problem."""
    given = {name: t for name, t in zip(DIFFERENTIABLE, args, strict=False) if t is not None}
    return given, Problem(*args[len(DIFFERENTIABLE) :])


def compute_tangents(*args: Any) -> tuple[Tensor, Tensor]:
    """The tangent operator's kernel. Gives the tangents of the output and of the log-sum-exp."""
    given, problem = split_tangents(args)
    t_out, t_lse = derivatives.tangents(problem, given)
    return t_out.contiguous(), t_lse.contiguous()


def _fake_tangents(*args: Any) -> tuple[Tensor, Tensor]:
    _, p = split_tangents(args)
    rows = p.q.shape[:3]
    return p.q.new_empty(*rows, p.v.shape[3]), p.q.new_empty(rows, dtype=p.score_dtype)


def _define(name: str, types: dict[str, Any], outputs: int, kernel: Any, fake: Any) -> Any:
    # With defaults, a program that was stored before a field existed still runs.
    defaults = {field: f"={value!r}" for field, value in Problem._field_defaults.items()}
    parameters = ", ".join(
        f"{_SCHEMA_TYPES[kind]} {field}{defaults.get(field, '')}" for field, kind in types.items()
    )
    library.define(
        f"{name}({parameters}) -> ({', '.join(['Tensor'] * outputs)})",
        # The layout of a result follows that of the inputs.
        tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
    )
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastattn::{name}", fake, lib=library)
    return getattr(torch.ops.fastattn, name).default


forward = _define("attention", TYPES, 3, compute_forward, _fake_forward)
backward = _define(
    "attention_backward",
    get_type_hints(Upstream) | TYPES,
    len(Wanted._fields),
    _compute_backward,
    _fake_backward,
)
tangents = _define(
    "attention_tangents",
    {f"t_{name}": Tensor | None for name in DIFFERENTIABLE} | TYPES,
    2,
    compute_tangents,
    _fake_tangents,
)
