"""The backward pass: one kernel holds queries and gives dQ, another holds keys and gives dK and dV.

That computes the scores twice, but every sum has one owner. So there are no atomics and no fp32
copy of dQ, and gradients always repeat bit for bit.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from fastattn.core import buffers
from fastattn.core.problem import Gradients, Problem, Result, Wanted, ceil_div
from fastattn.kernels import bias_gradients, scan
from fastattn.kernels.call import Call, broadcast_view, planes_view, rows_view, view
from fastattn.kernels.memory import (
    load_by_descriptor,
    load_keys,
    load_rows,
    real_keys,
    row_starts,
    store_rows,
    stream_keys,
)
from fastattn.kernels.primitives import afresh, dot, nan_unless, narrow, padded
from fastattn.kernels.schedule import (
    band_of,
    count_tiles,
    in_band,
    nth_tile,
    place_program,
    tile_ranges,
)
from fastattn.kernels.scores import read_head
from fastattn.kernels.sequence import Sequence, read_sequence
from fastattn.kernels.softmax_gradient import (
    load_saved,
    new_saved,
    save_rows,
    score_gradients,
    weights_of,
)
from fastattn.kernels.structs import Operands, View


@triton.jit
def queries_kernel(
    p: Operands,
    k_descriptor: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    lists: View,
    out: View,
    stats: View,
    d_out: View,
    d_lse: View,
    saved: View,
    d_q: View,
    row_sums: View,
    far_sums: View,
    sink_sums: View,
    only_save: tl.tensor,
    section: tl.tensor,
    c: tl.constexpr,
) -> None:
    """It also sums gradients by row, on either side of the relative bias, and for the sinks."""
    tiles = tl.cdiv(p.max_q, c.held)
    b, h, rank = place_program(p.heads, tiles, section)
    tile = tiles - 1 - rank
    first = tile * c.held
    seq = read_sequence(p, b)
    if first >= seq.q_extent:
        return
    queries = first + tl.arange(0, c.held)
    i = queries[:, None]
    real, rows = i < seq.q_length, seq.q_start + i
    q = load_rows(p.q, seq.slot, h, rows, real, c.head_dim)
    d_o = load_rows(d_out, seq.slot, h, rows, real, c.value_dim)
    o = load_rows(out, seq.slot, h, rows, real, c.value_dim)
    delta = tl.sum(o.to(tl.float32) * d_o.to(tl.float32), 1)
    mine = save_rows(seq, stats, d_lse, saved, h, queries, delta)
    if sink_sums is not None:
        shares = weights_of(tl.load(p.sinks + h), mine)
        d_sink = -tl.sum(tl.where(i < seq.q_extent, shares * mine.delta, 0.0))
        tl.store(row_starts(sink_sums, b, h, tile, 1), d_sink)
    if only_save:
        return

    head, band = read_head(p, b, h), band_of(p, seq, False)
    ranges = tile_ranges(p, band, first, first + c.held, c.streamed)
    total = tl.full((c.held, padded(c.head_dim)), 0, tl.float32)
    row_sum = tl.full((c.held,), 0, tl.float32)
    sum_before, sum_after = row_sum, row_sum
    for edge in tl.static_range(2):
        for n in range(count_tiles(ranges, lists, b, h, tile, edge)):
            key = nth_tile(n, ranges, lists, b, h, tile, edge, c)
            k, v = stream_keys(p, k_descriptor, v_descriptor, seq, h // p.group, key, edge, c)
            j = key + tl.arange(0, c.streamed)[None, :]
            products, d_weights = dot(q, tl.trans(k), None, c), dot(d_o, tl.trans(v), None, c)
            visible = in_band(band, i, key, c.streamed) if edge else True
            before = key < first + seq.offset
            _kept, d_scores, d_products = score_gradients(
                p, seq, head, mine, products, d_weights, i, j, visible, before, edge, c
            )
            total = dot(narrow(d_products, k.dtype), k, total, c)
            if row_sums is not None:
                row_sum += tl.sum(d_scores, 1)
            if far_sums is not None:
                if edge:
                    sum_before += tl.sum(tl.where(j < i + seq.offset - p.radius, d_scores, 0.0), 1)
                    sum_after += tl.sum(tl.where(j > i + seq.offset + p.radius, d_scores, 0.0), 1)
                else:
                    sum_before += tl.where(before, tl.sum(d_scores, 1), 0.0)
                    sum_after += tl.where(before, 0.0, tl.sum(d_scores, 1))

    total = _settle(seq, real, total * p.scale)
    store_rows(d_q, seq.slot, h, rows, i < seq.q_extent, c.head_dim, total)
    counted = queries < seq.q_length
    if row_sums is not None:
        pointers = row_starts(row_sums, b, h, queries, 1)
        tl.store(pointers, _settle(seq, counted, row_sum), queries < seq.q_extent)
    if far_sums is not None:
        pointer = row_starts(far_sums, b, h, tile, 1)
        tl.store(pointer, tl.sum(_settle(seq, counted, sum_before)))
        tl.store(pointer + 1, tl.sum(_settle(seq, counted, sum_after)))


@triton.jit
def keys_kernel(
    p: Operands,
    q_descriptor: tl.tensor_descriptor,
    d_out_descriptor: tl.tensor_descriptor,
    lists: View,
    d_out: View,
    saved: View,
    d_k: View,
    d_v: View,
    column_sums: View,
    section: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Its tiles are keys by queries. It also sums the scores' gradients by key."""
    b, kv_head, tile = place_program(p.heads // p.group, tl.cdiv(p.max_k, c.held), section)
    first = tile * c.held
    seq = read_sequence(p, b)
    if first >= seq.k_extent:
        return
    j = first + tl.arange(0, c.held)[:, None]
    real = real_keys(p, seq, j, c)
    k, v = load_keys(p, seq, kv_head, j, real, c)
    band = band_of(p, seq, True)
    k_total = tl.full((c.held, padded(c.head_dim)), 0, tl.float32)
    v_total = tl.full((c.held, padded(c.value_dim)), 0, tl.float32)
    # With the heads outermost, each tile loop would carry the other's constants in registers.
    for edge in tl.static_range(2):
        first = afresh(first, c)
        j = first + tl.arange(0, c.held)[:, None]
        ranges = tile_ranges(p, band, first, first + c.held, c.streamed)
        for member in range(p.group):
            h = kv_head * p.group + member
            head = read_head(p, b, h)
            column_sum = tl.full((c.held,), 0, tl.float32)
            for n in range(count_tiles(ranges, lists, b, h, tile, edge)):
                query = nth_tile(n, ranges, lists, b, h, tile, edge, c)
                queries = query + tl.arange(0, c.streamed)
                if q_descriptor is not None and not (edge and c.padded_queries):
                    q = load_by_descriptor(q_descriptor, seq.slot, h, seq.q_start + query)
                    d_o = load_by_descriptor(d_out_descriptor, seq.slot, h, seq.q_start + query)
                else:
                    rows, wanted = seq.q_start + queries[:, None], queries[:, None] < seq.q_length
                    q = load_rows(p.q, seq.slot, h, rows, wanted, c.head_dim)
                    d_o = load_rows(d_out, seq.slot, h, rows, wanted, c.value_dim)
                products, d_weights = dot(k, tl.trans(q), None, c), dot(v, tl.trans(d_o), None, c)
                # Loaded any sooner, these would hold registers that the products need.
                i, theirs = queries[None, :], load_saved(saved, seq, h, query, c.streamed, 0)
                visible = in_band(band, j, query, c.streamed) if edge else True
                before = first < query + seq.offset
                kept, d_scores, d_products = score_gradients(
                    p, seq, head, theirs, products, d_weights, i, j, visible, before, edge, c
                )
                v_total = dot(narrow(kept, q.dtype), d_o, v_total, c)
                k_total = dot(narrow(d_products, q.dtype), q, k_total, c)
                if column_sums is not None:
                    column_sum += tl.sum(d_scores, 1)
            if column_sums is not None:
                pointers = row_starts(column_sums, b, h, j, 1) + edge
                tl.store(pointers, _settle(seq, real, column_sum[:, None]), j < seq.k_extent)

    j = afresh(first, c) + tl.arange(0, c.held)[:, None]
    keys, real, owned = seq.k_start + j, real_keys(p, seq, j, c), j < seq.k_extent
    k_total = _settle(seq, real, k_total * p.scale)
    store_rows(d_k, seq.slot, kv_head, keys, owned, c.head_dim, k_total)
    v_total = _settle(seq, real, v_total * p.keep_scale)
    store_rows(d_v, seq.slot, kv_head, keys, owned, c.value_dim, v_total)


@triton.jit
def _settle(seq: Sequence, real: tl.tensor, gradient: tl.tensor) -> tl.tensor:
    """Held rows of padding are computed like any other, and dropped here."""
    return tl.where(real, gradient, nan_unless(seq.valid, 0.0))


def backward(
    problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None, wanted: Wanted
) -> Gradients:
    assert result.stats is not None
    p, call = problem, Call(problem)
    operands, stats = call.operands, result.stats
    cells = scan.scan(call, result.tiles)
    # A descriptor cannot repeat rows, as the gradient of a sum does.
    d_out_rows = rows_view(d_out.contiguous() if 0 in d_out.stride() else d_out)
    saved = new_saved(p, stats)

    # A bias that is broadcast along keys or queries takes sums that the two main kernels make.
    bias = p.bias if wanted.bias else None
    row_sums = column_sums = far_sums = sink_sums = None
    if bias is not None and bias.shape[3] == 1:
        row_sums = stats.new_zeros((p.batch, p.heads, p.max_q, 1))
    elif bias is not None and bias.shape[2] == 1:
        column_sums = stats.new_zeros((p.batch, p.heads, p.max_k, 2))  # full and edge tiles

    shape = call.tiles("queries")
    tiles = ceil_div(p.max_q, shape.held)
    if wanted.relative_bias and p.relative_bias is not None:
        far_sums = stats.new_zeros((p.batch, p.heads, tiles, 2))
    if wanted.sinks and p.sinks is not None:
        sink_sums = stats.new_zeros((p.batch, p.heads, tiles, 1))
    d_q = buffers.new_like(p, p.q)
    call.launch(
        queries_kernel,
        p.batch * p.heads * tiles,
        shape,
        *call.descriptors(operands.k, operands.v, shape.streamed),
        None if cells is None else scan.list_tiles(call, cells, shape),
        rows_view(result.out),
        planes_view(stats),
        d_out_rows,
        None if d_lse is None else view(d_lse.to(torch.float32)[..., None]),
        saved,
        view(d_q),
        None if row_sums is None else view(row_sums),
        None if far_sums is None else view(far_sums),
        None if sink_sums is None else view(sink_sums),
        int(not wanted.q and row_sums is None and far_sums is None),
        call.section(p.heads, p.max_k, operands.group),
    )

    d_k = d_v = d_bias = d_relative_bias = d_sinks = None
    if wanted.k or wanted.v or column_sums is not None:
        shape = call.tiles("keys")
        d_k, d_v = buffers.new_like(p, p.k), buffers.new_like(p, p.v)
        call.launch(
            keys_kernel,
            p.batch * p.kv_heads * ceil_div(p.max_k, shape.held),
            shape,
            *call.descriptors(operands.q, d_out_rows, shape.streamed),
            None if cells is None else scan.list_tiles(call, cells, shape, holds_keys=True),
            d_out_rows,
            saved,
            view(d_k),
            view(d_v),
            None if column_sums is None else view(column_sums),
            call.section(p.kv_heads, p.max_q * operands.group),
        )

    inputs = None if cells is None else broadcast_view(cells), d_out_rows, saved
    if bias is not None:
        sums = row_sums if column_sums is None else column_sums.mT
        if sums is None:
            d_bias = bias_gradients.dense_bias(call, bias, *inputs)
        else:
            d_bias = sums.sum_to_size(bias.shape).to(bias.dtype).contiguous()
    if far_sums is not None:
        d_relative_bias = bias_gradients.relative_bias(call, far_sums, *inputs)
    if sink_sums is not None:
        d_sinks = sink_sums.sum((0, 2, 3))
    return Gradients(d_q if wanted.q else None, d_k, d_v, d_bias, d_relative_bias, d_sinks)
