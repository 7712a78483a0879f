"""Reads torch's own modules into a description, or says why one cannot be fused."""

from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fastattn import _torch
from fastattn.host import marks, stock
from fastattn.host.families import part_at
from fastattn.host.subclasses import original_of
from fastattn.layers import int8
from fastattn.layers.description import Activation, Norm, Weight

_FUNCTIONS = {
    nn.functional.relu: Activation.RELU,
    nn.functional.gelu: Activation.GELU,
    nn.functional.silu: Activation.SILU,
}
_GELUS = {"none": Activation.GELU, "tanh": Activation.GELU_TANH}


class NotFused(Exception):
    """A layer has something that a description cannot say. The message tells what."""


class Parts:
    """A layer's submodules by path. Each must be exactly what it is taken for."""

    def __init__(
        self, layer: nn.Module, config: Any = None, hooks_from: tuple[str, ...] = ("fastattn.",)
    ) -> None:
        self.layer, self._config, self._hooks_from = layer, config, hooks_from

    def at(self, path: str) -> Any:
        return part_at(self.layer, path)

    def own_methods(self, kind: type) -> None:
        """Checks the layer's own class and methods. It may have hooks, since it is still called."""
        if original_of(type(self.layer)) is not kind or _has_foreign_methods(self.layer):
            raise NotFused(f"it is not a plain {kind.__name__}")

    def stock(self, path: str, *kinds: type) -> Any:
        """Gives the module at `path`, which must be an unmodified one of these classes."""
        module = self.at(path)
        kind = next((kind for kind in kinds if isinstance(module, kind)), kinds[0])
        if reason := stock.why_not_stock(module, kind, self._config, self._hooks_from):
            raise NotFused(f"its {path} {reason}")
        if _has_foreign_methods(module):
            raise NotFused(f"a method of its {path} has been replaced")
        return module

    def attribute(self, path: str, *names: str) -> Any:
        """Gives the first of these attributes that the module has."""
        state = vars(self.at(path))
        for name in names:
            if name in state:
                return state[name]
        raise NotFused(f"its {path} has no {names[0]}")

    def parameter(self, path: str, name: str) -> Any:
        """Gives a parameter or None. It refuses a computed tensor, as pruning leaves there."""
        module = self.at(path)
        if isinstance(vars(module).get(name), Tensor):
            raise NotFused(f"the {name} of its {path} is no parameter")
        return _torch.parameters_of(module).get(name)

    def linear(self, path: str, kind: type = nn.Linear) -> Weight:
        self.stock(path, kind)
        return self.weight(path)

    def weight(self, path: str, prefix: str = "", is_transposed: bool = False) -> Weight:
        """Gives a module's weight and bias, or their 8-bit copy if `patch` says so."""
        matrix, bias = (self.parameter(path, prefix + name) for name in ("weight", "bias"))
        if matrix is None or matrix.dim() != 2:
            raise NotFused(f"its {path} has no {prefix}weight")
        matrix = matrix.T if is_transposed else matrix
        if marks.weights_of(self.at(path)) == "int8":
            return int8.copy_of(self.at(path), f"{prefix}weight", matrix, bias)
        return Weight(matrix, bias)

    def norm(self, path: str) -> Norm:
        module = self.stock(path, nn.LayerNorm, nn.RMSNorm)
        if len(module.normalized_shape) != 1:
            raise NotFused(f"its {path} is over several axes")
        # torch's default follows the dtype that it sums in.
        eps = torch.finfo(torch.float32).eps if module.eps is None else module.eps
        weight, bias = self.parameter(path, "weight"), self.parameter(path, "bias")
        return Norm(weight, bias, eps, isinstance(module, nn.LayerNorm))

    def activation(self, path: str) -> Activation:
        found = self.at(path)
        if isinstance(found, partial) and found.func is nn.functional.gelu and not found.args:
            return _GELUS[found.keywords.get("approximate", "none")]
        if not isinstance(found, nn.Module):
            for function, activation in _FUNCTIONS.items():
                if found is function:
                    return activation
            raise NotFused(f"its {path} is not a function that we know")
        module = self.stock(path, nn.ReLU, nn.GELU, nn.SiLU)
        if isinstance(module, nn.GELU):
            return _GELUS[module.approximate]
        return Activation.RELU if isinstance(module, nn.ReLU) else Activation.SILU

    def without_dropout(self, *paths: str, kind: type = nn.Dropout) -> None:
        for path in paths:
            module = self.stock(path, kind, nn.Identity)
            if isinstance(module, kind) and vars(module)["training"] and vars(module)["p"] > 0:
                raise NotFused("it is in training mode, with dropout")


def is_from_a_host(function: Any) -> bool:
    """Whether a host defines a function, by its globals, which `functools.wraps` does not copy."""
    # Hugging Face's `kernels` wraps transformers' methods, and turns its functions into modules.
    function = type(function).forward if isinstance(function, nn.Module) else function
    source = function.__globals__.get("__name__", "") if type(function) is FunctionType else ""
    return source.startswith(("torch.", "transformers.", "kernels.", "fastattn."))


def _has_foreign_methods(module: nn.Module) -> bool:
    """Whether another library has replaced a method, on the instance or in the class."""
    methods = [
        (name, member)
        for kind in type(module).__mro__[: type(module).__mro__.index(nn.Module)]
        for name, member in vars(kind).items()
        if name == "forward" or (isinstance(member, FunctionType) and not name.startswith("__"))
    ]
    # A layer's own `forward` may be wrapped, since the wrapper is what has called ours.
    return any(
        not is_from_a_host(member) or (name in vars(module) and name != "forward")
        for name, member in methods
    )
