"""The operators' derivatives, and the backward step that they share with the eager Function."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastattn import _torch
from fastattn.autograd import operators, vmap
from fastattn.core import checks, eager
from fastattn.core.problem import (
    DIFFERENTIABLE,
    TENSORS,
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
    checks.has_derivatives(problem)  # under vmap, the validator saw no need for any
    out, stats, d_out, d_lse, wanted = upstream
    if _in_forward_mode():
        names = _needed(DIFFERENTIABLE, wanted)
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
        ctx.save_for_forward(*tensors_of(fields))
        return out, lse, stats

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # torch switches forward mode off here, which would hide the result from an outer `jvp`.
        with _torch.set_forward_grad_enabled(True):
            problem = joined(ctx.scalars, tuple(_unpacked(t).primal for t in ctx.saved_tensors))
            return *operators.tangents(*differentiable_of(tangents), *problem), None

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
        needed = _needed(names, ctx.needs_input_grad)
        given = _present(zip(DIFFERENTIABLE, cotangents, strict=True))
        upstream = _present([("d_out", d_out), ("d_lse", d_lse)])
        found = derivatives.second(problem, upstream, given, needed) if given and needed else {}
        return tuple(map(found.get, names))


class _Tangents(_torch.SingleLevelFunction):
    """The tangent operator's autograd node. It keeps no scores, so memory stays linear even while
    gradients are recorded."""

    @staticmethod
    def forward(ctx: Any, call: Any, *args: Any) -> tuple[Tensor, ...]:
        _save(ctx, operators.split_tangents(args)[1], *args[: len(DIFFERENTIABLE)])
        return call(*args)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        problem, *tangents = _restore(ctx)
        needs, count = ctx.needs_input_grad[1:], len(DIFFERENTIABLE)
        upstream = _present([("d_out", d_out), ("d_lse", d_lse)])
        names = _needed(DIFFERENTIABLE, needs[:count])
        for_tangents = derivatives.first(problem, upstream, names) if upstream and names else {}
        names = _needed(Problem._fields, needs[count:])
        given = _present(zip(DIFFERENTIABLE, tangents, strict=True))
        found = derivatives.second(problem, upstream, given, names) if upstream and names else {}
        return None, *map(for_tangents.get, DIFFERENTIABLE), *map(found.get, Problem._fields)


def _save(ctx: Any, problem: Problem, *others: Tensor | None) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors_of(problem), *others)
    ctx.scalars = scalars_of(problem)


def _restore(ctx: Any) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    return joined(ctx.scalars, saved), *saved[len(TENSORS) :]


def _needed(names: Iterable[str], needs: Iterable[bool]) -> list[str]:
    return [name for name, need in zip(names, needs, strict=True) if name and need]


def _unpacked(value: Any) -> forward_ad.UnpackedDualTensor:
    """Splits a field into its primal and its tangent, at the current transform's level."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return forward_ad.UnpackedDualTensor(value, None)
    return forward_ad.unpack_dual(value, level=0)


def _present(pairs: Iterable[tuple[str, Tensor | None]]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in pairs if tensor is not None}


def _in_forward_mode() -> bool:
    # In a graph that the compiler has captured, only the stack of transforms shows it.
    transforms = [transform.key() for transform in _torch.transform_stack() or ()]
    return _torch.is_dual_level_open() or _torch.TransformType.Jvp in transforms


def _apply_node(node: Any, op: Any, keys: Any, *args: Any) -> tuple[Tensor, ...]:
    """Run `op` below autograd. A tangent raises if `node` has no rule for it, and is never lost."""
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
    problem = Problem(*fields)  # the dispatcher leaves out trailing arguments at their defaults
    if not torch.is_grad_enabled() and eager.is_plain_eager(tensors_of(problem)):
        return operators.compute_forward(*fields)  # as compiled code calls it: nothing to record
    return _apply_node(_Forward, operators.forward, keys, *problem)


def _differentiable_tangents(keys: Any, *args: Any) -> tuple[Tensor, ...]:
    problem = operators.split_tangents(args)[1]
    checks.has_derivatives(problem)
    if _in_forward_mode() and any(_unpacked(arg).tangent is not None for arg in args):
        return operators.compute_tangents(*args)
    return _apply_node(_Tangents, operators.tangents, keys, *args[: len(DIFFERENTIABLE)], *problem)


def _differentiable_backward(keys: Any, *args: Any) -> tuple[Tensor, ...]:
    upstream, problem = operators.split(args)
    return _apply_node(_Backward, operators.backward, keys, *upstream, *problem)


for _operator, _derivative, _batching_rule in (
    (operators.forward, _differentiable_forward, vmap.forward),
    (operators.backward, _differentiable_backward, vmap.backward),
):
    operators.library.impl(_operator, _derivative, "Autograd", with_keyset=True)
    torch.library.register_vmap(_operator, _batching_rule, lib=operators.library)
operators.library.impl(operators.tangents, _differentiable_tangents, "Autograd", with_keyset=True)
operators.library.impl(
    operators.tangents, operators.compute_tangents, "FuncTorchBatchedDecomposition"
)
