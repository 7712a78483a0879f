"""The validated description of one attention call, and the table of its fields."""

import math
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Annotated, Any, Literal, NamedTuple, get_type_hints

import torch
from torch import Tensor

MAX_HEAD_DIM = 1024
MAX_GPU_HEAD_DIM = 512  # of the fused kernels
# These two keep every sum of a position, an offset and a window within 32 bits.
MAX_LENGTH = 2**28
UNBOUNDED = 2**30
LARGEST_FLOAT = torch.finfo(torch.float32).max
# A bias at or below this is taken for an additive mask. csrc/common/problem.h has the same value.
MASKING_BIAS = -5000.0
BACKENDS = ("cpu", "triton", "cuda", "reference")
PRECISIONS = ("exact", "high", "int8")


class Field(NamedTuple):
    """One row of the field table: all that the layers must know of a field, beside its type."""

    # A tensor's axes, among batch, heads, rows and columns, with a dot for one that it lacks:
    # B sequences, H heads, L queries, S keys, and N any other size.
    axes: str = ""
    # "operand": q, k and v. "addend": a 16- or 32-bit float, or q's dtype. "table": contiguous, in
    # the dtype of scores. "mask": bool. "indices": contiguous int64, whose values need checking.
    # "scales": fp32, one for each row of k or v. "words": contiguous integers, from `core.mods`.
    kind: Literal[
        "", "operand", "addend", "table", "mask", "indices", "seed", "scales", "words"
    ] = ""
    broadcasts: str = ""  # the axes that may have size 1
    gradient: bool = False
    limits: tuple[float, float] = (0, math.inf)  # of a number
    choices: tuple[str, ...] = ()  # of a string

    def axis(self, letter: str) -> int | None:
        """The index of this axis in the tensor, or None if it lacks one."""
        own = self.axes.replace(".", "")
        return own.index(letter) if letter in own else None


_QUERIES = Field("BHLN", "operand", gradient=True)
_KEYS = Field("BHSN", "operand", gradient=True)
_SCALES = Field("BHSN", "scales")
_PER_SEQUENCE = Field("B...", "indices")
_EDGES = Field("...N", "indices")
_COUNT = Field(limits=(0, MAX_LENGTH))
_REACH = Field(limits=(0, UNBOUNDED))


class Problem(NamedTuple):
    """One call. `fastattn.core.arguments` builds it, and nothing below checks it again.

    There are three layouts:

    - dense: q (B,H,L,D), k (B,Hk,S,D), v (B,Hk,S,Dv);
    - packed (`cu_seqlens_*`): the same with a batch axis of 1 and the sequences end to end;
    - paged (`page_table`): k and v are (pages,Hk,page size,D). It has no backward.

    In each, the indices i and j of masks, biases, positions and dropout count from the start of
    their own sequence. A field's default is the value at which it does nothing. Stored programs
    call our operator with these fields in this order, so a new one goes last.
    """

    q: Annotated[Tensor, _QUERIES]
    k: Annotated[Tensor, _KEYS]
    v: Annotated[Tensor, _KEYS]
    bias: Annotated[Tensor | None, Field("BHLS", "addend", "BHLS", gradient=True)] = None
    # Its N is 2R+1, for the distances from -R to R.
    relative_bias: Annotated[Tensor | None, Field(".H.N", "table", gradient=True)] = None
    sinks: Annotated[Tensor | None, Field(".H..", "table", gradient=True)] = None
    alibi_slopes: Annotated[Tensor | None, Field("BH..", "table", "B")] = None
    mask: Annotated[Tensor | None, Field("BHLS", "mask", "BHLS")] = None
    # One int64, present exactly when dropout_p > 0.
    seed: Annotated[Tensor | None, Field("...N", "seed")] = None
    q_lengths: Annotated[Tensor | None, _PER_SEQUENCE] = None
    kv_lengths: Annotated[Tensor | None, _PER_SEQUENCE] = None
    q_offsets: Annotated[Tensor | None, _PER_SEQUENCE] = None  # takes the place of q_offset
    cu_seqlens_q: Annotated[Tensor | None, _EDGES] = None  # B+1 offsets
    cu_seqlens_k: Annotated[Tensor | None, _EDGES] = None
    # Only the pages in use are read.
    page_table: Annotated[Tensor | None, Field("B..N", "indices")] = None
    batch: Annotated[int, _COUNT] = 0  # B
    max_q: Annotated[int, _COUNT] = 0  # L: no sequence has more queries
    max_k: Annotated[int, _COUNT] = 0  # S: no sequence has more keys
    # Query i stands at p = i + q_offset. None stands for valid keys - valid queries.
    q_offset: Annotated[int | None, Field(limits=(-MAX_LENGTH, MAX_LENGTH))] = None
    left: Annotated[int, _REACH] = UNBOUNDED  # key j is visible when p - left <= j <= p + right
    right: Annotated[int, _REACH] = UNBOUNDED  # causal is right = 0
    scale: Annotated[float, Field(limits=(-LARGEST_FLOAT, LARGEST_FLOAT))] = 1.0
    softcap: Annotated[float, Field(limits=(0, LARGEST_FLOAT))] = 0.0
    dropout_p: Annotated[float, Field(limits=(0, 1))] = 0.0
    # Added to i and j in the dropout counter, for a block of a longer call.
    dropout_q_origin: Annotated[int, _COUNT] = 0
    dropout_k_origin: Annotated[int, _COUNT] = 0
    backend: Annotated[str | None, Field(choices=BACKENDS)] = None  # None chooses
    deterministic: Annotated[bool, Field()] = False  # whether gradients must repeat bit for bit
    # The lowest arithmetic that the products may use. None leaves it to each back end's default.
    precision: Annotated[str | None, Field(choices=PRECISIONS)] = None
    # With these two, k and v are int8, and each of their rows stands for itself times its scale.
    k_scales: Annotated[Tensor | None, _SCALES] = None
    v_scales: Annotated[Tensor | None, _SCALES] = None
    # A block mask, in the place of `mask`. Each int32 cell covers 64x64 scores, and is -1 (hidden),
    # -2 (visible) or a place in the (N,64,2) int32 bits. There, key j of query i is bit j % 32 of
    # word (i % 64, j // 32 % 2). The bits past the last query or key mean nothing.
    mask_cells: Annotated[Tensor | None, Field("BHNN", "words", "BH")] = None
    mask_bits: Annotated[Tensor | None, Field(".NNN", "words")] = None
    # A score function, in the place of `softcap`: the text of a `mods.program`, and its `Tables`.
    # It takes the scaled products. For a function that has no program, this is the text of its
    # `mods.recipes`, which only the reference back end runs.
    score_program: Annotated[str | None, Field()] = None
    score_constants: Annotated[Tensor | None, Field("...N", "indices")] = None
    score_floats: Annotated[Tensor | None, Field("...N", "table", gradient=True)] = None
    score_integers: Annotated[Tensor | None, Field("...N", "words")] = None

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
    def is_quantized(self) -> bool:
        return self.k_scales is not None

    @property
    def has_key_mask(self) -> bool:
        """Whether the mask is (B,1,1,S). The keys it hides have no effect, even when NaN."""
        return self.mask is not None and self.mask.shape[1] == self.mask.shape[2] == 1

    @property
    def is_empty(self) -> bool:
        """Whether there is no score at all. Back ends never see such a problem."""
        return not (self.batch and self.max_q and self.max_k and self.q.numel() and self.k.numel())

    def options(self) -> set[str]:
        """The fields in use. A path that serves only some lists those, and so refuses a new one."""
        return {
            name
            for name, position, default in _DEFAULTS
            if self[position] is not default and (default is None or self[position] != default)
        }


_HINTS = get_type_hints(Problem, include_extras=True)
FIELDS: dict[str, Field] = {name: hint.__metadata__[0] for name, hint in _HINTS.items()}
TYPES: dict[str, Any] = get_type_hints(Problem)
TENSORS = tuple(name for name, field in FIELDS.items() if field.axes)
SCALARS = tuple(name for name, field in FIELDS.items() if not field.axes)
DIFFERENTIABLE = tuple(name for name, field in FIELDS.items() if field.gradient)
INDICES = tuple(name for name, field in FIELDS.items() if field.kind == "indices")
_POSITIONS = {name: position for position, name in enumerate(FIELDS)}
SIZES = ("batch", "max_q", "max_k")
_DEFAULTS = [
    (name, _POSITIONS[name], value)
    for name, value in Problem._field_defaults.items()
    if name not in SIZES
]


def _getter(names: Iterable[str], among: tuple[str, ...]) -> Callable[[Any], tuple[Any, ...]]:
    return itemgetter(*map(among.index, names))


tensors_of = _getter(TENSORS, Problem._fields)
scalars_of = _getter(SCALARS, Problem._fields)
differentiable_of = _getter(DIFFERENTIABLE, Problem._fields)
_in_order = _getter(Problem._fields, SCALARS + TENSORS)


def joined(scalars: tuple[Any, ...], tensors: tuple[Any, ...]) -> Problem:
    """The inverse of `scalars_of` and `tensors_of`. Further tensors are ignored."""
    return tuple.__new__(Problem, _in_order(scalars + tensors))


def replaced(problem: Problem, **fields: Any) -> Problem:
    """`problem._replace`, in a third of the time."""
    values: list[Any] = list(problem)
    for name, value in fields.items():
        values[_POSITIONS[name]] = value
    return Problem._make(values)


def first_positions(p: Problem) -> Tensor | int:
    """The position of the first query: one int for all sequences, or a (B,) tensor."""
    if p.q_offsets is not None:
        return p.q_offsets
    if p.q_offset is not None:
        return p.q_offset
    sides = ((p.q_lengths, p.cu_seqlens_q, p.max_q), (p.kv_lengths, p.cu_seqlens_k, p.max_k))
    queries, keys = [
        most if lengths is None and edges is None
        else (edges.diff() if lengths is None else lengths).to(p.q.device)  # type: ignore[union-attr]
        for lengths, edges, most in sides
    ]  # fmt: skip
    return keys - queries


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
    score_floats: bool = False


class Gradients(NamedTuple):
    """The gradients, each with its input's shape and dtype. An unwanted one may be None."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    bias: Tensor | None
    relative_bias: Tensor | None
    sinks: Tensor | None
    score_floats: Tensor | None = None


class KernelDescription(NamedTuple):
    """How a back end runs a problem's forward pass."""

    kernel: str  # as "avx2"
    skipped: float  # the share of tiles that are never computed
    detail: str  # a short phrase on the path taken, as "64x96 tiles"
    precision: str = "exact"  # the one that runs


def is_recipe(text: str) -> bool:
    """Whether a function's text is that of `mods.recipes`, and not of a program."""
    return text.startswith("[")


def score_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of scores and sums for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
