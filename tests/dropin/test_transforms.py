"""Higher derivatives, torch.func, checkpoints, autocast and unusual tensors."""

import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastattn
from fastattn import attention
from fastattn.reference import blocks
from tests.dropin.support import naive, passes, qkv, randn, with_gradients


def with_everything(function, q, k, v, bias, table, sinks):
    torch.manual_seed(1)
    options = {"causal": True, "softcap": 3.0, "dropout_p": 0.2, "kv_lengths": [9, 5]}
    return function(
        q, k, v, bias=bias, relative_bias=table, sinks=sinks, return_lse=True, **options
    )


def everything():
    return *qkv(), randn(1, 4, 7, 9, grad=True), randn(4, 5, grad=True), randn(4, grad=True)


@pytest.fixture
def small_chunks():
    with mock.patch.multiple(blocks, ELEMENTS_PER_THREAD=50, FEWEST_ROWS=4):
        yield


def test_gradient_penalty(kernels, small_chunks):
    inputs = everything()

    def penalised(function):
        out, lse = with_everything(function, *inputs)
        first = torch.autograd.grad(out.sin().sum() + lse.square().sum(), inputs, create_graph=True)
        return with_gradients(first, inputs)

    assert_close(penalised(attention), penalised(naive))
    assert kernels.backward.called


def test_higher_derivatives_of_a_packed_batch_match_finite_differences():
    def packed(q, k, v):
        return fastattn.varlen_attention(q, k, v, [0, 1, 1, 4], [0, 2, 3, 5], causal=True)

    inputs = randn(4, 2, 3, grad=True), randn(5, 1, 3, grad=True), randn(5, 1, 2, grad=True)
    assert torch.autograd.gradgradcheck(packed, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_third_derivative():
    x = randn(1, 1, 3, 2, grad=True)

    def third(function):
        value = function(x, x, x).square().sum()
        for _ in range(3):
            value = torch.autograd.grad(value, x, create_graph=True)[0].square().sum()
        return value

    assert_close(third(attention), third(naive))


def test_jvp(small_chunks):
    inputs = tuple(tensor.detach() for tensor in everything())
    tangents = tuple(torch.randn_like(tensor) for tensor in inputs)
    expected = jvp(partial(with_everything, naive), inputs, tangents)
    assert_close(jvp(partial(with_everything, attention), inputs, tangents), expected)
    with torch.no_grad(), forward_ad.dual_level():
        out, _ = with_everything(attention, *map(forward_ad.make_dual, inputs, tangents))
        assert_close(forward_ad.unpack_dual(out).tangent, expected[1][0])


@pytest.mark.parametrize(
    "transform", [jacrev, hessian, lambda f: jacrev(jacrev(f))], ids=["jacrev", "hessian", "twice"]
)
def test_jacobians(transform):
    q, k, v = qkv(1, 2, 1, 3, 4, 2, 2, grad=False)
    found, expected = (
        transform(lambda k, f=f: f(q, k, v, causal=True).sin().sum((0, 1, 3)))(k)
        for f in (attention, naive)
    )
    assert_close(found, expected)


def test_batched_gradients():
    q, k, v = qkv()
    d_outs = randn(3, 2, 4, 7, 6)
    found, expected = (
        torch.autograd.grad(f(q, k, v), (q, k), d_outs, is_grads_batched=True)
        for f in (attention, naive)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("mask_axis", [None, 0, 2])
@pytest.mark.parametrize("mask_batch", [1, 2])
def test_vmap_is_one_fused_call_each_way(kernels, mask_axis, mask_batch):
    _, k, v = qkv()
    q = randn(2, 3, 4, 7, 8, grad=True)
    mask = torch.rand(3, mask_batch, 1, 7, 9) > 0.3
    mask = mask[0] if mask_axis is None else mask.movedim(0, mask_axis)
    lengths = torch.tensor([[9, 4], [3, 8], [9, 9]])

    def mapped(f):
        def one(q, mask, lengths):
            return f(q, k, v, mask=mask, kv_lengths=lengths, sinks=v[0, 0, 0, :4], return_lse=True)

        return with_gradients(vmap(one, (1, mask_axis, 0))(q, mask, lengths), (q, k, v))

    assert_close(mapped(attention), mapped(naive))
    assert passes(kernels) == (1, 1)


@pytest.mark.parametrize(("trained", "backward_calls"), [((0, 1, 2), 1), ((0, 3, 4, 5), 3)])
def test_per_sample_gradients_run_on_the_kernels(kernels, trained, backward_calls):
    _, *shared = (tensor.detach() for tensor in everything())
    samples = randn(3, 2, 4, 7, 8)

    def per_sample(f):
        def loss(q, k, v, bias, table, sinks):
            return f(q, k, v, bias=bias, relative_bias=table, sinks=sinks).square().sum()

        return vmap(grad(loss, trained), (0, *[None] * 5))(samples, *shared)

    assert_close(per_sample(attention), per_sample(naive))
    assert passes(kernels) == (1, backward_calls)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_with_dropout(randomness):
    q, k, v = qkv(grad=False)
    mapped = vmap(lambda q: attention(q, k, v, dropout_p=0.5), randomness=randomness)
    first, second = mapped(torch.stack([q, q]))
    assert torch.equal(first, second) == (randomness == "same")


def test_bad_lengths_are_refused_under_a_transform():
    q, k, v = qkv(grad=False)
    with pytest.raises(ValueError, match="kv_lengths"):
        vmap(lambda n: attention(q, k, v, kv_lengths=n))(torch.tensor([[1, 2], [3, 10]]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_replays_the_dropout_mask(reentrant):
    inputs, function = qkv(), partial(attention, dropout_p=0.5)
    torch.manual_seed(1)
    expected = torch.autograd.grad(function(*inputs).square().sum(), inputs)
    torch.manual_seed(1)
    checkpoint(function, *inputs, use_reentrant=reentrant).square().sum().backward()
    assert_close(tuple(tensor.grad for tensor in inputs), expected, rtol=0, atol=0)


def test_checkpoint_may_recompute_by_another_way_in():
    inputs, function = qkv(), partial(attention, mask=torch.rand(1, 1, 7, 9) > 0.5)
    with torch.overrides.BaseTorchFunctionMode():
        out = checkpoint(function, *inputs, use_reentrant=False)
    assert_close(with_gradients(out, inputs), with_gradients(function(*inputs), inputs))


def test_backward_under_autocast_keeps_the_forward_dtype():
    inputs = [tensor.detach().float().requires_grad_() for tensor in qkv()]
    expected = torch.autograd.grad(attention(*inputs).sum(), inputs)
    loss = attention(*inputs).sum()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(torch.autograd.grad(loss, inputs, create_graph=True), expected)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_under_a_dispatch_mode(backend):
    inputs = qkv()
    with FlopCounterMode(display=False):
        found = with_gradients(attention(*inputs, backend=backend), inputs)
    assert_close(found, with_gradients(naive(*inputs), inputs))


def test_meta_tensors_get_shapes_and_reach_no_kernel(kernels):
    inputs = [tensor.detach().to("meta").requires_grad_() for tensor in everything()]
    out, lse = with_everything(attention, *inputs)
    assert (out.shape, lse.shape, out.device.type) == ((2, 4, 7, 6), (2, 4, 7), "meta")
    gradients = torch.autograd.grad(out.sum(), inputs)
    assert [g.shape for g in gradients] == [tensor.shape for tensor in inputs]
    assert passes(kernels) == (0, 0)


def test_tensors_whose_memory_is_not_their_values():
    q, k, v = qkv()
    negated = torch.complex(k, k).conj().imag
    assert negated.is_neg()
    assert_close(attention(q, negated, v), naive(q, -k, v))
    zeros = torch._efficientzerotensor(q.shape, dtype=q.dtype)
    assert_close(attention(zeros, k, v), naive(q * 0, k, v))
    no_gradient = torch._efficientzerotensor((2, 4, 7, 6), dtype=q.dtype)
    assert not torch.autograd.grad(attention(q, k, v), q, no_gradient)[0].any()
    pair = attention(*(TwoTensor(t.detach(), 2 * t.detach()) for t in (q, k, v)))
    assert_close((pair.a, pair.b), (naive(q, k, v), naive(2 * q, 2 * k, 2 * v)))


def test_an_eager_call_loads_nothing_heavy():
    program = """
import sys, torch, fastattn
x = torch.randn(1, 1, 4, 8, requires_grad=True)
fastattn.scaled_dot_product_attention(x, x, x).sum().backward()
fastattn.nn.MultiheadAttention, fastattn.compat.flash_attn, fastattn.distributed.shard
assert not {"triton", "transformers", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
