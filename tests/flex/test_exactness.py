"""Each operation has torch's value, dtype and gradient, and what decides anything is exact."""

import itertools
import math
import operator
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fastattn
from fastattn.core.mods import operations
from tests.conformance.every_target import each_target
from tests.flex import judging
from tests.flex.sampling import runs_score_functions

pytestmark = pytest.mark.filterwarnings("ignore:score_mod uses", "ignore::RuntimeWarning")

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES = [*FLOATS, *INTEGERS, torch.bool]
REALS = [
    0.0,
    -0.0,
    1,
    -1,
    0.5,
    -1.5,
    2,
    2.5,
    -3,
    0.1,
    9,
    30,
    -30,
    8192,
    1e-3,
    1e10,
    math.inf,
    math.nan,
]
WHOLES = [0, 1, -1, 2, -3, 7, 31, 64, -128, 255, 2**15, 2**24 + 1, -(2**31), 1103515245, 2**62]
NUMBERS = [0, 1, -1, 2, 3, 0.5, 0.1, -2.5, 300, 2**31, 1e-41, True]

# By the names of `operations.Operations`, so that a new one cannot go untested.
UNARY = {
    **{
        name: getattr(torch, name)
        for name in [
            *("neg", "abs", "sign", "square", "reciprocal", "floor", "ceil", "trunc", "round"),
            *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "tanh"),
            *("sigmoid", "sin", "cos", "tan", "erf", "relu", "logical_not", "bitwise_not"),
        ]
    },
    **{x: getattr(F, x) for x in ("gelu", "silu", "softplus", "logsigmoid", "elu", "leaky_relu")},
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus with settings": lambda x: F.softplus(x, 2.0, 3.0),
    **{f"to {dtype}": operator.methodcaller("to", dtype) for dtype in DTYPES},
    **{f"pow {n}": (lambda x, n=n: x**n) for n in (0, 1, 2, 3, -2, 0.5, 1.5, -0.5, 1.7, 11)},
    "pow of a number": lambda x: 2**x,
    "rdiv": lambda x: 3 / x,
    "sub from a number": lambda x: 0.1 - x,
    "mul by a number": lambda x: x * 0.1,
    "clamp to numbers": lambda x: x.clamp(0, 2),
    "detach": lambda x: x.detach() * x,
    "masked_fill": lambda x: x.masked_fill(x > 1, 3),
    "new_ones": torch.ones_like,
    "new_zeros": torch.zeros_like,
    "full_like": lambda x: torch.full_like(x, 2.7),
    "new_full": lambda x: x + x.new_full((), 2),
    "new_tensor": lambda x: x + x.new_tensor(2),
}
BINARY = {
    **{
        x: getattr(operator, x)
        for x in ("add", "sub", "mul", "pow", "lt", "le", "gt", "ge", "eq", "ne")
    },
    **{
        name: getattr(torch, name)
        for name in [
            *("div", "minimum", "maximum", "clamp_min", "clamp_max"),
            *(f"{kind}_{x}" for kind in ("logical", "bitwise") for x in ("and", "or", "xor")),
        ]
    },
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
    # A divisor of 0 raises, and the most negative integer over -1 stops torch's process.
    "floor_divide": lambda x, y: (x // _divisor(y)).detach(),
    "remainder": lambda x, y: x % _divisor(y),
    "fmod": lambda x, y: torch.fmod(x, _divisor(y)),
    "div towards zero": lambda x, y: torch.div(x, _divisor(y), rounding_mode="trunc"),
    "where": lambda x, y: torch.where(x > 0, x, y),
    "clamp": lambda x, y: x.clamp(y, y + 1),
}
OPERATIONS = UNARY | BINARY
# These have no instructions, so that torch computes a line of them or the whole function.
OTHERS = {"atan": torch.atan, "frac": torch.frac}


def _divisor(y):
    return torch.where((y == 0) | (y == -1), torch.ones_like(y), y) if torch.is_tensor(y) else 3


def edge_values(dtype):
    if dtype.is_floating_point:
        return torch.tensor(REALS, dtype=torch.float64).to(dtype)
    return torch.tensor(WHOLES).to(dtype)


def by_kernel(score_mod, scores, keys, target, offset=0, is_seen=True):
    """The function's values at (i, keys[i]). Each query sees one key, so they are the row's lse."""
    rows, k = len(keys), scores.new_ones(1, 1, 5, 1)
    mask = (F.one_hot(keys, 5).bool() & torch.as_tensor(is_seen).view(-1, 1)).to(scores.device)
    options = {"mask": mask[None, None], "q_offset": offset, "scale": 1.0, "return_lse": True}
    with warnings.catch_warnings(record=True):
        is_fused = (
            "score_mod uses"
            not in fastattn.explain(
                scores.view(1, 1, rows, 1), k, k, score_mod=score_mod, q_offset=offset
            ).why
        )
    backend = target.backend if is_fused else "reference"
    q = scores.view(1, 1, rows, 1)
    lse = fastattn.attention(q, k, k * 0, score_mod=score_mod, backend=backend, **options)[1]
    return lse[0, 0].cpu(), is_fused


def as_score(x):
    """A float that tells any two values apart, nearly."""
    return x if x.is_floating_point() else (x.long() % 1000003).float()


def as_lse(x, dtype):
    x = x.to(dtype)
    return x.masked_fill(x == math.inf, math.nan)


def test_every_operation_is_drawn():
    public = {name for name in vars(operations.Operations) if not name.startswith("_")}
    assert public - {name.split()[0] for name in OPERATIONS} == {"with_slope"}


def check_one(name, dtypes, score_dtype, target):
    """Gives whether it was fused, or None if torch does not have it in these dtypes."""
    function, dtypes = OPERATIONS[name], dtypes[: 1 + (name in BINARY)]
    columns = list(zip(*itertools.product(*map(edge_values, dtypes)), strict=True))
    operands = [torch.stack(x).requires_grad_(x[0].is_floating_point()) for x in columns]
    trained, keys = [x for x in operands if x.requires_grad], torch.arange(len(operands[0])) % 5
    try:
        exact = function(*operands)
    except (RuntimeError, TypeError):
        return None
    expected = as_score(exact)
    tables = [x[:, None].expand(-1, 5).to(target.device) for x in operands]

    def score(_, b, h, i, j):
        return as_score(function(*(table[i, j] for table in tables)))

    zeros = torch.zeros(len(keys), dtype=score_dtype, device=target.device)
    found, is_fused = by_kernel(score, zeros, keys, target)
    coarsest = max(torch.finfo(x).eps for x in (expected.dtype, score_dtype))
    eps = coarsest * (1 if coarsest > 1e-4 else 40) * exact.is_floating_point()
    near = {"rtol": eps, "atol": eps * 1e-6, "equal_nan": True}
    # torch's own GELU cancels, and at infinity gives NaN or not, by its vector width.
    compared = operands[0].isfinite() if "gelu" in name else keys >= 0
    if "pow" in name and exact.dtype == torch.float16:  # its root of -0 differs from fp32's
        compared = operands[0] != 0
    near["atol"] = eps if "gelu" in name else near["atol"]
    wanted = as_lse(expected.detach(), score_dtype)
    torch.testing.assert_close(found.detach()[compared], wanted[compared], **near)

    if expected.requires_grad:
        is_seen = wanted.isfinite() & torch.stack([x.double().abs() < 2**24 for x in operands]).all(
            0
        )
        found = by_kernel(score, zeros, keys, target, is_seen=is_seen)[0]
        pairs = [
            torch.autograd.grad(x[is_seen].sum(), trained, materialize_grads=True)
            for x in (found, expected)
        ]
        for ours, theirs in zip(*pairs, strict=True):
            eps = max(coarsest, torch.finfo(ours.dtype).eps)
            eps *= 8 if eps > 1e-4 else 80
            # In 16 bits, torch rounds each step of a slope. A score's dtype bounds ours.
            fits = is_seen & (theirs.abs() < (1e3 if eps > 1e-3 else 1e30))
            torch.testing.assert_close(ours[fits], theirs[fits], rtol=eps, atol=eps)
    return is_fused


def has_kernel(target):
    return runs_score_functions(target) and "qemu" not in target.name


@each_target(has_kernel)
@pytest.mark.parametrize("name", [pytest.param(x, marks=pytest.mark.full) for x in OPERATIONS])
def test_an_operation_in_every_dtype(target, launches, name):
    for dtype in DTYPES:
        check_one(name, [dtype, dtype], torch.float32, target)


@each_target(lambda target: has_kernel(target) and target.backend != "triton")
def test_every_operation_is_fused_in_fp32_or_int64(target, launches):
    for name in OPERATIONS:
        fused = [check_one(name, [x, x], torch.float32, target) for x in (FLOATS[0], INTEGERS[0])]
        assert True in fused, name


@each_target(has_kernel)
def test_an_operation_on_any_dtypes(target, launches):
    score_dtypes = [x for x in FLOATS[:2] if x in target.limits.dtypes]

    @settings(max_examples=8 if target.name == "triton-interpreter" else 60)
    @given(
        st.sampled_from(list(OPERATIONS)),
        st.lists(st.sampled_from(DTYPES), min_size=2, max_size=2),
        st.sampled_from(score_dtypes),
    )
    def check(name, dtypes, score_dtype):
        assume(check_one(name, dtypes, score_dtype, target) is not None)

    check()


# A program is a tree of (name, *operands), with numbers and the names of indices as its leaves.
LEAVES = st.one_of(
    st.sampled_from(["score", "h", "i", "j", "j - i"]),
    st.tuples(
        st.just("table"), st.sampled_from(DTYPES), st.sampled_from(["i", "j", "j - i", "ij"])
    ),
)
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.tuples(st.sampled_from([*UNARY, *OTHERS]), inner),
        st.tuples(st.sampled_from(list(BINARY)), inner, inner | st.sampled_from(NUMBERS)),
    ),
    max_leaves=5,
)
DECISIONS = st.one_of(
    st.tuples(st.sampled_from(["lt", "le", "eq"]), TREES, TREES | st.sampled_from(NUMBERS)),
    st.tuples(st.sampled_from([f"to {x}" for x in INTEGERS]), TREES),
)


def evaluate(tree, tables, **at):
    if not isinstance(tree, tuple):
        indices = at | {"j - i": at["j"] - at["i"], "ij": at["i"] * 5 + at["j"]}
        return indices.get(tree, tree)
    if tree[0] == "table":
        table = tables[tree[1]]
        return table[evaluate(tree[2], tables, **at) % len(table)]
    return (OPERATIONS | OTHERS)[tree[0]](*(evaluate(x, tables, **at) for x in tree[1:]))


def check_program(tree, rows, offset, target):
    keys, scores = torch.arange(rows) * 3 % 5, torch.arange(rows) * 0.75 - 3
    tables = {dtype: edge_values(dtype) for dtype in DTYPES}
    at = {"h": keys * 0, "i": torch.arange(rows) + offset, "j": keys}
    try:
        expected = as_score(evaluate(tree, tables, score=scores, **at))
    except (RuntimeError, TypeError, OverflowError):
        assume(False)
    tables = {dtype: x.to(target.device) for dtype, x in tables.items()}

    def score(x, b, h, i, j):
        return as_score(evaluate(tree, tables, score=x, h=h, i=i, j=j))

    found = by_kernel(score, scores.to(target.device), keys, target, offset)[0]
    assert torch.equal(found, expected)


@each_target(has_kernel)
def test_what_any_program_decides_is_exact(target, launches):
    @settings(max_examples=10 if target.name == "triton-interpreter" else 80)
    @given(DECISIONS, st.sampled_from([2, 40]), st.sampled_from([0, 8191, 2**27]))
    def check(tree, rows, offset):
        check_program(tree, rows, offset, target)

    check()


def visible(mask_mod, queries, keys):
    mask = fastattn.create_block_mask(mask_mod, None, None, queries, keys, "cpu", 16)
    q, k = torch.zeros(1, 1, queries, 1), torch.zeros(1, 1, keys, 1)
    return fastattn.attention_weights(q, k, mask=mask)[0, 0] > 0


@settings(max_examples=80)
@given(DECISIONS)
def test_any_mask_shows_the_keys_that_it_does_in_torch(tree):
    tables = {dtype: edge_values(dtype) for dtype in DTYPES}

    def function(b, h, i, j):
        return evaluate(tree, tables, score=i * 0.75 - j, h=h, i=i, j=j).long() % 2 == 1

    try:
        expected = function(*(x.expand(1, 1, 32, 64) for x in judging.indices(1, 1, 32, 64)))
    except (RuntimeError, TypeError, OverflowError):
        assume(False)
    assert torch.equal(visible(function, 32, 64), expected[0, 0])


TIMES = torch.from_numpy(1.7e9 + np.arange(40) * 2.5)
IDS = torch.arange(40, dtype=torch.int32) * 1237
CASES = {
    "exp2": lambda i, j: torch.exp2(i % 31).long() == 1 << i % 31,
    "log2": lambda i, j: torch.log2(2.0**i).long() - i,
    "timestamps": lambda i, j: (TIMES[i] - TIMES[j]).abs().float(),
    "a hash in int32": lambda i, j: (IDS[i] * 1103515245 + IDS[j]) % 7,
    "a quotient": lambda i, j: (i / 10 * 10 - i + j / 3).ceil() + (7 / (i + 1.0) * (i + 1) == 7),
    "denormals": lambda i, j: (i * 1e-30 * 1e-10) * (j + 1) > 0,
    "bf16": lambda i, j: (i * 37 + j).bfloat16().float() + (i * 0.3 + j).half().float(),
    "bits": lambda i, j: ((i ^ j) << i * 2 >> j * 17 | ~i & 5) + (j - 2) ** i,
    "powers": lambda i, j: ((j - 2.0) ** (i % 4) - (j - 2) ** (i % 4)).abs() * 1e-30 + 1,
}


@each_target(has_kernel)
@pytest.mark.parametrize("name", CASES)
def test_a_known_hard_case_is_fused_and_exact(target, launches, name, monkeypatch):
    i, j = torch.arange(40), torch.arange(40) % 5
    expected = as_score(CASES[name](i, j))
    for table in ("TIMES", "IDS"):
        monkeypatch.setitem(globals(), table, globals()[table].to(target.device))
    zeros = torch.zeros(40, device=target.device)
    found, is_fused = by_kernel(lambda x, b, h, *at: as_score(CASES[name](*at)), zeros, j, target)
    assert is_fused
    assert torch.equal(found, expected)


def test_a_mask_finds_every_power_of_two():
    found = visible(lambda b, h, i, j: (j + 1).log2() % 1 == 0, 1, 40000)
    assert (found[0].nonzero()[:, 0] + 1).tolist() == [2**n for n in range(16)]
