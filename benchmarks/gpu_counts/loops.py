"""Finds the main loops of a kernel, and counts one trip through each."""

import collections
import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

import networkx

from benchmarks.gpu_counts.sass import Instruction, Kernel

PRODUCTS = ("HMMA", "HGMMA", "UTCHMMA")  # mma.sync, wgmma and tcgen05.mma
ASYNCHRONOUS_COPIES = ("LDGSTS", "UTMALDG")  # cp.async and TMA
STEADY_STATE = "|".join((*PRODUCTS, *ASYNCHRONOUS_COPIES, "RED", "UTMAREDG"))


class Counts(NamedTuple):
    """What one warp issues for 1,024 scores."""

    instructions: float
    products: float  # in units of one m16n8k16
    ldsm: float  # matrix loads from shared memory

    def __str__(self) -> str:
        return "/".join(f"{count:.0f}" for count in self)


@dataclass(frozen=True)
class Loop:
    trip: list[Instruction]  # one trip, along the path that `main_loops` chose
    body: list[Instruction]  # every path

    @functools.cached_property
    def opcodes(self) -> collections.Counter[str]:
        return collections.Counter(i.opcode for i in self.trip)

    @property
    def products(self) -> float:
        return sum(map(_product_size, self.trip))

    @property
    def spills(self) -> int:
        """The loads and stores of local memory, on any path."""
        return sum(i.opcode in ("LDL", "STL") for i in self.body)

    @property
    def asynchronous_copies(self) -> int:
        return sum(self.opcodes[opcode] for opcode in ASYNCHRONOUS_COPIES)

    def counts(self, scores: float) -> Counts:
        """`scores` is a warp's share of one trip: the scores of a tile over the warps."""
        totals = len(self.trip), self.products, self.opcodes["LDSM"]
        return Counts(*(total * 1024 / scores for total in totals))


def main_loops(kernel: Kernel, through: str = STEADY_STATE) -> list[Loop]:
    """The innermost loops that hold tensor-core products, in order of address.

    Where a loop branches, its trip takes the most instructions whose mnemonic starts with the
    regular expression `through`, and then the fewest others. By default that is a trip in the
    steady state, past the work that only some tiles need.
    """
    loops = {
        header: blocks
        for header, blocks in _natural_loops(kernel.flow).items()
        if any(i.opcode in PRODUCTS for block in blocks for i in kernel.blocks[block])
    }
    return [
        Loop(
            trip=_trip(kernel, header, blocks, re.compile(through)),
            body=[i for block in sorted(blocks) for i in kernel.blocks[block]],
        )
        for header, blocks in sorted(loops.items())
        if not (blocks - {header}) & loops.keys()
    ]


def _natural_loops(flow: networkx.DiGraph) -> dict[int, set[int]]:
    """The blocks of each loop, by its header. A loop's back edge goes to a dominator."""
    dominators = networkx.immediate_dominators(flow, 0)
    loops: dict[int, set[int]] = {}
    for latch, header in flow.edges:
        above = latch
        while above not in (header, 0):
            above = dominators[above]
        if above == header:
            blocks, pending = loops.setdefault(header, {header}), [latch]
            while pending:
                if (block := pending.pop()) not in blocks:
                    blocks.add(block)
                    pending += flow.predecessors(block)
    return loops


def _trip(kernel: Kernel, header: int, blocks: set[int], through: re.Pattern) -> list[Instruction]:
    def cost(path: list[Instruction]) -> tuple[int, int]:
        return -sum(bool(through.match(i.mnemonic)) for i in path), len(path)

    flow = kernel.flow.subgraph(blocks)
    # In reverse postorder, a block follows all that lead to it other than by a back edge.
    order = list(networkx.dfs_postorder_nodes(flow, header))[::-1]
    best = {header: kernel.blocks[header]}
    for block in order[1:]:
        paths = [best[before] for before in flow.predecessors(block) if before in best]
        best[block] = min(paths, key=cost) + kernel.blocks[block]
    return min((best[latch] for latch in flow.predecessors(header)), key=cost)


def _product_size(i: Instruction) -> float:
    """A warp's share, in m16n8k16 of 16-bit floats. tcgen05.mma keeps its shape in a register."""
    if i.opcode == "HGMMA":
        return int(re.match(r"HGMMA\.64x(\d+)", i.mnemonic)[1]) / 8
    if i.opcode == "HMMA":
        return 1 if "16816" in i.mnemonic or "TF32" in i.mnemonic else 0.5
    return 0
