"""The operators' derivatives, and the backward step that they share with the eager Function."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fastattn import _torch
from fastattn.autograd import operators, vmap
from fastattn.core.problem import (
    DIFFERENTIABLE,
    Problem,
    differentiable_of,
    joined,
    scalars_of,
    tensors_of,
)
from fastattn.reference import derivatives


def traceable_gradients(
    problem: Problem, upstream: operators.Upstream
) -> tuple[Tensor | None, ...]:
    """The gradients of `DIFFERENTIABLE`, in steps that autograd and tracers can follow."""
    out, stats, d_out, d_lse, wanted = upstream
    if _in_forward_mode():
        names = [name for name, want in zip(DIFFERENTIABLE, wanted, strict=True) if want]
        found = derivatives.first(problem, _present([("d_out", d_out), ("d_lse", d_lse)]), names)
        return tuple(found.get(name) for name in DIFFERENTIABLE)
    gradients = operators.backward(out.detach(), stats, d_out, d_lse, wanted, *problem)
    return tuple(x if want else None for x, want in zip(gradients, wanted, strict=True))


# These nodes serve one level of torch.func's transforms at a time, as torch's own do.
class _Forward(_torch.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, call: Any, *fields: Any) -> tuple[Tensor, Tensor, Tensor]:
        out, lse, stats = call(*fields)
        ctx.mark_non_differentiable(stats)
        _save(ctx, Problem(*fields), out, stats)
        return out, lse, stats

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: None) -> tuple[Any, ...]:
        problem, out, stats = _restore(ctx)
        d_out = torch.zeros_like(out) if d_out is None else d_out
        wanted = list(differentiable_of(ctx.needs_input_grad[1:]))
        found = traceable_gradients(problem, operators.Upstream(out, stats, d_out, d_lse, wanted))
        by_name = dict(zip(DIFFERENTIABLE, found, strict=True))
        return None, *map(by_name.get, Problem._fields)


class _Backward(_torch.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, call: Any, *args: Any) -> tuple[Tensor, ...]:
        (*_, d_out, d_lse, wanted), problem = operators.split(args)
        gradients = call(*args)
        ctx.mark_non_differentiable(*(g for g, w in zip(gradients, wanted, strict=True) if not w))
        _save(ctx, problem, d_out, d_lse)
        return gradients

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        problem, d_out, d_lse = _restore(ctx)
        # `out` and `stats` get nothing: the formula recomputes them from the inputs.
        names = ("", "", "", "d_out", "d_lse", "", *Problem._fields)
        needed = [n for n, need in zip(names, ctx.needs_input_grad, strict=True) if n and need]
        given = _present(zip(DIFFERENTIABLE, cotangents, strict=True))
        upstream = _present([("d_out", d_out), ("d_lse", d_lse)])
        found = derivatives.second(problem, upstream, given, needed) if given and needed else {}
        return tuple(map(found.get, names))


def _save(ctx: Any, problem: Problem, first: Tensor, second: Tensor | None) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors_of(problem), first, second)
    ctx.scalars = scalars_of(problem)


def _restore(ctx: Any) -> tuple[Problem, Tensor, Tensor]:
    saved = ctx.saved_tensors
    return joined(ctx.scalars, saved), saved[-2], saved[-1]


def _present(pairs: Iterable[tuple[str, Tensor | None]]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in pairs if tensor is not None}


def _in_forward_mode() -> bool:
    # In a graph that the compiler has captured, only the stack of transforms shows it.
    transforms = [transform.key() for transform in _torch.transform_stack() or ()]
    return _torch.is_dual_level_open() or _torch.TransformType.Jvp in transforms


def _record(node: Any, op: Any, keys: Any, *args: Any) -> tuple[Tensor, ...]:
    """Run `op` below autograd. A tangent that reaches `node` raises, and is never lost."""
    modes = torch.is_grad_enabled(), _torch.is_forward_grad_enabled()

    def call(*args: Any) -> tuple[Tensor, ...]:
        with contextlib.ExitStack() as stack:
            if _torch.are_transforms_active():
                # A node switches both modes off, but the transforms further out still need them.
                stack.enter_context(torch.set_grad_enabled(modes[0]))
                stack.enter_context(_torch.set_forward_grad_enabled(modes[1]))
            stack.enter_context(_torch.BelowAutograd())
            return op.redispatch(keys & _torch.KEYS_AFTER_AUTOGRAD, *args)

    with _torch.single_level_functions():
        return node.apply(call, *args)


def _differentiable_forward(keys: Any, *fields: Any) -> tuple[Tensor, ...]:
    # The dispatcher leaves out the trailing arguments that have their defaults.
    problem = Problem(*fields)
    if not _in_forward_mode():
        return _record(_Forward, operators.forward, keys, *problem)
    fixed = [field.detach() if isinstance(field, Tensor) else field for field in problem]
    out, lse, stats = _record(_Forward, operators.forward, keys, *fixed)
    return *derivatives.with_tangents(problem, out, lse), stats


def _differentiable_backward(keys: Any, *args: Any) -> tuple[Tensor, ...]:
    upstream, problem = operators.split(args)
    return _record(_Backward, operators.backward, keys, *upstream, *problem)


for _operator, _derivative, _batching_rule in (
    (operators.forward, _differentiable_forward, vmap.forward),
    (operators.backward, _differentiable_backward, vmap.backward),
):
    operators.library.impl(_operator, _derivative, "Autograd", with_keyset=True)
    torch.library.register_vmap(_operator, _batching_rule, lib=operators.library)
