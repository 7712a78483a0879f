"""What every kernel is given: `Operands` at run time, and a `Config` at compile time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl
from fastattn.core import problem
from fastattn.core.mods import cells

# How a mask or bias is read. ABSENT is falsy.
ABSENT = tl.constexpr(0)
PER_KEY = tl.constexpr(1)  # one row serves all queries
PER_QUERY = tl.constexpr(2)  # one column serves all keys
ALIGNED = tl.constexpr(3)  # rows of whole 16-byte vectors
STRIDED = tl.constexpr(4)  # element by element, for the few rows of a decode step

# The scan of a mask and bias sums up each cell, a square of this side, in one float: its level.
CELL = tl.constexpr(cells.SIDE)
FULL = tl.constexpr(1.0)  # every score is visible and has no bias
PARTIAL = tl.constexpr(0.0)
# A cell with no bias above this is suppressed. Its level is its largest bias, so a hidden cell has
# -inf. Only speed depends on the value.
MASKING_BIAS = tl.constexpr(problem.MASKING_BIAS)
# A block mask has cells of the same side, but they hold integers: this, or a place in its bits.
VISIBLE_CELL = tl.constexpr(cells.FULL)


class View(NamedTuple):
    """A tensor of rank 4 and its strides, which are 64-bit in the kernels."""

    data: Any
    batch: Any
    head: Any
    row: Any
    column: Any


class Bits(NamedTuple):
    """A mask with one bit a score, 32 to a word from the lowest bit up."""

    data: Any
    batch: Any
    head: Any
    row: Any
    words: Any  # in a row


class BlockBits(NamedTuple):
    """A block mask, in the place of `Bits`: only its partial cells have any. See `Problem`."""

    cells: View
    across: Any  # cells in a row
    data: Any
    count: Any  # of the cells that have bits


class ScoreTable(NamedTuple):
    """Captured tensors of a score function, end to end. The size is 64-bit in the kernels."""

    data: Any
    size: Any


class TableSums(NamedTuple):
    """Where a table's gradient is added up. The dtype says how: see `table_gradients`."""

    data: Any
    copies: Any
    factors: Any  # read only where the sums are int64


class TileLists(NamedTuple):
    """For each held tile, the streamed tiles that it visits. `schedule` gives the layout."""

    data: Any
    batch: Any
    head: Any
    row: Any
    middle: Any  # the entry where the partial and the suppressed tiles start


class Operands(NamedTuple):
    """A `Problem` as kernel arguments. Tensors that are None select code, and no number does."""

    q: View
    k: View
    v: View
    mask: Any
    bias: Any
    relative_bias: Any
    sinks: Any
    alibi_slopes: Any
    seed: Any
    q_lengths: Any
    kv_lengths: Any
    q_offsets: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    page_table: Any
    k_scales: Any
    v_scales: Any
    mask_cells: Any
    score_constants: Any
    score_floats: Any
    score_integers: Any
    batch: Any
    heads: Any
    group: Any  # query heads a key head
    max_q: Any
    max_k: Any
    q_rows: Any  # of the tensor q: a packed batch has more than max_q
    k_rows: Any  # of the tensor k, or of a page
    pages: Any
    page_shift: Any
    q_offset: Any
    align_ends: Any
    left: Any
    right: Any
    radius: Any
    slopes_stride: Any
    scale: Any
    softcap: Any
    keep_scale: Any
    dropout_threshold: Any
    dropout_q_origin: Any
    dropout_k_origin: Any


class Tiles(NamedTuple):
    """A program holds `held` rows of one side, and streams the other past them in tiles."""

    held: int
    streamed: int
    warps: int
    stages: int


@dataclass(frozen=True, eq=False)
class ScoreHook:
    """Device functions of the scaled products, `score`, and their indices, `at`."""

    forward: Any  # (p, score, at, c) gives the changed scores
    backward: Any  # (p, score, d_result, at, c) gives the gradient of `score`
    # (p, score, d_result, at, corner, sums, c) adds to the tables' gradient, or is None. It takes a
    # tile of keys by queries, whose first score has the distance `corner`.
    add_gradients: Any

    def __repr__(self) -> str:
        """A text that changes with the source, since Triton's cache knows a constant by it."""
        functions = self.forward, self.backward, self.add_gradients
        return "hook_" + "_".join(getattr(f, "cache_key", "")[:16] for f in functions)


@dataclass(frozen=True, eq=False)
class Config:
    """What is fixed at compile time. Each is made once, so a launch hashes only its identity."""

    held: int
    streamed: int
    warps: int
    stages: int
    dtypes: str  # of q, the bias and a score function's integers
    tensors: str  # which of the `Operands` are not None
    head_dim: int
    value_dim: int
    few_queries: bool
    mask: int
    bias: int
    mask_is_scanned: bool  # then it is read as `Bits`
    bias_is_scanned: bool  # then it is zero on full tiles
    block_mask: bool  # which is read as `BlockBits`
    key_mask: bool  # whether the keys that the mask hides may hold NaN
    padded_queries: bool  # whether q has rows past a sequence's end, which may hold NaN
    padded_keys: bool
    relative_bias: bool
    hook: ScoreHook | None
    only_scaled: bool  # whether `softmax` may fold the scale into its exponent
    precision: str
    ptx: bool
    wgmma: bool
    vector_atomics: bool
