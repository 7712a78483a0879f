"""Looks for two known ways in which Hopper's `wgmma` is miscompiled. Both give wrong numbers.

- triton-lang/triton#10486: ptxas drops the base address of a shared-memory descriptor.
- triton-lang/triton#9433: a register operand is overwritten while its product is in flight.
"""

import re
from collections.abc import Iterator

from benchmarks.gpu_counts.sass import Instruction, Kernel

_WRITES_NO_REGISTER = re.compile(
    r"ST|RED(?!UX)|BRA|BAR|EXIT|LDGSTS|UTMA|WARPSYNC|BSSY|BSYNC|CALL|RET|FENCE|MEMBAR|DEPBAR"
    r"|WARPGROUP|NANOSLEEP"
)
_WRITES_A_PREDICATE_FIRST = re.compile(r"SHFL|U?LOP3|ATOM|ELECT|R2UR")
# The upper half of a descriptor, for each swizzle mode.
_DESCRIPTOR_HIGH = r"(?:0x40000040|-0x7fffffe0|-0x3ffffff0)"
_MOST_GROUPS = 8  # that a wait can leave in flight


def miscompiles(kernel: Kernel) -> list[str]:
    """One line for each suspect instruction."""
    if not any(i.opcode == "HGMMA" for i in kernel.code):
        return []
    checks = _unwritten_descriptors, _descriptors_of_one_half, _overwritten_operands
    found = {finding for check in checks for finding in check(kernel)}
    return [f"{i.address:#x} {i.mnemonic} {what}" for i, what in sorted(found)]


def _unwritten_descriptors(kernel: Kernel) -> Iterator[tuple[Instruction, str]]:
    """Uniform registers, which hold the descriptors, read where no path has written them."""
    on_entry: dict[int, set[int]] = {0: set()}
    pending = [0]
    while pending:
        start = pending.pop()
        written = on_entry[start].union(*(_written(i, "UR") for i in kernel.blocks[start]))
        for to in kernel.flow.successors(start):
            if to not in on_entry or not written <= on_entry[to]:
                on_entry.setdefault(to, set()).update(written)
                pending.append(to)
    for start, written in on_entry.items():
        for i in kernel.blocks[start]:
            for register in _uniform_reads(i) - written:
                yield i, f"reads UR{register}, which nothing has written"
            written.update(_written(i, "UR"))


def _descriptors_of_one_half(kernel: Kernel) -> Iterator[tuple[Instruction, str]]:
    """A 64-bit sum that takes both halves of a descriptor from the same register."""
    low_halves: dict[str, str] = {}  # by the predicate that holds their carry
    for i in kernel.code:
        low = re.match(r"UR\d+, (UP\d), (UR\d+), ", i.operands)
        high = re.match(rf"UR\d+, (UR\d+), {_DESCRIPTOR_HIGH}, URZ, (UP\d)", i.operands)
        if i.mnemonic == "UIADD3" and low:
            low_halves[low[1]] = low[2]
        elif i.mnemonic == "UIADD3.X" and high:
            if low_halves.get(high[2]) == high[1]:
                yield i, f"takes both halves of a descriptor from {high[1]}"
        else:
            written = {f"UR{register}" for register in _written(i, "UR")}
            low_halves = {carry: half for carry, half in low_halves.items() if half not in written}


def _overwritten_operands(kernel: Kernel) -> Iterator[tuple[Instruction, str]]:
    """Follows every path with the A operands of each group of products that may be in flight."""
    seen = set()
    pending: list[tuple[int, tuple[frozenset[int], ...]]] = [(0, (frozenset(),))]
    while pending:
        if (state := pending.pop()) in seen:
            continue
        seen.add(state)
        start, (*committed, uncommitted) = state
        for i in kernel.blocks[start]:
            if i.mnemonic.startswith("WARPGROUP.DEPBAR"):
                left = int(i.operands.split()[-1], 16)
                committed = committed[-left:] if left else []
                continue
            in_use = uncommitted.union(*committed)
            if in_use and (clobbered := in_use.intersection(_written(i, "R"))):
                yield i, f"overwrites R{min(clobbered)}, which a wgmma may still be reading"
            if i.opcode == "HGMMA":
                uncommitted |= frozenset(_register_operand(i))
                if "gsb0" in i.operands:
                    committed, uncommitted = [*committed, uncommitted][-_MOST_GROUPS:], frozenset()
        pending += [(to, (*committed, uncommitted)) for to in kernel.flow.successors(start)]


def _register_operand(product: Instruction) -> range:
    """The registers of A, which has none when it is in shared memory."""
    match = re.match(r"R\d+, R(\d+)", product.operands)
    return range(int(match[1]), int(match[1]) + 4) if match else range(0)


def _uniform_reads(i: Instruction) -> set[int]:
    if i.opcode == "HGMMA":
        first = int(re.search(r"gdesc\[UR(\d+)", i.operands)[1])
        return set(range(first + 2 if _register_operand(i) else first, first + 4))
    sources = i.operands.partition(",")[2] if _written(i, "UR") else i.operands
    if _WRITES_A_PREDICATE_FIRST.match(i.mnemonic) and re.match(r"U?P\w, UR", i.operands):
        sources = sources.partition(",")[2]
    return {int(register) for register in re.findall(r"(?<![\[\w])UR(\d+)", sources)}


def _written(i: Instruction, bank: str) -> range:
    """The registers of `bank`, "R" or "UR", that `i` writes."""
    operands = i.operands
    if _WRITES_A_PREDICATE_FIRST.match(i.mnemonic):
        operands = re.sub(r"^(!?U?P\w, )+", "", operands)
    first = re.match(rf"{bank}(\d+)(,|$)", operands)
    if first is None or _WRITES_NO_REGISTER.match(i.mnemonic):
        return range(0)
    return range(int(first[1]), int(first[1]) + _result_registers(i.mnemonic))


def _result_registers(mnemonic: str) -> int:
    if shape := re.match(r"HGMMA\.64x(\d+)", mnemonic):
        return int(shape[1]) // 2
    if matrices := re.fullmatch(r"LDSM.*\.([24])", mnemonic):
        return int(matrices[1])
    if ".128" in mnemonic:
        return 4
    return 2 if re.search(r"\.64|\.WIDE|^CS2R$|^D(ADD|MUL|FMA)", mnemonic) else 1
