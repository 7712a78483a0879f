"""Connects the back ends to autograd. There are three ways in, and they share one backward.

- A plain eager call that needs no gradient goes straight to its back end.
- One that needs gradients goes through `Attention`.
- Under a tracer, mode or transform, and for tensor subclasses, the call is an operator.
"""

import contextlib
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._C import (
    DispatchKey,
    DispatchKeySet,
    _any_requires_grad,
    _dispatch_keys,
    _functorch,
    _has_torch_function,
    is_grad_enabled,
)
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from fastattn.autograd import dtensor, operators, vmap
from fastattn.backends import choice
from fastattn.core import indices
from fastattn.core.problem import Problem, Result, Wanted
from fastattn.reference import derivatives

_DIFFERENTIABLE = len(Wanted._fields)
TENSORS = Problem._fields.index("batch")
_JVP = _functorch.TransformType.Jvp


def _keys_other_than(names: str) -> int:
    sets = (DispatchKeySet(getattr(DispatchKey, name)).raw_repr() for name in names.split())
    return ~functools.reduce(operator.or_, sets)


# Any other key marks a tensor whose memory is absent or is not its values: meta, lazily negated,
# wrapped by a transform, a subclass.
NOT_OF_THE_CPU = _keys_other_than("CPU AutogradCPU AutocastCPU ADInplaceOrView BackendSelect")
_OTHER_KEYS = NOT_OF_THE_CPU & _keys_other_than("CUDA AutogradCUDA AutocastCUDA")


def run(
    problem: Problem, backend: str | None, with_lse: bool, deterministic: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The output and, if asked for, the log-sum-exp."""
    dtensor.refuse_context_parallel()
    tensors = [t for t in problem[:TENSORS] if t is not None]
    if not are_plain(tensors):
        if any(dtensor.is_dtensor(tensor) for tensor in tensors):
            return dtensor.run(problem, lambda local: run(local, backend, with_lse, deterministic))
        out, lse, _ = operators.forward(*problem, backend, deterministic)
        return out, lse if with_lse else None
    if is_grad_enabled() and _any_requires_grad(*tensors):
        return record(problem, operators.Settings(backend, deterministic), with_lse)
    out, stats, _ = choice.forward(problem, backend, with_lse)
    return out, stats.sum(0) if with_lse and stats is not None else None


def record(
    problem: Problem, settings: operators.Settings, with_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """Run a problem of plain tensors, and leave a node for its gradients."""
    results = _apply_attention((problem, settings, with_lse), *problem[:_DIFFERENTIABLE])
    return results if with_lse else (results, None)


def are_plain(tensors: Sequence[Any], unwanted_keys: int = _OTHER_KEYS) -> bool:
    """Whether a back end may be handed these tensors' memory, with nobody needing to see it."""
    if indices.values_are_hidden() or forward_ad._current_level >= 0:
        return False
    return not _has_torch_function(tensors) and hold_their_values(tensors, unwanted_keys)


def hold_their_values(tensors: Sequence[Any], unwanted_keys: int = _OTHER_KEYS) -> bool:
    keys = 0
    for tensor in tensors:
        keys |= _dispatch_keys(tensor).raw_repr()
    return not keys & unwanted_keys


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[Problem, operators.Settings, bool], *_: Tensor | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The problem's differentiable tensors come again, for autograd to see."""
        problem, settings, with_lse = call
        out, stats, ctx.tiles = choice.forward(problem, settings.backend, with_stats=True)
        assert stats is not None
        _save(ctx, problem, settings, out, stats)
        return (out, stats.sum(0)) if with_lse else out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> tuple[Any, ...]:
        return _backward(ctx, d_out, d_lse, may_be_direct=True)


# `Function.apply` itself only looks for transforms, which plain tensors have ruled out.
_apply_attention = cast(Any, super(torch.autograd.Function, Attention)).apply


# The operators' nodes serve one level of torch.func's transforms at a time, as torch's own do.
class _ForwardOperator(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, call: Any, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        out, lse, stats = call(*args)
        ctx.mark_non_differentiable(stats)
        _save(ctx, *operators.split(args), out, stats)
        return out, lse, stats

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: None) -> tuple[Any, ...]:
        return _backward(ctx, d_out, d_lse, may_be_direct=False)


class _BackwardOperator(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, call: Any, *args: Any) -> tuple[Tensor, ...]:
        *_, d_out, d_lse, wanted = args
        gradients = call(*args)
        ctx.mark_non_differentiable(*(g for g, w in zip(gradients, wanted, strict=True) if not w))
        _save(ctx, *operators.split(args), d_out, d_lse)
        return gradients

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        problem, _, d_out, d_lse = _restore(ctx)
        # `out` and `stats` get nothing: the formula recomputes them from the inputs.
        names = (
            None,
            *Problem._fields,
            *operators.Settings._fields,
            None,
            None,
            "d_out",
            "d_lse",
            None,
        )
        needed = [n for n, need in zip(names, ctx.needs_input_grad, strict=True) if n and need]
        given = _present(zip(Wanted._fields, cotangents, strict=True))
        upstream = _present([("d_out", d_out), ("d_lse", d_lse)])
        found = derivatives.second(problem, upstream, given, needed) if given and needed else {}
        return tuple(found.get(name or "") for name in names)


def _backward(
    ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, may_be_direct: bool
) -> tuple[Any, ...]:
    problem, settings, out, stats = _restore(ctx)
    needs = ctx.needs_input_grad
    wanted = Wanted._make(needs[1 : 1 + _DIFFERENTIABLE])
    if d_out is None:
        d_out = torch.zeros_like(out)
    tensors = [t for t in (*problem[:TENSORS], out, stats, d_out, d_lse) if t is not None]
    if may_be_direct and not is_grad_enabled() and are_plain(tensors):
        result = Result(out, stats, ctx.tiles)
        return None, *operators.gradients(problem, settings, result, d_out, d_lse, wanted)
    if _in_forward_mode():
        names = [name for name in Wanted._fields if getattr(wanted, name)]
        upstream = _present([("d_out", d_out), ("d_lse", d_lse)])
        by_name = derivatives.first(problem, upstream, names)
        found = [by_name.get(name) for name in Wanted._fields]
    else:
        found = operators.backward(
            *problem, *settings, out.detach(), stats, d_out, d_lse, list(wanted)
        )
    gradients = [gradient if want else None for gradient, want in zip(found, wanted, strict=True)]
    return None, *gradients, *[None] * (len(needs) - 1 - _DIFFERENTIABLE)


def _save(
    ctx: Any, problem: Problem, settings: operators.Settings, first: Tensor, second: Tensor | None
) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*problem[:TENSORS], first, second)
    ctx.scalars, ctx.settings = problem[TENSORS:], settings


def _restore(ctx: Any) -> tuple[Problem, operators.Settings, Tensor, Tensor]:
    saved = ctx.saved_tensors
    return Problem._make(saved[:TENSORS] + ctx.scalars), ctx.settings, saved[-2], saved[-1]


def _present(pairs: Iterable[tuple[str, Tensor | None]]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in pairs if tensor is not None}


def _in_forward_mode() -> bool:
    # In a graph that the compiler has captured, only the stack of transforms shows it.
    transforms = _functorch.get_interpreter_stack() or ()
    return forward_ad._current_level >= 0 or _JVP in [t.key() for t in transforms]


def _record(node: Any, op: Any, keys: DispatchKeySet, *args: Any) -> tuple[Tensor, ...]:
    """Run `op` below autograd. A tangent that reaches `node` raises, and is never lost."""
    modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def call(*args: Any) -> tuple[Tensor, ...]:
        with contextlib.ExitStack() as stack:
            if torch._C._are_functorch_transforms_active():
                # A node switches both modes off, but the transforms further out still need them.
                stack.enter_context(torch.set_grad_enabled(modes[0]))
                stack.enter_context(forward_ad._set_fwd_grad_enabled(modes[1]))
            stack.enter_context(torch._C._AutoDispatchBelowAutograd())
            return op.redispatch(keys & torch._C._after_autograd_keyset, *args)

    with enable_single_level_autograd_function():
        return node.apply(call, *args)


def _differentiable_forward(keys: DispatchKeySet, *args: Any) -> tuple[Tensor, ...]:
    if not _in_forward_mode():
        return _record(_ForwardOperator, operators.forward, keys, *args)
    fixed = [arg.detach() if isinstance(arg, Tensor) else arg for arg in args]
    out, lse, stats = _record(_ForwardOperator, operators.forward, keys, *fixed)
    return *derivatives.with_tangents(operators.split(args)[0], out, lse), stats


operators.library.impl(operators.forward, _differentiable_forward, "Autograd", with_keyset=True)
operators.library.impl(
    operators.backward,
    functools.partial(_record, _BackwardOperator, operators.backward),
    "Autograd",
    with_keyset=True,
)
torch.library.register_vmap(operators.forward, vmap.forward, lib=operators.library)
torch.library.register_vmap(operators.backward, vmap.backward, lib=operators.library)
