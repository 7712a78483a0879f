"""The gradients of a dense and a relative bias.

A program owns one square of a gradient. It computes again every tile of scores that falls on it
and adds them in registers, which costs less than atomics would, and repeats bit for bit.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from fastattn.core.problem import ceil_div
from fastattn.kernels.call import KernelLaunch, planes_view, view
from fastattn.kernels.memory import load_keys, real_keys
from fastattn.kernels.primitives import INF, nan_unless, narrow
from fastattn.kernels.rows import load_rows, row_products, row_starts
from fastattn.kernels.scan import Scan
from fastattn.kernels.schedule import band_of, tile_ranges, visible_scores
from fastattn.kernels.scores import read_head
from fastattn.kernels.sequence import Sequence, read_sequence
from fastattn.kernels.softmax_gradient import load_saved, score_gradients
from fastattn.kernels.structs import Bits, Operands, View
from fastattn.kernels.tile_lists import read_levels

PROGRAMS_PER_PROCESSOR = 4


@triton.jit
def _add_tile(
    p: Operands,
    seq: Sequence,
    cells: View,
    bits: Bits,
    d_out: View,
    saved: View,
    h: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    total: tl.tensor,
    c: tl.constexpr,
) -> tl.tensor:
    """Add the gradient of the square of scores at (query, key), unless all of it is hidden."""
    band = band_of(p, seq, False)
    seen = tile_ranges(p, band, query, query + c.held, c.held)
    needed = (key >= seen.begin * c.held) & (key < seen.end * c.held)
    if cells is not None or c.block_mask:
        needed &= read_levels(p, cells, None, seq.b, h, query, key, c.held, c.held, c)[1] > -INF
    if needed:
        queries, keys = query + tl.arange(0, c.held), key + tl.arange(0, c.held)
        i, j = queries[:, None], keys[None, :]
        real = i < seq.q_length
        q = load_rows(p.q, seq.slot, h, seq.q_start + i, real, c.head_dim)
        d_o = load_rows(d_out, seq.slot, h, seq.q_start + i, real, c.value_dim)
        k, v = load_keys(
            p, seq, h // p.group, keys[:, None], real_keys(p, seq, keys[:, None], c), c
        )
        head, mine = read_head(p, seq.b, h), load_saved(saved, seq, h, query, c.held, 1, c)
        products, d_weights = row_products(q, k, c), row_products(d_o, v, c)
        visible = visible_scores(band, bits, seq.b, h, i, real, key, c.held, c)
        _kept, d_scores, _d_products = score_gradients(
            p, seq, head, mine, products, d_weights, i, j, visible, False, True, c
        )
        total += d_scores
    return total


@triton.jit
def dense_bias_kernel(
    p: Operands,
    cells: View,
    bits: Bits,
    d_out: View,
    saved: View,
    d_bias: View,
    parts: View,
    batches: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Gives one square of the gradient of a bias with `batches` and `heads`. The sequences and
    heads that share it are divided among `splits` parts."""
    across, down = tl.cdiv(p.max_k, c.held), tl.cdiv(p.max_q, c.held)
    program = tl.program_id(0)
    key, program = program % across * c.held, program // across
    query, program = program % down * c.held, program // down
    own_h, program = program % heads, program // heads
    own_b, split = program % batches, program // batches
    sharing_heads = p.heads // heads
    total = tl.full((c.held, c.held), 0, tl.float32)
    for sharer in range(split, p.batch // batches * sharing_heads, splits):
        seq = read_sequence(p, own_b + sharer // sharing_heads)
        h = own_h + sharer % sharing_heads
        total = _add_tile(p, seq, cells, bits, d_out, saved, h, query, key, total, c)
        total = nan_unless(seq.valid, total)

    i, j = query + tl.arange(0, c.held)[:, None], key + tl.arange(0, c.held)[None, :]
    inside = (i < p.max_q) & (j < p.max_k)
    if splits == 1:
        rounded = narrow(total, d_bias.data.dtype.element_ty)
        tl.store(row_starts(d_bias, own_b, own_h, i, 1) + j, rounded, inside)
    else:
        tl.store(row_starts(parts, split * batches + own_b, own_h, i, 1) + j, total, inside)


@triton.jit
def relative_bias_kernel(
    p: Operands,
    cells: View,
    bits: Bits,
    d_out: View,
    saved: View,
    near_sums: View,
    diagonals: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Sums the relative bias's gradient within its radius. A program walks down one diagonal of
    tiles, in all of which the distances lie alike."""
    side: tl.constexpr = c.held
    head = tl.program_id(0) // diagonals
    b, h = head // p.heads, head % p.heads
    seq = read_sequence(p, b)
    # key - query. The `&` rounds down below zero too.
    lead = ((seq.offset - p.radius) & -side) + tl.program_id(0) % diagonals * side
    total = tl.full((side, side), 0, tl.float32)
    for query in range(tl.maximum(-lead, 0), tl.minimum(seq.q_length, seq.k_length - lead), side):
        total = _add_tile(p, seq, cells, bits, d_out, saved, h, query, query + lead, total, c)

    # With row r rotated left by r, a column holds one diagonal from above and one from below.
    columns = tl.arange(0, side)
    source = columns[:, None] + columns[None, :]
    skewed = tl.gather(nan_unless(seq.valid, total), source % side, 1)
    for below in tl.static_range(2):
        sums = tl.sum(tl.where(source // side == below, skewed, 0.0), 0)
        index = lead - below * side + columns - seq.offset + p.radius
        pointers = row_starts(near_sums, b, h, index, 1) + below * near_sums.column
        tl.store(pointers, sums, (index >= 0) & (index <= 2 * p.radius))


def dense_bias(call: KernelLaunch, bias: Tensor, scanned: Scan, d_out: View, saved: View) -> Tensor:
    p, shape = call.problem, call.tiles("bias")
    batches, heads, queries, keys = bias.shape
    programs = batches * heads * ceil_div(queries, shape.held) * ceil_div(keys, shape.held)
    sharers = p.batch * p.heads // (batches * heads)
    # A small bias has too few squares to fill the card. Its parts take bounded memory.
    splits = max(1, min(sharers, PROGRAMS_PER_PROCESSOR * call.device.processors // programs))
    d_bias = bias.new_empty(bias.shape)
    parts_shape = (splits * batches, heads, queries, keys) if splits > 1 else (1, 1, 1, 1)
    parts = bias.new_empty(parts_shape, dtype=torch.float32)
    inputs = scanned.cells, scanned.bits, d_out, saved
    outputs = view(d_bias), view(parts), batches, heads, splits
    call.launch(dense_bias_kernel, programs * splits, shape, *inputs, *outputs)
    return d_bias if splits == 1 else d_bias.copy_(parts.unflatten(0, (splits, batches)).sum(0))


def relative_bias(
    call: KernelLaunch, far_sums: Tensor, scanned: Scan, d_out: View, saved: View
) -> Tensor:
    """The relative bias's gradient. `far_sums`, (B,H,tiles,2), is the part past its radius."""
    p, shape, radius = call.problem, call.tiles("bias"), call.operands.radius
    diagonals = ceil_div(2 * radius, shape.held) + 2
    near_sums = far_sums.new_zeros((2, p.batch, p.heads, 2 * radius + 1))
    programs = p.batch * p.heads * diagonals
    call.launch(
        relative_bias_kernel,
        programs,
        shape,
        scanned.cells,
        scanned.bits,
        d_out,
        saved,
        planes_view(near_sums),
        diagonals,
    )
    gradient, far = near_sums.sum((0, 1)), far_sums.sum((0, 2))
    gradient[:, 0].add_(far[:, 0])
    gradient[:, -1].add_(far[:, 1])
    return gradient
