"""Python cannot check indices that live on a GPU. These reach the kernels as such values would."""

import pytest
import torch

from fastattn.backends import choice
from fastattn.core.arguments import Packing, build_problem
from fastattn.core.problem import Wanted
from tests.conformance.every_target import each_target

pytestmark = [each_target(), pytest.mark.parametrize("queries", [1, 70])]


def randn(target, *shape):
    return torch.randn(shape, device=target.device).half()


def with_values(problem, field, values):
    return problem._replace(**{field: torch.tensor(values, device=problem.q.device)})


def out_and_gradients(target, problem):
    result = choice.forward(problem._replace(backend=target.backend), with_stats=True)
    d_out, wanted = torch.ones_like(result.out), Wanted(True, True, True, False, False, False)
    return result.out, *choice.backward(
        problem._replace(backend=target.backend), result, d_out, None, wanted
    )[:3]


@pytest.mark.parametrize(
    ("field", "bad"),
    [("kv_lengths", 91), ("kv_lengths", -1), ("q_lengths", 2**32 + 1), ("q_offsets", -(2**40))],
)
def test_a_bad_length_or_offset_gives_its_sequence_nan(target, launches, queries, field, bad):
    q, k, v = (randn(target, 2, 1, n, 16) for n in (queries, 90, 90))
    problem = build_problem(q, k, v, causal=True)
    sound = out_and_gradients(target, with_values(problem, field, [1, 1]))
    spoilt = out_and_gradients(target, with_values(problem, field, [bad, 1]))
    for found, expected in zip(spoilt, sound, strict=True):
        assert found[0].isnan().all()
        assert torch.equal(found[1], expected[1])
    assert launches() > 0


@pytest.mark.parametrize("bad", [-1, 4, 2**32])
def test_a_bad_page_gives_its_sequence_nan(target, launches, queries, bad):
    q, pool = randn(target, 2, 1, queries, 16), randn(target, 4, 1, 64, 16)
    problem = build_problem(q, pool, pool, None, torch.tensor([[0, 1], [2, 3]]))
    sound, spoilt = (
        choice.forward(p._replace(backend=target.backend), with_stats=False).out
        for p in (problem, with_values(problem, "page_table", [[0, bad], [2, 3]]))
    )
    assert spoilt[0].isnan().all()
    assert torch.equal(spoilt[1], sound[1])
    assert launches() > 0


def test_keys_that_run_past_a_packed_batch_give_their_sequence_nan(target, launches, queries):
    q, k = randn(target, 1, 1, 2 * queries, 16), randn(target, 1, 1, 80, 16)
    problem = build_problem(q, k, k, Packing([0, queries, 2 * queries], [0, 40, 80]))
    sound, spoilt = (
        choice.forward(p._replace(backend=target.backend), with_stats=False).out
        for p in (problem, with_values(problem, "cu_seqlens_k", [0, 40, 10**9]))
    )
    assert torch.equal(spoilt[:, :, :queries], sound[:, :, :queries])
    assert spoilt[:, :, queries:].isnan().all()
    assert launches() > 0
