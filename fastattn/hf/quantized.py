"""The layers of `Cache(quantize="int8")`."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from fastattn import _torch
from fastattn.cache import quantize
from fastattn.hf.lazy_mask import writes_in_place


class QuantizedStates(Tensor):
    """Keys or values that are int8 to our kernels. Any other operation gets a float copy."""

    codes: Tensor
    scales: Tensor

    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def __new__(cls, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Any:
        return _torch.make_wrapper_subclass(cls, codes.shape, dtype=dtype, device=codes.device)

    def __init__(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> None:
        self.codes, self.scales = codes, scales

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedStates({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if args and isinstance(args[0], cls) and writes_in_place(func):
            raise RuntimeError("an int8 cache cannot be changed in place: assign keys or values")
        args, kwargs = _torch.map_tensors(cls, as_floats, (args, kwargs or {}))
        return func(*args, **kwargs)


def as_floats(states: Tensor) -> Tensor:
    if not isinstance(states, QuantizedStates):
        return states
    return (states.codes * states.scales).to(states.dtype)


def _states(name: str) -> Any:
    """The property for `keys` or for `values`."""

    def read(layer: "QuantizedLayer") -> Tensor | None:
        codes, scales = (part.peek()[name == "values"] for part in layer.parts)
        return None if codes is None else (codes * scales).to(layer.dtypes[name])

    def assign(layer: "QuantizedLayer", states: Tensor) -> None:
        for part, tensor in zip(layer.parts, quantize(as_floats(states)), strict=True):
            setattr(part, name, tensor)
        layer.dtypes[name] = states.dtype

    return property(read, assign)


def _joined(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if torch.compiler.is_compiling():
        return (codes * scales).to(dtype)
    return QuantizedStates(codes, scales, dtype)


def _on_both_parts(name: str) -> Any:
    def method(layer: "QuantizedLayer", *args: Any, **kwargs: Any) -> None:
        for part in layer.parts:
            if hasattr(part, name):
                getattr(part, name)(*args, **kwargs)

    return method


class QuantizedLayer(DynamicLayer):
    """Two layers of one kind that move in step: one holds the int8 codes, the other the scales."""

    supports_early_init = False
    keys = _states("keys")
    values = _states("values")

    def __init__(self, empty: Any) -> None:
        self.codes, self.scales = self.parts = empty, copy.deepcopy(empty)
        self.is_sliding = empty.is_sliding
        self.dtypes: dict[str, torch.dtype] = {}

    def __getattr__(self, name: str) -> Any:
        """`is_initialized`, `sliding_window` and the like."""
        if name == "codes" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.codes, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # `generate` switches this off in the layers themselves.
        for target in self.parts if name == "record_past" else (self,):
            object.__setattr__(target, name, value)

    def __copy__(self) -> "QuantizedLayer":
        twin = object.__new__(type(self))
        twin.codes, twin.scales = twin.parts = copy.copy(self.codes), copy.copy(self.scales)
        twin.is_sliding, twin.dtypes = self.is_sliding, dict(self.dtypes)
        return twin

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled() and (key_states.requires_grad or value_states.requires_grad):
            raise RuntimeError("an int8 cache has no gradients: run under torch.no_grad()")
        is_first = self.get_seq_length() == 0
        (k, k_scales), (v, v_scales) = quantize(key_states), quantize(value_states)
        k, v = self.codes.update(k, v)
        k_scales, v_scales = self.scales.update(k_scales, v_scales)
        self.dtypes = {"keys": key_states.dtype, "values": value_states.dtype}
        if is_first:  # the prompt's exact keys are at hand, so it attends to those
            return key_states, value_states
        return _joined(k, k_scales, key_states.dtype), _joined(v, v_scales, value_states.dtype)

    def get_seq_length(self) -> int:
        return self.codes.get_seq_length()

    def get_max_length(self) -> int:
        return self.codes.get_max_length()

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return self.codes.get_mask_sizes(*args, **kwargs)

    activate_past_recording = _on_both_parts("activate_past_recording")
    batch_repeat_interleave = _on_both_parts("batch_repeat_interleave")
    batch_select_indices = _on_both_parts("batch_select_indices")
    crop = _on_both_parts("crop")
    offload = _on_both_parts("offload")
    prefetch = _on_both_parts("prefetch")
    reorder_cache = _on_both_parts("reorder_cache")
    reset = _on_both_parts("reset")
