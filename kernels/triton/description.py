"""Describes a forward pass without running it."""

from fastattn.core.problem import Description, Problem
from fastattn.kernels import decode, scan
from fastattn.kernels.call import Call
from fastattn.kernels.schedule import LIST_HEADER


def describe(problem: Problem) -> Description:
    few_queries = problem.max_q <= decode.MAX_QUERIES
    call = Call(problem, few_queries)
    shape = call.tiles("decode" if few_queries else "forward")
    # The kernels' own rules count the tiles.
    lists = scan.list_tiles(call, scan.scan(call), shape).data
    counts, room = lists[..., : LIST_HEADER.value], lists[..., LIST_HEADER.value :]
    detail = f"{shape.held}x{shape.streamed} tiles"
    if few_queries:
        splits = decode.count_splits(call, decode.count_tiles(problem, shape))
        detail = f"decode with {detail}, keys split {splits} ways"
    elif call.descriptors(call.operands.k, call.operands.v, shape.streamed)[0] is not None:
        detail += ", read through tensor descriptors"
    return Description(call.device.name, 1 - counts.sum().item() / room.numel(), detail)
