"""The forward pass: a program holds a tile of queries and streams the keys they see."""

import triton
import triton.language as tl
from fastattn.core import buffers
from fastattn.core.problem import Problem, Result, ceil_div
from fastattn.kernels import scan
from fastattn.kernels.call import Call, planes_view, view
from fastattn.kernels.memory import load_rows, stream_keys
from fastattn.kernels.schedule import band_of, count_tiles, nth_tile, place_program, tile_ranges
from fastattn.kernels.scores import read_head
from fastattn.kernels.sequence import read_sequence
from fastattn.kernels.softmax import attend_tile, finish_softmax, start_softmax
from fastattn.kernels.structs import Operands, View


@triton.jit
def forward_kernel(
    p: Operands,
    k_descriptor: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    lists: View,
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
    head, band = read_head(p, b, h), band_of(p, seq, False)
    ranges = tile_ranges(p, band, first, first + c.held, c.streamed)
    running = start_softmax(c.held, c)
    for edge in tl.static_range(2):
        for n in range(count_tiles(ranges, lists, b, h, tile, edge)):
            key = nth_tile(n, ranges, lists, b, h, tile, edge, c)
            k, v = stream_keys(p, k_descriptor, v_descriptor, seq, h // p.group, key, edge, c)
            before = key < first + seq.offset
            running = attend_tile(p, seq, head, band, running, q, k, v, i, key, before, edge, c)
    finish_softmax(p, seq, running, out, stats, h, i, c)


def forward(problem: Problem) -> Result:
    p, call = problem, Call(problem)
    shape = call.tiles("forward")
    cells = scan.scan(call)
    lists = None if cells is None else scan.list_tiles(call, cells, shape)
    out, stats = buffers.new_output(p), buffers.new_stats(p)
    call.launch(
        forward_kernel,
        p.batch * p.heads * ceil_div(p.max_q, shape.held),
        shape,
        *call.descriptors(call.operands.k, call.operands.v, shape.streamed),
        lists,
        view(out),
        planes_view(stats),
        call.section(p.heads, p.max_k, call.operands.group),
    )
    return Result(out, stats, cells)
