"""The forward pass for few queries, where reading the keys is all the work.

The heads of a group share one tile, so each key is read once. The keys are split among programs
until the card is full, and a second kernel merges the splits. Under a block mask, it is the
listed tiles that are split.
"""

import triton
import triton.language as tl
from fastattn.core import buffers
from fastattn.core.problem import Problem, Result, ceil_div
from fastattn.core.variants import FEW_QUERIES
from fastattn.kernels.call import KernelLaunch, planes_view, view
from fastattn.kernels.memory import stream_keys
from fastattn.kernels.primitives import INF
from fastattn.kernels.rows import load_rows, padded, piece_columns, piece_count, row_products
from fastattn.kernels.scan import scan
from fastattn.kernels.schedule import band_of, count_tiles, nth_tile, tile_ranges
from fastattn.kernels.scores import read_head
from fastattn.kernels.sequence import read_sequence
from fastattn.kernels.softmax import (
    Running,
    attend_tile,
    end_softmax,
    finite_or_zero,
    start_softmax,
    store_output,
    weight_at,
)
from fastattn.kernels.structs import BlockBits, Operands, TileLists, Tiles, View
from fastattn.kernels.tile_lists import list_tiles

PROGRAMS_PER_PROCESSOR = 2
FEWEST_KEYS_PER_SPLIT = 256
MAX_SPLITS = tl.constexpr(128)
# A split leaves, for each query, its weighted values, its maximum and its sum, in 16-byte vectors.
PART_TAIL = tl.constexpr(4)


@triton.jit
def decode_kernel(
    p: Operands,
    lists: TileLists,
    bits: BlockBits,
    out: View,
    stats: View,
    parts: View,
    splits: tl.tensor,
    c: tl.constexpr,
) -> None:
    tiles, kv_heads = tl.cdiv(p.max_q * p.group, c.held), p.heads // p.group
    program = tl.program_id(0)
    first, program = program % tiles * c.held, program // tiles
    kv_head, program = program % kv_heads, program // kv_heads
    split, b = program % splits, program // splits
    rows = first + tl.arange(0, c.held)[:, None]
    i, h = rows // p.group, kv_head * p.group + rows % p.group

    seq = read_sequence(p, b)
    q = load_rows(p.q, seq.slot, h, seq.q_start + i, i < seq.q_length, c.head_dim)
    head, band = read_head(p, b, h), band_of(p, seq, False)
    seen = tile_ranges(p, band, first // p.group, tl.cdiv(first + c.held, p.group), c.streamed)
    begin, end = seen.begin, seen.end
    if lists is not None:
        begin, end = 0, count_tiles(seen, lists, b, kv_head, 0, True)
    share = tl.cdiv(end - begin, splits)
    begin += split * share
    running = start_softmax(c.held, c)
    for tile in range(begin, tl.minimum(begin + share, end)):
        if lists is not None:
            key = nth_tile(tile, seen, lists, b, kv_head, 0, True, c)
        else:
            key = tile * c.streamed
        k, v = stream_keys(p, None, None, None, None, seq, kv_head, key, True, c)
        scores = row_products(q, k, c)
        running = attend_tile(p, seq, head, band, bits, running, scores, v, i, key, False, True, c)
    running = end_softmax(p, running, c)

    if splits == 1:
        store_output(p, seq, running, out, stats, h, i, c)
    else:
        width: tl.constexpr = padded(c.value_dim)
        part = _parts_of(parts, (b * p.heads + h) * p.max_q + i, split, splits, c)
        for n in tl.static_range(piece_count(c.value_dim)):
            tl.store(part + piece_columns(c.value_dim, n), running.total[n], i < p.max_q)
        tl.store(part + width, running.row_max[:, None], i < p.max_q)
        tl.store(part + width + 1, running.row_sum[:, None], i < p.max_q)


@triton.jit
def merge_kernel(
    p: Operands, out: View, stats: View, parts: View, splits: tl.tensor, c: tl.constexpr
) -> None:
    """Merges the splits of the keys. Each program takes one query."""
    query = tl.program_id(0)
    i, h, b = query % p.max_q, query // p.max_q % p.heads, query // p.max_q // p.heads
    width: tl.constexpr = padded(c.value_dim)
    every = tl.arange(0, MAX_SPLITS)
    tails = _parts_of(parts, query, every, splits, c) + width
    maxima = tl.load(tails, every < splits, -INF)
    sums = tl.load(tails + 1, every < splits, 0.0)
    row_max = tl.max(maxima, 0, keep_dims=True)
    shift = finite_or_zero(row_max)
    row_sum = tl.sum(sums * weight_at(p, maxima - shift, c), 0, keep_dims=True)
    totals = ()  # type: tuple
    for n in tl.static_range(piece_count(c.value_dim)):
        columns = piece_columns(c.value_dim, n)
        total = tl.full((c.streamed, columns.shape[1]), 0, tl.float32)
        for first in range(0, splits, c.streamed):
            split = first + tl.arange(0, c.streamed)[:, None]
            part = _parts_of(parts, query, split, splits, c)
            decay = weight_at(p, tl.load(part + width, split < splits, -INF) - shift[:, None], c)
            total += decay * tl.load(part + columns, split < splits, 0.0)
        totals += (tl.sum(total, 0, keep_dims=True),)
    running = Running(row_max, row_max, row_sum, totals)
    store_output(p, read_sequence(p, b), running, out, stats, h, tl.full((1, 1), i, tl.int32), c)


@triton.jit
def _parts_of(
    parts: View, query: tl.tensor, split: tl.tensor, splits: tl.tensor, c: tl.constexpr
) -> tl.tensor:
    return parts.data + (query * splits + split) * (padded(c.value_dim) + PART_TAIL)


def count_programs(call: KernelLaunch, shape: Tiles) -> tuple[int, int]:
    """The number of query tiles, and of the splits of each one's keys."""
    p, heads, group = call.problem, call.operands.heads, call.operands.group
    tiles = p.batch * heads // group * ceil_div(p.max_q * group, shape.held)
    keys = min(p.max_k, p.left + p.right + p.max_q)
    filling = PROGRAMS_PER_PROCESSOR * call.device.processors // tiles
    return tiles, max(1, min(filling, keys // FEWEST_KEYS_PER_SPLIT, MAX_SPLITS.value))


_MERGE_TILES = Tiles(1, 16, 4, 1)


def decode(problem: Problem) -> Result:
    p, call = problem, KernelLaunch(problem, few_queries=True)
    shape = call.tiles("decode")
    programs, splits = count_programs(call, shape)
    out, stats = buffers.new_output(p), buffers.new_stats(p)
    merged, parts = 0, stats
    if splits > 1:
        merged = p.batch * call.operands.heads * p.max_q
        size = merged * splits * (sum(call.plan.pieces[1]) + PART_TAIL.value)
        parts = stats.new_empty(size)
    args = view(out), planes_view(stats), View(parts, 0, 0, 0, 1), splits
    lists = bits = None
    if p.mask_cells is not None:
        scanned = scan(call)
        lists, bits = list_tiles(call, scanned, shape._replace(held=FEW_QUERIES)), scanned.bits
    call.launch(decode_kernel, programs * splits, shape, lists, bits, *args)
    # Also when there is nothing to merge, so that no step waits for the compiler as a cache grows.
    call.launch(merge_kernel, merged, _MERGE_TILES, *args)
    return Result(out, stats)
