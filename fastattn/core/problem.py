"""The validated description of one attention call, which every back end reads."""

from typing import NamedTuple

import torch
from torch import Tensor

MAX_HEAD_DIM = 512
# These two keep every sum of a position, an offset and a window within 32 bits.
MAX_LENGTH = 2**28
UNBOUNDED = 2**30


class Problem(NamedTuple):
    """One call. `fastattn.core.arguments` builds it, and nothing below checks it again.

    There are three layouts:

    - dense: q (B,H,L,D), k (B,Hk,S,D), v (B,Hk,S,Dv);
    - packed (`cu_seqlens_*`): the same with a batch axis of 1 and the sequences end to end;
    - paged (`page_table`): k and v are (pages,Hk,page size,D). It has no backward.

    In each, the indices i and j of masks, biases, positions and dropout count from the start of
    their own sequence. q, k, v, mask and bias have any strides; the other tensors are contiguous.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None  # fp16, bf16, fp32 or q's dtype; broadcasts to (B,H,L,S)
    relative_bias: Tensor | None  # (H,2R+1), in score_dtype
    sinks: Tensor | None  # (H,), in score_dtype
    alibi_slopes: Tensor | None  # (B,H) or (1,H), in score_dtype
    mask: Tensor | None  # bool; broadcasts to (B,H,L,S)
    seed: Tensor | None  # (1,) int64; present exactly when dropout_p > 0
    q_lengths: Tensor | None  # (B,) int64
    kv_lengths: Tensor | None  # (B,) int64
    q_offsets: Tensor | None  # (B,) int64; takes the place of q_offset
    cu_seqlens_q: Tensor | None  # (B+1,) int64
    cu_seqlens_k: Tensor | None  # (B+1,) int64
    page_table: Tensor | None  # (B,pages a sequence) int64; only the pages in use are read
    batch: int  # B
    max_q: int  # L: no sequence has more queries
    max_k: int  # S: no sequence has more keys
    q_offset: int | None  # query i stands at p = i + q_offset; None: valid keys - valid queries
    left: int  # key j is visible when p - left <= j <= p + right
    right: int  # causal is right = 0
    scale: float
    softcap: float  # 0 for none
    dropout_p: float
    dropout_q_origin: int  # added to i and j in the dropout counter, for a block of a longer call
    dropout_k_origin: int

    @property
    def heads(self) -> int:
        return self.q.shape[1]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[1]

    @property
    def score_dtype(self) -> torch.dtype:
        return score_dtype(self.q.dtype)

    @property
    def is_packed(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def is_paged(self) -> bool:
        return self.page_table is not None

    @property
    def has_key_mask(self) -> bool:
        """Whether the mask is (B,1,1,S). The keys it hides have no effect, even when NaN."""
        return self.mask is not None and self.mask.shape[1] == self.mask.shape[2] == 1

    @property
    def is_empty(self) -> bool:
        """Whether there is no score at all. Back ends never see such a problem."""
        return not (self.batch and self.max_q and self.max_k and self.q.numel() and self.k.numel())


class Result(NamedTuple):
    """What a forward pass gives, and all that its backward needs beside the problem."""

    out: Tensor
    # (2, *q.shape[:3]) in score_dtype: each row's largest score m, then log(sum(exp(s - m))), both
    # natural and with the sink. Their sum is the log-sum-exp; kept apart, they survive a row of
    # huge scores. A row with nothing in it holds -inf and 0. None where it was not asked for.
    stats: Tensor | None
    # The back end's own scan of the mask and bias. Given None, a backward pass scans again.
    tiles: Tensor | None = None


class Wanted(NamedTuple):
    """Which gradients a backward pass must give."""

    q: bool
    k: bool
    v: bool
    bias: bool
    relative_bias: bool
    sinks: bool


class Gradients(NamedTuple):
    """Each has the shape and dtype of its input. One that was not wanted may be None."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    bias: Tensor | None
    relative_bias: Tensor | None
    sinks: Tensor | None


class Description(NamedTuple):
    """How a back end runs a problem's forward pass."""

    kernel: str  # as "avx2"
    skipped: float  # the share of tiles that are never computed
    detail: str  # a short phrase on the path taken, as "64x96 tiles"


def score_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of scores and sums for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
