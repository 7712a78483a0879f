"""dQ in fp32, as the programs that hold keys add to it with atomics.

The buffer starts as zeros. Its rows are padded as in `softmax_gradient`, so adding needs no bounds.
Within a tile of queries, each piece lies in the order of `fragments`.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from fastattn.core.problem import Problem
from fastattn.kernels.fragments import divides_by_rows, from_fragments, is_transposed, to_fragments
from fastattn.kernels.primitives import dot, narrow
from fastattn.kernels.rows import padded, piece_count, piece_width, pieces_of
from fastattn.kernels.sequence import Sequence, read_sequence
from fastattn.kernels.softmax_gradient import first_padded_row, padded_queries, store_query_gradient
from fastattn.kernels.structs import Operands, View


def new_query_sums(problem: Problem) -> Tensor:
    shape = *padded_queries(problem), sum(pieces_of(problem.q.shape[3]))
    return problem.q.new_zeros(shape, dtype=torch.float32)


@triton.jit
def add_to_query_sums(
    sums: View,
    seq: Sequence,
    h: tl.tensor,
    first: tl.tensor,
    d_products: tl.tensor,
    k: tl.tuple,
    c: tl.constexpr,
) -> None:
    """Adds a tile's term to dQ with atomics. `d_products` is keys by the queries from `first`."""
    rounded = narrow(d_products, k[0].dtype)
    # Triton divides all the products of a basic block alike, and warps left without rows repeat
    # the work of others. A branch that is always taken lets these be divided in their own way.
    if divides_by_rows(c) or first >= 0:
        for n in tl.static_range(len(k)):
            if is_transposed(piece_width(c.head_dim, n), c.streamed):
                part = dot(tl.trans(k[n]), rounded, None, c)
            else:
                part = dot(tl.trans(rounded), k[n], None, c)
            pointers = _pointers(sums, seq, h, first, n, c)
            tl.atomic_add(pointers, to_fragments(part, c), sem="relaxed")


@triton.jit
def round_kernel(p: Operands, sums: View, d_q: View, c: tl.constexpr) -> None:
    """Scales the sums, and rounds them to dQ. It takes the tiles of the kernel that added."""
    tiles = tl.cdiv(p.max_q, c.streamed)
    first, head = tl.program_id(0) % tiles * c.streamed, tl.program_id(0) // tiles
    seq, h = read_sequence(p, head // p.heads), head % p.heads
    if first >= seq.q_extent:
        return
    total = ()  # type: tuple
    for n in tl.static_range(piece_count(c.head_dim)):
        fragments = tl.load(_pointers(sums, seq, h, first, n, c))
        if is_transposed(piece_width(c.head_dim, n), c.streamed):
            piece = tl.trans(from_fragments(fragments, piece_width(c.head_dim, n), c))
        else:
            piece = from_fragments(fragments, c.streamed, c)
        total += (piece,)
    store_query_gradient(p, seq, d_q, h, first + tl.arange(0, c.streamed)[:, None], total, c)


@triton.jit
def _pointers(
    sums: View, seq: Sequence, h: tl.tensor, first: tl.tensor, piece: tl.constexpr, c: tl.constexpr
) -> tl.tensor:
    start = seq.slot.to(tl.int64) * sums.batch + h.to(tl.int64) * sums.head
    if c.vector_atomics:
        start = start // 4 * 4  # no change, but without it the compiler gives each lane one float
    start += (first_padded_row(seq) + first) * padded(c.head_dim)
    start += piece * c.streamed * piece_width(c.head_dim, 0)
    return sums.data + start + tl.arange(0, c.streamed * piece_width(c.head_dim, piece))
