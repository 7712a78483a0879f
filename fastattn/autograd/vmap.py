"""The operators under vmap: one call with the mapped axis folded into the batch, or one each."""

from typing import Any

import torch
from torch import Tensor

from fastattn.autograd import operators
from fastattn.core.mods.block_masks import for_each_sample
from fastattn.core.problem import DIFFERENTIABLE, FIELDS, TENSORS, Problem

_WITHOUT_BATCH_AXIS = [name for name in TENSORS if FIELDS[name].axis("B") is None]
_BROADCAST = [name for name in TENSORS if "B" in FIELDS[name].broadcasts]

Mapped = tuple[tuple[Tensor, ...], tuple[int | None, ...]]


def forward(info: Any, axes: tuple[Any, ...], *args: Any) -> Mapped:
    problem, mapped = Problem(*args), dict(zip(Problem._fields, axes, strict=False))
    if not _can_fold(problem, mapped):
        return _one_by_one(operators.forward, info.batch_size, axes, args)
    sizes = info.batch_size, problem.batch
    out, lse, stats = operators.forward(*_fold(sizes, problem, mapped))
    return (out.unflatten(0, sizes), lse.unflatten(0, sizes), stats.unflatten(1, sizes)), (0, 0, 1)


def backward(info: Any, axes: tuple[Any, ...], *args: Any) -> Mapped:
    upstream, problem = operators.split(args)
    mapped = dict(zip(upstream._fields + problem._fields, axes, strict=False))
    wanted = [name for name, want in zip(DIFFERENTIABLE, upstream.wanted, strict=True) if want]
    # The kernels would sum the gradient of a bias or a table over the samples.
    if any(FIELDS[name].kind != "operand" for name in wanted) or not _can_fold(problem, mapped):
        return _one_by_one(operators.backward, info.batch_size, axes, args)
    sizes = info.batch_size, problem.batch
    found = operators.backward(*_fold(sizes, upstream, mapped), *_fold(sizes, problem, mapped))
    return (
        tuple(
            gradient.unflatten(0, sizes) if want else gradient
            for gradient, want in zip(found, upstream.wanted, strict=True)
        ),
        tuple(0 if want else None for want in upstream.wanted),
    )


def _can_fold(problem: Problem, mapped: dict[str, int | None]) -> bool:
    # Dropout's counter and a score function read the batch index, which folding would change.
    if problem.is_packed or problem.is_paged or problem.seed is not None or problem.score_program:
        return False
    return all(mapped.get(name) is None for name in _WITHOUT_BATCH_AXIS)


def _fold(sizes: tuple[int, int], group: Any, mapped: dict[str, int | None]) -> list[Any]:
    samples, batch = sizes

    def fold(name: str, value: Any) -> Any:
        if name == "batch":
            return samples * batch
        if not isinstance(value, Tensor) or name in _WITHOUT_BATCH_AXIS:
            return value
        axis = mapped[name]
        if axis is None and name in _BROADCAST and value.shape[0] == 1:
            return value
        value = value[None] if axis is None else value.movedim(axis, 0)
        if name == "stats":
            return value.transpose(0, 1).expand(2, samples, *value.shape[2:]).flatten(1, 2)
        return value.expand(samples, batch, *value.shape[2:]).flatten(0, 1)

    return [fold(name, value) for name, value in zip(group._fields, group, strict=True)]


def _one_by_one(op: Any, samples: int, axes: tuple[Any, ...], args: tuple[Any, ...]) -> Mapped:
    results = for_each_sample(op, samples, axes, args)
    stacked = tuple(torch.stack(parts) for parts in zip(*results, strict=True))
    return stacked, (0,) * len(stacked)
