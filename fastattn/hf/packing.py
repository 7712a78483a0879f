"""Keeps the sequences of a packed batch apart.

transformers puts their boundaries into the mask only when the model has no cache and was given no
padding mask. Otherwise they show only in `cu_seq_lens_q` or in `position_ids`.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.core.arguments import Packing, fields_in_use
from fastattn.core.mods.cells import Cells
from fastattn.hf import block_masks
from fastattn.hf._transformers import is_tracing
from fastattn.hf.lazy_mask import LazyMask, once, tensors_of
from fastattn.hf.masks import hide
from fastattn.host import route
from fastattn.host.on_torch import Options

# The fields of `Problem` that mean the same in a row as in each of its sequences.
_PER_SEQUENCE = {"left", "right", "q_offset", "q_offsets", "scale", "softcap", "sinks"}
_PER_SEQUENCE |= {"dropout_p", "backend"}


class Sequences(NamedTuple):
    """A query sees only the keys that have its number."""

    of_queries: Tensor  # (B,L)
    of_keys: Tensor  # (B,S)
    packing: Packing | None  # None where the packed kernels cannot take the call


def find_sequences(
    module: Any, mask: Tensor | None, options: Options, q: Tensor, k: Tensor, kwargs: dict[str, Any]
) -> Sequences | None:
    """None if the call is not packed. A traced call, which cannot branch, always may be."""
    if (rows := kwargs.get("fastattn_rows")) is not None:
        return Sequences(rows, rows, given_offsets(kwargs))  # `unpad=True` made this packing.
    cu_q, positions = kwargs.get("cu_seq_lens_q"), kwargs.get("position_ids")
    if cu_q is None and (positions is None or q.shape[2] == 1):
        return None
    is_causal = _is_causal(mask, options)
    if cu_q is not None and (is_causal or _reads_the_text(module)):
        found = once(mask, "offsets", cu_q, lambda: _from_offsets(mask, is_causal, q, k, kwargs))
        if found is not None:
            return found
    batch, _, length, _ = q.shape
    if not is_causal or not isinstance(positions, Tensor) or length == 1:
        return None
    if positions.shape not in ((1, length), (batch, length)):
        return None
    return once(mask, "positions", positions, lambda: _from_positions(positions, mask, q, k))


def given_offsets(kwargs: dict[str, Any]) -> Packing:
    cu_q, cu_k = kwargs["cu_seq_lens_q"], kwargs.get("cu_seq_lens_k")
    most_queries, most_keys = kwargs.get("max_length_q"), kwargs.get("max_length_k")
    return Packing(
        torch.as_tensor(cu_q),
        torch.as_tensor(cu_q if cu_k is None else cu_k),
        most_queries if isinstance(most_queries, int) else None,
        most_keys if isinstance(most_keys, int) else None,
    )


def _is_causal(mask: Tensor | None, options: Options) -> bool:
    """A 4D mask of the user's own does not count: it is the whole rule."""
    if isinstance(mask, LazyMask):
        return mask.pattern.is_causal
    return "window" in options and options["window"][1] == 0


def _reads_the_text(module: Any) -> bool:
    """A collator's offsets reach the image and audio layers too, whose sizes may happen to fit."""
    config = getattr(module, "config", None)
    if any(hasattr(config, key) for key in ("patch_size", "num_mel_bins", "conv_dim")):
        return False
    if config is None or getattr(config, "is_encoder_decoder", False):
        return True
    is_cross = getattr(module, "is_cross_attention", False) or "Cross" in type(module).__name__
    return hasattr(config, "vocab_size") and not is_cross


def _from_offsets(
    mask: Tensor | None, is_causal: bool, q: Tensor, k: Tensor, kwargs: dict[str, Any]
) -> Sequences | None:
    """None if the offsets describe some other layer."""
    offsets = given_offsets(kwargs)
    of_queries, fits = _numbers(offsets.cu_seqlens_q, q)
    of_keys, keys_fit = _numbers(offsets.cu_seqlens_k, k)
    if is_causal and q.shape[2] != k.shape[2] and (is_tracing(fits) or not keys_fit):
        # The offsets count the new tokens alone, and the other keys lie in a cache.
        of_keys, keys_fit = _numbers_of_cached_keys(of_queries, mask, k), fits
        is_whole = False
    else:
        is_whole = True
    fits = fits & keys_fit
    if is_tracing(fits):
        return Sequences(of_queries * fits, of_keys * fits, None)
    return Sequences(of_queries, of_keys, offsets if is_whole else None) if fits else None


def _numbers(offsets: Any, tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and whether every row of `tensor` ends at one of the offsets."""
    batch, _, length, _ = tensor.shape
    tokens = torch.arange(batch * length, device=tensor.device).view(batch, length)
    offsets = offsets.to(tokens)
    fits = (tokens[:, -1:] + 1 == offsets).any(1).all() & (offsets[-1] == batch * length)
    return torch.bucketize(tokens, offsets, right=True), fits


def _from_positions(
    positions: Tensor, mask: Tensor | None, q: Tensor, k: Tensor
) -> Sequences | None:
    traced = is_tracing(positions)
    if not traced and all(row == sorted(row) for row in positions.tolist()):
        return None
    positions = positions.to(q.device).expand(q.shape[0], -1)
    starts = _starts(positions, _real_queries(mask, q))
    if not traced and not starts.any():
        return None
    numbers = starts.cumsum(1)
    of_keys = _numbers_of_cached_keys(numbers, mask, k)
    if traced or q.shape[2] != k.shape[2]:
        return Sequences(numbers, of_keys, None)
    starts[:, 0] = True
    offsets = F.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0]
    longest = int(offsets.diff().max())
    return Sequences(numbers, of_keys, Packing(offsets, offsets, longest, longest))


def _starts(positions: Tensor, real: Tensor) -> Tensor:
    """transformers' boundaries, at every step other than 1, in the rows whose positions fall.

    Positions that only skip or repeat, as those of image tokens do, are one sequence.
    """
    index = torch.arange(positions.shape[1], device=positions.device)
    previous_real = F.pad(torch.where(real, index, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
    has_previous = real & (previous_real >= 0)
    steps = positions - positions.gather(1, previous_real.clamp(min=0))
    falls = (has_previous & (steps < 0)).any(1, keepdim=True)
    # Padding in the middle of a sequence may or may not be counted in its positions.
    return has_previous & falls & (steps != 1) & (steps != index - previous_real)


def _real_queries(mask: Tensor | None, q: Tensor) -> Tensor:
    """(B,L). Padding is hidden even from itself."""
    batch, _, length, _ = q.shape
    if not isinstance(mask, LazyMask) or mask.shape[0] != batch or mask.shape[2] != length:
        return torch.ones(batch, length, dtype=torch.bool, device=q.device)
    visible, offset = tensors_of(mask)
    own_key = torch.arange(length, device=mask.device) + offset[:, None]
    own_key = own_key.clamp(0, mask.shape[3] - 1)
    return visible[:, 0].gather(2, own_key[..., None])[..., 0].to(q.device)


def _numbers_of_cached_keys(of_queries: Tensor, mask: Tensor | None, k: Tensor) -> Tensor:
    """What the cache held belongs to the row's first sequence."""
    query_index = torch.arange(k.shape[2], device=k.device).expand(k.shape[0], -1)
    if isinstance(mask, LazyMask):
        query_index = query_index - tensors_of(mask)[1][:, None].to(k.device)
    return of_queries.gather(1, query_index.clamp(0, of_queries.shape[1] - 1))


def hide_other_sequences(
    options: Options, mask: Tensor | None, sequences: Sequences, q: Tensor, k: Tensor
) -> None:
    """For calls whose other masks and biases span whole rows. The layers share `mask`'s result."""

    def combined() -> Tensor | Cells:
        of_queries, of_keys, _ = sequences
        if isinstance(options.get("mask"), Cells):
            return block_masks.within_sequences(options["mask"], of_queries, of_keys)
        hide(options, of_queries[:, None, :, None] == of_keys[:, None, None, :], q, k)
        return options["mask"]

    options["mask"] = once(mask, "visible", sequences, combined)


def can_pack(q: Tensor, k: Tensor, v: Tensor, options: Options) -> bool:
    """Whether `attend_packed` serves these options. A mask or a bias spans whole rows."""
    return fields_in_use(q, k, v, options) <= _PER_SEQUENCE


def attend_packed(
    module: Any, q: Tensor, k: Tensor, v: Tensor, options: Options, packing: Packing
) -> Tensor:
    """(B,L,H,Dv), with no mask built."""
    batch, _, length, _ = q.shape
    if batch != 1:
        q, k, v = (x.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None] for x in (q, k, v))
    options = options | {"q_offset": None}  # each sequence ends at its own last key
    out = route.attend(module, q, k, v, options, packing).transpose(1, 2)
    return out.reshape(batch, length, *out.shape[2:]).contiguous()


def attend_continuous_batch(
    module: Any, q: Tensor, k: Tensor, v: Tensor, options: Options, kwargs: dict[str, Any]
) -> Tensor:
    """A step of `generate_batch`: one packed row, which may end in filler."""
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
