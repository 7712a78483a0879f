"""The backward kernel that holds queries and gives dQ, with one owner for every sum."""

import triton
import triton.language as tl
from fastattn.kernels.memory import stream_keys
from fastattn.kernels.primitives import nan_unless
from fastattn.kernels.rows import add_weighted_rows, load_rows, row_products, row_starts, zero_rows
from fastattn.kernels.schedule import (
    band_of,
    count_tiles,
    nth_tile,
    place_program,
    tile_ranges,
    visible_scores,
)
from fastattn.kernels.scores import read_head
from fastattn.kernels.sequence import read_sequence
from fastattn.kernels.softmax_gradient import load_saved, score_gradients, store_query_gradient
from fastattn.kernels.structs import Bits, Operands, TileLists, View


@triton.jit
def queries_kernel(
    p: Operands,
    k_descriptor: tl.tensor_descriptor,
    k_rest: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    v_rest: tl.tensor_descriptor,
    lists: TileLists,
    bits: Bits,
    d_out: View,
    saved: View,
    d_q: View,
    row_sums: View,
    section: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Gives dQ for a tile of queries, and can also sum the scores' gradients by query."""
    tiles = tl.cdiv(p.max_q, c.held)
    b, h, rank = place_program(p.heads, tiles, section)
    tile = tiles - 1 - rank
    first = tile * c.held
    seq = read_sequence(p, b)
    if first >= seq.q_extent:
        return
    i = first + tl.arange(0, c.held)[:, None]
    real = i < seq.q_length
    q = load_rows(p.q, seq.slot, h, seq.q_start + i, real, c.head_dim)
    d_o = load_rows(d_out, seq.slot, h, seq.q_start + i, real, c.value_dim)
    mine = load_saved(saved, seq, h, first, c.held, 1, c)
    head, band = read_head(p, b, h), band_of(p, seq, False)
    ranges = tile_ranges(p, band, first, first + c.held, c.streamed)
    total, row_sum = zero_rows(c.held, c.head_dim), tl.full((c.held,), 0, tl.float32)
    for partial in tl.static_range(2):
        for n in range(count_tiles(ranges, lists, b, h, tile, partial)):
            key = nth_tile(n, ranges, lists, b, h, tile, partial, c)
            k, v = stream_keys(
                p, k_descriptor, k_rest, v_descriptor, v_rest, seq, h // p.group, key, partial, c
            )
            j = key + tl.arange(0, c.streamed)[None, :]
            products, d_weights = row_products(q, k, c), row_products(d_o, v, c)
            seen = visible_scores(band, bits, b, h, i, real, key, c.streamed, c) if partial else 1
            before = key < first + seq.offset
            _kept, d_scores, d_products = score_gradients(
                p, seq, head, mine, products, d_weights, i, j, seen, before, partial, c
            )
            total = add_weighted_rows(total, d_products, k, c)
            if row_sums is not None:
                row_sum += tl.sum(d_scores, 1)

    store_query_gradient(p, seq, d_q, h, i, total, c)
    if row_sums is not None:
        sums = tl.where(real, row_sum[:, None], nan_unless(seq.valid, 0.0))
        tl.store(row_starts(row_sums, b, h, i, 1), sums, i < seq.q_extent)
