"""What a kernel does to the scaled products: the soft cap, or a score program as Triton source."""

import functools
import hashlib
import linecache
from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from fastattn.core.mods import program
from fastattn.core.mods.program import BY_DISTANCE, BY_KEY, BY_QUERY, Instruction, Program
from fastattn.kernels import primitives, score_operations, table_gradients
from fastattn.kernels.primitives import scaled_tanh, tanh
from fastattn.kernels.structs import Operands, ScoreHook


@triton.jit
def _capped(p: Operands, score: tl.tensor, at: tl.tuple, c: tl.constexpr) -> tl.tensor:
    return scaled_tanh(_over_cap(p, score), score, tl.cast(p.softcap, tl.float32))


@triton.jit
def _cap_gradient(
    p: Operands, score: tl.tensor, d_result: tl.tensor, at: tl.tuple, c: tl.constexpr
) -> tl.tensor:
    capped = tanh(_over_cap(p, score))
    return d_result * tl.fma(-capped, capped, 1.0)


@triton.jit
def _over_cap(p: Operands, score: tl.tensor) -> tl.tensor:
    """score / softcap. Under a huge cap this underflows, which `scaled_tanh` allows for."""
    return score * (1 / tl.cast(p.softcap, tl.float32))


SOFT_CAP = ScoreHook(_capped, _cap_gradient, None)

_EXPRESSIONS = {
    "score": "score",
    "d_result": "d_result",
    "batch": "at.b.to(tl.int64)",
    "head": "at.h.to(tl.int64)",
    "query": "at.i.to(tl.int64)",
    "key": "at.j.to(tl.int64)",
    "distance": "(at.j - at.i).to(tl.int64)",
    "offset": "at.offset.to(tl.int64)",
    "integer": "tl.full((), {number}, tl.int64)",
    "float": "tl.full((), float('{number}'), tl.float32)",
    "integer_constant": "operations.fetch(p.score_constants + {number}, c)",
    "float_constant": (
        "operations.fetch(p.score_constants + {number}, c)"
        ".to(tl.float64, bitcast=True).to(tl.float32)"
    ),
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    **dict.fromkeys(("and", "bit_and"), "{0} & {1}"),
    **dict.fromkeys(("or", "bit_or"), "{0} | {1}"),
    "bit_xor": "{0} ^ {1}",
    **{name: f"operations.{name}({{0}}, {{1}})" for name in ("shift_left", "shift_right", "power")},
    "not": "~{0}",
    "where": "tl.where({0}, {1}, {2})",
    **{name: f"tl.{name}({{0}}, {{1}})" for name in ("minimum", "maximum")},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "exp", "log", "sin", "cos", "floor", "erf")},
    "sqrt": "tl.sqrt_rn({0})",
    "tanh": "primitives.tanh({0})",
    "sigmoid": "1 / (1 + tl.exp(-{0}))",
    "to_float": "{0}.to(tl.float32)",
    "to_double": "{0}.to(tl.float64)",
    "as_double": "{0}.to(tl.float64, bitcast=True)",
    "to_fp32": "{0}",
    "to_bf16": "operations.to_bf16({0})",
    "to_fp16": "{0}.to(tl.float16).to(tl.float32)",
    "to_int32": "{0}.to(tl.int32).to(tl.int64)",
    "to_integer": "operations.to_integer({0})",
    "floor_divide": "operations.floor_divide({0}, {1})",
    "index": "operations.index({0}, {1}, {2}, {3})",
    "load_float": "operations.load(p.score_floats, {0}, c)",
    "load_integer": "operations.load(p.score_integers, {0}, c).to(tl.int64)",
    "load_double": (
        "operations.load(p.score_integers, {1}, c).to(tl.int64).to(tl.float64, bitcast=True)"
    ),
    "dot": "operations.dot(p.score_floats, ({0}, {1}, {2}, {3}), {number}, c)",
}
# Triton's `/` may be 2 ulp off, which would move the floor of 6 / 3. A score has rounding errors of
# its own, so only a quotient that depends on none takes this slower form.
_EXACT_QUOTIENT = "tl.div_rn({0}, {1})"
# The sums of the terms that share an address, by what it varies with. A tile is keys by queries.
_SHARED_SUMS = {
    0: "tl.sum({0})",
    BY_KEY: "tl.sum({0}, 1, keep_dims=True)",
    BY_QUERY: "tl.sum({0}, 0, keep_dims=True)",
    BY_DISTANCE: "gradients.sum_diagonals({0})",
}
_MODULES = {
    "tl": tl,
    "primitives": primitives,
    "operations": score_operations,
    "gradients": table_gradients,
}


@functools.cache
def hook_for(text: str) -> ScoreHook:
    """Generates a program's Triton functions. The source comes from the parsed program, so it holds
    nothing of `text` but numbers."""
    terms = program.needed_for(program.parse(text), program.TABLE_GRADIENTS)
    return ScoreHook(
        _jit("forward", "p, score, at, c", program.forward_part(text)),
        _jit("backward", "p, score, d_result, at, c", program.backward_part(text, False)),
        _jit("add_gradients", "p, score, d_result, at, corner, sums, c", terms) if terms else None,
    )


def _jit(name: str, parameters: str, part: Program) -> Any:
    source = "\n    ".join([f"def {name}({parameters}: tl.constexpr):", *_statements(part)]) + "\n"
    # Triton reads a function's source through `inspect`, which looks here first.
    file = f"<score program {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope: dict[str, Any] = {"__name__": __name__, **_MODULES}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])


def _statements(part: Program) -> Iterator[str]:
    """The program's lines of source. Instruction n gives `v{n}`, which is only as wide as what it
    varies with.

    One that varies by distance fills a tile. For the addresses of gradients, `d{n}` has it once for
    each diagonal. The compiler drops what goes unused, and merges what the three functions repeat.
    """
    by_diagonal = any(
        x.op == "add_gradient" and part[x.operands[0]].varies == BY_DISTANCE for x in part
    )
    scored, decisive = program.scored(part), program.decisive(part)
    for place, x in enumerate(part):
        names = [f"v{n}" for n in x.operands]
        diagonal_names = [f"d{n}" if part[n].varies == BY_DISTANCE else f"v{n}" for n in x.operands]
        number = part[x.operands[4]].number if len(x.operands) > 4 else x.number
        if x.op in ("result", "d_score"):
            yield f"return tl.broadcast({names[0]}, score)[0]"
        elif x.op == "add_gradient":
            shared_sums = _SHARED_SUMS.get(part[x.operands[0]].varies, "{0}")
            terms = shared_sums.format(f"tl.broadcast({names[1]}, score)[0]")
            yield f"gradients.add_terms(p, sums, {diagonal_names[0]}, {terms})"
        elif x.op == "add_dot_gradient":
            a, a_stride, b, b_stride, _, term = names
            varies = part[x.operands[0]].varies
            shared_sums = "{0}" if varies == BY_DISTANCE else _SHARED_SUMS.get(varies, "{0}")
            other = f"operations.load(p.score_floats, {b} + n * {b_stride}, c)"
            yield f"for n in range({number}):"
            terms = shared_sums.format(f"tl.broadcast({term}, score)[0] * {other}")
            yield f"    gradients.add_terms(p, sums, {a} + n * {a_stride}, {terms})"
        else:
            form = _form_of(x, place in scored, place in decisive)
            yield f"v{place} = {form.format(*names, number=number)}"
            if by_diagonal and x.op == "distance":
                yield f"d{place} = (corner + gradients.diagonals_of(score)).to(tl.int64)"
            elif by_diagonal and x.varies == BY_DISTANCE:
                yield f"d{place} = {form.format(*diagonal_names, number=number)}"


def _form_of(x: Instruction, is_scored: bool, is_decisive: bool) -> str:
    if x.op == "divide" and x.type == "f" and not is_scored:
        return _EXACT_QUOTIENT
    if x.op == "multiply" and is_decisive:
        return "operations.rounded_product({0}, {1})"
    if x.op == "power" and x.type == "i":
        return "operations.integer_power({0}, {1})"
    if x.op in ("less", "less_equal", "equal") and not x.varies:
        # The interpreter would broadcast this flag in the dtype of what was compared.
        return f"tl.where({_EXPRESSIONS[x.op]}, 1, 0) != 0"
    return _EXPRESSIONS[x.op]
