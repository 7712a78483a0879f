"""The forward pass for few queries, where reading the keys is all the work.

The heads of a group share one tile, so each key is read once. The keys are split among programs
until the card is full, and a second kernel merges the splits.
"""

import torch

import triton
import triton.language as tl
from fastattn.core import buffers
from fastattn.core.problem import Problem, Result, ceil_div
from fastattn.kernels.call import Call, planes_view, view
from fastattn.kernels.memory import load_rows, stream_keys
from fastattn.kernels.primitives import INF, padded, padded_width
from fastattn.kernels.schedule import band_of, tile_ranges
from fastattn.kernels.scores import read_head
from fastattn.kernels.sequence import read_sequence
from fastattn.kernels.softmax import (
    Running,
    attend_tile,
    finish_softmax,
    finite_or_zero,
    start_softmax,
    weigh,
)
from fastattn.kernels.structs import Operands, Tiles, View

MAX_QUERIES = 16
PROGRAMS_PER_PROCESSOR = 2
FEWEST_KEYS_PER_SPLIT = 256
MAX_SPLITS = tl.constexpr(128)
# A split leaves, for each query, its weighted values, its maximum and its sum, in 16-byte vectors.
PART_TAIL = tl.constexpr(4)


@triton.jit
def decode_kernel(
    p: Operands, out: View, stats: View, parts: View, splits: tl.tensor, c: tl.constexpr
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
    share = tl.cdiv(seen.end - seen.begin, splits)
    begin = seen.begin + split * share
    running = start_softmax(c.held, c)
    for tile in range(begin, tl.minimum(begin + share, seen.end)):
        key = tile * c.streamed
        k, v = stream_keys(p, None, None, seq, kv_head, key, True, c)
        running = attend_tile(p, seq, head, band, running, q, k, v, i, key, False, True, c)

    if splits == 1:
        finish_softmax(p, seq, running, out, stats, h, i, c)
    else:
        width: tl.constexpr = padded(c.value_dim)
        part = _parts_of(parts, (b * p.heads + h) * p.max_q + i, split, splits, c)
        tl.store(part + tl.arange(0, width)[None, :], running.total, i < p.max_q)
        tl.store(part + width, running.row_max[:, None], i < p.max_q)
        tl.store(part + width + 1, running.row_sum[:, None], i < p.max_q)


@triton.jit
def merge_kernel(
    p: Operands, out: View, stats: View, parts: View, splits: tl.tensor, c: tl.constexpr
) -> None:
    """One program a query."""
    query = tl.program_id(0)
    i, h, b = query % p.max_q, query // p.max_q % p.heads, query // p.max_q // p.heads
    width: tl.constexpr = padded(c.value_dim)
    every = tl.arange(0, MAX_SPLITS)
    tails = _parts_of(parts, query, every, splits, c) + width
    maxima = tl.load(tails, every < splits, -INF)
    sums = tl.load(tails + 1, every < splits, 0.0)
    row_max = tl.max(maxima, 0, keep_dims=True)
    shift = finite_or_zero(row_max)
    row_sum = tl.sum(sums * weigh(p, maxima - shift, c), 0, keep_dims=True)
    total = tl.full((c.streamed, width), 0, tl.float32)
    for first in range(0, splits, c.streamed):
        split = first + tl.arange(0, c.streamed)[:, None]
        part = _parts_of(parts, query, split, splits, c)
        decay = weigh(p, tl.load(part + width, split < splits, -INF) - shift[:, None], c)
        total += decay * tl.load(part + tl.arange(0, width)[None, :], split < splits, 0.0)
    running = Running(row_max, row_sum, tl.sum(total, 0, keep_dims=True))
    finish_softmax(p, read_sequence(p, b), running, out, stats, h, tl.full((1, 1), i, tl.int32), c)


@triton.jit
def _parts_of(
    parts: View, query: tl.tensor, split: tl.tensor, splits: tl.tensor, c: tl.constexpr
) -> tl.tensor:
    return parts.data + (query * splits + split) * (padded(c.value_dim) + PART_TAIL)


def count_splits(call: Call, programs: int) -> int:
    p = call.problem
    keys = min(p.max_k, p.left + p.right + p.max_q)
    filling = PROGRAMS_PER_PROCESSOR * call.device.processors // programs
    return max(1, min(filling, keys // FEWEST_KEYS_PER_SPLIT, MAX_SPLITS.value))


def count_tiles(problem: Problem, shape: Tiles) -> int:
    p = problem
    return p.batch * p.kv_heads * ceil_div(p.max_q * p.heads // p.kv_heads, shape.held)


_MERGE_TILES = Tiles(1, 16, 4, 1)


def decode(problem: Problem) -> Result:
    p, call = problem, Call(problem, few_queries=True)
    shape = call.tiles("decode")
    programs = count_tiles(p, shape)
    splits = count_splits(call, programs)
    out, stats = buffers.new_output(p), buffers.new_stats(p)
    merged, parts = 0, stats
    if splits > 1:
        merged = p.batch * p.heads * p.max_q
        size = merged * splits * (padded_width(p.v.shape[3]) + PART_TAIL.value)
        parts = torch.empty(size, dtype=torch.float32, device=out.device)
    args = view(out), planes_view(stats), View(parts, 0, 0, 0, 1), splits
    call.launch(decode_kernel, programs * splits, shape, *args)
    # Also when there is nothing to merge, so that no step waits for the compiler as a cache grows.
    call.launch(merge_kernel, merged, _MERGE_TILES, *args)
    return Result(out, stats)
