"""Keeps the sequences of a packed batch apart.

The host's mask is the meaning. `cu_seq_lens_q` adds boundaries to it, or is refused. `position_ids`
do so only where the caller gave no attention mask and the cache is empty.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn import _torch
from fastattn.core.arguments import Packing, fields_in_use
from fastattn.core.mods.cells import Cells
from fastattn.hf import block_masks
from fastattn.hf._transformers import is_tracing
from fastattn.hf.lazy_mask import LazyMask, cached_on, tensors_of, unexpanded_visible
from fastattn.hf.masks import hide
from fastattn.hf.sequences import SequenceIds
from fastattn.host import route
from fastattn.host.on_torch import Options

# The fields of `Problem` that mean the same in a row as in each of its sequences.
_PER_SEQUENCE = {"left", "right", "q_offset", "q_offsets", "scale", "softcap", "sinks"}
_PER_SEQUENCE |= {"dropout_p", "backend"}
_BAD_OFFSETS = (
    "cu_seq_lens_q and cu_seq_lens_k must rise from 0 to the number of tokens in the batch, with "
    "or without its padding, and no sequence may span two rows"
)


def find_sequences(
    module: Any, mask: Tensor | None, options: Options, q: Tensor, k: Tensor, kwargs: dict[str, Any]
) -> SequenceIds | None:
    """The sequences of a packed call, or None. A traced call cannot branch on values, so it counts
    as packed whenever it may be."""
    if (unpadded := kwargs.get("fastattn_unpadded")) is not None:
        unpadded.reached.add(module)
        return unpadded.sequences
    cu_q, positions = kwargs.get("cu_seq_lens_q"), kwargs.get("position_ids")
    if cu_q is None and (positions is None or q.shape[2] == 1):
        return None
    batch, _, length, _ = q.shape
    if isinstance(mask, LazyMask):
        is_causal, is_given = mask.pattern.is_causal, mask.pattern.is_given
    else:
        is_causal, is_given = "window" in options, mask is not None
    if cu_q is not None:
        if not (is_causal or _reads_the_text(module)):
            return None
        return cached_on(mask, "offsets", cu_q, lambda: _from_offsets(mask, q, k, kwargs))
    if is_given or not is_causal or not isinstance(positions, Tensor):
        return None
    if positions.shape not in ((1, length), (batch, length)):
        return None
    return cached_on(mask, "positions", positions, lambda: _from_positions(positions, mask, q, k))


def given_offsets(kwargs: dict[str, Any]) -> Packing:
    cu_q, cu_k = kwargs["cu_seq_lens_q"], kwargs.get("cu_seq_lens_k")
    most_queries, most_keys = kwargs.get("max_length_q"), kwargs.get("max_length_k")
    return Packing(
        torch.as_tensor(cu_q),
        torch.as_tensor(cu_q if cu_k is None else cu_k),
        most_queries if isinstance(most_queries, int) else None,
        most_keys if isinstance(most_keys, int) else None,
    )


def _reads_the_text(module: Any) -> bool:
    """Whether a layer attends over the text. A collator's offsets reach image and audio layers too,
    whose sizes may happen to fit."""
    config = getattr(module, "config", None)
    if any(hasattr(config, key) for key in ("patch_size", "num_mel_bins", "conv_dim")):
        return False
    if config is None or getattr(config, "is_encoder_decoder", False):
        return True
    is_cross = getattr(module, "is_cross_attention", False) or "Cross" in type(module).__name__
    return hasattr(config, "vocab_size") and not is_cross


def _from_offsets(mask: Tensor | None, q: Tensor, k: Tensor, kwargs: dict[str, Any]) -> SequenceIds:
    packing: Any = given_offsets(kwargs)
    cu_q, cu_k = (offsets.to(q.device, torch.int64) for offsets in packing[:2])
    if cu_q.dim() != 1 or cu_q.shape != cu_k.shape or cu_q.shape[0] < 2:
        raise ValueError(f"{_BAD_OFFSETS}, but have shapes {cu_q.shape} and {cu_k.shape}")
    real_keys = _real_keys(mask, k)
    of_queries, fits, counts_padding = _numbers(cu_q, real_keys.gather(1, _own_keys(mask, q, k)))
    of_keys, keys_fit, keys_count_padding = _numbers(cu_k, real_keys)
    if q.shape[2] != k.shape[2] and isinstance(mask, LazyMask) and mask.pattern.is_causal:
        # The offsets may count the new tokens alone, while the other keys lie in a cache.
        of_keys = torch.where(keys_fit, of_keys, _numbers_of_cached_keys(of_queries, mask, k))
        keys_count_padding = keys_count_padding & keys_fit
        keys_fit = keys_fit | (cu_q == cu_k).all()
    if is_tracing(fits):
        _torch.assert_async(fits & keys_fit, _BAD_OFFSETS)
        return SequenceIds(of_queries, of_keys, None)
    if not (fits & keys_fit):
        raise ValueError(
            f"{_BAD_OFFSETS}. They end at {int(cu_q[-1])} and {int(cu_k[-1])}, and the layer has "
            f"{q.shape[0]} rows of {q.shape[2]} queries and {k.shape[2]} keys"
        )
    return SequenceIds(
        of_queries, of_keys, packing if counts_padding & keys_count_padding else None
    )


def _numbers(offsets: Tensor, real: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's sequence, whether the offsets fit these rows, and whether they count padding."""
    counts_padding = offsets[-1] == real.numel()
    ends = (real | counts_padding).flatten().cumsum(0).view(real.shape)
    fits = (offsets[0] == 0) & (offsets.diff() >= 0).all() & (offsets[-1] == ends[-1, -1])
    fits = fits & (ends[:, -1:] == offsets).any(1).all()
    return torch.bucketize(ends - 1, offsets, right=True), fits, counts_padding


def _real_keys(mask: Tensor | None, k: Tensor) -> Tensor:
    """Which keys are not padding, as (B,S). Padding is what no query sees."""
    batch, _, keys, _ = k.shape
    if not isinstance(mask, Tensor) or mask.dim() != 4 or mask.shape[3] != keys:
        return torch.ones(batch, keys, dtype=torch.bool, device=k.device)
    if isinstance(mask, LazyMask):
        visible = unexpanded_visible(mask)
    else:
        visible = mask > torch.finfo(mask.dtype).min if mask.is_floating_point() else mask.bool()
    return visible.any(2).any(1).expand(batch, keys).to(k.device)


def _own_keys(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor:
    """The index of each query's own key, as (B,L)."""
    first: Any = k.shape[2] - q.shape[2]
    if isinstance(mask, LazyMask):
        first = tensors_of(mask)[1][:, None].to(q.device)
    own = torch.arange(q.shape[2], device=q.device) + first
    return own.clamp(0, k.shape[2] - 1).expand(q.shape[0], -1)


def _from_positions(
    positions: Tensor, mask: Tensor | None, q: Tensor, k: Tensor
) -> SequenceIds | None:
    """The sequences in the rows whose positions fall. As in transformers, every step other than 1
    is a boundary.

    Positions that only skip or repeat, as those of image tokens do, are one sequence.
    """
    traced = is_tracing(positions)
    if not traced and all(row == sorted(row) for row in positions.tolist()):
        return None
    steps = positions.to(q.device).expand(q.shape[0], -1).diff()
    has_no_past = _own_keys(mask, q, k)[:, :1] == 0
    starts = F.pad((steps != 1) & (steps < 0).any(1, keepdim=True) & has_no_past, (1, 0))
    if not traced and not starts.any():
        return None
    numbers = starts.cumsum(1)
    if traced or q.shape[2] != k.shape[2]:
        return SequenceIds(numbers, _numbers_of_cached_keys(numbers, mask, k), None)
    starts[:, 0] = True
    offsets = F.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0]
    longest = int(offsets.diff().max())
    return SequenceIds(numbers, numbers, Packing(offsets, offsets, longest, longest))


def _numbers_of_cached_keys(of_queries: Tensor, mask: Tensor | None, k: Tensor) -> Tensor:
    """The sequence number of each key. What the cache held belongs to the row's first sequence."""
    query_index = torch.arange(k.shape[2], device=k.device).expand(k.shape[0], -1)
    if isinstance(mask, LazyMask):
        query_index = query_index - tensors_of(mask)[1][:, None].to(k.device)
    return of_queries.gather(1, query_index.clamp(0, of_queries.shape[1] - 1))


def hide_other_sequences(
    options: Options, mask: Tensor | None, sequences: SequenceIds, q: Tensor, k: Tensor
) -> None:
    """Masks the keys of other sequences, for calls whose masks or biases span whole rows. The
    result is cached on `mask`."""

    def combined() -> Tensor | Cells:
        of_queries, of_keys, _ = sequences
        if isinstance(options.get("mask"), Cells):
            return block_masks.within_sequences(options["mask"], of_queries, of_keys)
        hide(options, of_queries[:, None, :, None] == of_keys[:, None, None, :], q, k)
        return options["mask"]

    options["mask"] = cached_on(mask, "visible", sequences, combined)


def can_pack(q: Tensor, k: Tensor, v: Tensor, options: Options) -> bool:
    """Whether `attend_packed` serves these options. A mask or a bias spans whole rows."""
    return fields_in_use(q, k, v, options) <= _PER_SEQUENCE


def attend_packed(
    module: Any, q: Tensor, k: Tensor, v: Tensor, options: Options, packing: Packing
) -> Tensor:
    """Runs the packed kernels, with no mask built. Gives (B,L,H,Dv)."""
    batch, _, length, _ = q.shape
    if batch != 1:
        q, k, v = (x.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None] for x in (q, k, v))
    options = options | {"q_offset": None}  # each sequence ends at its own last key
    out = route.attend(module, q, k, v, options, packing).transpose(1, 2)
    return out.reshape(batch, length, *out.shape[2:]).contiguous()


def attend_continuous_batch(
    module: Any, q: Tensor, k: Tensor, v: Tensor, options: Options, kwargs: dict[str, Any]
) -> Tensor:
    """Runs a step of `generate_batch`: one packed row, which may end in filler."""
    width = kwargs.get("sliding_window")  # there transformers applies it, whatever the kernel
    options = options | {"window": (width - 1 if isinstance(width, int) and width else None, 0)}
    packing: Any = given_offsets(kwargs)
    queries, keys = packing.cu_seqlens_q[-1], packing.cu_seqlens_k[-1]
    if not queries.is_cpu:
        # Reading the offsets would end a graph capture. The kernels leave the filler's rows NaN.
        is_filler = torch.arange(q.shape[2], device=q.device) >= queries
        out = attend_packed(module, q, k, v, options, packing)
        return out.masked_fill(is_filler[:, None, None], 0)
    used = q[:, :, :queries], k[:, :, :keys], v[:, :, :keys]
    out = attend_packed(module, *used, options, packing)
    return F.pad(out, (0, 0, 0, 0, 0, q.shape[2] - out.shape[1]))
