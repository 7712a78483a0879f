"""`precision="int8"` in Triton keeps the bound and the properties that the CPU's kernels keep."""

import contextlib
import functools
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

import fastattn
from benchmarks.gpu_counts.examples import example
from fastattn.conformance import CaseInputs, make_call, option_cases, random_case
from fastattn.core.arguments import Packing
from tests.conformance.every_target import each_target
from tests.cpu import test_precision as shared
from tests.targets.triton import TARGETS, activate

full = functools.partial(pytest.param, marks=pytest.mark.full)
attention = functools.partial(fastattn.attention, backend="triton")


@contextlib.contextmanager
def rounding():
    """Makes the forward kernel round at any size, and proves that it does."""
    from fastattn.kernels import forward, int8

    with (
        mock.patch.multiple(int8, MIN_LENGTH=1, HEAD_DIMS=range(1, 257)),
        mock.patch.object(forward, "round_keys", wraps=int8.round_keys) as round_keys,
    ):
        yield
    assert round_keys.called


@pytest.fixture
def interpreter():
    with activate(interpreted=True):
        yield


@pytest.fixture
def holds(interpreter, monkeypatch):
    """Checks one of the CPU's properties on one example, since the interpreter is slow."""
    monkeypatch.setattr(shared, "running", lambda kernel, precision: rounding())
    monkeypatch.setattr(fastattn, "attention", attention)
    return lambda test, *example: test.hypothesis.inner_test("triton", "int8", *example)


def cases():
    limits = replace(TARGETS[0].limits, length=300, head_dim=256)
    found = option_cases(limits) + [random_case(limits, seed) for seed in range(20)]
    found = [case for case in found if case.queries > 16 and case.keys]
    return [(full if n % 12 else pytest.param)(case, id=str(case)) for n, case in enumerate(found)]


@each_target(lambda target: target.backend == "triton")
@pytest.mark.parametrize("case", cases())
def test_it_conforms(target, launches, case):
    call = make_call(case, target.device)
    problem = call.problem()
    stays_exact = problem.is_paged or problem.is_empty or problem.max_q <= 16
    with contextlib.nullcontext() if stays_exact else rounding():
        shared.assert_int8_is_within_its_bound(call, *shared.INT8_BOUNDS, "triton")


@pytest.mark.parametrize("hiding", shared.HIDING)
@pytest.mark.parametrize(("token", "size"), [(100, 3.0), full(150, 300.0), full(127, 1e15)])
def test_a_hidden_token_changes_no_bit(holds, hiding, token, size):
    holds(shared.test_a_hidden_token_changes_no_bit, hiding, 0, token, size, False)


def test_a_key_that_a_block_mask_hides_changes_no_bit(interpreter):
    """It lies in the first tile, whose mean is taken out of the keys where nothing is hidden."""
    q, k, v = torch.randn(3, 1, 1, 200, 32)
    mask = fastattn.create_block_mask(lambda b, h, i, j: (j != 5) | (i < 9), 1, 1, 200, 200, "cpu")
    with rounding():
        before = attention(q, k, v, mask=mask, precision="int8")
        k[:, :, 5] *= 3
        after = attention(q, k, v, mask=mask, precision="int8")
    assert torch.equal(before[:, :, 9:], after[:, :, 9:])


@pytest.mark.parametrize(
    ("which", "value", "causal"),
    [(0, math.inf, False), (1, math.nan, True), (1, -math.inf, False), full(2, math.inf, True)],
)
def test_what_is_not_finite_reaches_the_same_outputs(holds, which, value, causal):
    holds(shared.test_what_is_not_finite_reaches_the_same_outputs, 40, which, value, causal)


@pytest.mark.parametrize("kind", shared.SPREADS)
@pytest.mark.parametrize("size", [10.0, full(1e4), full(1e14)])
def test_outliers_and_wide_ranges_stay_right(holds, kind, size):
    holds(shared.test_outliers_and_wide_ranges_stay_right, kind, 0, size)


@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 20.0, "sinks": torch.tensor([3.0, 6.0])},
        full({"causal": True, "q_offset": 0}),
        {"mask": (torch.arange(400) > 20).view(1, 1, 1, 400)},
    ],
)
def test_the_keys_mean_is_taken_out_and_added_back(interpreter, options):
    """Left in, a mean of 4 would make the keys' scales over twice as large."""
    q, k, v = shared.qkv(0, 300, 400, dim=80)
    errors = []
    for keys in (k, k + 4):
        (found, found_lse), (exact, exact_lse) = (
            fastattn.attention(q, keys, v, return_lse=True, **options, **how)
            for how in ({"backend": "triton", "precision": "int8"}, {"backend": "reference"})
        )
        torch.testing.assert_close(found_lse, exact_lse, atol=0.03, rtol=0)
        errors.append((found - exact).norm() / exact.norm())
    assert errors[0] > 2e-3
    assert 0.6 < errors[1] / errors[0] < 1.2


def test_packed_sequences_and_padding_keep_apart(interpreter):
    q, k, v = shared.qkv(0, 400, 400)
    edges = torch.tensor([0, 135, 135, 400])
    call = CaseInputs(q, k, v, {"causal": True}, Packing(edges, edges))
    with rounding():
        shared.assert_int8_is_within_its_bound(call, *shared.INT8_BOUNDS, "triton")
        options = {"kv_lengths": [100], "q_lengths": [120], "precision": "int8"}
        before = attention(q, k, v, **options)
        q[:, :, 120:] = k[:, :, 100:] = v[:, :, 100:] = math.nan
        assert torch.equal(attention(q, k, v, **options), before)


@pytest.mark.parametrize(
    ("queries", "dim", "ran"),
    [(128, 32, "int8"), (127, 32, "exact"), (1, 32, "exact"), (128, 16, "exact")],
)
def test_explain_names_the_precision_that_runs(interpreter, queries, dim, ran):
    q, k, v = (t.bfloat16() for t in shared.qkv(0, queries, 128, dim))
    assert fastattn.explain(q, k, v, backend="triton", precision="int8").precision == ran
    assert torch.equal(attention(q, k, v, precision="int8"), attention(q, k, v)) == (ran == "exact")


@pytest.mark.parametrize(
    ("arch", "width", "dtype", "option", "release"),
    [
        (80, 64, torch.float16, "", ""),
        full(90, 128, torch.bfloat16, "", ""),
        full(90, 80, torch.float16, "all", "3.6"),
        full(86, 256, torch.bfloat16, "additive mask", ""),
        full(120, 32, torch.float32, "", ""),
    ],
)
def test_it_compiles_to_integer_tensor_cores(compile_calls, arch, width, dtype, option, release):
    problem = example(width, [option], dtype)._replace(precision="int8")
    kernels = ["round_keys_kernel", "forward_kernel"]
    (call,) = compile_calls(arch, problem, release=release, only=kernels)
    assert call.launched == kernels
    assert call.kernels["forward_kernel"]["multiplies_integers"]
    assert not call.kernels["forward_kernel"]["miscompiles"]
