"""Gives the linear layers of patched models the faster product.

Quantisers and adapters look for these classes exactly, so a layer keeps its class. The method
changes in the class itself, and passes a layer that `patch` has not marked straight through.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional as F

from fastattn.host import changes, marks
from fastattn.layers import product
from fastattn.layers.parts import is_from_a_host

# `torch.jit.script` compiles the source that a wrapper wraps, among the wrapper's globals.
__all__ = ["CHANGES", "F", "Tensor", "torch"]


def _wrap_linear(change: changes.Change) -> None:
    theirs = nn.Linear.forward

    @functools.wraps(theirs)
    def forward(self: Any, input: Tensor) -> Tensor:
        if is_compiling() or not marks.weights_of(self):
            return theirs(self, input)
        return product.of_module(self, "weight", input, self.weight, self.bias)

    if is_from_a_host(theirs):
        change.set_attribute(nn.Linear, "forward", forward)


def _wrap_conv1d(change: changes.Change) -> None:
    """Does the same for transformers' `Conv1D`, a linear layer whose weight is transposed."""
    from transformers.pytorch_utils import Conv1D

    theirs = Conv1D.forward

    @functools.wraps(theirs)
    def forward(self: Any, x: Tensor) -> Tensor:
        if is_compiling() or not marks.weights_of(self) or product.why_torch(x, (self.weight,)):
            return theirs(self, x)
        return product.of_module(self, "weight", x, self.weight.T, self.bias)

    if is_from_a_host(theirs):
        change.set_attribute(Conv1D, "forward", forward)


CHANGES = changes.Change("Linear", _wrap_linear), changes.Change("Conv1D", _wrap_conv1d)


def changes_for(model: nn.Module) -> list[changes.Change]:
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())
    kinds = zip(CHANGES, (nn.Linear, conv1d), strict=True)
    return [change for change, kind in kinds if any(isinstance(x, kind) for x in model.modules())]
