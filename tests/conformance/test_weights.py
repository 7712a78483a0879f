"""The probabilities that the CPU kernel writes, and their derivatives, against the formula."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import fastattn
from fastattn.conformance import Case, Limits, assert_within_tolerance, cases, make_call
from fastattn.inspection import attention_with_weights
from fastattn.reference import formula
from tests.conformance.every_target import each_target
from tests.dropin.support import randn, watch_kernels, with_gradients
from tests.targets import cpu

on_each_instruction_set = each_target(lambda target: target in cpu.NATIVE)


def dense_call(case):
    call = make_call(replace(case, features=tuple(f for f in case.features if f[0] != "layout")))
    if call.q.dtype != torch.float64 and (bias := call.options.get("bias")) is not None:
        # Under a huge finite bias, only the formula in fp32 can judge a row of nothing else.
        is_saturated = (bias.detach().amax(-1, keepdim=True) < -1e4).any() or len(case.features) > 1
        call.options["bias"] = bias.clamp(min=-30) if is_saturated else bias
    return call


def by_formula(problem, dtype, averaged):
    weights = formula.softmax(problem, formula.scores(problem, dtype)).weights
    weights = formula.drop(problem, weights)
    return formula.attend(problem, dtype)[0], weights.mean(1) if averaged else weights


@torch.no_grad()
def check(case, averaged):
    call = dense_call(case)
    torch.manual_seed(0)
    problem = call.problem()
    torch.manual_seed(0)
    found = attention_with_weights(call.q, call.k, call.v, averaged, **call.options)
    exact, naive = (by_formula(problem, dtype, averaged) for dtype in (torch.float64, case.dtype))
    for name, *results in zip(("out", "weights"), found, exact, naive, strict=True):
        assert results[0].dtype == case.dtype
        if case.dtype == torch.float64:
            assert_close(*results[:2], rtol=1e-11, atol=1e-12)
        else:
            assert_within_tolerance(name, *results)


@each_target(lambda target: target.backend == "cpu")
def test_each_option(target, launches):
    chosen = cases.option_cases(target.limits)[:: 2 * target.sample - 5]
    for index, case in enumerate(chosen):
        check(case, averaged=index % 3 == 0)
    assert launches() == len(chosen)


@on_each_instruction_set
@pytest.mark.parametrize("threads", [1, 7])
def test_random_mixtures(target, launches, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for seed in range(threads, threads + 100, 8):
            limits = replace(target.limits, length=257, head_dim=128)
            check(cases.random_case(limits, seed), averaged=seed % 16 < 8)
    finally:
        torch.set_num_threads(before)
    assert launches() > 0


@on_each_instruction_set
@pytest.mark.parametrize("queries", [4, 70])
def test_rows_that_are_hidden_saturated_or_nan(target, launches, queries):
    q, k = torch.randn(1, 1, queries, 8), torch.randn(1, 1, 300, 8)
    bias = torch.zeros(1, 1, queries, 300)
    bias[..., 0, :], bias[..., 1, :], bias[..., 2, 250] = -math.inf, torch.finfo().min, math.nan
    bias[..., 3, 1:] = -1e9
    hidden, saturated, spoilt, single = fastattn.attention_weights(q, k, bias=bias)[0, 0, :4]
    assert not hidden.any()
    assert_close(saturated, torch.full((300,), 1 / 300))
    assert spoilt.isnan().all()
    assert single.tolist() == [1] + [0] * 299
    assert launches() == 1


@settings(max_examples=40)
@given(st.integers(0, 2**20), st.booleans())
def test_first_and_second_derivatives(seed, averaged):
    call = dense_call(cases.random_case(Limits((torch.float64,), 8, 17, 4), seed))
    named = {"q": call.q, "k": call.k, "v": call.v} | call.options
    trained = {
        name: x.detach().double().clone().requires_grad_()
        for name, x in named.items()
        if name in ("q", "k", "v", "bias", "relative_bias", "sinks")
    }
    q, k, v, *_ = trained.values()
    options = call.options | dict(list(trained.items())[3:])
    torch.manual_seed(0)
    expected = by_formula(
        replace(call, q=q, k=k, v=v, options=options).problem(), q.dtype, averaged
    )
    torch.manual_seed(0)
    with watch_kernels() as spy:
        found = attention_with_weights(q, k, v, averaged, **options)
    assert spy.weights.call_count == 1

    def derivatives(out, weights):
        loss = out.sin().sum() + weights.cumsum(-1).square().sum()
        first = torch.autograd.grad(loss, list(trained.values()), create_graph=True)
        return with_gradients(first, trained.values())

    assert_close(derivatives(*found), derivatives(*expected))


def test_the_output_s_gradient_passes_through_the_weights():
    q, k, v = (randn(1, 2, 5, 4, grad=True) for _ in "qkv")
    out, weights = attention_with_weights(q, k, v)
    assert_close(torch.autograd.grad(out, weights, out.detach())[0], out.detach() @ v.mT)


@pytest.mark.parametrize("averaged", [False, True])
def test_masks_may_change_before_backward_or_date_from_inference_mode(averaged):
    x, bias = randn(1, 2, 5, 4, grad=True), randn(1, 1, 5, 5)
    with torch.inference_mode():
        mask = torch.rand(1, 1, 5, 5) > 0.3
    run = partial(attention_with_weights, x, x, x, averaged, mask=mask, bias=bias)
    expected, results = with_gradients(run(), [x]), run()
    bias.zero_()
    assert_close(with_gradients(results, [x]), expected)


WAYS_IN = {
    "compiled": partial(torch.compile, backend="aot_eager", fullgraph=True),
    "vmap": lambda f: lambda q: torch.vmap(f)(q[None])[0],
    "jvp": lambda f: lambda q: torch.func.jvp(f, (q,), (q,))[0],
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_tracers_and_transforms_agree_with_the_kernel(way):
    call = make_call(Case(torch.float64, 2, 4, 2, 5, 9, 4, 4, (("bias", "shared"),)))
    options = {"causal": True, "sinks": randn(4), "alibi_slopes": randn(4), "softcap": 2.0}
    options |= {"kv_lengths": torch.tensor([9, 4]), "relative_bias": randn(4, 3), **call.options}

    def weights(q):
        return fastattn.attention_weights(q, call.k, **options)

    inputs = call.q, call.k, options["bias"]
    expected = with_gradients(weights(call.q), inputs)
    assert_close(with_gradients(WAYS_IN[way](weights)(call.q), inputs), expected)
    options["kv_lengths"][1] = 10
    with pytest.raises(ValueError, match="kv_lengths"):
        weights(call.q)
    assert WAYS_IN[way](weights)(call.q)[1].isnan().all()


@pytest.mark.parametrize(("batch", "keys"), [(0, 10**6), (1, 0)])
def test_empty_calls_take_no_quadratic_memory(batch, keys):
    q = torch.randn(batch, 1, 10**6, 1)
    out, weights = attention_with_weights(q, q[:, :, :keys], q[:, :, :keys], causal=True)
    assert (weights.shape, out.shape, out.any()) == ((batch, 1, 10**6, keys), q.shape, False)


def test_a_plan_does_not_carry_an_empty_call_to_the_kernel():
    q = torch.randn(1, 1, 3, 4)
    for keys in (2, 0, 3):
        assert fastattn.attention_weights(q, q[:, :, :keys]).sum().round() == 3 * bool(keys)


def test_a_report_lists_the_call():
    q = torch.randn(1, 1, 3, 4)
    fastattn.attention_weights(q, q)
    with fastattn.report() as report:
        fastattn.attention_weights(q, q)
    assert [(call.backend, call.why) for call in report.calls] == [
        ("cpu", "the weights were asked for")
    ]
