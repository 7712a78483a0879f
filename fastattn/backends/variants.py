"""The traits of a call that can select other GPU code, and a small call with the same traits."""

import math
import operator
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn.backends import score_samples
from fastattn.core.arguments import build_problem
from fastattn.core.mods import cells
from fastattn.core.problem import UNBOUNDED, Problem, Wanted, ceil_div, score_dtype

FEW_QUERIES = 16  # up to this many, both GPU back ends run their decode kernels

# The optional tensors that count only by being there.
_TENSORS = (
    *("relative_bias", "sinks", "alibi_slopes", "seed", "q_lengths", "kv_lengths", "q_offsets"),
    *("cu_seqlens_q", "cu_seqlens_k", "page_table", "k_scales", "v_scales"),
    *("mask_cells", "score_constants", "score_floats"),
)
_OPTIONS = (
    *(*_TENSORS, "grouped", "left", "right", "softcap", "nonpositive_scale", "large_scale"),
    "cells_by_head",
)
_READ_BY_NAME = (
    *("q", "k", "v", "mask", "bias", *_TENSORS, "batch", "max_q", "max_k", "q_offset", "left"),
    *("right", "scale", "softcap", "dropout_p", "dropout_q_origin", "dropout_k_origin", "backend"),
    *("mask_bits", "score_program", "score_integers"),
)
# Every other field is part of the variant as it stands, so a new setting cannot be overlooked.
SETTINGS = tuple(name for name in Problem._fields if name not in _READ_BY_NAME)
_SETTING_INDICES = [Problem._fields.index(name) for name in SETTINGS]
_DEFAULTS = tuple(Problem._field_defaults[name] for name in SETTINGS)
_read_tensors = operator.attrgetter(*_TENSORS)

_LARGE_SCALE = math.log(2)  # above it, Triton does not fold the scale into the exponent
_BATCH, _HEADS, _PAGE = 2, 2, 64

Axes = tuple[bool, bool, bool]  # whether a mask or bias varies over heads, queries and keys


class Variant(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    few_queries: bool = False
    mask: Axes | None = None
    bias: Axes | None = None
    bias_dtype: torch.dtype | None = None
    options: tuple[str, ...] = ()  # of _OPTIONS
    settings: tuple[Any, ...] = _DEFAULTS  # the values of SETTINGS
    with_stats: bool = False
    wanted: Wanted | None = None  # None for a forward pass
    tf32: bool = False  # whether torch's setting allows it, which the kernels read themselves
    score_program: str | None = None  # each text is compiled into kernels of its own
    score_integers: torch.dtype | None = None

    def __str__(self) -> str:
        kind = "backward" if self.wanted else "decode" if self.few_queries else "forward"
        given = self.mask, self.bias, self.score_program
        options = [*compress(("mask", "bias", "score function"), given), *self.options]
        dtype = str(self.dtype).removeprefix("torch.")
        return ", ".join([kind, dtype, f"head dims {self.head_dim} and {self.value_dim}", *options])


def variant_of(p: Problem, with_stats: bool, wanted: Wanted | None = None) -> Variant:
    q, mask, bias = p.q, p.mask, p.bias
    _, heads, _, head_dim = q.shape
    _, kv_heads, _, value_dim = p.v.shape
    present = [tensor is not None for tensor in _read_tensors(p)]
    present += heads != kv_heads, p.left < UNBOUNDED, p.right < UNBOUNDED, p.softcap > 0
    present += p.scale <= 0, p.scale > _LARGE_SCALE
    present.append(p.mask_cells is not None and p.mask_cells.shape[1] > 1)
    return Variant(
        q.device,
        q.dtype,
        head_dim,
        value_dim,
        p.max_q <= FEW_QUERIES,
        None if mask is None else _axes(mask),
        None if bias is None else _axes(bias),
        None if bias is None else bias.dtype,
        tuple(compress(_OPTIONS, present)),
        tuple([p[index] for index in _SETTING_INDICES]),
        with_stats,
        wanted,
        q.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
        p.score_program,
        None if p.score_integers is None else p.score_integers.dtype,
    )


def _axes(table: Tensor) -> Axes:
    _, heads, queries, keys = table.shape
    return heads > 1, queries > 1, keys > 1


def small_problem(variant: Variant) -> Problem:
    """On the CPU, from a generator of its own. Its odd sizes fill a pipeline of 128-key tiles."""
    generator, options = torch.Generator("cpu").manual_seed(0), variant.options
    queries, keys = (3, 1100) if variant.few_queries else (200, 450)
    kv_heads = 1 if "grouped" in options else _HEADS
    q_rows, k_rows = (_BATCH, queries), (_BATCH, keys)
    if "cu_seqlens_q" in options:
        q_rows, k_rows = (1, 2 * queries - 1), (1, 2 * keys - 70)
    pages = math.ceil(keys / _PAGE)
    if "page_table" in options:
        keys, k_rows = pages * _PAGE, (_BATCH * pages, _PAGE)

    def normal(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or score_dtype(variant.dtype)
        return torch.randn(shape, generator=generator, dtype=dtype, device="cpu")

    def integers(*values: int) -> Tensor:
        return torch.tensor(values, device="cpu")

    def per_score(axes: Axes) -> Tensor:
        """An additive mask with full, empty and partial tiles."""
        sizes = zip((_HEADS, queries, keys), axes, strict=True)
        values = normal(_BATCH, *(size if varies else 1 for size, varies in sizes))
        if axes[2]:
            values[..., :128], values[..., 128:256] = 0, -math.inf
        return values

    makers: dict[str, Callable[[], Any]] = {
        "relative_bias": lambda: normal(_HEADS, 41),
        "sinks": lambda: 4 + normal(_HEADS),
        "alibi_slopes": lambda: normal(1, _HEADS).abs() / 100,
        "seed": lambda: integers(2**40 + 1),
        "q_lengths": lambda: integers(queries, queries // 2),
        "kv_lengths": lambda: integers(keys, keys - 130),
        "q_offsets": lambda: integers(keys - queries, keys // 3),
        "cu_seqlens_q": lambda: integers(0, queries, q_rows[1]),
        "cu_seqlens_k": lambda: integers(0, keys, k_rows[1]),
        "page_table": lambda: integers(*reversed(range(_BATCH * pages))).view(_BATCH, pages),
        "left": lambda: keys - 100,
        "right": lambda: 0,
        "softcap": lambda: 2.0,
    }
    fields = {name: makers[name]() for name in options if name in makers}
    if variant.mask:
        fields["mask"] = per_score(variant.mask) > -0.5
    if "mask_cells" in options:
        shape = _BATCH, _HEADS if "cells_by_head" in options else 1, queries, keys
        fields["mask_cells"], fields["mask_bits"] = _block_mask(shape, generator)
    if variant.score_program:
        fields |= _score_fields(variant, variant.score_program, (_BATCH, _HEADS, queries, keys))
    if variant.bias:
        fields["bias"] = per_score(variant.bias).to(variant.bias_dtype)
    q = normal(q_rows[0], _HEADS, q_rows[1], variant.head_dim, dtype=variant.dtype)
    k = normal(k_rows[0], kv_heads, k_rows[1], variant.head_dim, dtype=variant.dtype)
    v = normal(*k.shape[:3], variant.value_dim, dtype=variant.dtype)
    if "k_scales" in options:
        k, v = ((x.float() * 30).clamp(-127, 127).to(torch.int8) for x in (k, v))
        for name in ("k_scales", "v_scales"):
            fields[name] = (2 + normal(*k.shape[:3], 1, dtype=torch.float32).tanh()) / 60
    fields |= {"k": k, "v": v, "batch": _BATCH, "max_q": queries, "max_k": keys, "q_offset": None}
    fields["dropout_p"] = 0.25 if "seed" in options else 0.0
    fields["scale"] = (-1 if "nonpositive_scale" in options else 1) / math.sqrt(variant.head_dim)
    if "large_scale" in options:
        q, fields["scale"] = q * fields["scale"], 1.0
    else:
        fields["scale"] = min(fields["scale"], _LARGE_SCALE)
    fields.update(zip(SETTINGS, variant.settings, strict=True))
    return build_problem(q, q, q)._replace(**fields)


def _block_mask(shape: tuple[int, int, int, int], generator: torch.Generator) -> cells.Cells:
    """Its first 128 keys are full and the next 128 empty. Any kind of cell follows them."""

    def integers(low: int, high: int, *sizes: int) -> Tensor:
        return torch.randint(low, high, sizes, generator=generator, device="cpu").int()

    bits = integers(-(2**31), 2**31, 5, cells.SIDE, 2)
    sides = (ceil_div(length, cells.SIDE) for length in shape[2:])
    states = integers(min(cells.FULL, cells.EMPTY), len(bits), *shape[:2], *sides)
    states[..., :2], states[..., 2:4] = cells.FULL, cells.EMPTY
    return cells.Cells(states, bits)


def _score_fields(variant: Variant, text: str, shape: tuple[int, int, int, int]) -> dict[str, Any]:
    dtypes = score_dtype(variant.dtype), variant.score_integers or torch.int64
    tables = score_samples.tables_for(text, shape, *dtypes)
    return {
        "score_program": text,
        "score_constants": tables.constants if "score_constants" in variant.options else None,
        "score_floats": tables.floats if "score_floats" in variant.options else None,
        "score_integers": tables.integers if variant.score_integers else None,
    }
