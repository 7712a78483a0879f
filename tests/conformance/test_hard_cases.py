"""Inputs of the kinds that have broken other attention kernels."""

import math

import pytest
import torch

import fastattn
from fastattn.conformance import CaseInputs, assert_within_tolerance, verify
from fastattn.core.arguments import Packing
from tests.conformance.every_target import each_target
from tests.conformance.test_fields import WITHOUT_INT8_KEYS

pytestmark = each_target()
# Some back ends take another path for a few queries.
few_and_many = pytest.mark.parametrize("queries", [1, 70])


class Bench:
    """Makes tensors for one target, and runs calls on it."""

    def __init__(self, target):
        self.target, self.device = target, target.device
        # 16 bits reach the fastest kernels of a GPU.
        dtypes = target.limits.dtypes
        on_cpu = target.device == "cpu" and torch.float32 in dtypes
        self.dtype = torch.float32 if on_cpu else torch.float16

    def randn(self, *shape, dtype=None):
        return torch.randn(shape).to(self.device, dtype or self.dtype)

    def qkv(self, queries, keys, batch=1, heads=1, dim=16, dtype=None):
        lengths = (queries, keys, keys)
        return [self.randn(batch, heads, n, dim, dtype=dtype).requires_grad_() for n in lengths]

    def tensor(self, values):
        return torch.tensor(values, device=self.device)

    def attend(self, q, k, v, **options):
        return fastattn.attention(q, k, v, backend=self.target.backend, **options)

    def with_gradients(self, q, k, v, **options):
        out = self.attend(q, k, v, **options)
        return out, *torch.autograd.grad(out.sum(), (q, k, v))

    def verify(self, q, k, v, d_out=None, **options):
        verify(CaseInputs(q, k, v, options, d_out=d_out), self.target.backend)


@pytest.fixture
def bench(target, launches):
    yield Bench(target)
    assert launches() > 0


def test_empty_rows_give_zeros(bench):
    q, k, v = bench.qkv(8, 8, dim=8)
    mask = torch.zeros(1, 1, 8, 8, dtype=torch.bool, device=bench.device)
    mask[..., :4, :4] = True
    out, d_q, d_k, d_v = bench.with_gradients(q, k, v, mask=mask)
    assert not any(t[:, :, 4:].any() for t in (out, d_q, d_k, d_v))
    assert (bench.attend(q, k, v, mask=mask, return_lse=True)[1][..., 4:] == -math.inf).all()
    bench.verify(q, k, v, mask=mask)


@few_and_many
def test_empty_leading_tiles(bench, queries):
    bias = torch.zeros(1, 1, queries, 640, device=bench.device)
    bias[..., :-10] = -math.inf
    bench.verify(*bench.qkv(queries, 640), bias=bias)


@few_and_many
@pytest.mark.parametrize("huge", [torch.finfo(torch.float32).min, -1e9])
def test_a_row_of_finite_minus_infinity_is_the_mean_of_v(bench, queries, huge):
    q, k, v = bench.qkv(queries, 300)
    bias = torch.zeros(1, 1, queries, 300, device=bench.device)
    bias[..., 100:] = huge
    bias[..., 0, :] = huge
    out = bench.attend(q, k, v, bias=bias)
    weights = torch.full((300,), 1 / 300, device=bench.device, dtype=v.dtype)
    assert_within_tolerance("out", out[:, :, 0], v.double().mean(2), weights @ v)
    bench.verify(q, k, v, bias=bias.requires_grad_())


def test_causality_can_leave_only_hugely_biased_keys(bench):
    """Left padding as an additive mask: the first rows see nothing else, so it is not skipped."""
    bias = torch.zeros(1, 1, 1, 300, device=bench.device)
    bias[..., :270] = torch.finfo(torch.float32).min
    bench.verify(*bench.qkv(300, 300), bias=bias, causal=True)


@few_and_many
def test_scores_can_outweigh_a_huge_bias(bench, queries):
    q, k, v = bench.qkv(queries, 400)
    with torch.no_grad():
        q.fill_(64)
        k[:, :, 390] = 8192
    bias = torch.zeros(1, 1, 1, 400, device=bench.device)
    bias[..., 100:] = -1e6
    assert torch.equal(bench.attend(q, k, v, bias=bias), v[:, :, 390:391].expand_as(q))


@few_and_many
def test_a_bias_is_read_in_its_own_dtype(bench, queries):
    q, k, v = bench.qkv(queries, 50, dtype=torch.float16)
    bias = bench.randn(1, 1, queries, 50, dtype=torch.float32)
    # In fp16, nothing of the bias would survive beside this constant.
    out = bench.attend(q, k, v, bias=bias + 4096)
    exact = fastattn.attention(q.double(), k.double(), v.double(), bias=bias, backend="reference")
    naive = torch.softmax(q @ k.mT / 4 + bias.half(), -1) @ v
    assert_within_tolerance("out", out, exact, naive)


def test_an_fp64_bias_stays_finite(bench):
    q, k, v = bench.qkv(3, 4)
    lowest = torch.finfo(torch.float64).min
    bias = torch.full((1, 1, 1, 4), lowest, dtype=torch.float64, device=bench.device)
    out = bench.attend(q, k, v, bias=bias)
    assert_within_tolerance("out", out[:, :, 0], v.double().mean(2), v.mean(2))


def test_a_bias_with_heads_innermost(bench):
    bias = bench.randn(1, 1, 43, 4).permute(0, 3, 1, 2).requires_grad_()
    bench.verify(*bench.qkv(1, 43, heads=4), bias=bias)


def test_a_gradient_with_all_strides_zero(bench):
    q, k, v = bench.qkv(70, 90, batch=2)
    bench.verify(q, k, v, d_out=bench.randn(1).expand(q.shape))


def test_causal_aligns_the_last_query_with_the_last_key(bench):
    q, k, v = bench.qkv(1, 8)
    assert torch.equal(bench.attend(q, k, v, causal=True), bench.attend(q, k, v))
    assert torch.equal(bench.attend(q, k, v, causal=True, q_offset=0), v[:, :, :1])
    q, k, v = bench.qkv(8, 3)
    out = bench.attend(q, k, v, causal=True)
    assert not out[:, :, :5].any()
    assert torch.equal(out[:, :, 5], v[:, :, 0])


def test_a_packed_sequence_with_keys_and_no_queries(bench):
    q, k, v = bench.qkv(5, 12)
    packing = Packing(bench.tensor([0, 0, 3, 5]), bench.tensor([0, 4, 12, 12]))
    verify(CaseInputs(q, k, v, packing=packing), bench.target.backend)


@pytest.mark.parametrize("keys", [1, 200])
@few_and_many
def test_large_logits(bench, queries, keys):
    if torch.bfloat16 not in bench.target.limits.dtypes:
        q, k, v = (torch.full_like(t, 60000) for t in bench.qkv(queries, keys, dim=64))
    else:
        inputs = bench.qkv(queries, keys, dim=64, dtype=torch.bfloat16)
        q, k, v = (torch.full_like(t, 133120) for t in inputs)
    out = bench.attend(q, k, v.requires_grad_())
    assert torch.equal(out, v[:, :, :1].expand_as(q))
    (d_v,) = torch.autograd.grad(out.sum(), v)
    exact = torch.full_like(v, queries / keys, dtype=torch.float64)
    assert_within_tolerance("d_v", d_v, exact, exact.to(v.dtype))


def test_very_negative_logits_beside_tile_padding(bench):
    q, k, v = bench.qkv(70, 70)
    with torch.no_grad():
        q.mul_(0.1).add_(5.5)
        k.mul_(0.1).sub_(5.5)
    bench.verify(q, k, v)


@pytest.mark.parametrize("scale", [-1.0, 0.0])
def test_masking_comes_after_scaling(bench, scale):
    bench.verify(*bench.qkv(70, 70), causal=True, scale=scale)


@few_and_many
@pytest.mark.parametrize("by", ["kv_lengths", "mask"])
def test_nan_in_padding_has_no_effect(bench, queries, by):
    q, k, v = bench.qkv(queries, 80, batch=2)
    lengths = bench.tensor([1, 3])
    valid = torch.arange(80, device=bench.device) < lengths[:, None, None, None]
    k, v = (torch.where(valid.mT, t.detach(), math.nan).requires_grad_() for t in (k, v))
    bench.verify(q, k, v, **{by: valid if by == "mask" else lengths})


def test_nan_in_the_gradient_of_padded_rows_has_no_effect(bench):
    q, k, v = bench.qkv(70, 70)
    d_out = bench.randn(*q.shape)
    d_out[:, :, 9:] = math.nan
    out = bench.attend(q, k, v, q_lengths=[9])
    found = torch.autograd.grad(out, (q, k, v), d_out, retain_graph=True)
    clean = torch.autograd.grad(out, (q, k, v), d_out.nan_to_num())
    assert all(map(torch.equal, found, clean))


def test_nan_stays_in_its_own_packed_sequence(bench):
    q, k, v = (t.detach()[0].transpose(0, 1) for t in bench.qkv(60, 60))
    for tensor in (q, k, v):
        tensor[20:40] = math.nan
        tensor.requires_grad_()
    edges = bench.tensor([0, 20, 40, 60])
    out = fastattn.varlen_attention(q, k, v, edges, edges, backend=bench.target.backend)
    for result in (out, *torch.autograd.grad(out.sum(), (q, k, v))):
        assert result.isnan().any(-1).flatten().tolist() == [20 <= i < 40 for i in range(60)]


@few_and_many
@pytest.mark.parametrize("where", ["q", "k", "v", "bias"])
def test_nan_in_visible_data_reaches_the_output(bench, queries, where):
    tensors = dict(zip("qkv", (t.detach() for t in bench.qkv(queries, 300)), strict=True))
    if where == "bias":
        tensors["bias"] = torch.full((1, 1, 1, 300), -math.inf, device=bench.device)
        tensors["bias"][..., 0], tensors["bias"][..., 280] = 0, math.nan
    else:
        tensors[where][:, :, slice(None) if where == "q" else 280] = math.nan
    assert bench.attend(**tensors).isnan().all()


def test_autocast_casts_mixed_inputs(bench):
    q, k, v = bench.qkv(20, 20, dtype=torch.float32)
    with torch.autocast(bench.device, torch.float16):
        out = bench.attend(q, k, v.half())
    assert torch.equal(out, bench.attend(q.half(), k.half(), v.half()))


def test_small_channels_are_as_right_as_large_ones(bench):
    has_bf16 = torch.bfloat16 in bench.target.limits.dtypes
    q, k, v = bench.qkv(192, 192, dim=64, dtype=torch.bfloat16 if has_bf16 else None)
    sizes = bench.tensor([2.0**-17 if has_bf16 else 2.0**-7] * 12 + [1.0] * 52).to(v.dtype)
    found = bench.attend(q, k, v * sizes)
    exact = torch.softmax(q.double() @ k.double().mT / 8, -1) @ (v * sizes).double()
    assert ((found - exact).norm(dim=2) < 0.01 * exact.norm(dim=2)).all()


def test_an_int8_cache_takes_a_large_offset_out_of_its_keys(bench):
    q, k, v = (t.detach() for t in bench.qkv(1, 200, heads=2, dim=64))
    k[..., 60] += 300
    if bench.target.backend in WITHOUT_INT8_KEYS:
        bench.verify(q, k, v)
        return
    cache = fastattn.KVCache(1, 2, 256, 64, dtype=q.dtype, device=q.device, quantize="int8")
    cache.append(k, v)
    exact = torch.softmax(q.double() @ k.double().mT / 8, -1) @ v.double()
    assert (cache.attend(q, backend=bench.target.backend) - exact).norm() < 0.03 * exact.norm()
