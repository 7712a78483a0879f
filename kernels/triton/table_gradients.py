"""The gradient of the tensors that a score function captured, as the keys kernel adds to it.

Any score may read any address, so no program can own a sum, and all add with atomics, in fp64. A
small table has many copies, so that few programs contend for an address.

Integers give the same sum in any order. So deterministic mode runs the kernel twice: first to find
the largest term of each address, and then to add the terms as integers, scaled by that.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

import triton
import triton.language as tl
from fastattn.core.mods import program
from fastattn.core.problem import Problem
from fastattn.kernels.score_operations import clamped
from fastattn.kernels.structs import Operands, TableSums

_MOST_COPIES = 256
_MOST_COPIED_ELEMENTS = 2**18
_T = TypeVar("_T")


@triton.jit
def add_terms(p: Operands, sums: TableSums, address: tl.tensor, terms: tl.tensor) -> None:
    address = clamped(p.score_floats, address)
    pointers = sums.data + (tl.program_id(0) % sums.copies * p.score_floats.size + address)
    counts = terms != 0  # which no hidden score does
    if sums.data.dtype.element_ty == tl.int32:
        # Sizes are in the order of their bits, with NaN last.
        tl.atomic_max(pointers, terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF, counts, "relaxed")
    elif sums.data.dtype.element_ty == tl.int64:
        factors = tl.load(sums.factors + address, counts, 0.0)
        steps = tl.where(factors > 0, tl.floor(terms.to(tl.float64) * factors + 0.5), 0.0)
        tl.atomic_add(pointers, steps.to(tl.int64), counts, "relaxed")
    else:
        tl.atomic_add(pointers, terms.to(tl.float64), counts, "relaxed")


@triton.jit
def diagonals_of(tile: tl.tensor) -> tl.tensor:
    """A column of row - column for each diagonal, and for some more past the last."""
    count: tl.constexpr = 2 * max(tile.shape[0], tile.shape[1])
    return tl.arange(0, count)[:, None] - (tile.shape[1] - 1)


@triton.jit
def sum_diagonals(tile: tl.tensor) -> tl.tensor:
    """The sum of each diagonal, in the order of `diagonals_of`."""
    rows = diagonals_of(tile) + tl.arange(0, tile.shape[1])[None, :]
    skewed = tl.gather(tile, rows & (tile.shape[0] - 1), 0)
    return tl.sum(tl.where((rows >= 0) & (rows < tile.shape[0]), skewed, 0.0), 1, keep_dims=True)


def with_table_gradient(p: Problem, run: Callable[[TableSums], _T]) -> tuple[_T, Tensor]:
    """Calls `run`, a launch of the keys kernel, and also gives the gradient of `score_floats`."""
    assert p.score_floats is not None
    assert p.score_program is not None
    table = p.score_floats
    copies = max(1, min(_MOST_COPIES, _MOST_COPIED_ELEMENTS // len(table)))

    def add_up(dtype: torch.dtype, factors: Tensor | None = None) -> tuple[_T, Tensor]:
        sums = table.new_zeros((copies, len(table)), dtype=dtype)
        # Triton 3.6 cannot compare a tuple that holds None with None.
        return run(TableSums(sums, copies, sums if factors is None else factors)), sums

    if not p.deterministic:
        result, sums = add_up(torch.float64)
        return result, sums.sum(0).to(table.dtype)
    largest = add_up(torch.int32)[1].amax(0).view(torch.float32)
    made = program.parse(p.score_program)
    lengths = [made[x.operands[4]].number for x in made if x.op == "add_dot_gradient"]
    reads = sum(x.op == "add_gradient" for x in made) + sum(lengths)
    most_terms = max(reads, 1) * p.heads * p.q.shape[0] * p.q.shape[2] * p.max_k
    factors = 2.0**62 / most_terms / largest.double()
    result, sums = add_up(torch.int64, factors)
    # A term that is not finite leaves a factor of 0 or NaN, and so NaN here.
    return result, (sums.sum(0) / factors).to(table.dtype)
