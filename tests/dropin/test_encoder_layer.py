"""A patched encoder leaves a few tokens to torch's fused layer, where that means the same."""

import copy
import math
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastattn
from fastattn.dropin import encoder_layer

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")
PADDING = torch.arange(6) >= torch.tensor([[6], [2]])
CAUSAL = nn.Transformer.generate_square_subsequent_mask(6)


def layers(**options):
    stock = nn.TransformerEncoderLayer(16, 2, 8, **{"batch_first": True, **options}).eval()
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.3)
    return fastattn.patch(copy.deepcopy(stock)), stock


def run(model, *arguments):
    with torch.no_grad(), fastattn.report() as report:
        return model(*arguments), {call.backend for call in report.calls}


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
@pytest.mark.parametrize("blocked", [None, CAUSAL, CAUSAL.bool()])
@pytest.mark.parametrize("padding", [None, PADDING])
@pytest.mark.filterwarnings("ignore:Support for mismatched")
def test_few_tokens_give_the_stock_result_bit_for_bit(options, blocked, padding):
    stock = nn.TransformerEncoder(layers(**options)[1], 2).eval()
    patched, arguments = (
        fastattn.patch(copy.deepcopy(stock)),
        (torch.randn(2, 6, 16), blocked, padding),
    )
    found, backends = run(patched, *arguments)
    assert backends == {"torch"}
    assert torch.equal(found, run(stock, *arguments)[0])


def test_many_tokens_and_gradients_go_to_the_kernels():
    patched, _ = layers()
    assert run(patched, torch.randn(1, 200, 16))[1] == {"cpu"}
    assert patched(torch.randn(2, 6, 16)).requires_grad


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "hook": lambda layer: layer.linear1.register_forward_hook(lambda _, __, out: 2 * out),
    "subclass": lambda layer: setattr(layer.linear2, "__class__", Doubled),
    "own forward": lambda layer: setattr(layer.norm1, "forward", torch.sin),
    "dropout left on": lambda layer: layer.dropout1.train(),
    "tanh GELU": lambda layer: setattr(layer, "activation", nn.GELU("tanh")),
    "zero key": lambda layer: setattr(layer.self_attn, "add_zero_attn", True),
    "two epsilons": lambda layer: setattr(layer.norm2, "eps", 0.5),
    "length first": lambda layer: setattr(layer.self_attn, "batch_first", False),
    "no bias": lambda layer: setattr(layer.linear1, "bias", None),
}
MASKS = {
    "bias": torch.randn(6, 6),
    "row with no key": CAUSAL.index_fill(0, torch.tensor(3), -math.inf),
}


@pytest.mark.parametrize("name", [*CHANGES, *MASKS])
def test_the_meaning_does_not_depend_on_the_size(name):
    patched, x = layers(activation="gelu")[0], torch.randn(2, 6, 16)
    CHANGES.get(name, id)(patched)
    torch.manual_seed(1)
    found, backends = run(patched, x, MASKS.get(name))
    torch.manual_seed(1)
    with mock.patch.object(encoder_layer, "MOST_FUSED_SCORES", 0):
        assert torch.equal(found, run(patched, x, MASKS.get(name))[0])
    assert "cpu" in backends


def test_autocast_and_torch_s_switch_are_honoured():
    patched, x = layers()[0], torch.randn(2, 6, 16)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), fastattn.report() as report:
        patched(x)
    assert [call.dtype for call in report.calls] == [torch.bfloat16]
    with mock.patch.object(torch.backends.mha, "get_fastpath_enabled", return_value=False):
        assert run(patched, x)[1] == {"cpu"}


@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.compile(model, backend="eager", fullgraph=True),
        lambda model, x: pickle.loads(pickle.dumps(model)),
    ],
    ids=["fx", "export", "compile", "pickle"],
)
def test_a_patched_layer_can_be_traced_and_stored(trace):
    (patched, stock), x = layers(), torch.randn(2, 6, 16)
    with torch.no_grad():
        assert_close(trace(nn.Sequential(patched), x)(x), stock(x))


def test_unpatch_gives_the_layer_its_class_back():
    assert type(fastattn.unpatch(layers()[0])) is nn.TransformerEncoderLayer
