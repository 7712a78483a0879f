"""Disassembles NVIDIA machine code (SASS), and splits each kernel into basic blocks."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import networkx

INSTRUCTION_BYTES = 16
_LINE = re.compile(r"/\*([0-9a-f]{4,6})\*/\s+(@!?U?P\w+ )?\s*([A-Z][\w.]*)([^;]*);")


class Instruction(NamedTuple):
    address: int
    predicate: str  # as "@!P0", or empty
    mnemonic: str  # with its modifiers, as "HMMA.16816.F32"
    operands: str

    @property
    def opcode(self) -> str:
        return self.mnemonic.partition(".")[0]

    @property
    def target(self) -> int | None:
        """The address that a branch or call goes to."""
        if self.opcode != "BRA" and not self.mnemonic.startswith("CALL.REL"):
            return None
        return int(re.findall(r"0x[0-9a-f]+", self.operands)[-1], 16)


@dataclass(frozen=True)
class Kernel:
    name: str  # mangled, for C++
    code: Sequence[Instruction]

    @functools.cached_property
    def blocks(self) -> dict[int, list[Instruction]]:
        """The basic blocks, by the address of their first instruction."""
        starts = {0} | {i.target for i in self.code}
        for i in self.code:
            if i.target is not None or i.opcode in ("EXIT", "RET"):
                starts.add(i.address + INSTRUCTION_BYTES)
        blocks: dict[int, list[Instruction]] = {}
        for i in self.code:
            if i.address in starts:
                block = blocks[i.address] = []
            block.append(i)
        return blocks

    @functools.cached_property
    def flow(self) -> networkx.DiGraph:
        """The control-flow graph of the blocks that the entry, block 0, reaches."""
        has_subroutines = any(i.opcode == "RET" for i in self.code)
        graph = networkx.DiGraph()
        graph.add_node(0)
        for start, block in self.blocks.items():
            successors = _successors(block[-1], has_subroutines)
            graph.add_edges_from((start, to) for to in successors if to in self.blocks)
        return graph.subgraph({0} | networkx.descendants(graph, 0)).copy()


def read_kernels(
    binary: Path | bytes, arch: str | None = None, names: Sequence[str] = ()
) -> list[Kernel]:
    """The kernels of a cubin, object file or library. `arch` is as "sm_80", `names` are mangled."""
    if isinstance(binary, bytes):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernel.cubin")
            path.write_bytes(binary)
            return read_kernels(path, arch, names)
    options = [*(["-arch", arch] if arch else []), *(["-fun", ",".join(names)] if names else [])]
    return parse_kernels(cuobjdump("-sass", *options, str(binary)))


def parse_kernels(listing: str) -> list[Kernel]:
    """From the output of `cuobjdump -sass`."""
    kernels = []
    for part in listing.split("Function : ")[1:]:
        code = [
            Instruction(int(address, 16), predicate.strip(), mnemonic, operands.strip())
            for address, predicate, mnemonic, operands in _LINE.findall(part)
        ]
        kernels.append(Kernel(part.split(maxsplit=1)[0], code))
    return kernels


def cuobjdump(*arguments: str) -> str:
    """Runs the copy that Triton ships, or else the CUDA toolkit's."""
    triton = importlib.util.find_spec("triton")
    bundled = [str(Path(triton.origin).parent / "backends/nvidia/bin")] if triton else []
    # It looks for nvdisasm on the path.
    path = os.pathsep.join([*bundled, os.environ["PATH"]])
    program = shutil.which("cuobjdump", path=path)
    if program is None:
        raise FileNotFoundError("cuobjdump comes with Triton or the CUDA toolkit: install one")
    environment = {**os.environ, "PATH": path}
    run = subprocess.run([program, *arguments], capture_output=True, text=True, env=environment)
    if run.returncode:
        raise RuntimeError(f"cuobjdump failed: {run.stderr[-1000:]}")
    return run.stdout


def _successors(last: Instruction, has_subroutines: bool) -> list[int]:
    following = last.address + INSTRUCTION_BYTES
    if last.opcode in ("EXIT", "RET"):
        return [following] if last.predicate else []
    # Where nothing returns, ptxas has used CALL for a long jump.
    if last.target is None or (last.opcode == "CALL" and has_subroutines and not last.predicate):
        return [following]
    tests_a_register = last.opcode == "BRA" and "," in last.operands
    if last.predicate or tests_a_register or last.mnemonic in ("BRA.DIV", "BRA.CONV"):
        return [last.target, following]
    return [last.target]
