"""transformers' known layers run fused, and give what the stock model does."""

import copy
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from transformers.models.llama import modeling_llama

import fastattn
from fastattn.backends import cpu
from fastattn.conformance.tolerance import assert_within_tolerance
from fastattn.host import families
from fastattn.layers import product
from tests.unpad import common

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
IMAGES = SIZES | {"intermediate_size": 48, "image_size": 12, "patch_size": 4}
WHISPER = {
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
    },
    **{"d_model": 32, "num_mel_bins": 4, "max_source_positions": 8, "vocab_size": 96},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
    "begin_suppress_tokens": None,
}
OTHERS = {
    "mpnet": SIZES | {"intermediate_size": 48},
    "gpt2": SIZES | {"vocab_size": 96, "scale_attn_by_inverse_layer_idx": True},
    "vit": IMAGES,
    "dinov2": IMAGES,
    "clip_vision_model": IMAGES,
    "clip_text_model": SIZES | {"intermediate_size": 48},
    "whisper": WHISPER,
}
SPECIAL = {
    "granite": {"residual_multiplier": 0.3, "attention_multiplier": 0.7},
    "phi3": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    },
    "smollm3": {"no_rope_layers": [1, 0]},
}
KINDS = [*common.SETTINGS, *OTHERS]
DECODERS = ["llama", "mistral", "qwen3", "gemma2", "olmo2", "phi3", "gpt2"]


def stock_model(kind, auto="AutoModel"):
    if kind in OTHERS:
        config = transformers.AutoConfig.for_model(kind, **OTHERS[kind])
        model = getattr(transformers, auto).from_config(config, attn_implementation="eager").eval()
    else:
        model = common.twins(kind, auto, **SPECIAL.get(kind, {}))[0]
    with torch.no_grad():  # so that no norm, bias or gain is left at what does nothing
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 8)
    return model


def twins(kind, auto="AutoModel", **options):
    stock = stock_model(kind, auto)
    return stock, fastattn.patch(copy.deepcopy(stock), **options)


def inputs_for(kind, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    if kind == "whisper":
        features = torch.randn(4, 4, 16, generator=generator).to(dtype)
        return {"input_features": features, "decoder_input_ids": torch.arange(20).view(4, 5)}
    if "image_size" in OTHERS.get(kind, ()):
        return {"pixel_values": torch.randn(2, 3, 12, 12, generator=generator).to(dtype)}
    mask = (torch.arange(12) < torch.tensor([[12], [10], [9], [12]])).long()
    return {
        "input_ids": torch.randint(3, 90, mask.shape, generator=generator),
        "attention_mask": mask,
    }


def reasons(model, **inputs):
    with torch.no_grad(), fastattn.report() as report:
        out = model(**inputs)
    return out, [layer.why_not for layer in report.layers if layer.feature == "fused"]


@pytest.fixture
def whole_layers(monkeypatch):
    """Counts the layers that ran in one native call, attention included."""
    monkeypatch.setattr(product, "NATIVE_DTYPES", set())
    with mock.patch.object(cpu, "run_layers", wraps=cpu.run_layers) as spy:
        yield lambda: sum(bool(step[1]) for call in spy.call_args_list for step in call.args[1])


def test_every_family_is_tested():
    kinds = {type(module) for kind in KINDS for module in stock_model(kind).modules()}
    assert set(filter(None, map(families.family_of_layer, kinds))) == set(families.FAMILIES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_each_family_passes_the_tolerance_rule(kind, dtype, whole_layers):
    stock, patched = (model.to(dtype) for model in twins(kind))
    options = {} if kind.startswith("clip") else {"use_cache": False}
    reported, why_not = reasons(patched, **inputs_for(kind, dtype), **options)
    assert set(why_not) == {None}
    before = whole_layers()
    found = patched(**inputs_for(kind, dtype), **options)[0]
    assert whole_layers() - before == len(why_not)
    assert torch.equal(found, reported[0])
    naive = stock(**inputs_for(kind, dtype))[0]
    exact = stock.double()(**inputs_for(kind, torch.float64))[0]
    assert_within_tolerance("the hidden states", found, exact, naive)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}])
@pytest.mark.parametrize("kind", DECODERS)
def test_generation_gives_the_stock_tokens_and_scores(kind, options, whole_layers):
    stock, patched = twins(kind, "AutoModelForCausalLM")
    call = (
        common.batch("left") | options | {"max_new_tokens": 7, "use_cache": True, "pad_token_id": 0}
    )
    call |= {"return_dict_in_generate": True, "output_logits": True}
    found, expected = patched.generate(**call), stock.generate(**call)
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)
    assert whole_layers() >= 14 or "cache_implementation" in options


def test_assisted_decoding_crops_what_a_fused_layer_appended(whole_layers):
    stock, patched = twins("llama", "AutoModelForCausalLM")
    call = {"input_ids": torch.tensor([[5, 6, 7, 5, 6]]), "max_new_tokens": 12, "use_cache": True}
    assistant = twins("llama", "AutoModelForCausalLM")[1]
    assert torch.equal(patched.generate(**call, assistant_model=assistant), stock.generate(**call))
    assert whole_layers()


@pytest.mark.parametrize("beams", [1, 2])
def test_whisper_generates_from_its_cached_cross_attention(beams, whole_layers):
    stock, patched = twins("whisper", "AutoModelForSpeechSeq2Seq")
    call = {
        "input_features": torch.randn(2, 4, 16),
        "num_beams": beams,
        "max_new_tokens": 6,
        "min_new_tokens": 6,
    }
    assert torch.equal(patched.generate(**call), stock.generate(**call))
    assert whole_layers() >= 2 + 2 * 6


@torch.no_grad()
def test_hooks_on_a_layer_and_collected_outputs_still_work():
    (stock, patched), inputs, seen = twins("llama"), inputs_for("llama"), []
    for model in (stock, patched):
        model.layers[0].register_forward_hook(lambda _, __, out: seen.append(1) or 2 * out)
    real = inputs["attention_mask"].bool()
    found, why_not = reasons(patched, **inputs, output_hidden_states=True)
    expected = stock(**inputs, output_hidden_states=True, output_attentions=True)
    assert (why_not, len(seen)) == ([None, None], 2)
    for ours, theirs in zip(found.hidden_states, expected.hidden_states, strict=True):
        assert_close(ours[real], theirs[real], rtol=1e-4, atol=1e-4)
    found, why_not = reasons(patched, **inputs, output_attentions=True)
    assert set(why_not) == {"its attention weights are wanted"}
    assert_close(found.attentions, expected.attentions)


def add_lora(model):
    config = peft.LoraConfig(target_modules=["layers.0.self_attn.v_proj"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model).eval()


def quantise(model):
    torch.ao.quantization.quantize_dynamic(model.layers[0].mlp, {nn.Linear}, inplace=True).eval()


class Renamed(modeling_llama.LlamaAttention):
    pass


def replace_state(model):
    model.load_state_dict({name: x.flip(0) for name, x in model.state_dict().items()}, assign=True)


# Each with a word of the reason why the first layer is then not fused, if it is not.
EDITS = {
    "hook inside": (lambda m: m.layers[0].mlp.register_forward_hook(lambda *a: -a[2]), "hook"),
    "pruning": (lambda m: prune.l1_unstructured(m.layers[0].mlp.up_proj, "weight", 0.5), "hook"),
    "LoRA": (add_lora, "do not know"),
    "quantiser": (quantise, "gate_proj"),
    "activation": (lambda m: setattr(m.layers[0].mlp, "act_fn", nn.Tanh().eval()), "act_fn"),
    "training mode": (lambda m: m.layers[0].train(), "training"),
    "renamed": (lambda m: setattr(m.layers[0].self_attn, "__class__", Renamed), "do not know"),
    "scale": (lambda m: setattr(m.layers[0].self_attn, "scaling", 0.9), None),
    "state": (replace_state, None),
    "through data": (lambda m: m.layers[0].self_attn.o_proj.weight.data[0].zero_(), None),
    "dtype": (lambda m: m.double(), "float64"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", EDITS)
@torch.no_grad()
def test_an_edit_after_the_first_call_gives_the_stock_result(name):
    (stock, patched), (edit, word), ids = twins("llama"), EDITS[name], torch.arange(3, 9)[None]
    assert reasons(patched, input_ids=ids)[1] == [None, None]
    for model in (stock, patched):
        torch.manual_seed(1)
        edit(model)
    found, (reason, _) = reasons(patched, input_ids=ids)
    assert reason is None if word is None else word in reason
    assert_close(found[0], stock(ids)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "owner", [modeling_llama, modeling_llama.LlamaRMSNorm, modeling_llama.LlamaDecoderLayer]
)
@torch.no_grad()
def test_what_another_library_replaces_is_not_skipped(monkeypatch, owner):
    (stock, patched), ids = twins("llama"), torch.arange(3, 9)[None]
    patched(ids)
    if owner is modeling_llama:
        monkeypatch.setattr(owner, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    else:
        monkeypatch.setattr(owner, "forward", lambda self, x, **_: x.tanh())
    assert_close(patched(ids)[0], stock(ids)[0], rtol=1e-4, atol=1e-4)
    assert [bool(reason) for reason in reasons(patched, input_ids=ids)[1]] == [True, True]


def test_a_release_that_changes_a_layer_costs_only_speed(monkeypatch):
    stock, patched = (model.half() for model in twins("llama"))
    monkeypatch.setattr(product, "NATIVE_DTYPES", set())
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    with mock.patch.dict(fastattn.layers.fusing._agrees, clear=True):
        found, why_not = reasons(patched, input_ids=torch.tensor([[5]]))
    assert all("another result" in reason for reason in why_not)
    assert_close(found[0], stock(torch.tensor([[5]]))[0], rtol=1e-2, atol=1e-2)


def test_a_cache_that_is_being_trained_gets_its_gradient():
    patched = twins("llama")[1].requires_grad_(False)
    prefix = torch.randn(1, 2, 3, 8, requires_grad=True)
    cache = transformers.DynamicCache([(prefix, prefix)] * 2)
    patched(torch.tensor([[5]]), past_key_values=cache)[0].square().sum().backward()
    assert prefix.grad.any()


@pytest.mark.parametrize("kind", ["bert", "gpt2", "whisper"])
@torch.no_grad()
def test_8_bit_weights_stay_close_and_can_be_stored(kind):
    (stock, patched), inputs = twins(kind, weights="int8"), inputs_for(kind)
    found, why_not = reasons(patched, **inputs)
    assert set(why_not) == {None}
    expected = stock(**inputs)[0]
    assert 1e-4 < (found[0] - expected).norm() / expected.norm() < 3e-2
    torch.save(patched, file := io.BytesIO())
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)(**inputs)[0], found[0])


@pytest.mark.parametrize("weights", [None, "int8"])
@torch.no_grad()
def test_a_merged_adapter_is_fused_again(weights):
    (stock, patched), ids = twins("llama", weights=weights), torch.arange(3, 9)[None]
    before, merged = patched(ids)[0], []
    for model in (stock, patched):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        merged.append(peft.get_peft_model(model, config).merge_and_unload().eval())
    found, why_not = reasons(merged[1], input_ids=ids)
    expected = merged[0](ids)[0]
    assert why_not == [None, None]
    assert (before - expected).norm() > 0.1 * expected.norm()
    assert (found[0] - expected).norm() < (3e-2 if weights else 1e-5) * expected.norm()


TRACERS = {
    "compile": lambda model, _: torch.compile(model, fullgraph=True, backend="eager"),
    "export": lambda model, inputs: torch.export.export(model, (), inputs).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("kind", ["bert", "llama"])
@torch.no_grad()
def test_a_tracer_gets_the_layers_own_code_and_exact_weights(kind, tracer, whole_layers):
    (stock, patched), inputs = twins(kind, weights="int8"), inputs_for(kind)
    fused = [patched(**inputs)[0] for _ in range(2)][1]
    before = whole_layers()
    found = TRACERS[tracer](patched, inputs)(**inputs)[0]
    assert whole_layers() == before
    assert_close(found, stock(**inputs)[0], rtol=1e-4, atol=1e-4)
    assert torch.equal(patched(**inputs)[0], fused)
    assert whole_layers() == before + 2


@torch.no_grad()
def test_a_pickled_model_runs_fused_in_a_new_process(tmp_path):
    models = [twins("llama")[1], twins("bert", weights="int8", unpad=True)[1]]
    inputs = inputs_for("bert")
    expected = [model(**inputs)[0] for model in models * 2]
    torch.save((models, inputs, expected), tmp_path / "models.pt")
    program = """
import sys, torch
models, inputs, expected = torch.load(sys.argv[1], weights_only=False)
import fastattn
with torch.no_grad():
    torch.testing.assert_close([x(**inputs)[0] for x in models * 2], expected)
    with fastattn.report() as report:
        [x(**inputs) for x in models]
assert [x.why_not for x in report.layers if x.feature == "fused"] == [None] * 4
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "models.pt"], check=True)


def test_threads_can_serve_from_one_model():
    patched = twins("llama", "AutoModelForCausalLM")[1]
    prompts = [torch.randint(3, 90, (1, length)) for length in range(1, 13)]

    def answer(ids):
        return patched.generate(ids, max_new_tokens=8, use_cache=True).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, prompts)) == list(map(answer, prompts))


def test_fuse_false_and_unpatch_give_the_layers_back():
    (stock, patched), inputs = twins("bert"), inputs_for("bert")
    reasons(patched, **inputs)
    assert reasons(fastattn.patch(patched, fuse=False), **inputs)[1] == []
    fastattn.unpatch(fastattn.patch(patched))
    for ours, theirs in zip(patched.encoder.modules(), stock.encoder.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())
