"""On a GPU, the output of `scaled_dot_product_attention` lies as that of torch's kernel would."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastattn
from fastattn.backends import torch_kernels
from fastattn.core.arguments import build_problem

aten = torch.ops.aten
# What torch declares of each kernel's results, for its compiler.
KERNELS = {
    SDPBackend.EFFICIENT_ATTENTION: lambda q: aten._scaled_dot_product_efficient_attention(
        q, q, q, None, False
    ),
    SDPBackend.FLASH_ATTENTION: lambda q: aten._scaled_dot_product_flash_attention(q, q, q),
    SDPBackend.CUDNN_ATTENTION: lambda q: aten._scaled_dot_product_cudnn_attention(
        q, q, q, None, False
    ),
    SDPBackend.MATH: lambda q: [q.contiguous()],
}


def layouts(device, dtype=torch.float16):
    for order in itertools.permutations(range(3)):
        yield torch.empty_permuted((2, 4, 70, 64), (*order, 3), dtype=dtype, device=device)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_the_output_lies_as_the_chosen_kernel_s(kernel, monkeypatch):
    monkeypatch.setattr(torch_kernels, "_choice_for_a_sample", lambda *_: int(kernel))
    expected = [KERNELS[kernel](q)[0].stride() for q in layouts("meta")]
    with FakeTensorMode():
        found = [fastattn.scaled_dot_product_attention(q, q, q) for q in layouts("cuda:0")]
    assert [out.stride() for out in found] == expected


@pytest.mark.parametrize("compiled", [False, True])
def test_torch_is_asked_about_the_call_as_it_was_made(compiled):
    """On the CPU it runs its formula for dropout, narrow values, and trained or rank-3 masks."""

    def is_fused(q, v, rank, **options):
        kernel = torch_kernels.chosen_for(build_problem(q, q, v, **options), rank)
        return q.new_full((), kernel != SDPBackend.MATH)

    if compiled:
        torch.compiler.reset()
        is_fused = torch.compile(is_fused, fullgraph=True, backend="aot_eager", dynamic=True)
    q, bias = torch.randn(2, 2, 9, 8), torch.randn(1, 1, 9, 9)
    assert is_fused(q, q, 0, causal=True, q_offset=0)
    assert is_fused(q, q, 2, bias=bias)
    assert not is_fused(q, q, 3, bias=bias)
    assert not is_fused(q, q, 2, bias=bias.clone().requires_grad_())
    assert not is_fused(q, q, 0, dropout_p=0.1)
    assert not is_fused(q, q[..., :4], 0)


def test_it_follows_sdpa_kernel():
    q = torch.randn(2, 2, 9, 8)
    with sdpa_kernel(SDPBackend.MATH):
        assert torch_kernels.chosen_for(build_problem(q, q, q), 0) == SDPBackend.MATH


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("masked", [False, True])
def test_the_output_has_torch_s_strides_on_a_card(dtype, masked):
    mask = torch.ones(70, 70, dtype=torch.bool, device="cuda").tril() if masked else None
    for q in layouts("cuda", dtype):
        ours = fastattn.scaled_dot_product_attention(q.normal_(), q, q, mask)
        assert ours.stride() == F.scaled_dot_product_attention(q, q, q, mask).stride()
