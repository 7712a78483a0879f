"""Copies of weights in 8 bits, with a scale for each output feature."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastattn.core import eager
from fastattn.layers.description import Weight

_LARGEST = 127
_ELEMENTS_AT_A_TIME = 2**18  # so that the fp32 steps stay in the cache, and add no memory
_COPIES = "_fastattn_int8"


class Transient:
    """Kept on a module, and left out of its copies and pickles, which get None."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _Copies(Transient, dict[str, tuple[int, Weight]]):
    """A module's 8-bit copies by parameter name, each with the stamp of its source."""


@torch.no_grad()
def rounded(weight: Weight) -> Weight:
    """Quantises each row of the matrix to int8. One that is not finite gets such a scale."""
    matrix = weight.matrix
    integers = matrix.new_empty(matrix.shape, dtype=torch.int8)
    scales = matrix.new_empty(len(matrix), dtype=torch.float32)
    step = max(1, _ELEMENTS_AT_A_TIME // matrix.shape[1])
    for rows, to, scale in zip(*(x.split(step) for x in (matrix, integers, scales)), strict=True):
        rows = rows.float()
        scale.copy_(rows.abs().amax(1) / _LARGEST).clamp_(min=torch.finfo(torch.float32).tiny)
        to.copy_((rows / scale[:, None]).round_())
    return Weight(integers, weight.bias, scales)


def copy_of(module: Module, name: str, matrix: Tensor, bias: Tensor | None) -> Weight:
    """Gives the 8-bit copy of the module's named parameter, made anew if that has changed.

    `matrix` is that parameter, or its transpose.
    """
    copies = module.__dict__.get(_COPIES)
    if copies is None:
        copies = module.__dict__[_COPIES] = _Copies()
    stamp, found = eager.extension.stamp(matrix), copies.get(name)
    if found is None or found[0] != stamp:
        found = copies[name] = stamp, rounded(Weight(matrix))
    return Weight(found[1].matrix, bias, found[1].scales)


def forget(module: Module) -> None:
    vars(module).pop(_COPIES, None)
