"""`patch(precision=...)` and `enable(precision=...)` reach the kernels from every kind of host."""

import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastattn
from fastattn.backends import cpu


class Caller(nn.Module):
    def forward(self, x):
        return checkpoint(self.attend, x[None], use_reentrant=False)

    def attend(self, x):
        return F.scaled_dot_product_attention(x, x, x).square()


@pytest.fixture
def asked():
    """Gives the precisions of the forward calls since it was last asked."""
    with mock.patch.object(cpu, "forward", wraps=cpu.forward) as forward:

        def asked():
            found = {call.args[0].precision for call in forward.call_args_list}
            forward.reset_mock()
            return found

        yield asked


def host(kind):
    x = torch.randn(2, 100, 16, requires_grad=True)
    if kind == "caller":
        return Caller(), {"x": x}
    if kind == "torch":
        layer = nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True)
        padding = torch.arange(100) >= torch.tensor([[100], [30]])
        return nn.TransformerEncoder(layer, 1), {"src": x, "src_key_padding_mask": padding}
    config = transformers.BertConfig(
        vocab_size=8,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
    )
    return transformers.BertModel(config), {"inputs_embeds": x}


@pytest.mark.parametrize(
    ("kind", "unpad"), [("caller", False), ("torch", False), ("torch", True), ("bert", False)]
)
def test_a_patched_model_keeps_its_precision(asked, kind, unpad):
    model, inputs = host(kind)
    fastattn.patch(model, unpad, precision="high")
    pickle.loads(pickle.dumps(model))(**inputs)[0].sum().backward()
    assert asked() == {"high"}
    fastattn.patch(fastattn.unpatch(model))(**inputs)
    assert asked() == {None}


@pytest.mark.parametrize("how", ["patch", "enable"])
@pytest.mark.parametrize(
    ("kind", "unpad"), [("caller", False), ("torch", False), ("torch", True), ("bert", False)]
)
def test_every_host_gets_the_same_precision(asked, kind, unpad, how):
    model, inputs = host(kind)
    fastattn.patch(model, unpad, precision="int8" if how == "patch" else None)
    try:
        fastattn.enable("int8" if how == "enable" else "high")
        model(**inputs)[0].sum().backward()
        assert asked() == {None}
        with torch.no_grad():
            model(**inputs)
        assert asked() == {"int8"}
    finally:
        fastattn.disable()


def test_a_compiled_model_keeps_its_precision(asked):
    model = fastattn.patch(Caller(), precision="int8")
    torch.compile(model.attend, backend="aot_eager", fullgraph=True)(torch.randn(1, 2, 100, 16))
    assert asked() == {"int8"}


def test_the_switch_has_a_precision(asked):
    x, tag = torch.randn(1, 2, 100, 16), torch.compiler.config.cache_key_tag
    attend = torch.compile(Caller().attend, backend="aot_eager", fullgraph=True)
    try:
        for precision in ("high", None, "int8"):
            fastattn.enable(precision)
            attend(x)
            Caller().attend(x)
            assert asked() == {precision}
        Caller().attend(x.requires_grad_()).sum().backward()
        assert asked() == {None}
    finally:
        fastattn.disable()
    assert torch.compiler.config.cache_key_tag == tag


def test_an_unknown_precision_converts_nothing():
    model = Caller()
    for convert in (lambda: fastattn.patch(model, precision="fp8"), lambda: fastattn.enable("fp8")):
        with pytest.raises(ValueError, match="precision must be"):
            convert()
    assert type(model) is Caller
