"""A mask or score function as a list of scalar instructions, which every back end can run.

Each instruction gives one value, and names its operands by their places in the list. A value is a
float ("f", in the dtype of scores), a 64-bit integer ("i") or a flag ("b"). A program's text holds
no size and no number of the user's. Those are in `Tables`, so changing them compiles nothing.
"""

import functools
from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor

# The operands' types and the result's. T is "f" or "i", and the same throughout.
SIGNATURES = {
    "score": ":f",
    "d_result": ":f",  # the gradient of the result
    **dict.fromkeys(("batch", "head", "query", "key"), ":i"),
    "distance": ":i",  # key - query
    # These four take a number: the value itself, or its place in `Tables.constants`.
    **dict.fromkeys(("integer", "integer_constant"), ":i"),
    **dict.fromkeys(("float", "float_constant"), ":f"),
    **dict.fromkeys(("add", "subtract", "multiply"), "TT:T"),
    "abs": "T:T",
    **dict.fromkeys(("less", "less_equal", "equal"), "TT:b"),
    "where": "bTT:T",
    **dict.fromkeys(("and", "or"), "bb:b"),
    "not": "b:b",
    **dict.fromkeys(("minimum", "maximum"), "ii:i"),
    "floor_divide": "ii:i",  # a divisor of 0 is a fault, and counts as 1
    "divide": "ff:f",
    **dict.fromkeys(("exp", "log", "tanh", "sigmoid", "sqrt", "sin", "cos", "floor"), "f:f"),
    "to_float": "i:f",
    "to_integer": "f:i",  # towards zero
    # (start, index, size, stride) gives start + index * stride. A negative index counts from the
    # end. One out of range is a fault, and counts as 0.
    "index": "iiii:i",
    # An address is clamped to its table.
    "load_float": "i:f",
    "load_integer": "i:i",
    # The outputs. A mask's result is a flag.
    "result": "f:",
    "visible": "b:",
    "d_score": "f:",
    "add_gradient": "if:",  # adds to the gradient of `Tables.floats` at an address
}
TAKE_A_NUMBER = ("integer", "integer_constant", "float", "float_constant")

# What a value varies with, within one head. Any two of the first three make it a whole tile.
BY_QUERY, BY_KEY, BY_DISTANCE, BY_SCORE = 1, 2, 4, 7
_VARIES = {
    "query": BY_QUERY,
    "key": BY_KEY,
    "distance": BY_DISTANCE,
    **dict.fromkeys(("score", "d_result"), BY_SCORE),
}


class Instruction(NamedTuple):
    op: str
    operands: tuple[int, ...]
    number: float  # for the operations of `TAKE_A_NUMBER`
    type: str  # of its value, and empty for an output
    varies: int


Program = tuple[Instruction, ...]


class Tables(NamedTuple):
    """What a program reads. Its captured tensors lie end to end in the last two."""

    constants: Tensor | None  # int64; a float is held as the bits of its float64
    floats: Tensor | None
    integers: Tensor | None  # uint8, int32 or int64


def instruction(
    earlier: Program | list[Instruction], op: str, operands: tuple[int, ...], number: float = 0
) -> Instruction:
    """The next instruction of a program. Raises ValueError if its operands do not fit."""
    takes, gives = SIGNATURES[op].split(":")
    types = "".join([earlier[x].type if 0 <= x < len(earlier) else "?" for x in operands])
    either = "i" if types.endswith("i") else "f"
    if types != takes.replace("T", either):
        raise ValueError(f"{op} takes operands of types {takes!r}, not {types!r}")
    varies = _VARIES.get(op, 0)
    for operand in operands:
        varies |= earlier[operand].varies
    varies = BY_SCORE if varies.bit_count() > 1 else varies
    return Instruction(op, operands, number, gives.replace("T", either), varies)


def to_text(program: Program) -> str:
    return ";".join(
        " ".join([x.op, *map(str, (x.number,) if x.op in TAKE_A_NUMBER else x.operands)])
        for x in program
    )


@functools.lru_cache(256)
def parse(text: str) -> Program:
    """The inverse of `to_text`. Raises ValueError for anything else."""
    program: list[Instruction] = []
    for line in text.split(";"):
        op, *words = line.split(" ")
        if op not in SIGNATURES:
            raise ValueError(f"a score program has no instruction {line!r}")
        if op in TAKE_A_NUMBER:
            (word,) = words
            program.append(instruction(program, op, (), (float if op == "float" else int)(word)))
        else:
            program.append(instruction(program, op, tuple(map(int, words))))
    return tuple(program)


def needed_for(program: Program, outputs: Collection[str]) -> Program:
    """The instructions on which these kinds of output depend, numbered anew."""
    kept = {place for place, x in enumerate(program) if x.op in outputs}
    for place in reversed(range(len(program))):
        if place in kept:
            kept.update(program[place].operands)
    places = {old: new for new, old in enumerate(sorted(kept))}
    return tuple(
        program[old]._replace(operands=tuple(places[x] for x in program[old].operands))
        for old in places
    )


@functools.lru_cache(256)
def forward_part(text: str) -> Program:
    return needed_for(parse(text), ("result", "visible"))


@functools.lru_cache(256)
def backward_part(text: str, with_tables: bool) -> Program:
    """Gives "d_score", and with `with_tables` each "add_gradient"."""
    return needed_for(parse(text), ("d_score", "add_gradient") if with_tables else ("d_score",))


def uses(program: Program, *ops: str) -> bool:
    return any(x.op in ops for x in program)
