"""Checks the block masks and score programs that reach the operator, as from a stored graph."""

import torch

from fastattn.core import checks
from fastattn.core.mods import program
from fastattn.core.mods.cells import SIDE
from fastattn.core.problem import Problem, ceil_div, is_recipe


def check(p: Problem) -> None:
    if p.mask_cells is not None or p.mask_bits is not None:
        _check_cells(p)
    if p.score_program is not None and is_recipe(p.score_program):
        if p.backend != "reference" or p.softcap:
            raise ValueError("a score function that has no program needs the reference back end")
    elif p.score_program is not None:
        _check_program(p, program.parse(p.score_program))


def _check_cells(p: Problem) -> None:
    if p.mask is not None or p.mask_cells is None or p.mask_bits is None:
        raise ValueError("mask_cells and mask_bits go together, in the place of mask")
    if {p.mask_cells.dtype, p.mask_bits.dtype} != {torch.int32} or not len(p.mask_bits):
        raise TypeError("mask_cells and mask_bits must be int32, and not empty")
    sides = ceil_div(p.max_q, SIDE), ceil_div(p.max_k, SIDE)
    shapes: list[checks.Shape] = [(b, h, *sides) for b in (1, p.batch) for h in (1, p.heads)]
    checks.shape("mask_cells", p.mask_cells, shapes)
    checks.shape("mask_bits", p.mask_bits, [(None, SIDE, 2)])


def _check_program(p: Problem, made: program.Program) -> None:
    if p.softcap or p.precision == "int8":
        raise ValueError('a score program goes with neither softcap nor precision="int8"')
    if any(sum(x.op == output for x in made) != 1 for output in ("result", "d_score")):
        raise ValueError("a score program must give one result and one d_score")
    if program.uses(program.needed_for(made, ("result", "visible")), "d_result", "visible"):
        raise ValueError("a score program's result must be a float that needs no gradient's value")
    places = [x.number for x in made if x.op.endswith("_constant")]
    count = 0 if p.score_constants is None else len(p.score_constants)
    if not all(0 <= place < count for place in places):
        raise ValueError(f"the score program reads more than its {count} constants")
    reads = {
        "score_floats": ("load_float", "load_double", "dot", *program.TABLE_GRADIENTS),
        "score_integers": ("load_integer", "load_double"),
    }
    for name, ops in reads.items():
        table = getattr(p, name)
        if program.uses(made, *ops) and (table is None or table.dim() != 1 or not len(table)):
            raise ValueError(f"the score program reads {name}, which must be a list of numbers")
    dtypes = (torch.uint8, torch.int32, torch.int64)[2 * program.uses(made, "load_double") :]
    if p.score_integers is not None and p.score_integers.dtype not in dtypes:
        raise TypeError(f"score_integers must have one of the dtypes {dtypes}")
