"""Turns a caller's arguments into a `Problem`. This is the one place where they are checked."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastattn import _torch
from fastattn.core import checks, dropout, eager, indices
from fastattn.core.buffers import unexpanded
from fastattn.core.errors import ArgumentTypeError, ArgumentValueError
from fastattn.core.mods import block_masks, score_functions, validation
from fastattn.core.mods.cells import Cells
from fastattn.core.mods.score_functions import ScoreMod
from fastattn.core.problem import (
    FIELDS,
    MAX_LENGTH,
    SIZES,
    TYPES,
    UNBOUNDED,
    Field,
    Problem,
    score_dtype,
)

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

Window = tuple[int | None, int | None]
Indices = Tensor | Sequence[int]


class Options(TypedDict, total=False):
    """The options of every attention function. `fastattn.attention` describes them.

    One that has the name of a field of `Problem` is checked by that field's row of the table.
    """

    mask: "Tensor | BlockMask | Cells | None"
    bias: Tensor | None
    causal: bool
    window: Window | None
    q_offset: int | Indices | None
    q_lengths: Indices | None
    kv_lengths: Indices | None
    scale: float | None
    softcap: float | None
    alibi_slopes: Tensor | None
    relative_bias: Tensor | None
    sinks: Tensor | None
    dropout_p: float
    backend: str | None
    deterministic: bool
    k_scales: Tensor | None
    v_scales: Tensor | None
    precision: str | None
    score_mod: ScoreMod | None


OPTIONS = tuple(Options.__annotations__)
# The field that an option fills when it is a tensor or a list.
OPTION_FIELDS = {"q_offset": ("q_offsets",)}


class Packing(NamedTuple):
    """Where the sequences of a packed batch start and end."""

    cu_seqlens_q: Indices
    cu_seqlens_k: Indices
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None


def build_problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing | None = None,
    page_table: Tensor | None = None,
    /,
    **options: Any,
) -> Problem:
    """Validates a call and its index values, and gives a problem that is ready for a back end."""
    return indices.with_checked_values(from_options(q, k, v, options, packing, page_table))


def from_options(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    packing: Packing | None = None,
    page_table: Tensor | None = None,
    cast: bool = True,
    aligns_ends: bool = False,
) -> Problem:
    """Validates a call, except for the values that `indices.with_checked_values` checks.

    q, k and v have rank 4, in one of the layouts that `Problem` describes. Autocast applies to
    them if `cast` says so. With `aligns_ends`, equal lengths do not imply self-attention.
    """
    checks.operands(q, k, v)
    if cast and _torch.is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    fields = _fields_of(options)
    if packing is not None:
        fields["cu_seqlens_q"], fields["cu_seqlens_k"], fields["max_q"], fields["max_k"] = packing
    elif page_table is not None:
        fields["page_table"] = page_table
    elif ("q_lengths" in fields) != ("kv_lengths" in fields) and options.get("q_offset") is None:
        # Self-attention with one side's lengths: the other side is padded alike.
        fields["q_offset"] = 0 if not aligns_ends and q.shape[2] == k.shape[2] else None
    block_mask = fields.pop("mask") if block_masks.is_block_mask(fields.get("mask")) else None
    problem = _validated(q, k, v, fields, with_limits=not is_compiling())
    if "mask_cells" in fields:
        validation.check(problem)
    if block_mask is not None:
        problem = block_masks.added_to(problem, "mask", block_mask)
    if (score_mod := options.get("score_mod")) is not None:
        checks.gradients_exist(problem)  # before "int8" gives way to "high"
        problem = score_functions.added_to(problem, score_mod)
    checks.gradients_exist(problem)
    if problem.dropout_p > 0:
        return problem._replace(seed=dropout.draw_seed(q.device))
    return problem


def fields_in_use(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> set[str]:
    """The `options()` of the problem that these would give, without the cost of validating it."""
    program = None if options.get("score_mod") is None else ""
    return Problem(q, k, v, score_program=program, **_fields_of(options)).options()


def recheck(traced: Problem) -> Problem:
    """Validates a traced problem again, with the sizes and strides that it has at run time."""
    q, k, v = traced[:3]
    checks.operands(q, k, v)
    fields = {name: x for name, x in zip(FIELDS, traced, strict=True) if x is not None}
    for name in ("q", "k", "v"):
        del fields[name]
    problem = _validated(q, k, v, fields, with_limits=True)
    validation.check(problem)
    return problem


def convert(name: str, value: Any, q: Tensor) -> Tensor:
    """Converts a validated argument to the dtype and layout of its field."""
    field = FIELDS[name]
    if field.kind == "operand":
        return autocast(value)
    if field.kind == "indices":
        return indices.as_int64(value)
    if field.kind == "words":
        return value.contiguous()
    if field.kind == "seed":
        return dropout.draw_seed(q.device)
    missing_axes = 4 - field.axes.count(".") - value.dim()
    if missing_axes:
        value = value[(None,) * missing_axes]
    if field.kind == "table":
        return _in_score_dtype(value, q).contiguous()
    if not (value.requires_grad and torch.is_grad_enabled()) and not eager.is_traced():
        value = unexpanded(value)  # so that nothing is converted or scanned twice
    if field.kind == "mask":
        return value.bool()
    is_readable = value.dtype in (q.dtype, torch.float32, torch.float16, torch.bfloat16)
    return value if is_readable else _in_score_dtype(value, q)


def autocast(tensor: Tensor) -> Tensor:
    """Cast as autocast casts the inputs of torch's own attention."""
    dtype = eager.autocast_dtype(tensor.device.type)
    if dtype is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(dtype)


def reach(window: Window | None, causal: bool) -> tuple[int, int]:
    """The window as (left, right): how many keys a query sees on each side of its position."""
    left = right = UNBOUNDED
    if window is not None:
        if not isinstance(window, (tuple, list)) or len(window) != 2:
            raise ArgumentTypeError(f"window must be a pair (left, right), not {window!r}")
        name = "each side of window (None is unbounded)"
        if window[0] is not None:
            left = min(checks.integer(name, window[0], 0), UNBOUNDED)
        if window[1] is not None:
            right = min(checks.integer(name, window[1], 0), UNBOUNDED)
    return left, 0 if checks.flag("causal", causal) else right


def _fields_of(options: dict[str, Any]) -> dict[str, Any]:
    fields = {}
    for name, value in options.items():
        if name not in OPTIONS:
            raise ArgumentTypeError(
                f"there is no option {name!r}: the options are {', '.join(OPTIONS)}"
            )
        if value is not None and name in FIELDS:
            fields[name] = value
    fields["left"], fields["right"] = reach(options.get("window"), options.get("causal", False))
    if isinstance(fields.get("q_offset"), (Tensor, Sequence)):
        fields["q_offsets"] = fields.pop("q_offset")
    if isinstance(fields.get("mask"), Cells):  # a block mask that is already prepared
        fields["mask_cells"], fields["mask_bits"] = fields.pop("mask")
    if "softcap" in fields:
        checks.number("softcap", fields["softcap"], checks.SMALLEST_FLOAT)
    return fields


def _validated(
    q: Tensor, k: Tensor, v: Tensor, fields: dict[str, Any], with_limits: bool
) -> Problem:
    """Checks the fields and builds the problem. Under the compiler, limits on sizes would become
    guards, so they wait for `recheck`."""
    batch, heads, max_q, max_k = checks.sizes(q, k, v, "page_table" in fields, with_limits)
    found: dict[str, Any] = {"scale": 1 / math.sqrt(q.shape[3])}
    if "k_scales" in fields or "v_scales" in fields:
        if "cu_seqlens_q" in fields:
            raise ArgumentValueError("a packed batch takes no k_scales or v_scales")
        for name, values in (("k", k), ("v", v)):
            found[f"{name}_scales"] = fields.pop(f"{name}_scales", None)
            checks.quantized(name, values, found[f"{name}_scales"], q)
    else:
        checks.dtypes(q, k, v)
    if "cu_seqlens_q" in fields:
        q_edges = indices.as_tensor("cu_seqlens_q", fields.pop("cu_seqlens_q"), q, (None,))
        batch = indices.sequence_count(q_edges)
        k_edges = indices.as_tensor("cu_seqlens_k", fields.pop("cu_seqlens_k"), q, (batch + 1,))
        max_q = _bound("q", fields["max_q"], q_edges, q)
        max_k = _bound("k", fields["max_k"], k_edges, k)
        found |= {"cu_seqlens_q": q_edges, "cu_seqlens_k": k_edges}
    elif "page_table" in fields:
        table = indices.as_tensor("page_table", fields.pop("page_table"), q, (batch, None))
        max_k *= table.shape[1]
        found["page_table"] = table
    if with_limits and (max_q > MAX_LENGTH or max_k > MAX_LENGTH):
        raise ArgumentValueError(
            f"q and k hold at most {MAX_LENGTH} tokens, not {max_q} and {max_k}"
        )

    sizes = {"B": batch, "H": heads, "L": max_q, "S": max_k, "N": None}
    for name, value in fields.items():
        if FIELDS[name].axes:
            found[name] = _tensor(name, value, q, sizes)
        elif name not in SIZES and value is not None:
            found[name] = _scalar(name, value)
    return Problem(q, k, v, batch=batch, max_q=max_q, max_k=max_k, **found)


def _bound(side: str, stated: int | None, edges: Tensor, tokens: Tensor) -> int:
    if stated is None:
        return indices.longest(f"cu_seqlens_{side}", edges, tokens)
    return checks.integer(f"max_seqlen_{side}", stated, 0, MAX_LENGTH)


def _tensor(name: str, value: Any, q: Tensor, sizes: dict[str, Any]) -> Tensor:
    field = FIELDS[name]
    shape = tuple([sizes[letter] for letter in field.axes if letter != "."])
    if field.kind in ("indices", "seed"):
        return indices.as_tensor("q_offset" if name == "q_offsets" else name, value, q, shape)
    if field.kind == "words":
        checks.dense_tensor(name, value, q)
        return convert(name, value, q)
    if field.kind == "mask":
        checks.mask(name, value, q)
    else:
        checks.float_tensor(name, value, q)
    if len(shape) == 4:
        checks.broadcasts(name, value, shape)
    else:
        _check_table(name, value, field, shape)
    return convert(name, value, q)


def _check_table(name: str, table: Tensor, field: Field, shape: checks.Shape) -> None:
    # A table that the batch may share can leave that axis out.
    is_shared = "B" in field.broadcasts
    checks.shape(name, table, [shape[1:], shape, (1, *shape[1:])] if is_shared else [shape])
    if name == "relative_bias" and table.shape[1] % 2 == 0:
        raise ArgumentValueError(f"relative_bias must have 2R+1 columns, not {table.shape[1]}")


def _scalar(name: str, value: Any) -> Any:
    field, kind = FIELDS[name], TYPES[name]
    if field.choices:
        return checks.choice(name, value, field.choices)
    if kind == str | None:
        return value
    if kind is bool:
        return checks.flag(name, value)
    return (checks.number if kind is float else checks.integer)(name, value, *field.limits)


def _in_score_dtype(values: Tensor, q: Tensor) -> Tensor:
    dtype = score_dtype(q.dtype)
    if values.dtype == torch.float64 != dtype:
        # A finite value must stay finite, or it would hide its key. The gradient passes unchanged.
        fixed, largest = values.detach(), torch.finfo(dtype).max
        values = torch.where(fixed.isinf(), values, values - fixed + fixed.clamp(-largest, largest))
    return values.to(dtype)
