"""The record of all that selects a call's GPU code.

The Triton launcher compiles from this record alone, and the check at first use runs once for each.
So a trait that selects code cannot escape the check. No length is part of it.
"""

import math
import operator
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn.core.problem import SCALARS, SIZES, Problem, Wanted

FEW_QUERIES = 16  # up to this many, both GPU back ends run their decode kernels
# Between these, scale * log2(e) is not flushed to zero and is at most 1, so that a kernel can fold
# it into the exponent of softmax.
SMALLEST_USUAL_SCALE, LARGEST_USUAL_SCALE = 1e-30, math.log(2)

# Kernels read these as they run, whatever their values.
_NUMBERS = {*SIZES, "q_offset", "scale", "dropout_p", "dropout_q_origin", "dropout_k_origin"}
_NOT_OPTIONS = frozenset({*_NUMBERS, "backend", "mask", "bias"})
# Every other scalar is part of a variant as it stands, so a new one cannot be overlooked.
_NOT_SETTINGS = {*_NOT_OPTIONS, "left", "right", "softcap", "score_program"}
SETTINGS = tuple(name for name in SCALARS if name not in _NOT_SETTINGS)
_DEFAULT_SETTINGS = tuple(Problem._field_defaults[name] for name in SETTINGS)
_read_settings = operator.attrgetter(*SETTINGS)

Axes = tuple[bool, bool, bool]  # the heads, queries and keys of a mask or bias
_NO_AXES = False, False, False


class Variant(NamedTuple):
    """The traits of a call that select its GPU code."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    few_queries: bool = False
    mask: Axes | None = None  # those that it varies along
    mask_repeats: Axes = _NO_AXES  # those that it is expanded along
    bias: Axes | None = None
    bias_repeats: Axes = _NO_AXES
    bias_dtype: torch.dtype | None = None
    options: tuple[str, ...] = ()  # of `Problem.options()`, in order
    settings: tuple[Any, ...] = _DEFAULT_SETTINGS
    score_program: str | None = None  # each text is compiled into kernels of its own
    score_integers: torch.dtype | None = None
    grouped: bool = False  # whether query heads share a key head
    cells_by_head: bool = False  # whether a block mask differs between heads
    unusual_scale: bool = False
    # Whether q, or k or v, has a stride of 0, which no tensor descriptor can take.
    repeated_queries: bool = False
    repeated_keys: bool = False
    tf32: bool = False  # whether fp32 products may use TF32
    with_stats: bool = False
    wanted: Wanted | None = None  # None for a forward pass
    with_d_lse: bool = False  # whether a gradient also arrives through the log-sum-exp

    @property
    def has_key_mask(self) -> bool:
        """As `Problem.has_key_mask`."""
        return self.mask is not None and not any((*self.mask[:2], *self.mask_repeats))

    def __str__(self) -> str:
        kind = "backward" if self.wanted else "decode" if self.few_queries else "forward"
        traits = compress(_TRAITS, _read_traits(self))
        dtype = str(self.dtype).removeprefix("torch.")
        dims = f"head dims {self.head_dim} and {self.value_dim}"
        return ", ".join([kind, dtype, dims, *traits, *self.options])


_TRAITS = (
    *("mask", "bias", "grouped", "unusual_scale", "repeated_queries", "repeated_keys", "tf32"),
    "with_d_lse",
)
_read_traits = operator.attrgetter(*_TRAITS)


def variant_of(
    p: Problem, with_stats: bool = False, wanted: Wanted | None = None, with_d_lse: bool = False
) -> Variant:
    q, k, v, mask, bias = p.q, p.k, p.v, p.mask, p.bias
    _, heads, _, head_dim = q.shape
    _, kv_heads, _, value_dim = v.shape
    mask_varies, mask_repeats = (None, _NO_AXES) if mask is None else _axes(mask)
    bias_varies, bias_repeats = (None, _NO_AXES) if bias is None else _axes(bias)
    # In the order of the fields: by name, this would take each call 2 µs more.
    return Variant(
        q.device,
        q.dtype,
        head_dim,
        value_dim,
        p.max_q <= FEW_QUERIES,
        mask_varies,
        mask_repeats,
        bias_varies,
        bias_repeats,
        None if bias is None else bias.dtype,
        tuple(sorted(p.options() - _NOT_OPTIONS)),
        _read_settings(p),
        p.score_program,
        None if p.score_integers is None else p.score_integers.dtype,
        heads != kv_heads,
        p.mask_cells is not None and p.mask_cells.shape[1] > 1,
        not SMALLEST_USUAL_SCALE < p.scale <= LARGEST_USUAL_SCALE,
        _repeats_rows(q),
        _repeats_rows(k) or _repeats_rows(v),
        q.dtype is torch.float32 and _allows_tf32(p),
        with_stats,
        wanted,
        with_d_lse,
    )


def _axes(table: Tensor) -> tuple[Axes, Axes]:
    """The axes along which a mask or bias varies, and repeats. Repeated keys get copied."""
    (_, heads, queries, keys), (_, head_step, query_step, _) = table.shape, table.stride()
    varies = heads > 1 and head_step != 0, queries > 1 and query_step != 0, keys > 1
    return varies, (heads > 1 and head_step == 0, queries > 1 and query_step == 0, False)


def _repeats_rows(tensor: Tensor) -> bool:
    strides = tensor.stride()
    return 0 in strides and any(strides[axis] == 0 and tensor.shape[axis] > 1 for axis in range(3))


def _allows_tf32(p: Problem) -> bool:
    if p.precision is None:
        return torch.backends.cuda.matmul.fp32_precision == "tf32"
    return p.precision == "high"
