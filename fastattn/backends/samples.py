"""Small calls that have a given variant, for the check at first use."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastattn.backends import score_samples
from fastattn.core.arguments import build_problem
from fastattn.core.mods import cells
from fastattn.core.problem import Problem, ceil_div, score_dtype
from fastattn.core.variants import LARGEST_USUAL_SCALE, SETTINGS, Axes, Variant

_BATCH, _PAGE = 2, 64


def small_problems(variant: Variant) -> Iterator[Problem]:
    """Sample problems on the CPU, which between them take each of a launcher's branches."""
    # These odd sizes fill a pipeline of 128-key tiles, or are split among programs.
    queries, keys = (3, 1100) if variant.few_queries else (200, 450)
    yield _small_problem(variant, queries, keys)
    if variant.few_queries and not variant.wanted:
        yield _small_problem(variant, queries, 180)  # too few keys to split
    if variant.bias and variant.wanted and variant.wanted.bias:
        yield _small_problem(variant, min(queries, 70), 300, bias_batch=1)  # summed in parts


def _small_problem(variant: Variant, queries: int, keys: int, bias_batch: int = _BATCH) -> Problem:
    generator, options = torch.Generator("cpu").manual_seed(0), variant.options
    # Packed keys can repeat only from head to head.
    heads = 4 if variant.grouped and variant.repeated_keys else 2
    kv_heads = heads // 2 if variant.grouped else heads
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

    def per_score(batch: int, axes: Axes) -> Tensor:
        """An additive mask with full, empty and partial tiles."""
        sizes = zip((heads, queries, keys), axes, strict=True)
        values = normal(batch, *(size if varies else 1 for size, varies in sizes))
        if axes[2]:
            values[..., :128], values[..., 128:256] = 0, -math.inf
        return values

    def expanded(table: Tensor, axes: Axes) -> Tensor:
        return table.expand(-1, heads if axes[0] else -1, queries if axes[1] else -1, -1)

    makers: dict[str, Callable[[], Any]] = {
        "relative_bias": lambda: normal(heads, 41),
        "sinks": lambda: 4 + normal(heads),
        "alibi_slopes": lambda: normal(1, heads).abs() / 100,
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
        fields["mask"] = expanded(per_score(_BATCH, variant.mask) > -0.5, variant.mask_repeats)
    if "mask_cells" in options:
        shape = _BATCH, heads if variant.cells_by_head else 1, queries, keys
        fields["mask_cells"], fields["mask_bits"] = _block_mask(shape, generator)
    if variant.score_program:
        fields |= _score_fields(variant, variant.score_program, (_BATCH, heads, queries, keys))
    if variant.bias:
        bias = per_score(bias_batch, variant.bias).to(variant.bias_dtype)
        fields["bias"] = expanded(bias, variant.bias_repeats)
    q = normal(q_rows[0], heads, q_rows[1], variant.head_dim, dtype=variant.dtype)
    k = normal(k_rows[0], kv_heads, k_rows[1], variant.head_dim, dtype=variant.dtype)
    v = normal(*k.shape[:3], variant.value_dim, dtype=variant.dtype)
    if "k_scales" in options:
        k, v = ((x.float() * 30).clamp(-127, 127).to(torch.int8) for x in (k, v))
        for name in ("k_scales", "v_scales"):
            fields[name] = (2 + normal(*k.shape[:3], 1, dtype=torch.float32).tanh()) / 60
    fields["scale"] = min(1 / math.sqrt(variant.head_dim), LARGEST_USUAL_SCALE)
    if variant.unusual_scale:
        q, fields["scale"] = q * fields["scale"], -1.0
    if variant.repeated_queries:
        q = _repeated(q)
    if variant.repeated_keys:
        k, v = _repeated(k), _repeated(v)
    fields |= {"k": k, "v": v, "batch": _BATCH, "max_q": queries, "max_k": keys, "q_offset": None}
    fields["dropout_p"] = 0.25 if "seed" in options else 0.0
    fields.update(zip(SETTINGS, variant.settings, strict=True))
    return build_problem(q, q, q)._replace(**fields)


def _repeated(tensor: Tensor) -> Tensor:
    """The tensor with a stride of 0 on its first axis longer than 1."""
    axis = next(axis for axis, size in enumerate(tensor.shape) if size > 1)
    return tensor.narrow(axis, 0, 1).expand(tensor.shape)


def _block_mask(shape: tuple[int, int, int, int], generator: torch.Generator) -> cells.Cells:
    """A random block mask whose first 128 keys are full, and next 128 empty."""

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
