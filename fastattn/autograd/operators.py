"""The `torch.library` operators, through which tracers and tensor subclasses reach the kernels.

Both take the fields of a `Problem`, then those of `Settings`. function.py gives them their
derivatives, and vmap.py their rules for vmap.
"""

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard

from fastattn.backends import choice
from fastattn.core import arguments, buffers
from fastattn.core.problem import Gradients, Problem, Result, Wanted


class Settings(NamedTuple):
    backend: str | None
    deterministic: bool  # repeat gradients bit for bit, whatever torch's global setting


class Upstream(NamedTuple):
    """What the backward operator takes after the forward one's arguments."""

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
_SETTINGS_START = len(Problem._fields)
_UPSTREAM_START = _SETTINGS_START + len(Settings._fields)
_determinism_lock = threading.Lock()

library = torch.library.Library("fastattn", "DEF")


def split(args: tuple[Any, ...]) -> tuple[Problem, Settings]:
    return Problem(*args[:_SETTINGS_START]), Settings(*args[_SETTINGS_START:_UPSTREAM_START])


def upstream_of(args: tuple[Any, ...]) -> Upstream:
    return Upstream(*args[_UPSTREAM_START:])


def gradients(
    problem: Problem,
    settings: Settings,
    result: Result,
    d_out: Tensor,
    d_lse: Tensor | None,
    wanted: Wanted,
) -> Gradients:
    call = (problem, settings.backend, result, d_out, d_lse, wanted)
    if not settings.deterministic or problem.q.is_cpu:
        return choice.backward(*call)
    with _determinism_lock:
        enabled = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        torch._C._set_deterministic_algorithms(True, warn_only=warn_only or not enabled)
        try:
            return choice.backward(*call)
        finally:
            torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)


def _forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    problem, settings = split(args)
    out, stats, _ = choice.forward(arguments.recheck(problem), settings.backend, with_stats=True)
    assert stats is not None
    return out, stats.sum(0), stats


def _fake_forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    problem, _ = split(args)
    stats = buffers.new_stats(problem)
    return buffers.new_output(problem), stats.new_empty(stats.shape[1:]), stats


def _backward(*args: Any) -> tuple[Tensor, ...]:
    """A gradient that is not wanted is an empty tensor."""
    given, settings = split(args)
    out, stats, d_out, d_lse, flags = upstream_of(args)
    problem, wanted = arguments.recheck(given), Wanted(*flags)
    if wanted.bias:
        problem = problem._replace(bias=given.bias)
    # A dispatch mode switches torch.func off, and the reference back end needs it.
    with (
        _SetExcludeDispatchKeyGuard(DispatchKey.FuncTorchDynamicLayerFrontMode, False),
        _SetExcludeDispatchKeyGuard(DispatchKey.FuncTorchDynamicLayerBackMode, False),
    ):
        found = gradients(problem, settings, Result(out, stats.contiguous()), d_out, d_lse, wanted)
    return tuple(
        out.new_empty(0) if gradient is None or not want else _laid_out(name, gradient)
        for name, want, gradient in zip(Wanted._fields, wanted, found, strict=True)
    )


def _laid_out(name: str, gradient: Tensor) -> Tensor:
    return gradient if name in ("q", "k", "v") else gradient.contiguous()


def _fake_backward(*args: Any) -> tuple[Tensor, ...]:
    problem, _ = split(args)

    def room_for(name: str) -> Tensor:
        source = getattr(problem, name)
        if name in ("q", "k", "v"):
            return buffers.new_like(problem, source)
        return source.new_empty(source.shape)

    wanted = zip(Wanted._fields, upstream_of(args).wanted, strict=True)
    return tuple(room_for(name) if want else problem.q.new_empty(0) for name, want in wanted)


def _define(name: str, groups: list[Any], outputs: int, kernel: Any, fake: Any) -> Any:
    parameters = ", ".join(
        f"{_SCHEMA_TYPES[group.__annotations__[field]]} {field}"
        for group in groups
        for field in group._fields
    )
    library.define(
        f"{name}({parameters}) -> ({', '.join(['Tensor'] * outputs)})",
        # The layout of a result follows that of the inputs.
        tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
    )
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastattn::{name}", fake, lib=library)
    return getattr(torch.ops.fastattn, name).default


forward = _define("attention", [Problem, Settings], 3, _forward, _fake_forward)
backward = _define(
    "attention_backward",
    [Problem, Settings, Upstream],
    len(Wanted._fields),
    _backward,
    _fake_backward,
)
