"""The switches reach torch's own `flex_attention`, which then trains on a CPU."""

import contextlib
import inspect
import subprocess
import sys

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import fastattn
from tests.flex import judging

compiled_flex = torch.compile(flex_attention, backend="aot_eager", fullgraph=True)


def causal(b, h, i, j):
    return i >= j


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = torch.nn.Parameter(torch.rand(2))
        self.mask = create_block_mask(causal, None, None, 40, 40, "cpu")

    def score(self, x, b, h, i, j):
        return x * self.gains[h]

    def forward(self, x):
        return flex_attention(x, key=x, value=x, score_mod=self.score, block_mask=self.mask)


class CompiledLayer(Layer):
    def forward(self, x):
        return compiled_flex(x, x, x, self.score, self.mask)


def assert_trains(layer, run=None):
    x = torch.randn(1, 2, 40, 16, requires_grad=True)
    both = (layer if run is None else run)(x), judging.formula(x, x, x, layer.score, causal)[0]
    torch.testing.assert_close(
        *((y, torch.autograd.grad(y, (x, layer.gains), x.detach())) for y in both)
    )


def assert_is_torchs():
    x = torch.randn(1, 2, 40, 16, requires_grad=True)
    with pytest.raises(NotImplementedError, match="backward on CPU"):
        flex_attention(x, x, x)


@contextlib.contextmanager
def enabled(layer):
    fastattn.enable()
    yield
    fastattn.disable()


@contextlib.contextmanager
def patched(layer):
    fastattn.patch(layer)
    assert_is_torchs()  # for every other caller
    yield
    fastattn.unpatch(layer)


@pytest.mark.parametrize("kind", [Layer, CompiledLayer])
@pytest.mark.parametrize("switch", [enabled, patched, lambda layer: fastattn.override_sdpa()])
def test_it_trains_under_each_switch(switch, kind):
    torch.compiler.reset()
    layer, signature = kind(), inspect.signature(flex_attention)
    with switch(layer):
        assert_trains(layer)
        assert inspect.signature(flex_attention) == signature
    assert_is_torchs()


def test_a_patched_layer_compiles_whole():
    torch.compiler.reset()
    layer = fastattn.patch(Layer())
    assert_trains(layer, torch.compile(layer, backend="aot_eager", fullgraph=True))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_what_is_not_switched_stays_torchs():
    x, request = torch.randn(1, 2, 40, 16), AuxRequest(lse=True)
    with fastattn.report() as found, torch.no_grad():
        with fastattn.override_sdpa():
            ours = flex_attention(x, x, x, return_aux=request)
        theirs = flex_attention(x, x, x, return_aux=request)
        torch.testing.assert_close(ours[0], compiled_flex(x, x, x))
    torch.testing.assert_close(ours, theirs)
    assert "cpu" in str(found)
    assert "not converted" in str(found)


def test_it_may_be_imported_after_enable_and_is_restored():
    program = """if True:
        import sys, torch, fastattn
        fastattn.enable()
        assert "torch.nn.attention.flex_attention" not in sys.modules
        from torch.nn.attention.flex_attention import flex_attention
        x = torch.randn(1, 1, 8, 4, requires_grad=True)
        flex_attention(x, x, x).sum().backward()
        fastattn.disable()
        assert flex_attention.__code__.co_name == "flex_attention"
    """
    subprocess.run([sys.executable, "-c", program], check=True)
