"""From what transformers says of a mask to the options of `fastattn.attention`."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, masking_utils

from fastattn import _torch
from fastattn.core import eager
from fastattn.core.arguments import Window
from fastattn.core.mods.block_masks import is_block_mask
from fastattn.core.mods.cells import Cells
from fastattn.hf import block_masks
from fastattn.hf._transformers import is_tracing, supports_sdpa
from fastattn.hf.lazy_mask import LazyMask, as_tensors, may_have_changed
from fastattn.host.on_torch import Options, with_bool_mask

_TESTED: dict[str, bool] = {}  # torch.compile would trace through `functools.cache`


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Tensor:
    """Builds a mask for transformers' mask interface. It never gives None, which would leave the
    rule to a layer's hints."""
    window = _window_of(mask_function, hints)
    # Only the makers of two-sided masks pass this hint at all.
    is_causal = "allow_is_bidirectional_skip" not in hints if window is None else window[1] == 0
    is_static_step = q_length == 1 and is_causal and not hints.get("allow_is_causal_skip", True)
    is_compiling = torch.compiler.is_compiling()
    is_exported = (is_compiling and eager.is_exporting()) or torch.jit.is_tracing()
    shape, offset = (batch_size, 1, q_length, kv_length), q_offset - kv_offset
    blocks = None
    if window is None and not is_exported:
        blocks = _block_mask(mask_function, attention_mask, shape, q_offset, kv_offset, device)
    if blocks is not None:
        visible = _visible_keys(attention_mask, kv_length, kv_offset)
        varies_by, window, first_query_at = "both", (None, None), "start"
    elif window is None or is_static_step or is_exported:
        sizes: Any = batch_size, q_length, kv_length, q_offset, kv_offset
        sizes += (mask_function, attention_mask)
        hints |= {"dtype": dtype, "device": device}
        hints |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        if is_exported:
            return masking_utils.eager_mask(*sizes, **hints)
        visible = masking_utils.sdpa_mask(*sizes, **hints)
        assert visible is not None
        if window is not None:
            # One row is small, and a real tensor suits the CUDA graph that `generate` captures.
            return torch.zeros(shape, dtype=dtype, device=device).masked_fill(~visible, -math.inf)
        varies_by, window, first_query_at = "both", (None, None), "start"
    else:
        visible = _visible_keys(attention_mask, kv_length, kv_offset)
        varies_by, first_query_at = "nothing" if visible is None else "key", "offset"
        if not isinstance(offset, Tensor) and offset in (0, kv_length - q_length):
            first_query_at = "end" if offset == kv_length - q_length else "start"
            if not is_compiling and max(q_length, kv_length) - 1 <= (window[0] or -1):
                window = (None, 0 if is_causal else None)  # it is too wide to hide anything
    visible = None if visible is None else visible.expand(shape)
    if is_compiling or first_query_at == "offset":
        visible, offset = as_tensors(shape, device, visible, offset)
    # transformers asks for `vmap` when it was given a mask function.
    is_given = attention_mask is not None or bool(hints.get("use_vmap"))
    pattern = varies_by, *window, first_query_at, is_causal, is_given
    return LazyMask((shape, dtype, device), visible, offset, *(blocks or (None, None)), *pattern)


def _block_mask(
    function: Callable[..., Any],
    attention_mask: Tensor | None,
    shape: tuple[int, int, int, int],
    q_offset: int | Tensor,
    kv_offset: int,
    device: torch.device | str,
) -> Cells | None:
    """The cells of a function with its padding and offsets. None if a bool mask is better."""
    batch, _, queries, keys = shape
    if not block_masks.pays_off(queries, keys, torch.device(device)):
        return None
    padding = masking_utils.prepare_padding_mask(attention_mask, keys, kv_offset)

    def is_visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        visible = function(b, h, i + q_offset, j + kv_offset)
        return visible if padding is None else visible & padding[b, j + kv_offset]

    return block_masks.from_function(is_visible, batch, queries, keys, torch.device(device))


def _window_of(mask_function: Callable[..., Any], hints: dict[str, Any]) -> Window | None:
    """The window that `mask_function` amounts to, or None if it is more than a window."""
    if mask_function is masking_utils.causal_mask_function:
        return None, 0
    if mask_function is masking_utils.bidirectional_mask_function:
        return None, None
    config, local_size = hints.get("config"), hints.get("local_size")
    is_sliding = local_size == getattr(config, "sliding_window", None)
    if not local_size or not is_sliding or local_size == getattr(config, "attention_chunk_size", 0):
        return None
    # transformers withdraws these two permissions whenever it adds anything to a sliding window.
    if hints.get("allow_is_causal_skip"):
        return local_size - 1, 0
    return (local_size, local_size) if hints.get("allow_is_bidirectional_skip") else None


def _visible_keys(attention_mask: Tensor | None, kv_length: int, kv_offset: int) -> Tensor | None:
    if attention_mask is None:
        return None
    keys = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    assert keys is not None
    if keys.shape[1] != kv_length:
        keys = keys[:, kv_offset : kv_offset + kv_length]
    return None if not is_tracing(keys) and keys.all() else keys[:, None, None].bool()


def options_of_mask(mask: Any, q: Tensor, k: Tensor) -> Options:
    """transformers' mask as attention options, in which "mask" is a tensor or `Cells`."""
    queries, keys = q.shape[2], k.shape[2]
    if not isinstance(mask, Tensor):
        if is_block_mask(mask):
            return {"mask": block_masks.from_block_mask(mask, q, queries, keys)}
        kind = type(mask).__name__
        raise TypeError(f"the attention mask must be a tensor or a BlockMask, not {kind}")
    if not isinstance(mask, LazyMask):
        return {"bias" if mask.is_floating_point() else "mask": as_rank_4(mask)}
    varies_by, left, right, first_query_at, *_ = mask.pattern
    # `eager` gets None for a mask that hides nothing, so the sizes of such a mask need not fit.
    hides = varies_by != "nothing" or left is not None or right is not None
    if may_have_changed(mask) or (hides and mask.shape[2:] != (queries, keys)):
        return {"bias": mask.view(mask.shape)}  # any operation gives the real tensor
    if mask.cells is not None:
        return {"mask": Cells(mask.cells, mask.bits)}
    options: Options = {}
    if varies_by != "nothing":
        options["mask"] = mask.visible[:, :, :1] if varies_by == "key" else mask.visible
    if left is not None or right is not None:
        options["window"] = (left, right)
        if first_query_at != "end":
            options["q_offset"] = 0 if first_query_at == "start" else mask.offset
    return options


def options_of_hints(module: Any, queries: int, kwargs: dict[str, Any]) -> Options:
    """The options of a layer that got no mask, as when it is called without its model.

    `sdpa` then reads `is_causal`, and aligns it top-left, except that a single query sees every
    key. Neither it nor `eager` reads any other hint, such as `sliding_window`.
    """
    is_causal = kwargs.get("is_causal")
    is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    if is_causal and queries > 1 and _has_tested_hints(type(module).__module__):
        return {"window": (None, 0), "q_offset": 0}
    return {}


@_torch.constant_when_compiled
def _has_tested_hints(source_file: str) -> bool:
    """Whether a file's `is_causal` hints are reliable: some are wrong where `sdpa` never runs."""
    if source_file not in _TESTED:
        defined = getattr(sys.modules.get(source_file), "__dict__", {}).values()
        models = [c for c in defined if isinstance(c, type) and issubclass(c, PreTrainedModel)]
        models = [model for model in models if model.__module__ == source_file]
        _TESTED[source_file] = not models or any(map(supports_sdpa, models))
    return _TESTED[source_file]


def hide(options: Options, visible: Tensor, q: Tensor, k: Tensor) -> None:
    """Narrows the mask in `options` to what is also `visible`."""
    options |= with_bool_mask(options, q, k)
    options["mask"] = visible & options["mask"].bool() if "mask" in options else visible


def as_rank_4(tensor: Tensor) -> Tensor:
    """Adds leading axes up to rank 4, as broadcasting against the scores would."""
    return tensor if tensor.dim() >= 4 else tensor[(None,) * (4 - tensor.dim())]
