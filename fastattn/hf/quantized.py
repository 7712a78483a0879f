"""The layers of `Cache(quantize="int8")`."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from fastattn import _torch
from fastattn.cache import offsets, quantization, quantize, writing
from fastattn.core import eager
from fastattn.hf.growing import Claim
from fastattn.hf.lazy_mask import writes_in_place
from fastattn.host import route
from fastattn.layers.heads import Destination

_NAMES = ("keys", "values")


class QuantizedStates(Tensor):
    """Keys or values that are int8 to our kernels. Any other operation gets a float copy."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None

    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def __new__(cls, codes: Tensor, scales: Tensor, offsets: Any, dtype: torch.dtype) -> Any:
        return _torch.make_wrapper_subclass(cls, codes.shape, dtype=dtype, device=codes.device)

    def __init__(self, codes: Tensor, scales: Tensor, offsets: Any, dtype: torch.dtype) -> None:
        self.codes, self.scales, self.offsets = codes, scales, offsets

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedStates({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if args and isinstance(args[0], cls) and writes_in_place(func):
            raise RuntimeError("what an int8 cache gives attention is read-only: edit layer.keys")
        args, kwargs = _torch.map_tensors(cls, as_floats, (args, kwargs or {}))
        return func(*args, **kwargs)


def as_floats(states: Tensor) -> Tensor:
    if not isinstance(states, QuantizedStates):
        return states
    return _floats(states.codes, states.scales, states.offsets, states.dtype)


def _floats(codes: Tensor, scales: Tensor, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (codes * scales if offsets is None else codes * scales + offsets).to(dtype)


def are_read_in_place(k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
    if not isinstance(k, QuantizedStates) or not isinstance(v, QuantizedStates):
        return False
    return k.offsets is None or not offsets.need_whole_keys(options)


def attend_in_place(module: Any, q: Tensor, k: Any, v: Any, options: dict[str, Any]) -> Any:
    options = options | {"k_scales": k.scales, "v_scales": v.scales}
    run = partial(route.attend, module, q, k.codes, v.codes)
    return run(options) if k.offsets is None else offsets.attend(run, q, k.offsets, options)


def settle_offsets(k: Tensor, options: dict[str, Any]) -> None:
    """If k is the prompt that an int8 layer has just taken, tells that layer which keys count."""
    if not torch.compiler.is_compiling() and (tell := getattr(k, "_tell_int8_layer", None)):
        tell(options.get("mask"), options.get("bias"))


def _observed(name: str) -> Any:
    """The property for `keys` or for `values`."""

    def read(layer: "QuantizedLayer") -> Tensor | None:
        if name not in layer.shown:
            layer.shown = layer.shown | {name: layer._as_floats(name)}
        return layer.shown[name]

    def assign(layer: "QuantizedLayer", states: Tensor | None) -> None:
        layer.shown = layer.shown | {name: states if states is None else as_floats(states)}

    return property(read, assign)


def _on_both_parts(name: str, moves_rows: bool = False) -> Any:
    def method(layer: "QuantizedLayer", *args: Any, **kwargs: Any) -> None:
        layer._take_in()
        for part in layer.parts:
            if hasattr(part, name):
                getattr(part, name)(*args, **kwargs)
        if moves_rows and layer.offsets is not None:
            rows = DynamicLayer()
            rows.update(layer.offsets, layer.offsets)
            getattr(rows, name)(*args, **kwargs)
            layer.offsets = rows.keys

    return method


class QuantizedLayer(DynamicLayer):
    """Two layers of one kind that move in step: one holds the int8 codes, the other the scales.

    `keys` and `values` are ordinary tensors. Edits to them are rounded in at the layer's next step.
    """

    supports_early_init = False
    keys = _observed("keys")
    values = _observed("values")
    offsets: Tensor | None = None  # (B,H,1,D), taken out of the keys
    shown: dict[str, Any] = {}  # noqa: RUF012  what has been read or assigned. It is never changed
    _stand_ins: tuple[Any, ...] = ((),)  # a kind of step, and tensors like its codes and scales

    def __init__(self, empty: Any) -> None:
        self.codes, self.scales = self.parts = empty, copy.deepcopy(empty)
        self.is_sliding = empty.is_sliding
        self.dtypes: dict[str, torch.dtype] = {}

    def __getattr__(self, name: str) -> Any:
        """Forwards `is_initialized`, `sliding_window` and the like to the codes."""
        if name == "codes" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.codes, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # `generate` switches this off in the layers themselves.
        for target in self.parts if name == "record_past" else (self,):
            object.__setattr__(target, name, value)

    def __copy__(self) -> "QuantizedLayer":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.codes, twin.scales = twin.parts = copy.copy(self.codes), copy.copy(self.scales)
        return twin

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        k, v = key_states, value_states
        if torch.is_grad_enabled() and (k.requires_grad or v.requires_grad):
            raise RuntimeError("an int8 cache has no gradients: run under torch.no_grad()")
        self._take_in()
        if self.codes.get_seq_length() == 0:
            return self._start(k, v)
        # A k of another shape is left for the layers to refuse, since it would broadcast.
        is_shifted = self.offsets is not None and k.shape[:2] == self.offsets.shape[:2]
        codes, scales = self._append(k - self.offsets if is_shifted else k, v)  # type: ignore[operator]
        join = _floats if torch.compiler.is_compiling() else QuantizedStates
        keys = join(codes[0], scales[0], self.offsets, k.dtype)
        return keys, join(codes[1], scales[1], None, v.dtype)

    def claim(self, shape: tuple[int, ...], dtype: torch.dtype) -> Claim | None:
        """As `GrowingLayer.claim`, for a caller that rounds. None for the prompt."""
        if self.shown or self.codes.get_seq_length() == 0:
            return None
        codes = self.codes.claim(shape, torch.int8)
        scales = self.scales.claim((*shape[:3], 1), torch.float32)
        if codes and scales and (codes[0].rows, codes[1]) == (scales[0].rows, scales[1]):
            place, first = codes
            return Destination._make((*place[:4], scales[0][:2], self.offsets)), first
        for part, claimed in zip(self.parts, (codes, scales), strict=True):
            if claimed:
                part.give_back(claimed[0].rows, claimed[1])
        return None

    def give_back(self, row: int, first: int) -> None:
        for part in self.parts:
            part.give_back(row, first)

    def _start(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Stores the prompt, and gives its exact keys and values for it to attend to."""
        taken_out = _offsets_of(k)
        self._append(k if taken_out is None else k - taken_out, v)
        self.offsets, self.dtypes = taken_out, {"keys": k.dtype, "values": v.dtype}
        if not torch.compiler.is_compiling() and offsets.are_possible(k):
            prompt, k = k, k.view_as(k)
            vars(k)["_tell_int8_layer"] = partial(self._settle_offsets, prompt)
        return k, v

    def _settle_offsets(self, k: Tensor, mask: Any, bias: Any) -> None:
        """Takes the offsets again, from only the tokens that the prompt's attention shows."""
        seen = offsets.seen_keys(mask, bias, k)
        if self.get_seq_length() == k.shape[2] and not seen.all():
            taken_out = _offsets_of(k, seen)
            if taken_out is not None or self.offsets is not None:
                self.offsets = taken_out
                self._store("keys", k[:, :, k.shape[2] - self.codes.peek()[0].shape[2] :])

    def _append(self, k: Tensor, v: Tensor) -> tuple[Any, Any]:
        """Quantises and appends. Gives the codes and scales of k and v that attention reads."""
        reserved = None
        if k.is_cpu and eager.is_plain_eager((k, v)) and k.shape[:-1] == v.shape[:-1]:
            _, k_codes, v_codes, scale, row = self._stand_ins_for(k, v)
            reserved = self.codes.reserve(k_codes, v_codes)
        if reserved is None:
            (k, k_scales), (v, v_scales) = quantize(k), quantize(v)
            return self.codes.update(k, v), self.scales.update(k_scales, v_scales)
        scales = self.scales.reserve(scale, scale)
        buffers = *reserved[:2], *scales[:2]
        row.fill_(reserved[2])
        if scales[2] != reserved[2] or buffers[0].shape[2] != buffers[2].shape[2]:
            # Only one of them was still viewed, and so has moved.
            rows = reserved[2], reserved[2], scales[2], scales[2]
            buffers = tuple(
                [x.narrow(2, at, k.shape[2]) for x, at in zip(buffers, rows, strict=True)]
            )
            row.zero_()
        new = quantization.as_dense_fp32(k), quantization.as_dense_fp32(v)
        writing.append(buffers, new, row, None, None, None, buffers[0].shape[2], False)
        return reserved[3:], scales[3:]

    def _stand_ins_for(self, k: Tensor, v: Tensor) -> tuple[Any, ...]:
        if self._stand_ins[0] != (k.shape, v.shape):
            code, scale = k.new_zeros((), dtype=torch.int8), k.new_zeros((), dtype=torch.float32)
            with torch.inference_mode(False):
                row = k.new_zeros(len(k), dtype=torch.int64)
            like = code.expand(k.shape), code.expand(v.shape), scale.expand(*k.shape[:3], 1)
            self._stand_ins = (k.shape, v.shape), *like, row
        return self._stand_ins

    def _as_floats(self, name: str) -> Tensor | None:
        codes, scales = (part.peek()[_NAMES.index(name)] for part in self.parts)
        if codes is None:
            return None
        return _floats(codes, scales, self.offsets if name == "keys" else None, self.dtypes[name])

    def _take_in(self) -> None:
        """Rounds in what was changed of the tensors that were shown."""
        if not self.shown:
            return
        for name, states in self.shown.items():
            held = self._as_floats(name)
            if states is None:
                for part in self.parts:
                    setattr(part, name, None)
            elif held is None or torch.compiler.is_compiling() or not torch.equal(states, held):
                if name == "keys":
                    self.offsets = _offsets_of(states)
                self._store(name, states)
        self.shown = {}

    def _store(self, name: str, states: Tensor) -> None:
        self.dtypes = self.dtypes | {name: states.dtype}
        if name == "keys" and self.offsets is not None:
            states = states - self.offsets
        for part, tensor in zip(self.parts, quantize(states), strict=True):
            setattr(part, name, tensor)

    def get_seq_length(self) -> int:
        self._take_in_assignments()
        return self.codes.get_seq_length()

    def get_max_length(self) -> int:
        return self.codes.get_max_length()

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        self._take_in_assignments()
        return self.codes.get_mask_sizes(*args, **kwargs)

    def _take_in_assignments(self) -> None:
        """Stores assigned keys of another length. They stay shown, so later edits still count."""
        keys, held = self.shown.get("keys"), self.codes.peek()[0] if self.shown else None
        if keys is not None and (held is None or held.shape != keys.shape):
            shown = self.shown
            self._take_in()
            self.shown = shown

    activate_past_recording = _on_both_parts("activate_past_recording")
    batch_repeat_interleave = _on_both_parts("batch_repeat_interleave", moves_rows=True)
    batch_select_indices = _on_both_parts("batch_select_indices", moves_rows=True)
    crop = _on_both_parts("crop")
    offload = _on_both_parts("offload")
    prefetch = _on_both_parts("prefetch")
    reorder_cache = _on_both_parts("reorder_cache", moves_rows=True)
    reset = _on_both_parts("reset", moves_rows=True)


def _offsets_of(k: Tensor, seen: Tensor | None = None) -> Tensor | None:
    if not k.numel():
        return None
    found = offsets.of_keys(k, seen)
    return found if torch.compiler.is_compiling() or found.any() else None
