"""Where and when a GPU call runs."""

import pytest
import torch

import fastattn
from fastattn.conformance import CaseInputs, verify
from tests.conformance.every_target import each_target

pytestmark = each_target(lambda target: target.device == "cuda")


def inputs(queries, device="cuda"):
    return [
        torch.randn(2, 4, n, 64, device=device, dtype=torch.bfloat16).requires_grad_()
        for n in (queries, 1000, 1000)
    ]


@pytest.mark.parametrize("queries", [1, 300])
def test_a_call_runs_on_the_current_stream(target, launches, queries):
    q, k, v = (t.detach() for t in inputs(queries))
    expected = fastattn.attention(q, k, v, backend=target.backend)
    late = torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        out = fastattn.attention(late.copy_(q), k, v, backend=target.backend)
    torch.cuda.synchronize()
    assert torch.equal(out, expected)
    assert launches() > 0


def test_a_call_runs_on_its_tensors_device(target, launches):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    verify(CaseInputs(*inputs(300, "cuda:1")), target.backend)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("masked", [False, True])
def test_a_graph_replays_with_new_lengths_and_new_dropout(target, launches, queries, masked):
    q, k, v = inputs(queries)
    options = {"kv_lengths": torch.tensor([1000, 1000], device="cuda"), "causal": True}
    if masked:
        options |= {"mask": torch.rand(1, 1, queries, 1000, device="cuda") < 0.5, "dropout_p": 0.5}

    def step():
        out = fastattn.attention(q, k, v, backend=target.backend, **options)
        return out.detach(), torch.autograd.grad(out.sum(), v)[0]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        out, d_v = step()
    options["kv_lengths"].fill_(400)
    graph.replay()
    first = out.clone()
    assert d_v[:, :, :400].any()
    assert not d_v[:, :, 400:].any()
    graph.replay()
    assert torch.equal(out, first) != masked
    assert launches() > 0
