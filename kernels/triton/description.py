"""Describes a forward pass without running it."""

from fastattn.core.problem import KernelDescription, Problem
from fastattn.core.variants import FEW_QUERIES
from fastattn.kernels import decode
from fastattn.kernels.call import KernelLaunch
from fastattn.kernels.int8 import int8_tiles, runs_in_int8
from fastattn.kernels.scan import scan
from fastattn.kernels.schedule import FULL_COUNT, LIST_HEADER, PARTIAL_COUNT
from fastattn.kernels.tile_lists import list_tiles


def describe(problem: Problem) -> KernelDescription:
    few_queries = problem.max_q <= FEW_QUERIES
    call = KernelLaunch(problem, few_queries)
    shape = call.tiles("decode" if few_queries else "forward")
    precision = "high" if call.plan.uses_tf32 else "exact"
    if not few_queries and runs_in_int8(call):
        shape, precision = int8_tiles(call), "int8"
    # The kernels' own rules count the tiles. Suppressed ones count as skipped, as most will be.
    lists = list_tiles(call, scan(call), shape)
    counts = lists.data[..., [FULL_COUNT.value, PARTIAL_COUNT.value]]
    room = lists.data[..., LIST_HEADER.value : lists.middle]
    detail = f"{shape.held}x{shape.streamed} tiles"
    if few_queries:
        _, splits = decode.count_programs(call, shape)
        detail = f"decode with {detail}, keys split {splits} ways"
    elif call.plan.streams_keys_by_tma:
        detail += ", read through tensor descriptors"
    skipped = 1 - counts.sum().item() / room.numel()
    return KernelDescription(call.device.name, skipped, detail, precision)
