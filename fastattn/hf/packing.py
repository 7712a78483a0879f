"""Keeps the sequences of a packed batch apart.

transformers puts their boundaries into the mask only when the model has no cache and was given no
padding mask. Otherwise they show only in `cu_seq_lens_q` or in `position_ids`.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from fastattn.core.arguments import Packing
from fastattn.functional import varlen_attention
from fastattn.hf.lazy_mask import LazyMask, once
from fastattn.hf.masks import Options, hide


def given_packing(kwargs: dict[str, Any]) -> Packing | None:
    """Its offsets count over the whole batch, row after row."""
    cu_q, cu_k = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")
    if cu_q is None:
        return None
    longest = [kwargs.get("max_length_q"), kwargs.get("max_length_k")]
    longest = [n if isinstance(n, int) else None for n in longest]
    return Packing(cu_q, cu_q if cu_k is None else cu_k, *longest)


def find_packing(
    module: torch.nn.Module, mask: Tensor | None, positions: Any, options: Options, q: Tensor
) -> Packing | Tensor | None:
    """The packing that `positions` show. While tracing, each token's (B,L) sequence number."""
    batch, _, length, _ = q.shape
    if not isinstance(positions, Tensor) or positions.shape not in ((1, length), (batch, length)):
        return None
    if length == 1 or not (_is_causal(options) or _has_only_self_attention(module)):
        return None
    if mask is not None and not isinstance(mask, LazyMask):
        return None  # the user's own 4D mask says who sees whom
    if is_tracing(positions):
        return _starts(positions.expand(batch, -1), mask).cumsum(1)
    return once(
        mask, "packing", positions, lambda: _from(_starts(positions.expand(batch, -1), mask))
    )


def _from(starts: Tensor) -> Packing | None:
    if not starts.any():
        return None
    starts[:, 0] = True
    offsets = torch.nn.functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0]
    longest = int(offsets.diff().max())
    return Packing(offsets, offsets, longest, longest)


def _starts(positions: Tensor, mask: LazyMask | None) -> Tensor:
    """Where a real token, other than its row's first, falls back to that one's position."""
    real = torch.ones_like(positions, dtype=torch.bool)
    if mask is not None and mask.shape[2] == mask.shape[3] == positions.shape[1]:
        real = real & mask.visible[:, 0].diagonal(0, 1, 2).to(positions.device)
    first = positions.gather(1, real.int().argmax(1, keepdim=True))
    return real & (real.cumsum(1) > 1) & (positions <= first)


def _is_causal(options: Options) -> bool:
    return "window" in options and options["window"][1] == 0


def _has_only_self_attention(module: torch.nn.Module) -> bool:
    """Cross-attention is handed the decoder's positions too, which say nothing of its keys."""
    config = getattr(module, "config", None)
    roles = ("is_encoder_decoder", "add_cross_attention", "is_decoder")
    return config is not None and not any(getattr(config, role, False) for role in roles)


def hide_other_sequences(
    options: Options, mask: Tensor | None, packing: Packing | Tensor, q: Tensor, k: Tensor
) -> None:
    """For calls whose other masks and biases span whole rows."""

    def combined() -> Tensor:
        hide(options, _same_sequence(packing, q, k))
        return options["mask"]

    source = packing.cu_seqlens_q if isinstance(packing, Packing) else packing
    options["mask"] = once(mask, "visible", source, combined)


def _same_sequence(packing: Packing | Tensor, q: Tensor, k: Tensor) -> Tensor:
    def numbers(offsets: Any, tensor: Tensor) -> Tensor:
        batch, _, length, _ = tensor.shape
        tokens = torch.arange(batch * length, device=tensor.device).view(batch, length)
        return torch.bucketize(tokens, torch.as_tensor(offsets).to(tokens), right=True)

    if isinstance(packing, Tensor):
        of_queries = of_keys = packing.to(q.device)
    else:
        of_queries, of_keys = numbers(packing.cu_seqlens_q, q), numbers(packing.cu_seqlens_k, k)
    return of_queries[:, None, :, None] == of_keys[:, None, None, :]


def attend_packed(q: Tensor, k: Tensor, v: Tensor, packing: Packing, options: Options) -> Tensor:
    """(B,L,H,Dv), with no mask built."""
    tokens = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (q, k, v)]
    options = options | {"q_offset": None}  # each sequence ends at its own last key
    out = varlen_attention(
        tokens[0],
        tokens[1],
        tokens[2],
        packing.cu_seqlens_q,
        packing.cu_seqlens_k,
        max_seqlen_q=packing.max_seqlen_q,
        max_seqlen_k=packing.max_seqlen_k,
        **options,
    )
    assert isinstance(out, Tensor)
    return out.unflatten(0, (q.shape[0], q.shape[2]))
