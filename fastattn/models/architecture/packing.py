"""Batches without padding: the tokens of all sequences lie end to end."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastattn.core import checks
from fastattn.core.arguments import Packing
from fastattn.models.config import TransformerConfig


class Packed(NamedTuple):
    ids: Tensor  # (T,)
    positions: Tensor  # (T,), counted within each sequence
    packing: Packing  # of the sequences attending to themselves


def pack(sequences: Sequence[Sequence[int] | np.ndarray], device: torch.device) -> Packed:
    ids = torch.from_numpy(np.concatenate(sequences, dtype=np.int64)).to(device)
    return _with_lengths(ids, np.array([len(sequence) for sequence in sequences]))


def pack_padded(name: str, ids: Tensor, mask: Tensor | None, config: TransformerConfig) -> Packed:
    """Checks and packs the tokens of a (batch, length) tensor where `mask` is nonzero."""
    checks.dense_tensor(name, ids, ids)
    checks.shape(name, ids, [(None, None)])
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must hold token ids as int32 or int64, not {ids.dtype}")
    if mask is None:
        packed = _with_lengths(ids.flatten(), np.full(ids.shape[0], ids.shape[1]))
    else:
        checks.dense_tensor(f"{name}'s mask", mask, mask)
        checks.shape(f"{name}'s mask", mask, [tuple(ids.shape)])
        if mask.is_floating_point():
            raise TypeError(f"{name}'s mask must be bool or integer (nonzero = token)")
        packed = _with_lengths(ids[mask.bool()], mask.count_nonzero(1).cpu().numpy())
    longest = packed.packing.max_seqlen_q or 0
    check_tokens(
        name, torch.stack(packed.ids.aminmax()).tolist() if longest else [], longest, config
    )
    return packed


def unpack(rows: Tensor, ids: Tensor, mask: Tensor | None) -> Tensor:
    """Lay a result for each token out as `ids` is, with zeros at the padding."""
    if mask is None:
        return rows.unflatten(0, ids.shape)
    return rows.new_zeros(*ids.shape, rows.shape[1]).index_put((mask.bool(),), rows)


def check_tokens(name: str, ids: Sequence[int], length: int, config: TransformerConfig) -> None:
    if length > config.max_length:
        raise ValueError(f"{name} has {length} tokens, but the model takes {config.max_length}")
    for token in (min(ids, default=0), max(ids, default=0)):
        checks.integer(f"each token of {name}", token, 0, config.vocab_size - 1)


def _with_lengths(ids: Tensor, lengths: np.ndarray) -> Packed:
    edges = np.concatenate([[0], lengths.cumsum()], dtype=np.int64)
    positions = np.arange(edges[-1]) - edges[:-1].repeat(lengths)
    places, offsets = (torch.from_numpy(array).to(ids.device) for array in (positions, edges))
    longest = int(lengths.max(initial=0))
    return Packed(ids, places, Packing(offsets, offsets, longest, longest))
