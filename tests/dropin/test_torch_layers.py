"""torch's patched encoder and decoder layers run fused, wherever that means the same."""

import copy
import gc
import math
import pickle
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import fastattn
from fastattn import _torch
from fastattn.conformance.tolerance import assert_within_tolerance
from fastattn.dropin import torch_operator

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor", "ignore:Support for mismatched")
PADDING = torch.arange(6) >= torch.tensor([[6], [2]])
CAUSAL = nn.Transformer.generate_square_subsequent_mask(6)


def layers(kind=nn.TransformerEncoderLayer, **options):
    stock = kind(16, 2, 8, **{"batch_first": True, **options}).eval()
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.3)
    return fastattn.patch(copy.deepcopy(stock)), stock


def run(model, *arguments):
    """The output, and each layer's reason for not running fused."""
    with torch.no_grad(), fastattn.report() as report:
        return model(*arguments), [x.why_not for x in report.layers if x.feature == "fused"]


def by_modules(model, *arguments):
    """torch's own fast path skips hooks and edited parts."""
    with torch.no_grad(), mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False):
        return model(*arguments)


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu", "bias": False}])
@pytest.mark.parametrize("blocked", [None, CAUSAL, CAUSAL.bool(), torch.randn(6, 6)])
@pytest.mark.parametrize("padding", [None, PADDING])
def test_an_encoder_gives_the_stock_result(options, blocked, padding):
    stock = nn.TransformerEncoder(layers(**options)[1], 2).eval()
    arguments = torch.randn(2, 6, 16), blocked, padding
    found, reasons = run(fastattn.patch(copy.deepcopy(stock)), *arguments)
    assert reasons == [None, None]
    real = ~PADDING if padding is not None else slice(None)
    assert_close(found[real], by_modules(stock, *arguments)[real])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_decoder_passes_the_tolerance_rule(norm_first, dtype):
    options = {
        "norm_first": norm_first,
        "batch_first": False,
        "activation": partial(nn.functional.gelu, approximate="tanh"),
    }
    patched, stock = (x.to(dtype) for x in layers(nn.TransformerDecoderLayer, **options))
    x, memory = torch.randn(4, 2, 16).to(dtype), torch.randn(6, 2, 16).to(dtype)
    masks = CAUSAL[:4, :4].bool(), None, None, PADDING
    found, reasons = run(patched, x, memory, *masks)
    naive = by_modules(stock, x, memory, *masks)
    exact = by_modules(stock.double(), x.double(), memory.double(), *masks)
    assert reasons == [None]
    assert_within_tolerance("the output", found, exact, naive)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


# Each with a word of the reason why it ends the fusing, if it does.
CHANGES = {
    "hook": (lambda x: x.linear1.register_forward_hook(lambda _, __, out: 2 * out), "hook"),
    "subclass": (lambda x: setattr(x.linear2, "__class__", Doubled), "plain Linear"),
    "own forward": (lambda x: setattr(x.norm1, "forward", torch.sin), "wrapped"),
    "own block": (lambda x: setattr(x, "_ff_block", torch.sin), "plain Transformer"),
    "dropout left on": (lambda x: x.dropout2.train(), "dropout"),
    "unknown activation": (lambda x: setattr(x, "activation", torch.sin), "activation"),
    "zero key": (lambda x: setattr(x.self_attn, "add_zero_attn", True), "keys of its own"),
    "pruned": (lambda x: prune.l1_unstructured(x.linear1, "weight", 0.5), "hook"),
    "parametrized": (lambda x: parametrizations.weight_norm(x.linear2), "parametrized"),
    "scripted": (
        lambda x: setattr(x, "norm1", torch.jit.script(nn.LayerNorm(16))),
        "plain LayerNorm",
    ),
    "odd config": (lambda x: vars(x.norm1).update(config=(1, 2), eps=0.5), None),
    "other norm": (lambda x: setattr(x, "norm2", nn.RMSNorm(16)), None),
    "other epsilon": (lambda x: setattr(x.norm2, "eps", 0.5), None),
    "norm first": (lambda x: setattr(x, "norm_first", True), None),
    "length first": (lambda x: setattr(x.self_attn, "batch_first", False), None),
    "no bias": (lambda x: setattr(x.linear1, "bias", None), None),
    "edit through data": (lambda x: x.linear1.weight.data[3].mul_(5), None),
    "new data": (lambda x: setattr(x.linear2.weight, "data", torch.randn(8, 16).T), None),
    "new parameter": (lambda x: setattr(x.norm1, "bias", nn.Parameter(torch.ones(16))), None),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_call_shows_in_the_next(name):
    (patched, stock), x, (change, word) = layers(), torch.randn(2, 6, 16), CHANGES[name]
    before, reasons = run(patched, x)
    assert reasons == [None]
    results = []
    for model, call in ((patched, run), (stock, by_modules)):
        torch.manual_seed(1)
        change(model)
        results.append(call(model, x))
    (found, (reason,)), expected = results
    assert_close(found, expected)
    assert name == "parametrized" or not torch.allclose(found, before)
    assert reason is None if word is None else word in reason


def test_a_method_that_is_replaced_in_its_class_is_not_skipped(monkeypatch):
    (patched, stock), x = layers(), torch.randn(2, 6, 16)
    run(patched, x)
    monkeypatch.setattr(nn.LayerNorm, "forward", lambda self, x: x.sin())
    assert_close(run(patched, x)[0], by_modules(stock, x))


def test_a_release_that_changes_the_layer_costs_only_speed(monkeypatch):
    (patched, stock), x = layers(dropout=0.25, layer_norm_eps=0.123), torch.randn(2, 6, 16)
    monkeypatch.setattr(nn.functional, "layer_norm", lambda x, *_: x.sin())
    found, (reason,) = run(patched, x)
    assert "another result" in reason
    assert_close(found, by_modules(stock, x))


def test_a_query_that_sees_no_key_is_not_nan():
    blocked = CAUSAL.index_fill(0, torch.tensor(3), -math.inf)
    found, reasons = run(layers()[0], torch.randn(2, 6, 16), blocked)
    assert reasons == [None]
    assert found.isfinite().all()


def test_whatever_needs_a_gradient_gets_it():
    (patched, _), x, bias = layers(), torch.randn(2, 6, 16), torch.zeros(6, 6)
    assert patched(x).requires_grad
    with fastattn.report() as report:
        assert not patched.requires_grad_(False)(x, bias).requires_grad
        assert patched(x, bias.requires_grad_()).requires_grad
        assert patched(x.requires_grad_()).requires_grad
    assert [x.why_not for x in report.layers] == [None, *["it needs gradients"] * 2]


def test_autocast_global_hooks_and_fuse_false_keep_the_modules():
    patched, x, seen = layers()[0], torch.randn(2, 6, 16), []
    with torch.autocast("cpu", torch.bfloat16):
        assert run(patched, x)[1] == ["autocast is on"]
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        run(patched, x)
    assert patched.linear1 in seen
    assert run(fastattn.patch(patched, fuse=False), x)[1] == []


@pytest.mark.parametrize("x", [torch.ones(2, 6, 15), torch.ones(2, 6, 16).half(), torch.ones(16)])
def test_a_bad_input_raises_and_spoils_nothing(x):
    patched, stock = layers()
    for _ in range(2):
        with pytest.raises((ValueError, RuntimeError)):
            run(patched, x)
        good = torch.randn(2, 6, 16)
        found, reasons = run(patched, good)
        assert reasons == [None]
        assert_close(found, by_modules(stock, good))


def test_a_layer_is_freed_without_the_cycle_collector():
    patched = layers()[0]
    with torch.no_grad():
        patched(torch.randn(2, 6, 16))
    gc.collect()
    weight = weakref.ref(patched.linear1.weight)
    del patched
    assert weight() is None


def test_the_operator_that_a_gpu_gets_means_the_same():
    (patched, stock), x = layers(norm_first=True, activation="gelu"), torch.randn(2, 6, 16)
    with (
        torch.no_grad(),
        mock.patch.object(_torch, "fused_encoder_layer", wraps=_torch.fused_encoder_layer) as spy,
    ):
        assert_close(torch_operator.run(patched, x), by_modules(stock, x))
        patched.norm2.eps = 0.5
        assert torch_operator.run(patched, x) is None
    assert spy.call_count == 1


@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.compile(model, backend="eager", fullgraph=True),
        lambda model, x: pickle.loads(pickle.dumps(model)),
        lambda model, x: copy.deepcopy(model),
    ],
    ids=["fx", "export", "compile", "pickle", "copy"],
)
def test_a_layer_that_has_run_fused_can_be_traced_and_stored(trace):
    (patched, stock), x = layers(), torch.randn(2, 6, 16)
    with torch.no_grad():
        patched(x)
        assert_close(trace(nn.Sequential(patched), x)(x), stock(x))


def test_unpatch_leaves_nothing_behind():
    patched, stock = layers()
    run(patched, torch.randn(2, 6, 16))
    assert type(fastattn.unpatch(patched)) is nn.TransformerEncoderLayer
    assert vars(patched).keys() == vars(stock).keys()
