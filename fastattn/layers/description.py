"""What a transformer layer computes, in the form that the CPU's layer kernels read.

A description holds the parameters themselves, so an edit to one shows in the next call.
csrc/cpu/layers/arguments.h reads these tuples by position, and validates them.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from torch import Tensor

from fastattn.backends import cpu


class Activation(enum.IntEnum):
    NONE = 0
    RELU = 1
    GELU = 2
    GELU_TANH = 3
    SILU = 4
    QUICK_GELU = 5  # x * sigmoid(1.702 x)


class Norm(NamedTuple):
    """LayerNorm if it centres, or else RMSNorm, over the last axis."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centres: bool
    weight_offset: float = 0.0  # Gemma multiplies by 1 + weight


class Weight(NamedTuple):
    matrix: Tensor  # (features, inputs), with any strides: of the input's dtype, or int8
    bias: Tensor | None = None
    scales: Tensor | None = None  # of an int8 matrix's rows

    def rows(self, part: slice) -> "Weight":
        matrix, bias, scales = (x if x is None else x[part] for x in self)
        return Weight(cast(Tensor, matrix), bias, scales)


class Projection(NamedTuple):
    """One call of the linear kernel, whose steps are in this order. Sums are in fp32."""

    weights: tuple[Weight, ...]  # up to four, whose results lie side by side
    norm_before: Norm | None = None
    activation: Activation = Activation.NONE
    is_gated: bool = False  # the first half of the result is activated, and multiplies the second
    gain: Tensor | None = None  # a factor for each feature
    norm_after: Norm | None = None
    norm_of_sum: Norm | None = None  # of the result plus the residual


class Block(NamedTuple):
    """Attention or a feed-forward network. Its input is the residual of `outer`."""

    inner: Projection
    outer: Projection


# The blocks that attend come first.
Layer = tuple[Block, ...]
# From the result of a block's inner projection to the input of its outer one.
Attend = Callable[[Tensor], Tensor]


def block(
    inputs: Sequence[Weight], output: Weight, norm: Norm, norm_first: bool, **inner: Any
) -> Block:
    """Describes a pre-norm or post-norm block."""
    return Block(
        Projection(tuple(inputs), norm if norm_first else None, **inner),
        Projection((output,), norm_of_sum=None if norm_first else norm),
    )


def run(layer: Layer, x: Tensor, *attentions: Attend) -> Tensor:
    """Runs a layer, given a function for each block that attends.

    With a `planned.Attention` for each, `cpu.run_layer` does the same in one native call.
    """
    for (inner, outer), attend in zip(layer, attentions, strict=False):
        x = cpu.linear(attend(cpu.linear(x, inner)), outer, x)
    return cpu.run_layer(x, layer[-1:], ())
