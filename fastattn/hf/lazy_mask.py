"""A mask that our kernels read as a description, and all other code as an ordinary tensor."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fastattn import _torch
from fastattn.core.mods.cells import Cells
from fastattn.host import dense_cells

T = TypeVar("T")
aten = torch.ops.aten
_TENSORS = ("visible", "offset", "cells", "bits")  # in the order of `LazyMask`'s arguments


class Pattern(NamedTuple):
    varies_by: str  # what `visible` depends on: "nothing", "key" or "both"
    left: int | None  # as in `window`
    right: int | None
    first_query_at: str  # "start", "end" (the last query at the last key) or "offset"
    is_causal: bool  # it was made for a causal layer, whatever else it shows or hides
    is_given: bool  # the caller gave a mask or a mask function, which position ids cannot overrule


class LazyMask(Tensor):
    """Stands for the (B,1,L,S) additive mask that `eager` attention gets.

    Many models slice their mask, add to it or apply it themselves. The first operation on this one
    builds the real tensor, which takes the description's place if it is then written to.
    """

    # Making even a small tensor shows in a small model's time, so these two wait for `tensors_of`.
    visible: Any  # bool, expanded to (B,1,L,S), or None for all true
    offset: Any  # the position of the first query among the keys: (B,), or an int
    # A block mask, or None twice. It is the whole rule, and `visible` then shows only the padding.
    cells: Any
    bits: Any
    pattern: Pattern
    built: Tensor | None
    findings: dict[Hashable, tuple[Any, Any]]  # see `cached_on`

    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def __new__(cls, like: Any, *parts: Any) -> Any:
        shape, dtype, device = like
        return _torch.make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def __init__(
        self, like: Any, visible: Any, offset: Any, cells: Any, bits: Any, *pattern: Any
    ) -> None:
        """`like` is the shape, dtype and device."""
        self.visible, self.offset, self.pattern = visible, offset, Pattern(*pattern)
        self.cells, self.bits = cells, bits
        self.built, self.findings = None, {}

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyMask({tuple(self.shape)}, {self.pattern})"

    def dense(self) -> Tensor:
        if self.built is not None:
            return self.built
        _, left, right, first_query_at, *_ = self.pattern
        queries, keys = self.shape[2:]
        visible, offset = tensors_of(self)
        if self.cells is not None:
            visible = dense_cells.as_bool(Cells(self.cells, self.bits), queries, keys)
        offset = offset[:, None, None, None]
        first: dict[str, Any] = {"start": 0, "end": keys - queries, "offset": offset}
        positions = torch.arange(queries, device=self.device)[:, None] + first[first_query_at]
        j = torch.arange(keys, device=self.device)
        if left is not None:
            visible = visible & (j >= positions - left)
        if right is not None:
            visible = visible & (j <= positions + right)
        zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        dense = zeros.masked_fill(~visible, torch.finfo(self.dtype).min)
        if not _torch.is_fake_tensor(dense):  # a tensor of one trace must not outlive it
            self.built = dense
        return dense

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0] if args else None
        if isinstance(first, cls) and func.overloadpacket is aten.to:  # under inference mode
            return func.decompose(*args, **kwargs or {})
        if isinstance(first, cls) and not may_have_changed(first):
            is_fake = _torch.is_fake_tensor(first.visible)
            # Gradient checkpointing detaches a layer's arguments, and `device_map` moves them.
            if func is aten.detach.default and first.built is None:
                like = first.shape, first.dtype, first.device
                return cls(like, *tensors_of(first), first.cells, first.bits, *first.pattern)
            # A compiled model clones its mask in order to change it.
            if func is _torch.to_copy or (func is aten.clone.default and not is_fake):
                dtype = (kwargs or {}).get("dtype") or first.dtype
                if dtype.is_floating_point:
                    return _copy(first, dtype, (kwargs or {}).get("device") or first.device)
            if is_fake and writes_in_place(func):
                raise RuntimeError("a compiled model cannot change its mask in place: clone it")
        args, kwargs = _torch.map_tensors(cls, cls.dense, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        self.visible, self.offset = tensors_of(self)
        inner = [name for name in (*_TENSORS, "built") if getattr(self, name) is not None]
        return inner, (self.dtype, *self.pattern)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, size: Any, stride: Any) -> Any:
        visible, (dtype, *pattern) = inner["visible"], context
        mask = LazyMask((visible.shape, dtype, visible.device), *map(inner.get, _TENSORS), *pattern)
        mask.built = inner.get("built")
        return mask


def _copy(mask: LazyMask, dtype: torch.dtype, device: torch.device) -> LazyMask:
    tensors = unexpanded_visible(mask), tensors_of(mask)[1], mask.cells, mask.bits
    parts: list[Any] = [x if x is None else x.to(device) for x in tensors]
    parts[0] = parts[0].expand(mask.shape)
    return LazyMask((mask.shape, dtype, parts[0].device), *parts, *mask.pattern)


def tensors_of(mask: LazyMask) -> tuple[Tensor, Tensor]:
    return as_tensors(mask.shape, mask.device, mask.visible, mask.offset)


def unexpanded_visible(mask: LazyMask) -> Tensor:
    """`visible`, with one row where all are alike."""
    visible = tensors_of(mask)[0]
    return visible if mask.pattern.varies_by == "both" and mask.cells is None else visible[:, :, :1]


def as_tensors(shape: Any, device: Any, visible: Any, offset: Any) -> tuple[Tensor, Tensor]:
    """A mask's `visible` and `offset` in full."""
    if visible is None:
        visible = torch.ones((), dtype=torch.bool, device=device).expand(shape)
    if not isinstance(offset, Tensor) or offset.shape != shape[:1]:
        offset = torch.zeros(shape[0], dtype=torch.int64, device=device) + offset
    return visible, offset


def writes_in_place(operator: Any) -> bool:
    name, _, overload = operator.name().partition(".")
    return _torch.operator_schema(name, overload).is_mutable


def may_have_changed(mask: LazyMask) -> bool:
    """Whether the real tensor may have been written to. Not a method, since torch.compile follows
    none of a tensor subclass."""
    if mask.built is None:
        return False
    return torch.compiler.is_compiling() or mask.is_inference() or _torch.tensor_version(mask) > 0


def cached_on(mask: Tensor | None, name: Hashable, source: Any, find: Callable[[], T]) -> T:
    """Caches `find()` on the mask, which all layers share, while `source` stays the same."""
    if torch.compiler.is_compiling() or not isinstance(mask, LazyMask):
        return find()
    if name not in mask.findings or mask.findings[name][0] is not source:
        mask.findings[name] = source, find()
    return mask.findings[name][1]
