"""From what transformers says of a mask to the options of `fastattn.attention`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from fastattn.core.arguments import Window
from fastattn.hf.lazy_mask import LazyMask, may_have_changed

Options = dict[str, Any]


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
) -> Tensor | None:
    """The mask interface. As for `eager`, None comes back only when nothing is hidden."""
    sizes: tuple[Any, ...] = (batch_size, q_length, kv_length, q_offset, kv_offset)
    sizes += (mask_function, attention_mask)
    hints |= {"dtype": dtype, "device": device}
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return masking_utils.eager_mask(*sizes, **hints)
    window = _window_of(mask_function, **hints)
    may_skip = hints.get("allow_is_causal_skip", True) or hints.get("allow_is_bidirectional_skip")
    is_static_step = q_length == 1 and not may_skip and window is not None and window[1] == 0
    shape = (batch_size, 1, q_length, kv_length)
    no_offset = torch.zeros(batch_size, dtype=torch.int64, device=device)
    if window is None or is_static_step:
        hints |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        visible = masking_utils.sdpa_mask(*sizes, **hints)
        assert visible is not None
        if is_static_step:
            # One row is small, and a plain tensor suits the CUDA graph that `generate` captures.
            return torch.zeros(shape, dtype=dtype, device=device).masked_fill(~visible, -math.inf)
        return LazyMask(visible.expand(shape), no_offset, dtype, "both", None, None, "start")

    keys = _visible_keys(attention_mask, kv_length, kv_offset)
    if keys is None and window == (None, None) and may_skip:
        return None
    offset = q_offset - kv_offset
    first_query_at = "offset"
    if not isinstance(offset, Tensor) and offset in (0, kv_length - q_length):
        first_query_at = "end" if offset == kv_length - q_length else "start"
        if not torch.compiler.is_compiling() and max(q_length, kv_length) - 1 <= (window[0] or -1):
            window = (None, 0 if window[1] == 0 else None)  # it is too wide to hide anything
    visible = torch.ones((), dtype=torch.bool, device=device) if keys is None else keys
    pattern = ("nothing" if keys is None else "key", *window, first_query_at)
    return LazyMask(visible.expand(shape), no_offset + offset, dtype, *pattern)


def _window_of(
    mask_function: Callable[..., Any],
    config: Any = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    **_: Any,
) -> Window | None:
    """The window that is all there is to `mask_function`, or None."""
    if mask_function is masking_utils.causal_mask_function:
        return None, 0
    if mask_function is masking_utils.bidirectional_mask_function:
        return None, None
    is_sliding = local_size == getattr(config, "sliding_window", None)
    if not local_size or not is_sliding or local_size == getattr(config, "attention_chunk_size", 0):
        return None
    # transformers withdraws these two permissions whenever it adds anything to a sliding window.
    if allow_is_causal_skip:
        return local_size - 1, 0
    return (local_size, local_size) if allow_is_bidirectional_skip else None


def _visible_keys(attention_mask: Tensor | None, kv_length: int, kv_offset: int) -> Tensor | None:
    if attention_mask is None:
        return None
    keys = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    assert keys is not None
    keys = keys[:, None, None, kv_offset : kv_offset + kv_length].bool()
    return None if not is_tracing(keys) and keys.all() else keys


def options_of_mask(mask: Tensor, queries: int, keys: int) -> Options:
    if not isinstance(mask, Tensor):
        raise TypeError(f"the attention mask must be a tensor, not {type(mask).__name__}")
    if not isinstance(mask, LazyMask):
        return {"bias" if mask.is_floating_point() else "mask": as_rank_4(mask)}
    if may_have_changed(mask) or mask.shape[2:] != (queries, keys):
        return {"bias": mask.view(mask.shape)}  # any operation gives the real tensor
    varies_by, left, right, first_query_at = mask.pattern
    options: Options = {}
    if varies_by != "nothing":
        options["mask"] = mask.visible[:, :, :1] if varies_by == "key" else mask.visible
    if left is not None or right is not None:
        options["window"] = (left, right)
        if first_query_at != "end":
            options["q_offset"] = 0 if first_query_at == "start" else mask.offset
    return options


def options_without_mask(is_causal: bool, sliding_window: int | None, queries: int) -> Options:
    """Causal is aligned top-left here, except that a single query sees every key."""
    reach = None if sliding_window is None else sliding_window - 1
    if is_causal and queries > 1:
        return {"window": (reach, 0), "q_offset": 0}
    return {} if reach is None else {"window": (reach, reach)}


def hide(options: Options, visible: Tensor) -> None:
    """Also hide whatever is not `visible`."""
    options["mask"] = visible & options["mask"].bool() if "mask" in options else visible


def as_rank_4(tensor: Tensor) -> Tensor:
    """Broadcast from the right, as adding it to the scores would."""
    return tensor if tensor.dim() >= 4 else tensor[(None,) * (4 - tensor.dim())]
