"""What is particular to the Triton back end. The conformance suite checks the rest."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastattn
from fastattn.backends import choice
from fastattn.conformance import CaseInputs, verify
from fastattn.core.arguments import build_problem
from fastattn.core.problem import Wanted
from tests.conformance.every_target import each_target

on_triton = each_target(lambda target: target.backend == "triton")


def randn(target, *shape):
    return torch.randn(shape, device=target.device).half()


def test_the_package_loads_no_triton_and_does_without_it():
    script = """
import sys, torch, fastattn, fastattn.backends.triton
assert "triton" not in sys.modules
sys.modules["triton"] = None
fastattn.attention(*torch.zeros(3, 1, 1, 2, 4), backend="triton")
"""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, env=environment)
    assert b"the triton back end cannot run this call: Triton is not installed" in run.stderr


@on_triton
def test_float64_is_refused(target, launches):
    with pytest.raises(RuntimeError, match="no float64 kernels"):
        fastattn.attention(*randn(target, 3, 1, 1, 2, 4).double(), backend="triton")


@on_triton
def test_a_launch_too_large_for_a_grid_is_refused(target, launches):
    q, edges = randn(target, 1, 1, 8).expand(2**20, 64, 8), torch.arange(1025) * 1024
    sizes = {"max_seqlen_q": 2**20, "max_seqlen_k": 2**20}
    with pytest.raises(RuntimeError, match="too many for one launch"):
        fastattn.varlen_attention(q, q, q, edges, edges, backend="triton", **sizes)


@on_triton
@pytest.mark.parametrize("keys", [1100, 300])
def test_decode_merges_splits_that_saw_nothing(target, launches, keys):
    q, k, v = (randn(target, 1, heads, n, 24) for heads, n in ((4, 2), (1, 2100), (1, 2100)))
    mask = torch.arange(2100, device=target.device)[None, None, None] >= 260
    options = {"mask": mask, "kv_lengths": [keys], "sinks": randn(target, 4)}
    assert "split 8 ways" in fastattn.explain(q, k, v, backend="triton", **options).why
    verify(CaseInputs(q, k, v, options), "triton")


@on_triton
def test_a_bad_length_spoils_the_gradients_of_biases_and_sinks(target, launches):
    q, bias = randn(target, 2, 1, 20, 16), randn(target, 2, 1, 20, 20)
    tables = {"relative_bias": randn(target, 1, 5), "sinks": randn(target, 1)}
    problem = build_problem(q, q, q, bias=bias, **tables)
    problem = problem._replace(kv_lengths=torch.tensor([21, 20], device=target.device))
    result = choice.forward(problem._replace(backend="triton"), with_stats=True)
    found = choice.backward(
        problem._replace(backend="triton"), result, q, None, Wanted(*[True] * 6)
    )
    for spoilt in (result.stats[:, 0], found.bias[0], found.relative_bias, found.sinks):
        assert spoilt.isnan().all()
    assert found.bias[1].isfinite().all()


@on_triton
def test_backward_takes_the_result_of_another_back_end(target, launches):
    q, k, v, d_out = randn(target, 4, 1, 2, 40, 16)
    problem = build_problem(q, k, v, mask=randn(target, 1, 1, 40, 40) > 0)
    wanted = Wanted(True, True, True, False, False, False)
    own = choice.forward(problem._replace(backend="triton"), with_stats=True)
    foreign = own._replace(
        out=own.out.float(), tiles=torch.zeros_like(own.tiles, dtype=torch.uint8)
    )
    expected, found = (
        choice.backward(problem._replace(backend="triton"), result, d_out, None, wanted)[:3]
        for result in (own, foreign)
    )
    torch.testing.assert_close(found, expected)


@each_target(lambda target: target.name == "triton-gpu")
def test_a_new_thread_can_launch(target, launches):
    q = randn(target, 1, 2, 256, 64)
    expected = fastattn.attention(q, q, q, backend="triton")
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(fastattn.attention, q, q, q, backend="triton").result()
    assert torch.equal(found, expected)
