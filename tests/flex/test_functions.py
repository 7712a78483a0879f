"""What a score function may do, and what happens to one that does more."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fastattn
from fastattn.core.mods import lowering
from tests.conformance.every_target import each_target
from tests.flex import judging, patterns
from tests.flex.patterns import Setting
from tests.flex.sampling import on_each_target, runs_score_functions

pytestmark = pytest.mark.filterwarnings("error:score_mod uses")


def in_place(x, b, h, i, j):
    y = x * 1
    y += 0.01 * j
    y *= 0.5
    return y


FUSED = {
    "arithmetic": lambda x, b, h, i, j: (1 - x) / (2 + h) + -x * b - 3 / (i + 1) + (+x),
    "comparisons": lambda x, b, h, i, j: x + (i < j) + (i <= 5) * 2 - (j >= 7) * (x > 0.5).float(),
    "equality": lambda x, b, h, i, j: (
        x + (i == j) * 3 + (j != 2 * i) + (j / 2 == 3.0) + (j / 2 <= 4)
    ),
    "logic": lambda x, b, h, i, j: x + (((i > 3) ^ (j > 9)) | ~(i > j) & torch.logical_not(j)),
    "where": lambda x, b, h, i, j: torch.where(j % 3 == 0, x, x.where(i > j, -math.inf)),
    "where on integers": lambda x, b, h, i, j: x + torch.where(i > j, i, -j) / 16,
    "masked_fill": lambda x, b, h, i, j: x.masked_fill(j == 4, -2.0),
    "clamp": lambda x, b, h, i, j: x.clamp(-0.5, 1) + x.clamp(max=0) + (i - j).clamp_min(-3) / 8,
    "extremes": lambda x, b, h, i, j: torch.maximum(x, -2 * x) + torch.min(i, j) / 32 + F.relu(x),
    "abs and sign": lambda x, b, h, i, j: abs(x) + (i - 2 * j).abs() / 64 + (i - j).sign(),
    "floor division": lambda x, b, h, i, j: x + ((i - j) // 3 + (j - 9) // (-1 - h)) / 16,
    "truncation": lambda x, b, h, i, j: x + torch.div(i - j, 7, rounding_mode="trunc") / 4,
    "remainder": lambda x, b, h, i, j: x + ((i - j) % 5 + torch.fmod(i - j, 4) + 9 % (j + 1)) / 4,
    "exp and log": lambda x, b, h, i, j: (x / 2).exp() + torch.log(1 + x * x) + x.abs().log1p(),
    "sigmoid": lambda x, b, h, i, j: torch.sigmoid(10 * x).log() / 10 + x.tanh(),
    "powers": lambda x, b, h, i, j: x**2 / 4 + 2 ** (x / 2) + (x * x + 1) ** -1.5 + (j + 1).rsqrt(),
    "waves": lambda x, b, h, i, j: x.sin() + torch.cos(x + j / 8) + torch.log2(i + 1.0),
    "rounding": lambda x, b, h, i, j: (
        x + ((i - j) / 8).floor() / 4 + (j / 8).ceil() + (-j / 4).long() / 8
    ),
    "large products": lambda x, b, h, i, j: x + (i * 2**31 + j * 2**33) % 7 / 2,
    "bytes wrap": lambda x, b, h, i, j: x + (i.to(torch.uint8) - j.to(torch.uint8)) / 128,
    "no score": lambda x, b, h, i, j: (i - j) % 3,
    "the score itself": lambda x, b, h, i, j: x,
    "in place": in_place,
    "activations": lambda x, b, h, i, j: F.gelu(x) + F.silu(-x) + F.softplus(x) + (x / 9).tan(),
    "any power": lambda x, b, h, i, j: (x * x + 0.1) ** (0.3 + h / 9) + 1.1**x + 2 ** (i % 3) / 4,
    "bits": lambda x, b, h, i, j: x + ((i ^ j) & 7 | ~i >> 3 << h) / 8,
    "buckets": lambda x, b, h, i, j: x + (((i - j).abs() + 1.0).log() / math.log(4) * 2).long(),
    "a line that torch computes": lambda x, b, h, i, j: x * torch.lgamma(j / 9 + h + 1) / 4,
    "detach": lambda x, b, h, i, j: x * x.detach().sigmoid(),
}


@on_each_target(
    "name",
    FUSED,
    ["logic", "powers", "no score", "buckets"],
    runs_score_functions,
)
def test_an_operation_is_fused(target, launches, name):
    s = Setting(2, 2, 20, 40, target.device)
    judging.verify(lambda s: FUSED[name], s=s, backend=target.backend)
    assert launches() > 0


def test_every_way_of_capturing_a_tensor():
    def score(s):
        gain, grid, offsets = (
            s.parameter(),
            s.parameter(7, 5).T,
            s.integers(5, s.keys).to(torch.int8),
        )
        shared = s.parameter(s.keys)
        flags = (s.integers(2, 1, s.keys) > 0).expand(s.queries, -1)
        return lambda x, b, h, i, j: (
            x * gain
            + grid[offsets[j].long() - 3, -1]
            + (shared * 2)[j] * shared[-1 - j]
            + flags[i, j]
        )

    judging.verify(score, patterns.causal)


def test_unpacking_a_row_of_a_table():
    points = torch.randn(40, 2)

    def score(x, b, h, i, j):
        (x0, y0), x1, y1 = points[i], points[j][0], points[j][1]
        return x - (x0 - x1).square() - (y0 - y1).square()

    q, k, v = torch.randn(3, 1, 2, 40, 16)
    expected = fastattn.attention(q, k, v, bias=-(torch.cdist(points, points)[None, None] ** 2))
    torch.testing.assert_close(fastattn.flex_attention(q, k, v, score), expected)


_STEPS = [
    lambda x, n: x + n / 16,
    lambda x, n: x * (n % 3) / 2,
    lambda x, n: torch.where(n % 2 == 0, x, x.tanh()),
    lambda x, n: x - (n // 4).clamp(-2, 2),
    lambda x, n: x.sigmoid() * (n > 3),
]
_INDICES = [
    lambda b, h, i, j: i,
    lambda b, h, i, j: j - b,
    lambda b, h, i, j: (i + h) - (j - 2),
    lambda b, h, i, j: (j - i) - (i - j),
    lambda b, h, i, j: i + j,
    lambda b, h, i, j: h + 1,
]


@given(
    st.lists(
        st.tuples(st.sampled_from(_STEPS), st.sampled_from(_INDICES), st.booleans()), max_size=5
    ),
    st.sampled_from([2, 17, 70]),
)
def test_any_chain_of_operations(chain, queries):
    def score(s):
        table = s.parameter(11)

        def function(x, *at):
            for step, index, reads_table in chain:
                x = step(x + table[index(*at) % 11] if reads_table else x, index(*at))
            return x

        return function

    judging.verify(score, s=Setting(2, 2, queries, 101), dtype=torch.float32)


def test_new_values_lengths_and_closures_make_no_new_program():
    def run(length, gain):
        table = torch.randn(length, requires_grad=True)
        q, k, v = torch.randn(3, 1, 2, length, 8)

        def score(x, b, h, i, j):
            return x * gain + table[length - 1 - j]

        found = fastattn.flex_attention(q, k, v, score)
        torch.testing.assert_close(found, judging.formula(q, k, v, score)[0])
        return lowering._lowered.cache_info().misses

    assert run(10, 0.5) == run(1, 1.0) == run(77, 2.0)


def test_a_name_that_is_bound_anew_is_read_anew():
    q, k, v = torch.randn(3, 1, 2, 30, 8)

    def score(x, b, h, i, j):
        return x + table[j]

    for _ in range(2):
        table = torch.randn(30)
        expected = fastattn.attention(q, k, v, bias=table.view(1, 1, 1, 30))
        torch.testing.assert_close(fastattn.flex_attention(q, k, v, score), expected)


TABLE = torch.arange(10.0)
FAULTS = {
    "by key": lambda x, b, h, i, j: x + TABLE[j],
    "negative": lambda x, b, h, i, j: x + TABLE[-1 - j],
    "by distance": lambda x, b, h, i, j: x + TABLE[i - j],
    "far out": lambda x, b, h, i, j: x + TABLE[i * j * 2**40],
    "inner axis": lambda x, b, h, i, j: x + TABLE.view(5, 2)[0, j % 3],
    "division": lambda x, b, h, i, j: x + i // (j - 5),
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.parametrize("name", FAULTS)
def test_an_index_out_of_range_raises(name, queries, backend):
    q, (k, v) = torch.randn(1, 1, queries, 8), torch.randn(2, 1, 1, 100, 8)
    with pytest.raises(IndexError, match="score_mod indexes a tensor out of range"):
        fastattn.flex_attention(q, k, v, FAULTS[name], backend=backend)


@each_target(runs_score_functions)
def test_what_the_function_makes_of_a_hidden_score_does_not_count(target, launches):
    """There the index is out of range, and the logarithm and its slope are not finite."""

    def score(s):
        table = s.parameter(9)
        return lambda x, b, h, i, j: x * torch.log(i - j + 1.0) + table[i - j]

    def safe(s):
        function = score(s)
        return lambda x, b, h, i, j: function(x, b, h, i, j.clamp(i - 8, i))

    def attend(q, k, v, function, *rest, **options):
        table = function.__closure__[0].cell_contents
        return fastattn.flex_attention(q, k, v, table, *rest, **options)

    def window(s):
        return lambda b, h, i, j: (i >= j) & (i - j < 9)

    s = Setting(1, 2, 70, 70, target.device)
    judging.verify(safe, window, s, attend=attend, backend=target.backend)
    assert launches() > 0


@each_target(lambda target: target.backend == "cpu")
@pytest.mark.parametrize("queries", [2, 70])
def test_a_table_too_large_for_the_cache_is_read_within_its_bounds(target, queries, launches):
    def score(s):
        table = s.parameter(queries, 5000)
        return lambda x, b, h, i, j: x + table[i, 49 * j]

    judging.verify(score, s=Setting(1, 2, queries, 101), backend="cpu")
    assert launches() > 0
    if "qemu" not in target.name:  # an exception cannot come back from the emulated process
        with pytest.raises(IndexError, match="out of range"):
            judging.verify(score, s=Setting(1, 2, queries, 104), backend="cpu")


SIZES = torch.tensor([0, 3, 7])
DIVISIONS = {
    "//": lambda i, j, n: i // n,
    "%": lambda i, j, n: i % n,
    "of a number": lambda i, j, n: 20 // n + 20 % n,
    "in place": lambda i, j, n: (i + j + n).remainder_(n),
    "fmod": lambda i, j, n: torch.fmod(j, n) + torch.div(i, n, rounding_mode="floor"),
}


@pytest.mark.parametrize("name", DIVISIONS)
def test_a_divisor_may_be_zero_where_no_score_reads_it(name):
    def score(s):
        return lambda x, b, h, i, j: x + DIVISIONS[name](i, j, SIZES[h + 1]) / 8

    judging.verify(score, s=Setting(1, 2, 20, 30), dtype=torch.float32)


def test_gradients_of_captured_tensors_repeat_bit_for_bit():
    s = Setting(3, 4, 300, 300)
    qkv, score = judging.inputs(s, torch.float32), patterns.graph_distance(s)
    before = torch.get_num_threads()
    torch.set_num_threads(7)
    try:
        runs = [
            torch.autograd.grad(fastattn.flex_attention(*qkv, score).square().sum(), s.trained)[0]
            for _ in range(4)
        ]
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(runs[0], run) for run in runs)


def _dot(s):
    left, right = s.parameter(s.heads, s.queries, 19), s.parameter(s.keys, 19)
    return lambda x, b, h, i, j: x + (left[h, i] * right[j]).sum(-1) / 4


def _dot_of_columns(s):
    left, right = s.parameter(s.queries, 3), s.parameter(3, s.keys)

    def score(x, b, h, i, j):
        # The formula calls it on whole tensors.
        return x * (right[:, j] @ left[i] if x.dim() == 0 else left @ right)

    return score


def _dot_by_distance(s):
    rows, weights = s.parameter(s.queries + s.keys, 5), s.parameter(s.heads, 5)
    return lambda x, b, h, i, j: (
        x + (rows[j - i] * weights[h]).sum(-1) + (rows[i] * rows[i + j]).sum(-1) / 4
    )


def _distance_of_rows(s):
    points = s.parameter(max(s.queries, s.keys), 3)
    return lambda x, b, h, i, j: x - (points[i] - points[j]).norm(dim=-1) * points[j].mean(-1)


def _sinusoids(s):
    rates = s.parameter(32)
    return lambda x, b, h, i, j: x + ((j - i).unsqueeze(-1) * rates / 16).cos().sum(-1) / 4


@on_each_target(
    "score",
    [_dot, _dot_of_columns, _dot_by_distance, _distance_of_rows, _sinusoids],
    [_dot_of_columns],
    runs_score_functions,
)
@pytest.mark.parametrize("queries", [2, 70])
def test_captured_rows(target, launches, score, queries):
    judging.verify(score, s=Setting(1, 2, queries, 101, target.device), backend=target.backend)
    assert launches() > 0


def test_a_table_that_does_not_reach_the_result_gets_no_gradient():
    unused, compared, used, rounded = (torch.ones(2, requires_grad=True) for _ in range(4))

    def score(x, b, h, i, j):
        unused[h]
        return x * used[h] + (compared[h] > j) + used[h].new_ones(()) * rounded[h].floor()

    for _ in range(2):  # the second call follows a plan
        q = torch.randn(1, 2, 8, 4)
        out = fastattn.flex_attention(q, q, q, score).square().sum()
        found = torch.autograd.grad(out, (unused, compared, used, rounded), allow_unused=True)
        assert [x is None for x in found] == [True, True, False, False]


def test_a_line_that_torch_computes_raises_only_for_a_visible_fault():
    q, table = torch.randn(1, 1, 20, 4), torch.arange(1.0, 11)

    def score(x, b, h, i, j):
        return x + table[j].log2().floor()

    found = fastattn.attention(q, q, q, score_mod=score, kv_lengths=[10])
    bias = table.log2().floor().view(1, 1, 1, 10)
    torch.testing.assert_close(found, fastattn.attention(q, *[q[:, :, :10]] * 2, bias=bias))
    with pytest.raises(IndexError, match="out of range"):
        fastattn.attention(q, q, q, score_mod=score, kv_lengths=[11])


def _into_one_tensor(x, b, h, i, j):
    total = torch.zeros(())
    total.add_(x)
    return total


@pytest.mark.parametrize(
    ("score", "error", "message"),
    [
        (lambda x, b, h, i, j: x if i > j else -x, TypeError, "use torch.where"),
        (lambda x, b, h, i, j: x + [1, 2][h], TypeError, "a list's index"),
        (lambda x, b, h, i, j: 1.0, TypeError, "must return a tensor"),
        (lambda x, b, h, i, j: x + TABLE, TypeError, r"not shape \(10,\)"),
        (lambda x, b, h, i, j: TABLE[j / 2], TypeError, "not with integers"),
        (lambda b, h, i, j: i > j, TypeError, "4 positional arguments but 5"),
        (lambda x, b, h, i, j: x + torch.equal(i, j), TypeError, "into Python values"),
        (_into_one_tensor, TypeError, "for each score to one tensor"),
        (lambda x, b, h, i, j: x * torch.rand(()), RuntimeError, "calls rand, but"),
        (lambda x, b, h, i, j: x * F.dropout(TABLE)[0], RuntimeError, "calls dropout, but"),
        (lambda x, b, h, i, j: x + torch.randn_like(x), RuntimeError, "no random numbers"),
        (torch.ones(3), TypeError, "score_mod must be a function"),
    ],
)
def test_a_bad_function_is_named(score, error, message):
    with pytest.raises(error, match=message):
        fastattn.flex_attention(*torch.randn(3, 1, 2, 4, 8), score)
