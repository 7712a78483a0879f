"""A mask or score function as a list of scalar instructions, which every back end can run.

Each instruction gives one value, and names its operands by their places in the list. A value is a
float ("f", in the dtype of scores), a double ("d"), a 64-bit integer ("i") or a flag ("b"). A
program's text holds none of the user's lengths or numbers. Those are in `Tables`, so changing them
compiles nothing. Exported models store this text, so an instruction never changes its meaning.
"""

import functools
from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor

# The operands' types and the result's, for each form that an instruction has.
SIGNATURES = {
    "score": ":f",
    "d_result": ":f",  # the gradient of the result
    **dict.fromkeys(("batch", "head", "query", "key"), ":i"),
    "distance": ":i",  # key - query
    "offset": ":i",  # the position of the sequence's first query
    # These four take a number: the value itself, or its place in `Tables.constants`.
    **dict.fromkeys(("integer", "integer_constant"), ":i"),
    **dict.fromkeys(("float", "float_constant"), ":f"),
    **dict.fromkeys(("add", "subtract", "multiply"), "ff:f dd:d ii:i"),
    "abs": "f:f d:d i:i",
    **dict.fromkeys(("less", "less_equal", "equal"), "ff:b dd:b ii:b"),
    "where": "bff:f bdd:d bii:i",
    **dict.fromkeys(("and", "or"), "bb:b"),
    "not": "b:b",
    **dict.fromkeys(("minimum", "maximum", "bit_and", "bit_or", "bit_xor"), "ii:i"),
    **dict.fromkeys(("shift_left", "shift_right"), "ii:i"),  # a count outside 0 to 63 acts as 64
    "floor_divide": "ii:i",  # a divisor of 0 is a fault, and counts as 1
    "divide": "ff:f dd:d",
    "floor": "f:f d:d",
    "power": "ff:f ii:i",
    **dict.fromkeys(("exp", "log", "tanh", "sigmoid", "sqrt", "sin", "cos", "erf"), "f:f"),
    "to_float": "i:f d:f",
    "to_double": "i:d f:d",
    "to_integer": "f:i d:i",  # towards zero
    "as_double": "i:d",  # the same bits
    # These round, or wrap around, as a narrower dtype would.
    **dict.fromkeys(("to_fp32", "to_bf16", "to_fp16"), "f:f"),
    "to_int32": "i:i",
    # (start, index, size, stride) gives start + index * stride. A negative index counts from the
    # end. One out of range is a fault, and counts as 0.
    "index": "iiii:i",
    # An address is clamped to its table.
    "load_float": "i:f",
    "load_integer": "i:i",
    # Its bits lie in the integers, at the second address. Its gradient goes to the first.
    "load_double": "ii:d",
    # Of two rows of floats: the address and stride of each, and their length as an "integer".
    "dot": "iiiii:f",
    # The outputs. A mask's result is a flag.
    "result": "f:",
    "visible": "b:",
    "d_score": "f:",
    "add_gradient": "if:",  # adds to the gradient of `Tables.floats` at an address
    "add_dot_gradient": "iiiiif:",  # adds a multiple of the second row to that of the first
    "own_gradient": ":",  # says that the gradients are not the derivatives of the result
}
TABLE_GRADIENTS = ("add_gradient", "add_dot_gradient")
OUTPUTS = ("result", "visible", "d_score", *TABLE_GRADIENTS, "own_gradient")
LONGEST_DOT = 1024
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
    """The data that a program reads. Its captured tensors lie end to end in the last two."""

    constants: Tensor | None  # int64; a float is held as the bits of its float64
    floats: Tensor | None
    integers: Tensor | None  # uint8, int32 or int64; a double is held as its bits


def instruction(
    earlier: Program | list[Instruction], op: str, operands: tuple[int, ...], number: float = 0
) -> Instruction:
    """Builds and type-checks the next instruction. Raises ValueError if its operands do not fit."""
    forms = dict(form.split(":") for form in SIGNATURES[op].split())
    types = "".join([earlier[x].type if 0 <= x < len(earlier) else "?" for x in operands])
    if types not in forms:
        raise ValueError(f"{op} takes operands of types {' or '.join(forms)}, not {types!r}")
    if op in TABLE_GRADIENTS and earlier[operands[-1]].varies != BY_SCORE:
        raise ValueError(f"the last of the operands of {op} must come from d_result")
    if op in ("dot", "add_dot_gradient"):
        length = earlier[operands[4]]
        if length.op != "integer" or not 0 < length.number <= LONGEST_DOT:
            raise ValueError(f"the operands of {op} must give a length up to {LONGEST_DOT}")
    varies = _VARIES.get(op, 0)
    for operand in operands:
        varies |= earlier[operand].varies
    varies = BY_SCORE if varies.bit_count() > 1 else varies
    return Instruction(op, operands, number, forms[types], varies)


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
    """The instructions that give "d_score", and with `with_tables` the gradients of the floats."""
    return needed_for(parse(text), ("d_score", *TABLE_GRADIENTS) if with_tables else ("d_score",))


def scored(program: Program) -> set[int]:
    """The places of the values that depend on the score or on its gradient."""
    found: set[int] = set()
    for place, x in enumerate(program):
        if x.op in ("score", "d_result") or found.intersection(x.operands):
            found.add(place)
    return found


def decisive(program: Program) -> set[int]:
    """The places of the floats whose last bit may decide a comparison or an integer.

    A kernel must round these as IEEE 754 does, with no fused multiply-add and with denormals. One
    that depends on the score is left out, since the score has rounding errors of its own.
    """
    found: set[int] = set()
    for place, x in reversed(list(enumerate(program))):
        if place in found or x.op in ("less", "less_equal", "equal", "floor", "to_integer"):
            found.update(n for n in x.operands if program[n].type in "fd")
    return found - scored(program)


def tile_numbers(program: Program) -> list[int]:
    """Allocates a tile to each value that varies by score, and reuses it after its last reader."""
    last_uses = {operand: place for place, x in enumerate(program) for operand in x.operands}
    numbers: list[int] = []
    free: list[int] = []
    count = 0
    for place, x in enumerate(program):
        if x.varies == BY_SCORE and x.operands and x.type and not free:
            free, count = [count], count + 1
        numbers.append(free.pop() if x.varies == BY_SCORE and x.operands and x.type else -1)
        free += [numbers[n] for n in set(x.operands) if last_uses[n] == place and numbers[n] >= 0]
    return numbers


def uses(program: Program, *ops: str) -> bool:
    return any(x.op in ops for x in program)
