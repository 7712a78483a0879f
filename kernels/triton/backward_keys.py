"""The backward kernel that holds keys and gives dK and dV, and may add its share to dQ."""

import triton
import triton.language as tl
from fastattn.kernels.memory import load_keys, real_keys
from fastattn.kernels.primitives import nan_unless, recomputed
from fastattn.kernels.query_sums import add_to_query_sums
from fastattn.kernels.rows import (
    add_weighted_rows,
    keep_rows,
    load_by_descriptors,
    load_rows,
    row_products,
    row_starts,
    scale_rows,
    store_rows,
    zero_rows,
)
from fastattn.kernels.schedule import (
    band_of,
    count_tiles,
    nth_tile,
    place_program,
    tile_ranges,
    visible_scores,
)
from fastattn.kernels.scores import Indices, read_head
from fastattn.kernels.sequence import read_sequence
from fastattn.kernels.softmax_gradient import load_saved, score_gradients
from fastattn.kernels.structs import Bits, Operands, TableSums, TileLists, View


@triton.jit
def keys_kernel(
    p: Operands,
    q_descriptor: tl.tensor_descriptor,
    q_rest: tl.tensor_descriptor,
    d_out_descriptor: tl.tensor_descriptor,
    d_out_rest: tl.tensor_descriptor,
    lists: TileLists,
    bits: Bits,
    d_out: View,
    saved: View,
    query_sums: View,
    d_k: View,
    d_v: View,
    column_sums: View,
    far_sums: View,
    table_sums: TableSums,
    section: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Gives dK and dV for a tile of keys. Its tiles of scores are keys by queries.

    It also sums the scores' gradients by key, and on either side of the relative bias's radius.
    Full and partial tiles each have their own of those sums. And it adds to the gradient of a
    score function's tables: its full tiles hold no padding, and hidden scores add nothing.
    """
    b, kv_head, tile = place_program(p.heads // p.group, tl.cdiv(p.max_k, c.held), section)
    first = tile * c.held
    seq = read_sequence(p, b)
    if first >= seq.k_extent:
        return
    j = first + tl.arange(0, c.held)[:, None]
    k, v = load_keys(p, seq, kv_head, j, real_keys(p, seq, j, c), c)
    band = band_of(p, seq, True)
    k_total, v_total = zero_rows(c.held, c.head_dim), zero_rows(c.held, c.value_dim)
    of_padding = nan_unless(seq.valid, 0.0)
    # With the heads outermost, each tile loop would carry the other's constants in registers.
    for partial in tl.static_range(2):
        first = recomputed(first, c)
        j = first + tl.arange(0, c.held)[:, None]
        real = real_keys(p, seq, j, c)
        ranges = tile_ranges(p, band, first, first + c.held, c.streamed, True)
        for member in range(p.group):
            h = kv_head * p.group + member
            head = read_head(p, b, h)
            column_sum = tl.full((c.held,), 0, tl.float32)
            sum_before, sum_after = column_sum, column_sum
            count = count_tiles(ranges, lists, b, h, tile, partial)
            # Hoisted out of the loop, wgmma's shared-memory descriptors would spill.
            for n in tl.range(count, disable_licm=c.wgmma):
                query = nth_tile(n, ranges, lists, b, h, tile, partial, c)
                queries, row = query + tl.arange(0, c.streamed), seq.q_start + query
                if q_descriptor is not None and not (partial and c.padded_queries):
                    q = load_by_descriptors(q_descriptor, q_rest, seq.slot, h, row)
                    d_o = load_by_descriptors(d_out_descriptor, d_out_rest, seq.slot, h, row)
                else:
                    rows = seq.q_start + queries[:, None]
                    wanted = (
                        queries[:, None] < seq.q_length if partial else tl.full((1, 1), 1, tl.int1)
                    )
                    q = load_rows(p.q, seq.slot, h, rows, wanted, c.head_dim)
                    d_o = load_rows(d_out, seq.slot, h, rows, wanted, c.value_dim)
                products, d_weights = row_products(k, q, c), row_products(v, d_o, c)
                # Loaded any sooner, these would hold registers that the products need.
                i, theirs = queries[None, :], load_saved(saved, seq, h, query, c.streamed, 0, c)
                seen = True
                if partial:
                    seen = visible_scores(band, bits, b, h, j, real, query, c.streamed, c)
                before = first < query + seq.offset
                kept, d_scores, d_products = score_gradients(
                    p, seq, head, theirs, products, d_weights, i, j, seen, before, partial, c
                )
                # In this order, the products take the fewest registers.
                k_total = add_weighted_rows(k_total, d_products, q, c)
                v_total = add_weighted_rows(v_total, kept, d_o, c)
                if query_sums is not None:
                    add_to_query_sums(query_sums, seq, h, query, d_products, k, c)
                if table_sums is not None:
                    scores, at = products * p.scale, Indices(b, h, i, j, seq.offset)
                    c.hook.add_gradients(p, scores, d_scores, at, first - query, table_sums, c)
                if column_sums is not None:
                    column_sum += tl.sum(d_scores, 1)
                if far_sums is not None:
                    if partial:
                        distance = j - (i + seq.offset)
                        sum_before += tl.sum(tl.where(distance < -p.radius, d_scores, 0.0), 1)
                        sum_after += tl.sum(tl.where(distance > p.radius, d_scores, 0.0), 1)
                    else:
                        sum_before += tl.where(before, tl.sum(d_scores, 1), 0.0)
                        sum_after += tl.where(before, 0.0, tl.sum(d_scores, 1))
            if column_sums is not None:
                sums = tl.where(real, column_sum[:, None], of_padding)
                tl.store(row_starts(column_sums, b, h, j, 1) + partial, sums, j < seq.k_extent)
            if far_sums is not None:
                pointer = row_starts(far_sums, b, h, 2 * tile + partial, 1)
                tl.store(pointer, tl.sum(sum_before) + of_padding)
                tl.store(pointer + 1, tl.sum(sum_after) + of_padding)

    j = recomputed(first, c) + tl.arange(0, c.held)[:, None]
    keys, real, owned = seq.k_start + j, real_keys(p, seq, j, c), j < seq.k_extent
    k_total = keep_rows(scale_rows(k_total, p.scale), real, of_padding)
    store_rows(d_k, seq.slot, kv_head, keys, owned, c.head_dim, k_total)
    v_total = keep_rows(scale_rows(v_total, p.keep_scale), real, of_padding)
    store_rows(d_v, seq.slot, kv_head, keys, owned, c.value_dim, v_total)
