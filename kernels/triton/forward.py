"""The forward pass: a program holds a tile of queries and streams the keys they see."""

import triton
import triton.language as tl
from fastattn.core import buffers
from fastattn.core.problem import Problem, Result, ceil_div
from fastattn.kernels.call import KernelLaunch, planes_view, view
from fastattn.kernels.int8 import (
    RoundedKeys,
    int8_tiles,
    round_keys,
    round_queries,
    rounded_products,
    runs_in_int8,
)
from fastattn.kernels.memory import stream_keys
from fastattn.kernels.rows import load_rows, row_products
from fastattn.kernels.scan import scan
from fastattn.kernels.schedule import (
    SUPPRESSED_COUNT,
    SUPPRESSED_LEVEL,
    band_of,
    count_tiles,
    nth_tile,
    place_program,
    tile_list,
    tile_ranges,
)
from fastattn.kernels.score_bounds import negligible_level
from fastattn.kernels.scores import read_head
from fastattn.kernels.sequence import read_sequence
from fastattn.kernels.softmax import attend_tile, end_softmax, start_softmax, store_output
from fastattn.kernels.structs import Bits, Operands, TileLists, View
from fastattn.kernels.tile_lists import list_tiles


@triton.jit
def forward_kernel(
    p: Operands,
    k_descriptor: tl.tensor_descriptor,
    k_rest: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    v_rest: tl.tensor_descriptor,
    rounded: RoundedKeys,
    lists: TileLists,
    bits: Bits,
    bounds: tl.tensor,
    out: View,
    stats: View,
    section: tl.tensor,
    c: tl.constexpr,
) -> None:
    tiles = tl.cdiv(p.max_q, c.held)
    b, h, rank = place_program(p.heads, tiles, section)
    tile = tiles - 1 - rank  # under a causal mask the last queries take longest
    first = tile * c.held
    seq = read_sequence(p, b)
    if first >= seq.q_extent:
        return
    i = first + tl.arange(0, c.held)[:, None]
    q = load_rows(p.q, seq.slot, h, seq.q_start + i, i < seq.q_length, c.head_dim)
    if rounded is not None:
        rounded_q = round_queries(q, rounded, b, h // p.group, c)
    head, band = read_head(p, b, h), band_of(p, seq, False)
    ranges = tile_ranges(p, band, first, first + c.held, c.streamed)
    running = start_softmax(c.held, c)
    # A loop each for the full tiles, the partial ones, and the suppressed ones if they can matter.
    for loop in tl.static_range(2 if bounds is None else 3):
        if loop < 2:
            begin, end = 0, count_tiles(ranges, lists, b, h, tile, loop > 0)
        else:
            entries = tile_list(lists, b, h, tile)
            level = tl.load(entries + SUPPRESSED_LEVEL).to(tl.float32, bitcast=True)
            limit = negligible_level(p, bounds, b, h, running.row_max[:, None], i < seq.q_length)
            begin, end = tl.where(level < limit, 0, -tl.load(entries + SUPPRESSED_COUNT)), 0
        for n in range(begin, end):
            key = nth_tile(n, ranges, lists, b, h, tile, loop > 0, c)
            if rounded is not None:
                # This comes first, so that v takes no registers yet. The compiler drops k.
                scores = rounded_products(p, seq, rounded_q, rounded, h, i, key, loop > 0, c)
            k, v = stream_keys(
                p, k_descriptor, k_rest, v_descriptor, v_rest, seq, h // p.group, key, loop > 0, c
            )
            before = key < first + seq.offset
            if rounded is None:
                scores = row_products(q, k, c)
            running = attend_tile(
                p, seq, head, band, bits, running, scores, v, i, key, before, loop > 0, c
            )
    store_output(p, seq, end_softmax(p, running, c), out, stats, h, i, c)


def forward(problem: Problem) -> Result:
    p, call = problem, KernelLaunch(problem)
    operands, scanned, is_rounded = call.operands, scan(call), runs_in_int8(call)
    shape = int8_tiles(call) if is_rounded else call.tiles("forward")
    out, stats = buffers.new_output(p), buffers.new_stats(p)
    call.launch(
        forward_kernel,
        p.batch * operands.heads * ceil_div(p.max_q, shape.held),
        shape,
        *call.key_descriptors(shape.streamed),
        round_keys(call, shape) if is_rounded else None,
        list_tiles(call, scanned, shape) if scanned.needs_lists else None,
        scanned.bits,
        scanned.bounds,
        view(out),
        planes_view(stats),
        call.section(operands.heads, p.max_k, operands.group),
    )
    return Result(out, stats, scanned.storage)
