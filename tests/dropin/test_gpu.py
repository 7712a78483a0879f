"""What only a GPU can show: its kernels under the compiler, CUDA graphs, and unchecked values."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import fastattn
from fastattn import attention
from fastattn.autograd import operators
from fastattn.backends import choice
from fastattn.compat import flash_attn as flash
from fastattn.conformance import assert_within_tolerance
from fastattn.core.arguments import build_problem
from tests.dropin.support import naive, with_gradients

pytestmark = pytest.mark.gpu
each_backend = pytest.mark.parametrize("backend", ["triton", "cuda"])


def randn(*shape, grad=False):
    return torch.randn(shape, device="cuda", dtype=torch.float16, requires_grad=grad)


def assert_all_within_tolerance(found, exact, rough):
    for index, each in enumerate(zip(found, exact, rough, strict=True)):
        assert_within_tolerance(f"result {index}", *each)


def captured(function):
    """The graph and its result. An earlier call must have compiled the kernels."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@each_backend
def test_compiled_with_dynamic_shapes(backend):
    def call(function, x, bias):
        return function(*x.permute(2, 0, 3, 1, 4), bias=bias, causal=True)

    torch.compiler.reset()
    ours = partial(attention, backend=backend)
    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    for length in (96, 160):
        inputs = randn(2, length, 3, 4, 64, grad=True), randn(1, 4, length, length, grad=True)
        wide = [tensor.double() for tensor in inputs]
        assert_all_within_tolerance(
            with_gradients(compiled(ours, *inputs), inputs),
            with_gradients(call(naive, *wide), wide),
            with_gradients(call(naive, *inputs), inputs),
        )


@each_backend
@pytest.mark.parametrize("head_dim", [64, 20])
def test_results_are_laid_out_as_the_compiler_expects(backend, head_dim):
    q, k, v = randn(3, 70, 2, 4, head_dim).permute(0, 2, 3, 1, 4)
    arguments = tuple(build_problem(q, k[:, :2], v[:, :2].contiguous(), backend=backend))
    out, _, stats = operators.forward(*arguments)
    upstream = out, stats, torch.randn_like(out), None, [True] * 3 + [False] * 3
    torch.library.opcheck(operators.forward, arguments, test_utils="test_faketensor")
    torch.library.opcheck(operators.backward, (*upstream, *arguments), test_utils="test_faketensor")


@each_backend
def test_each_replay_draws_a_new_dropout_mask_for_both_passes(backend):
    q, k = randn(2, 1, 2, 64, 64)
    identity = torch.eye(64).to(q).repeat(1, 2, 1, 1)

    def step():
        v = identity.detach().requires_grad_()
        out = attention(q, k, v, dropout_p=0.5, backend=backend)
        return out.detach(), torch.autograd.grad(out, v, identity)[0]

    step()
    graph, (out, d_v) = captured(step)
    masks = []
    for _ in range(2):
        graph.replay()
        assert torch.equal(out == 0, d_v.mT == 0)
        masks.append(out == 0)
    assert 0.45 < (masks[0] == masks[1]).float().mean() < 0.55


@pytest.mark.parametrize("kind", [fastattn.KVCache, partial(fastattn.PagedKVCache, page_size=16)])
def test_a_cache_advances_on_replay_and_gives_nan_past_its_end(kind):
    cache = kind(2, 2, 40, 64, dtype=torch.float16, device="cuda")
    past, q, new = randn(2, 2, 2, 41, 64), randn(2, 4, 1, 64), randn(2, 2, 2, 1, 64)
    lengths, rows = torch.tensor([30, 11], device="cuda"), torch.arange(2, device="cuda")

    def step():
        cache.append(*new)
        return cache.attend(q, causal=True)

    cache.append(*past[:, :, :, :30], lengths)
    # Warm the kernel up at the width that a recorded call has.
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True):
        cache.attend(q, causal=True)
    if isinstance(cache, fastattn.PagedKVCache):
        cache.reserve(10)
    graph, out = captured(step)
    for _ in range(10):
        new[:, :, :, 0] = past[:, rows, :, lengths].transpose(0, 1)
        lengths += 1
        graph.replay()
        exact, rough = (naive(q.to(x), *x, kv_lengths=lengths) for x in (past.double(), past))
        assert_within_tolerance("out", out, exact, rough)
    assert cache.lengths == [40, 21]
    graph.replay()
    assert out[0].isnan().all()
    assert out[1].isfinite().all()


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("training", [True, False])
def test_a_patched_transformer(training):
    stock = torch.nn.Transformer(128, 2, 1, 1, 64, 0.0, batch_first=True).cuda().train(training)
    source, target = torch.randn(2, 3, 80, 128, device="cuda")
    padding = (torch.arange(80) >= torch.tensor([[80], [33], [7]])).cuda()
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    masks |= {"tgt_key_padding_mask": padding, "tgt_mask": padding.new_ones(80, 80).triu(1)}

    def output(model, dtype):
        with torch.set_grad_enabled(training):
            return model.to(dtype)(source.to(dtype), target.to(dtype), **masks)

    with mock.patch.object(choice, "forward", wraps=choice.forward) as forward:
        found = output(fastattn.patch(copy.deepcopy(stock)), torch.float16)
    exact = output(stock, torch.float64)
    assert_within_tolerance("out", found, exact, output(stock, torch.float16))
    assert forward.call_count == 3


def test_a_ring_of_one_over_nccl(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    inputs = [randn(2, 2, 301, 64, grad=True) for _ in range(3)]
    wide = [tensor.double() for tensor in inputs]
    options = {"causal": True, "kv_lengths": [301, 90], "sinks": randn(2)}
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        out = fastattn.distributed.ring_attention(*inputs, **options)
        found = with_gradients(fastattn.distributed.unshard(out, 2), inputs)
    finally:
        dist.destroy_process_group()
    exact, rough = (with_gradients(naive(*x, **options), x) for x in (wide, inputs))
    assert_all_within_tolerance(found, exact, rough)


def test_deterministic_flash_gradients_repeat():
    qkv = randn(2, 1024, 3, 4, 64, grad=True)
    call = partial(flash.flash_attn_qkvpacked_func, qkv, causal=True, deterministic=True)
    first, *others = (with_gradients(call(), [qkv]) for _ in range(4))
    assert_close(others, [first] * 3, rtol=0, atol=0)
    assert not torch.are_deterministic_algorithms_enabled()


def test_flash_kvcache_writes_nowhere_for_a_bad_length():
    caches, (q, k, v) = randn(2, 2, 64, 2, 64), randn(3, 2, 1, 2, 64)
    after = caches.clone()
    after[0, 0, 9], after[1, 0, 9] = k[0, 0], v[0, 0]
    starts = torch.tensor([9, 64], dtype=torch.int32, device="cuda")
    out = flash.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=starts)
    assert torch.equal(caches, after)
    assert out[1].isnan().all()
    first = [tensor[:1, :10].transpose(1, 2) for tensor in (q, *after)]
    exact = naive(*(tensor.double() for tensor in first))
    assert_within_tolerance("out", out[:1].transpose(1, 2), exact, naive(*first))
