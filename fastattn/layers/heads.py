"""The steps between a fused layer's projections and its attention."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fastattn.backends import cpu
from fastattn.layers.description import Norm


class Rotary(NamedTuple):
    """Rotary positions. The tables are (B or 1, L, features), or have one entry for each pair."""

    cos: Tensor
    sin: Tensor
    features: int  # only the first so many of a head are rotated
    is_interleaved: bool = False  # feature 2i pairs with 2i + 1, and not i with i + features / 2


class Destination(NamedTuple):
    """Where new keys and values go, in buffers of (blocks, Hk, capacity, D)."""

    keys: Tensor
    values: Tensor
    rows: int | Tensor  # that of a sequence's first new token, or with `blocks`, that of each token
    blocks: Tensor | None = None  # that of each token, if sequence b does not own block b
    # With these (blocks, Hk, capacity, 1) buffers of fp32, `keys` and `values` take int8 codes.
    scales: tuple[Tensor, Tensor] | None = None
    key_offsets: Tensor | None = None  # (B, Hk, 1, D) in fp32, taken out of keys before that


def split_heads(stacked: Tensor, heads: Sequence[int], head_dim: int) -> list[Tensor]:
    """Splits a projection's (B,L,features) result into (B,H,L,D) views of so many heads each."""
    batch, length, width = stacked.shape
    strides, views, first = (length * width, head_dim, width, 1), [], 0
    for count in heads:
        views.append(stacked.as_strided((batch, count, length, head_dim), strides, first))
        first += count * head_dim
    return views


def prepare_heads(
    qkv: Sequence[Tensor],
    rotary: Rotary | None = None,
    norms: tuple[Norm, Norm] | None = None,
    destination: Destination | None = None,
) -> None:
    """Normalises and rotates q and k in one pass, which also appends k and v to `destination`.

    q changes in place, and so does k if it has no destination. A norm is over each head, or over
    all of a token's heads if its weight is that wide. The tensors must be ordinary.
    """
    cpu.move_heads(tuple(qkv), rotary, norms, destination)
