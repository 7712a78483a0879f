"""The conversions and elementary functions of each instruction set, seen through attention."""

import pytest
import torch

import fastattn
from tests.cpu.helpers import each_instruction_set

pytestmark = [each_instruction_set, pytest.mark.usefixtures("launches")]
EPS = torch.finfo(torch.float32).eps
half_dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def every_value(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    # The kernels flush what is denormal in fp32.
    return values.masked_fill(values.float().abs() < torch.finfo(torch.float32).tiny, 0)


def mean_of(*values):
    v = torch.stack([x.view(1, -1, 512) for x in values], 2)
    q = v.new_zeros(1, v.shape[1], 1, 1)
    return fastattn.attention(q, q.expand(-1, -1, len(values), -1), v).flatten()


@half_dtypes
def test_every_value_survives_the_trip(dtype):
    values = every_value(dtype)
    torch.testing.assert_close(mean_of(values), values, rtol=0, atol=0, equal_nan=True)


@half_dtypes
def test_halfway_results_round_to_even(dtype):
    values = every_value(dtype)
    size = values.float().abs()
    values = values.where((size > 1e-30) & (size < 1e38), 0)
    pair = values, values.roll(1)
    assert torch.equal(mean_of(*pair), ((pair[0].float() + pair[1].float()) / 2).to(dtype))


def of_scores(x, **options):
    """The weight of a key with score x beside one with score 0, and the log-sum-exp."""
    keys = torch.tensor([1.0, 0.0]).view(1, 1, 2, 1)
    out, lse = fastattn.attention(x.view(1, 1, -1, 1), keys, keys, return_lse=True, **options)
    return out.flatten().double(), lse.flatten().double()


def test_exp_is_accurate_down_to_tiny_weights():
    x = torch.linspace(-85, 0, 2000)
    error = of_scores(x)[0] / x.double().sigmoid() - 1
    # Rounding x * log2(e) costs an eps for each unit of x.
    assert (error.abs() <= EPS * (3 + x.abs())).all()


def test_tanh_is_accurate_near_zero_too():
    x = torch.cat([torch.logspace(-20, 2, 1000), -torch.logspace(-20, 2, 1000)])
    _, lse = of_scores(x, softcap=1.0, kv_lengths=[1])
    assert (lse / x.double().tanh() - 1).abs().max() <= 3 * EPS


def test_denormals_work_again_after_a_call():
    of_scores(torch.zeros(1))
    assert torch.tensor(1e-30) * torch.tensor(1e-10) > 0


def results(q, k, v, **options):
    inputs = [t.clone().requires_grad_() for t in (q, k, v)]
    out = fastattn.attention(*inputs, **options)
    return out, *torch.autograd.grad(out.square().sum(), inputs)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("cap", [1e30, torch.finfo(torch.float32).max])
def test_a_huge_softcap_changes_nothing(queries, cap):
    q, k, v = (torch.randn(1, 1, n, 16) for n in (queries, 100, 100))
    torch.testing.assert_close(results(q, k, v, softcap=cap), results(q, k, v))


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("size", [2.0**-63, 2.0**60])
def test_an_extreme_scale_undoes_extreme_inputs(queries, size):
    q, k, v = (torch.randn(1, 1, n, 16) for n in (queries, 100, 100))
    out, d_q, d_k, d_v = results(q * size, k * size, v, scale=0.25 / size**2)
    torch.testing.assert_close(
        (out, d_q * size, d_k * size, d_v), results(q, k, v), atol=1e-4, rtol=1e-4
    )
