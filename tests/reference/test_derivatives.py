"""The closed forms against torch's differentiation of the formula, and what they cost."""

from dataclasses import replace
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import fastattn
from fastattn.conformance import Limits, cases, make_call
from fastattn.core.problem import Wanted
from fastattn.reference import blocks, chunked, derivatives
from tests.dropin.support import naive, randn
from tests.reference.costs import cost_of

LIMITS = Limits((torch.float64,), head_dim=8, length=17, heads=4)
close = partial(assert_close, rtol=1e-8, atol=1e-8)


def formula(problem, inputs):
    out, stats = chunked.attend(problem._replace(**inputs), torch.float64)
    return out, stats[1]  # the row's maximum is a constant


def check(case, budget, varied):
    problem = make_call(case).problem()
    names = [name for name in Wanted._fields if getattr(problem, name) is not None]
    inputs = {name: getattr(problem, name).detach().double().clone() for name in names}
    problem = problem._replace(**inputs)
    directions = {
        name: torch.randn_like(x) for n, (name, x) in enumerate(inputs.items()) if varied >> n & 1
    } or {"q": torch.randn_like(problem.q)}
    everywhere = {name: directions.get(name, torch.zeros_like(x)) for name, x in inputs.items()}
    results, expected = torch.func.jvp(partial(formula, problem), (inputs,), (everywhere,))
    upstream = {"d_out": torch.randn_like(results[0]), "d_lse": torch.randn_like(results[1])}

    def backward(inputs, upstream):
        return torch.func.vjp(partial(formula, problem), inputs)[1](tuple(upstream.values()))[0]

    with mock.patch.multiple(blocks, ELEMENTS_PER_THREAD=budget, FEWEST_ROWS=6):
        close(derivatives.tangents(problem, directions), expected)
        gradients, pull_back = torch.func.vjp(backward, inputs, upstream)
        close(derivatives.first(problem, upstream, names), gradients)
        for_inputs, for_upstream = pull_back(everywhere)
        found = derivatives.second(problem, upstream, directions, [*names, *upstream])
        close(found, for_inputs | for_upstream)


@pytest.mark.parametrize("case", cases.option_cases(LIMITS)[::2], ids=str)
def test_each_option(case):
    check(replace(case, batch=3, queries=11, keys=14, head_dim=4, value_dim=3), 500, 63)


@settings(max_examples=60)
@given(st.integers(0, 2**20), st.sampled_from([1, 300, 2000, 2**18]), st.integers(0, 63))
def test_mixed_options_in_blocks_of_any_size(seed, budget, varied):
    check(replace(cases.random_case(LIMITS, seed), batch=1 + seed % 5), budget, varied)


def double_backward(attend, x):
    (gradient,) = torch.autograd.grad(attend(x).square().sum(), x, create_graph=True)
    gradient.square().sum().backward()


def training_through_jvp(attend, x):
    out, tangent = torch.func.jvp(attend, (x,), (x.cos(),))
    (out * tangent).sum().backward()


def on_the_reference(attend, x):
    attend(x, backend="reference").sum().backward()


EACH_PASS = pytest.mark.parametrize(
    "run", [double_backward, training_through_jvp, on_the_reference]
)


@EACH_PASS
def test_an_uneven_packed_batch_costs_its_real_tokens(run):
    def cost(lengths):
        edges = torch.tensor([0, *lengths]).cumsum(0)

        def attend(x, **options):
            return fastattn.varlen_attention(x, x, x, edges, edges, causal=True, **options)

        return cost_of(run, attend, torch.randn(sum(lengths), 2, 8, requires_grad=True))

    long, short, mixed = cost([400]), cost([2] * 150), cost([2] * 75 + [400] + [2] * 75)
    assert 0 < mixed.multiply_adds <= long.multiply_adds + short.multiply_adds
    assert mixed.largest_tensor <= max(long.largest_tensor, short.largest_tensor)


@EACH_PASS
def test_no_tensor_holds_all_the_scores(run):
    x = torch.randn(1, 1, 1024, 4, requires_grad=True)
    with mock.patch.object(blocks, "ELEMENTS_PER_THREAD", 1):
        cost = cost_of(run, lambda x, **options: fastattn.attention(x, x, x, **options), x)
    assert 1024 * 64 <= cost.largest_tensor <= 1024 * blocks.FEWEST_ROWS


@EACH_PASS
@pytest.mark.parametrize(("batch", "heads", "keys"), [(0, 2, 4000), (1, 1, 0)])
def test_an_empty_call_takes_no_quadratic_memory(run, batch, heads, keys):
    def attend(x, **options):
        return fastattn.attention(x, x[:, :, :keys], x[:, :, :keys], causal=True, **options)

    x = torch.randn(batch, heads, 4000, 2, requires_grad=True)
    assert cost_of(run, attend, x).largest_tensor <= 4000 * 2


@pytest.mark.parametrize("kind", [fastattn.KVCache, fastattn.PagedKVCache])
def test_a_step_on_the_reference_does_not_cost_the_size_of_the_cache(kind):
    cache, x = kind(2, 2, 2**14, 8), torch.randn(2, 2, 20, 8)
    cache.append(x, x, lengths=[20, 5])
    step = partial(cache.attend, x[:, :, :1], backend="reference")
    assert cost_of(step).largest_tensor <= x.numel()
    assert_close(step(), cache.attend(x[:, :, :1]))


def test_the_reference_reads_only_the_pages_in_use():
    q, pool, table = (
        torch.randn(2, 1, 1, 8),
        torch.randn(512, 1, 16, 8),
        torch.arange(512).view(2, -1),
    )
    step = partial(fastattn.paged_attention, q, pool, pool, table, kv_lengths=[20, 5])
    assert cost_of(partial(step, backend="reference")).largest_tensor <= table.numel()
    assert_close(step(backend="reference"), step())


def test_lengths_that_vmap_varies():
    q, lengths = torch.randn(2, 2, 6, 4, dtype=torch.float64), torch.tensor([[6, 2], [0, 5]])

    def tangent(n):
        attend = partial(fastattn.attention, k=q, v=q, kv_lengths=n, causal=True)
        return torch.func.jvp(attend, (q,), (q.cos(),))[1]

    close(torch.vmap(tangent)(lengths), torch.stack([tangent(n) for n in lengths]))


def test_a_tangent_keeps_no_scores_for_the_backward_pass():
    x, saved = torch.randn(1, 1, 64, 4, requires_grad=True), []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        torch.autograd.forward_ad.dual_level(),
    ):
        dual = torch.autograd.forward_ad.make_dual(x, x.detach())
        _, tangent = torch.autograd.forward_ad.unpack_dual(fastattn.attention(dual, dual, dual))
    assert tangent.requires_grad
    assert max(tensor.numel() for tensor in saved) == x.numel()


TRANSFORMS = {
    "jvp": lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),))[1],
    "vjp": lambda f: lambda x: torch.func.vjp(f, x)[1](x.sin())[0],
    "vmap": lambda f: lambda x: torch.vmap(f)(torch.stack([x, x.square()])).sum(0),
}


@pytest.mark.parametrize("names", list(product(TRANSFORMS, repeat=3)), ids="-".join)
def test_any_three_transforms_nest(names):
    x, sinks = randn(1, 2, 5, 3), randn(2)

    def transformed(attend):
        def function(x):
            out, lse = attend(x, x.sin(), x, causal=True, softcap=2.0, sinks=sinks, return_lse=True)
            return out * lse[..., None]

        for name in names:
            function = TRANSFORMS[name](function)
        return function(x)

    close(transformed(fastattn.attention), transformed(naive))


@pytest.mark.parametrize("softcap", [1e-30, 1e30])
def test_double_backward_under_an_extreme_softcap(softcap):
    x = torch.randn(1, 1, 5, 4, requires_grad=True)
    found = []
    for attend, inputs in ((fastattn.attention, x), (naive, x.double())):
        out = attend(inputs, inputs, inputs, softcap=softcap)
        (gradient,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        found += torch.autograd.grad(gradient.square().sum(), x)
    assert_close(*found, rtol=1e-4, atol=1e-4)
