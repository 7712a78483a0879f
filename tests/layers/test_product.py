"""The linear layers of patched models: exact, in 16 bits, and from 8-bit copies."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastattn
from fastattn.backends import cpu
from fastattn.bench.machine import with_peak_memory
from fastattn.conformance.tolerance import assert_within_tolerance
from fastattn.layers import product


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(product, "NATIVE_DTYPES", set())
    with mock.patch.object(cpu, "linear", wraps=cpu.linear) as spy:
        yield spy


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(128, 2, batch_first=True)
        self.head = nn.Linear(128, 70)

    def forward(self, x):
        return self.head(self.attention(x, x[:, 1:], x[:, 1:], need_weights=False)[0])


def pair(**options):
    stock = Model().eval()
    return fastattn.patch(copy.deepcopy(stock), **options), stock, torch.randn(2, 5, 128)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [3, 70])
def test_16_bit_products_and_their_derivatives(kernel, dtype, rows):
    given = [torch.randn(shape).to(dtype) / 4 for shape in [(2, rows, 96), (130, 96), (130,)]]
    d_out = torch.randn(2, rows, 130).to(dtype)

    def results(linear, dtype):
        inputs = [x.to(dtype, copy=True).requires_grad_() for x in given]
        out = linear(*inputs)
        first = torch.autograd.grad(out, inputs, d_out.to(dtype), create_graph=True)
        return out, *first, *torch.autograd.grad((first[0] * inputs[0].detach()).sum(), inputs[1])

    found = results(product.linear, dtype)
    assert kernel.call_count == (4 if rows > 3 else 2)
    for each in zip(found, results(F.linear, torch.float64), results(F.linear, dtype), strict=True):
        assert_within_tolerance("a result", *each)


def test_a_patched_models_linear_layers_run_on_the_kernel_and_no_others(kernel):
    patched, stock, x = pair()
    with torch.no_grad():
        expected = stock(x)
        assert not kernel.called
        assert_close(patched(x), expected)
        assert kernel.call_count == 5
        fastattn.patch(patched, fuse=False)(x)
        with torch.autocast("cpu"):
            fastattn.patch(patched)(x)
    assert kernel.call_count == 5
    assert type(patched.head) is nn.Linear


def test_what_the_kernel_refuses_raises_as_in_torch():
    patched, _, x = pair()
    with torch.no_grad(), pytest.raises(RuntimeError, match="cannot be multiplied"):
        patched.head(x[..., 1:])
    with torch.no_grad(), pytest.raises(RuntimeError, match="same dtype"):
        patched.head(x.half())


@pytest.mark.filterwarnings("ignore")
def test_linear_layers_can_still_be_scripted_pruned_and_quantised():
    patched, stock, x = pair()
    with torch.no_grad():
        assert_close(torch.jit.script(patched.head)(x), stock.head(x))
        for model in (patched, stock):
            prune.l1_unstructured(model.head, "weight", 0.5)
        assert_close(patched(x), stock(x))
        for model in (patched, stock):
            prune.remove(model.head, "weight")
            torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, inplace=True)
        assert type(patched.head) is type(stock.head) is not nn.Linear
        assert_close(patched.head(x), stock.head(x))


def assert_rounded(found, exact):
    assert 1e-4 < (found - exact).norm() / exact.norm() < 2e-2


EDITS = {
    "in place": lambda weight: weight[5, 7].add_(9),
    "through data": lambda weight: weight.data.add_(torch.randn(weight.shape) / 9),
    "new data": lambda weight: setattr(weight, "data", torch.randn(weight.shape)),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("is_layer", [False, True])
def test_an_8_bit_copy_follows_its_parameter(edit, is_layer):
    stock = (nn.TransformerEncoderLayer(128, 2, 64) if is_layer else Model()).eval()
    patched, x = fastattn.patch(copy.deepcopy(stock), weights="int8"), torch.randn(2, 5, 128)
    with torch.no_grad():
        before = patched(x)
        assert_rounded(before, stock(x))
        for model in (patched, stock):
            torch.manual_seed(1)
            EDITS[edit]((model.linear2 if is_layer else model.head).weight)
        assert_rounded(patched(x), stock(x))
        assert (patched(x) - before).norm() > 0.05 * before.norm()


def test_8_bit_copies_leave_the_state_and_training_exact():
    patched, stock, x = pair(weights="int8")
    size = len(pickle.dumps(patched))
    with torch.inference_mode():
        rounded = patched(x)
    assert len(pickle.dumps(patched)) < size + 200
    assert_close(patched.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert_close(patched(x), stock(x))
    assert_close(checkpoint(patched, x.requires_grad_(), use_reentrant=True), stock(x))
    with torch.no_grad():
        assert torch.equal(pickle.loads(pickle.dumps(patched))(x), rounded)
        assert_close(fastattn.patch(patched)(x), stock(x))


@pytest.mark.parametrize("options", [{"weights": "int4"}, {"weights": "int8", "fuse": False}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match="weights"):
        fastattn.patch(Model(), **options)


def test_a_fused_layer_takes_no_more_memory_than_torchs():
    stock = nn.TransformerEncoderLayer(256, 4, 2048, batch_first=True).eval()
    patched, x, peaks = fastattn.patch(copy.deepcopy(stock)), torch.randn(16, 128, 256), []
    with torch.no_grad():
        for model in (patched, stock):
            model(x[:1])
            peaks.append(with_peak_memory(lambda model=model: model(x), x.device)[1])
    if peaks[0] is None:
        pytest.skip("this system does not tell")
    assert peaks[0] <= peaks[1]
