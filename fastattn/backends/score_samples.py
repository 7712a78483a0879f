"""Makes the sample tables on which the self-check runs a user's score program.

The caller's own constants and tables are never used. They change from call to call, reading them
would wait for the GPU, and a verdict must be the same in every process.
"""

import math
import random

import torch

from fastattn.core.mods import gradients, program
from fastattn.core.mods.builder import Builder
from fastattn.core.mods.evaluation import Evaluation, Points
from fastattn.core.mods.program import Program, Tables

_TABLE_LENGTH = 8192
# Of every indexed axis. Hardly any index is then out of range, and addresses are clamped anyway.
_AXIS_SIZE = 2**20
# The seed of the constants, and a factor on the floats. Smaller floats suit slopes that multiply a
# position. They come last, since they could hide a table that is read wrongly.
_DRAWS = [*((seed, 1.0) for seed in range(24)), *((n % 2, 2.0**-n) for n in range(1, 12))]
_IDEAL_SPREAD = 2.0  # of a row's scores: many keys have weight, and yet they differ
_NUDGE = 2.0**-18  # far more than any fp32 operation's rounding


def tables_for(
    text: str, shape: tuple[int, int, int, int], dtype: torch.dtype, integer_dtype: torch.dtype
) -> Tables:
    """Seeded tables on the CPU, under which the program suits scores of this (B,H,L,S) shape.

    All numbers are positive but for some zeros among the integers, for the sake of logarithms,
    roots and divisions. The constants start near 1, and range further in each draw.
    """
    made, generator = program.parse(text), torch.Generator("cpu").manual_seed(0)
    floats = torch.randn(_TABLE_LENGTH, generator=generator, device="cpu").div(2).exp().to(dtype)
    integers = torch.randint(7, floats.shape, generator=generator, device="cpu").to(integer_dtype)
    b, h, i, j = (torch.arange(size, device="cpu") for size in shape)
    points = Points(b[:, None, None, None], h[:, None, None], i[:: len(i) // 8 + 1, None], j)
    scores = torch.randn([len(x) for x in points], generator=generator, device="cpu")
    draws = []
    for seed, factor in _DRAWS:
        tables = Tables(_constants(made, seed), floats * factor, integers + seed % 2)
        found = Evaluation(program.forward_part(text), tables, points, scores.dtype, score=scores)
        draws.append((_penalty(found, scores.shape), tables))
        if draws[-1][0] < 1:
            break
    return min(draws, key=lambda draw: draw[0])[1]


def _constants(made: Program, seed: int) -> torch.Tensor:
    choose, octaves = random.Random(seed), min(1 + seed / 2, 9)
    values = {}
    for x in made:
        if x.op == "integer_constant":
            values[x.number] = round(2 ** choose.uniform(1, 1 + octaves))
        elif x.op == "float_constant":
            number = 2 ** choose.uniform(-octaves, octaves)
            bits = torch.tensor(number, dtype=torch.float64, device="cpu").view(torch.int64)
            values[x.number] = int(bits)
    for x in made:
        if x.op == "index":
            size, stride = (made[place] for place in x.operands[2:])
            for operand, value in ((size, _AXIS_SIZE), (stride, choose.randint(1, 5))):
                if operand.op == "integer_constant":
                    values[operand.number] = value
    places = range(int(max(values, default=0)) + 1)
    return torch.tensor([values.get(place, 0) for place in places], device="cpu")


def _penalty(found: Evaluation, shape: torch.Size) -> float:
    """A penalty for how poorly these results would test a kernel. Below 1 is good."""
    try:
        found.refuse_faults("score_mod", lambda: True)
    except IndexError:
        return math.inf
    result = found.outputs["result"].expand(shape).double()
    is_hidden = result.isneginf()
    result = result.masked_fill(is_hidden, math.nan)
    spread = float((result - result.nanmean(-1, keepdim=True)).square().nanmean().sqrt())
    if not (0 < spread < math.inf and (result.isfinite() | is_hidden).all()):
        return math.inf
    return abs(math.log(spread / _IDEAL_SPREAD)) + float(is_hidden.double().mean())


def nudged(text: str, sign: int, score_error: float) -> str:
    """The program with each float slightly off, as another order or kind of rounding leaves it.

    `score_error` is added to the score. The two signs push each other value opposite ways, so one
    of them crosses any threshold that is near.
    """
    build, choose = Builder(), random.Random(0)
    places: list[int] = []
    for x in program.parse(text):
        value = build.emit(x.op, *(places[operand] for operand in x.operands), number=x.number)
        if x.op == "score":
            value = build.add(value, build.number(score_error))
        elif x.type == "f" and x.operands:
            error = sign * choose.choice((-1, 1)) * choose.uniform(0.5, 1) * _NUDGE
            value = build.multiply(value, build.number(1 + error))
        places.append(value)
    return program.to_text(tuple(build.instructions))


def smooth_program(reads_floats: bool) -> str:
    """3 tanh(score), plus floats[|key - query|]. No rounding can change its results by much."""
    build = Builder()
    result = build.multiply(build.number(3), build.emit("tanh", build.emit("score")))
    if reads_floats:
        entry = build.emit("load_float", build.emit("abs", build.emit("distance")))
        result = build.add(result, entry)
    build.emit("result", result)
    gradients.append_backward(build, result)
    return program.to_text(build.finish())
