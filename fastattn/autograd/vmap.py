"""The operators under vmap: one call with the mapped axis folded into the batch, or one each."""

from typing import Any

import torch
from torch import Tensor

from fastattn.autograd import operators
from fastattn.core.problem import Problem

_ARGUMENTS = (*Problem._fields, *operators.Settings._fields, *operators.Upstream._fields)
_BROADCAST = ("bias", "mask", "alibi_slopes")
_WITHOUT_BATCH_AXIS = ("relative_bias", "sinks")

Mapped = tuple[tuple[Tensor, ...], tuple[int | None, ...]]


def forward(info: Any, axes: tuple[Any, ...], *args: Any) -> Mapped:
    if not _can_fold(axes, args):
        return _one_by_one(operators.forward, info.batch_size, axes, args)
    sizes, folded = _fold(info.batch_size, axes, args)
    out, lse, stats = operators.forward(*folded)
    return (out.unflatten(0, sizes), lse.unflatten(0, sizes), stats.unflatten(1, sizes)), (0, 0, 1)


def backward(info: Any, axes: tuple[Any, ...], *args: Any) -> Mapped:
    wanted = operators.upstream_of(args).wanted
    # The kernels would sum the gradient of a bias or a table over the samples.
    if any(wanted[3:]) or not _can_fold(axes, args):
        return _one_by_one(operators.backward, info.batch_size, axes, args)
    sizes, folded = _fold(info.batch_size, axes, args)
    found = zip(operators.backward(*folded), wanted, strict=True)
    return (
        tuple(gradient.unflatten(0, sizes) if want else gradient for gradient, want in found),
        tuple(0 if want else None for want in wanted),
    )


def _can_fold(axes: tuple[Any, ...], args: tuple[Any, ...]) -> bool:
    problem, _ = operators.split(args)
    # Dropout's counter holds the batch index, which folding would change.
    if problem.is_packed or problem.is_paged or problem.seed is not None:
        return False
    return all(axes[_ARGUMENTS.index(name)] is None for name in _WITHOUT_BATCH_AXIS)


def _fold(
    samples: int, axes: tuple[Any, ...], args: tuple[Any, ...]
) -> tuple[tuple[int, int], list[Any]]:
    batch = operators.split(args)[0].batch

    def fold(name: str, axis: int | None, value: Any) -> Any:
        if name == "batch":
            return samples * batch
        if not isinstance(value, Tensor) or name in _WITHOUT_BATCH_AXIS:
            return value
        if axis is None and name in _BROADCAST and value.shape[0] == 1:
            return value
        value = value[None] if axis is None else value.movedim(axis, 0)
        if name == "stats":
            return value.transpose(0, 1).expand(2, samples, *value.shape[2:]).flatten(1, 2)
        return value.expand(samples, batch, *value.shape[2:]).flatten(0, 1)

    return (samples, batch), [fold(*each) for each in zip(_ARGUMENTS, axes, args, strict=False)]


def _one_by_one(op: Any, samples: int, axes: tuple[Any, ...], args: tuple[Any, ...]) -> Mapped:
    def sample(index: int) -> list[Any]:
        pairs = zip(args, axes, strict=True)
        return [x.select(axis, index) if isinstance(axis, int) else x for x, axis in pairs]

    results = [op(*sample(index)) for index in range(samples)]
    stacked = tuple(torch.stack(parts) for parts in zip(*results, strict=True))
    return stacked, (0,) * len(stacked)
