"""Decides at each call whether a layer runs fused.

Describing a layer takes longer than running it. So the description is kept on the layer with a
native fingerprint of all that the layer holds, and is made anew when that changes.
"""

import itertools
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import Module

from fastattn import _torch
from fastattn.backends import events
from fastattn.core import eager
from fastattn.host import marks, route, scope, stock
from fastattn.layers import int8, product
from fastattn.layers.int8 import Transient
from fastattn.layers.parts import NotFused

T = TypeVar("T")

_KEPT = "_fastattn_fused"
# As csrc/plans/fingerprint.h takes them.
_NAMES = ("forward", "config", *_torch.PART_TABLES, _KEPT, *_torch.FORWARD_HOOK_TABLES)
# The most that two orders of rounding may differ by, as a share of the output's norm.
_ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 5e-2, torch.float16: 1e-2}
_agrees: dict[Hashable, bool] = {}  # with the host's own code, by kind of layer


class _Kept(Transient, Generic[T]):
    description: T | None = None
    why_not: str | None = None

    def __init__(self, layer: Module, x: Tensor, describe: Callable[[Any, Tensor], T]) -> None:
        self.parameters, is_final = tuple(layer.parameters()), True
        self.input_kind = x.dtype, x.is_cpu
        try:
            if not eager.is_plain_eager(self.parameters):
                raise NotFused("its parameters are not plain tensors")
            if not all(p.device == x.device and p.dtype is x.dtype for p in self.parameters):
                raise NotFused("its parameters and its input differ in dtype or device")
            self.description = describe(layer, x)
        except NotFused as reason:
            self.why_not, is_final = str(reason), not isinstance(reason, Undecided)
        # Whether the description has 8-bit copies, which an edit to a matrix makes stale.
        self.rounds = self.description is not None and x.is_cpu and _has_int8(layer)
        self.fingerprint = is_final and eager.extension.fingerprint(layer, _NAMES, self.rounds)


class Undecided(NotFused):
    """A layer cannot be judged on this input, so the next call tries again."""


def description_of(
    layer: Module,
    x: Tensor,
    describe: Callable[[Any, Tensor], T],
    others: tuple[Tensor | None, ...] = (),
) -> T | None:
    """Gives the layer's description if it can run fused on x and the call's `others`, or None.

    `describe` raises `NotFused` for a layer that cannot.
    """
    if is_compiling():
        return None
    why_not, kept = product.why_torch(x, others), _unchanged(layer)
    if why_not is None and stock.has_global_hooks():
        why_not = "a hook is set for all modules"
    if why_not is None and is_grad_enabled():
        tensors = itertools.chain((x,), others, kept.parameters if kept else layer.parameters())
        if any(t is not None and t.requires_grad for t in tensors):
            why_not = "it needs gradients"
    if why_not is None:
        kept = _for_input(kept, layer, x, describe)
        why_not = kept.why_not
        if kept.rounds and scope.in_autograd_function():
            why_not = "a checkpoint will repeat it with gradients, and so with exact weights"
    if events.listeners:
        route.note(layer, "fused", why_not)
    return None if why_not else kept.description  # type: ignore[union-attr]


def remembered(layer: Module, x: Tensor, describe: Callable[[Any, Tensor], T]) -> T | None:
    """Gives the layer's description on any device, with no check of the call."""
    return _for_input(_unchanged(layer), layer, x, describe).description


def known_description(layer: Module, dtype: torch.dtype) -> Any:
    """Gives the layer's last description, if it still holds for a CPU input of this dtype."""
    kept = _unchanged(layer)
    return kept.description if kept and kept.input_kind == (dtype, True) else None


def _unchanged(layer: Module) -> _Kept[Any] | None:
    kept = layer.__dict__.get(_KEPT)
    if kept and not eager.extension.has_fingerprint(layer, kept.fingerprint):
        kept = layer.__dict__[_KEPT] = None  # it may hold parameters that the layer has let go of
    return kept


def _has_int8(layer: Module) -> bool:
    return any(marks.weights_of(part) == "int8" for part in layer.modules())


def _for_input(kept: _Kept[T] | None, layer: Module, x: Tensor, describe: Any) -> _Kept[T]:
    if not kept or kept.input_kind != (x.dtype, x.is_cpu):
        layer.__dict__.pop(_KEPT, None)
        kept = layer.__dict__[_KEPT] = _Kept(layer, x, describe)
    return kept


def forget(module: Module) -> None:
    """Frees what was kept on the module."""
    vars(module).pop(_KEPT, None)
    int8.forget(module)


def sample_of(x: Tensor, width: int, tokens: int = 6) -> Tensor:
    """Makes a (1, tokens, width) input for `compare` from the first rows of x."""
    if x.dim() < 2 or x.numel() == 0 or x.shape[-1] != width:
        raise Undecided("its input is empty, or of another width")
    rows = x.reshape(-1, x.shape[-1])
    # Too few rows come again with their features turned, since attention needs some that differ.
    return torch.stack([rows[i % len(rows)].roll(i // len(rows)) for i in range(tokens)])[None]


def compare(
    layer: Module, description: Any, fused: Callable[[], Tensor], own: Callable[[], Tensor]
) -> None:
    """Raises `NotFused` unless this kind of layer gives what the host's own code does.

    So a release of the host that changes a layer costs speed, and never the result.
    """
    kind = (*[type(part).forward for part in layer.modules()], _outline(description))
    if kind not in _agrees:
        with torch.no_grad(), events.muted():
            try:
                found, expected = fused().float(), own()
            except Exception as error:  # the real call will raise it too, if it is the caller's
                raise NotFused(f"the comparison with its own code raised {error!r}") from error
        if not isinstance(expected, Tensor):
            raise NotFused("its own code gives something other than a tensor")
        expected = expected.float()
        if not expected.isfinite().all():
            raise Undecided("its output is not finite")
        bound = _ROUNDING[next(layer.parameters()).dtype] * expected.norm()
        _agrees[kind] = found.shape == expected.shape and bool((found - expected).norm() <= bound)
    if not _agrees[kind]:
        raise NotFused("its own code gives another result than the layer that we know")


def _outline(value: Any) -> Any:
    """Makes a description hashable: each tensor becomes its shape and dtype."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, Module):
        return type(value)
    return tuple(map(_outline, value)) if isinstance(value, tuple) else value
