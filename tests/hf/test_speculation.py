"""A stack's layers run ahead of the host's loop, and give exactly what they give one by one."""

import copy
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from transformers.models.llama import modeling_llama

import fastattn
import fastattn.hf
from fastattn.backends import cpu
from fastattn.hf import layer_calls, speculation
from tests.hf.test_fused import KINDS, inputs_for, twins
from tests.unpad import common

IDS = torch.arange(3, 9)[None]


@pytest.fixture
def taken(monkeypatch):
    """For each call of a layer, whether its output had been run ahead."""
    found, take = [], speculation.Speculation.take

    def spy(*arguments):
        out = take(*arguments)
        found.append(out is not None)
        return out

    monkeypatch.setattr(speculation.Speculation, "take", spy)
    return found


def warmed(kind="llama", **settings):
    """A stock model of three layers, and its patched twin, which has seen its layers' order."""
    stock = common.twins(kind, "AutoModel", num_hidden_layers=3, **settings)[0]
    patched = fastattn.patch(copy.deepcopy(stock))
    with torch.no_grad():
        patched(IDS, use_cache=False)
    return stock, patched


def two_steps(model, cache):
    return [model(ids, past_key_values=cache, use_cache=True)[0] for ids in (IDS, IDS[:, :2])]


def assert_like_stock(stock, patched):
    caches = [fastattn.hf.Cache(stock.config) for _ in range(2)]
    assert_close(*map(two_steps, (patched, stock), caches), rtol=1e-4, atol=1e-4)
    found, expected = ([layer.get_seq_length() for layer in x.layers] for x in caches)
    assert found == expected


@pytest.mark.parametrize("kind", KINDS)
@torch.inference_mode()
def test_each_family_gives_the_same_bits(kind, taken):
    patched, inputs = twins(kind)[1], inputs_for(kind)
    inputs |= {} if kind.startswith("clip") else {"use_cache": False}
    first = patched(**inputs, output_hidden_states=True)
    assert not any(taken)
    second = patched(**inputs, output_hidden_states=True)
    assert_close(dict(second), dict(first), rtol=0, atol=0)
    # Layers of two types get different masks.
    assert any(taken) == (len(set(getattr(patched.config, "layer_types", None) or [0])) == 1)


def double_output(model):
    model.layers[1].register_forward_hook(lambda _, __, out: out.mul_(2))


def edit_next_layer(model):
    weight = model.layers[2].mlp.down_proj.weight
    model.layers[1].register_forward_pre_hook(lambda *_: [weight.mul_(2), None][1])


def wrap_forward(model):
    forward = model.layers[1].forward
    model.layers[1].forward = lambda x, **kwargs: forward(x, **kwargs).mul_(2)


def swap_layers(model):
    model.layers[1], model.layers[2] = model.layers[2], model.layers[1]


class Wrapper(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, **kwargs):
        self.layer.mlp.down_proj.weight.mul_(2)
        return self.layer(x, **kwargs)


def wrap_layer(model):
    model.layers[1] = Wrapper(model.layers[1])


EDITS = {
    "nothing": (lambda m: None, [False, True, True]),
    "hook": (double_output, [False] * 3),
    "hook that edits a weight": (edit_next_layer, [False] * 3),
    "wrapped forward": (wrap_forward, [False] * 3),
    "scale": (lambda m: setattr(m.layers[2].self_attn, "scaling", 0.9), [False, True, False]),
    "wrapped layer": (wrap_layer, [False] * 3),
    "order": (swap_layers, [False] * 3),
    "early exit": (lambda m: setattr(m.config, "num_hidden_layers", 2), [False, False]),
    "last layer dropped": (lambda m: setattr(m, "layers", m.layers[:2]), [False, True]),
}


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("name", EDITS)
@torch.no_grad()
def test_a_wrong_guess_leaves_no_trace(name, kind, taken):
    (stock, patched), (edit, expected) = warmed(kind), EDITS[name]
    taken.clear()
    edit(stock), edit(patched)
    assert_like_stock(stock, patched)
    assert taken[: len(expected)] == expected


LOOPS = {
    "edits in place": lambda x, kwargs: (x.mul_(2), kwargs),
    "makes another input": lambda x, kwargs: (2 * x, kwargs),
    "makes other positions": lambda x, kwargs: (
        x,
        kwargs | {"position_embeddings": kwargs["position_embeddings"][::-1]},
    ),
}


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("name", LOOPS)
@torch.inference_mode()
def test_a_release_that_changes_the_loop_costs_only_speed(name, kind, taken):
    stock, patched = warmed(kind)
    call, changing = torch.nn.Module.__call__, set()

    def changed(module, *args, **kwargs):
        if module in changing:
            *args, kwargs = LOOPS[name](*args, kwargs)
        return call(module, *args, **kwargs)

    with mock.patch.object(torch.nn.Module, "__call__", changed):
        patched(IDS, use_cache=False)
        taken.clear()
        changing.update(model.layers[2] for model in (stock, patched))
        with mock.patch.object(cpu, "run_layers", wraps=cpu.run_layers) as native:
            assert_like_stock(stock, patched)
    assert taken == [False, True, False] * 2
    # The wrong guess is not made twice.
    assert [len(call.args[1]) for call in native.call_args_list] == [3, 1, 2, 1]


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@torch.no_grad()
def test_an_interrupted_loop_leaves_only_what_it_reached(monkeypatch):
    patched = warmed()[1]
    cache, take = fastattn.hf.Cache(patched.config), speculation.Speculation.take

    def interrupted(ahead, layer, *call):
        if layer is patched.layers[2]:
            raise KeyboardInterrupt
        return take(ahead, layer, *call)

    monkeypatch.setattr(speculation.Speculation, "take", interrupted)
    with pytest.raises(KeyboardInterrupt):
        two_steps(patched, cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [6, 6, 0]


@torch.no_grad()
def test_an_eager_loop_under_the_compiler_gets_no_guess(taken):
    patched = warmed()[1]
    taken.clear()
    torch._dynamo.run(patched)(IDS, use_cache=False)  # as past the limit on compilations
    assert not taken


@torch.no_grad()
def test_another_librarys_loop_gets_no_guess(monkeypatch, taken):
    stock, patched = warmed()
    theirs = modeling_llama.LlamaModel.forward
    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", lambda *a, **k: theirs(*a, **k))
    taken.clear()
    assert_close(patched(IDS, use_cache=False)[0], stock(IDS)[0], rtol=1e-4, atol=1e-4)
    assert not taken


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "gemma2"])
@pytest.mark.parametrize("has_offsets", [False, True])
@torch.no_grad()
def test_a_native_layer_appends_to_an_int8_cache(has_offsets, kind, dtype, monkeypatch):
    monkeypatch.setattr(fastattn.layers.product, "NATIVE_DTYPES", set())
    patched, ids = twins(kind)[1].to(dtype), torch.randint(3, 90, (2, 80))
    if has_offsets:
        bias = torch.nn.Parameter(30 * torch.eye(16, dtype=dtype)[3])  # where rotation is slowest
        patched.layers[1].self_attn.k_proj.bias = bias

    def decode():
        cache = fastattn.hf.Cache(patched.config, quantize="int8")
        steps = ids.split([4, 3, *[1] * 73], 1)  # the buffers move on the way
        out = torch.cat([patched(x, past_key_values=cache, use_cache=True)[0] for x in steps], 1)
        assert (cache.layers[1].offsets is not None) == has_offsets
        return out.float(), cache.layers[1].keys.float(), cache.layers[1].values.float()

    with mock.patch.object(layer_calls, "update_cache", wraps=layer_calls.update_cache) as python:
        found = decode()
    # Python takes the prompt, and keys with offsets under a cap on the scores.
    assert python.call_count == 2 + 74 * (has_offsets and kind == "gemma2")
    monkeypatch.setattr(layer_calls, "_WRITTEN_IN_PLACE", ())
    for ours, expected in zip(found, decode(), strict=True):
        bound = 1e-3 if dtype is torch.float32 else 3e-2
        assert (ours - expected).norm() <= bound * expected.norm()
