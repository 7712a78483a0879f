"""Where transformers knows only its own attention implementations."""

import io
import pkgutil
import subprocess
import sys

import pytest
import torch
import transformers

import fastattn.hf
from fastattn.hf import _transformers
from tests.hf.common import IS_BEFORE_5_27, assert_agree, batch, tiny


def test_every_private_name_of_transformers_is_there():
    for path in _transformers.NAMES.paths:
        pkgutil.resolve_name(path)
    model = tiny("llama")[0]
    assert _transformers.can_switch(model)
    assert not _transformers.can_switch(tiny("bloom")[0])
    _transformers.set_implementation(model.config, "sdpa")
    assert _transformers.implementation(model.config) == "sdpa"
    assert _transformers.active_collector.compiling is False
    assert _transformers.active_collector.get() is None


def test_models_are_unpickled_in_a_process_that_has_registered_nothing(tmp_path):
    fastattn.hf.register("fastattn_reference", backend="reference")
    named = tiny("llama")[0]
    named.set_attn_implementation("fastattn_reference")
    models = [fastattn.patch(tiny("gemma2")[0]), tiny("gpt2")[1].transformer, named]
    models.append(tiny("minimax_m3_vl_text")[1])  # its layers must be wrapped there too
    inputs = batch("left")
    torch.save((models, inputs, [model(**inputs)[0] for model in models]), tmp_path / "models.pt")
    program = """
import sys, torch
models, inputs, expected = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close([model(**inputs)[0] for model in models], expected)
from fastattn.hf.names import backend_of
assert backend_of == {"fastattn": None, "fastattn_reference": "reference"}
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "models.pt"], check=True)


def test_a_layer_from_a_table_of_classes_is_pickled():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "image_size": 32}
    config = transformers.Data2VecVisionConfig(**sizes, intermediate_size=32)
    model = transformers.AutoModel.from_config(config, attn_implementation="fastattn").eval()
    file, images = io.BytesIO(), torch.randn(1, 3, 32, 32)
    torch.save(model, file)
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)(images)[0], model(images)[0])


def test_a_model_that_cannot_use_fastattn_does_not_claim_to():
    assert _transformers.implementation(tiny("bloom")[1].config) == "eager"


@pytest.mark.parametrize("name", ["eager", "my_flash", "sdpa"])
def test_a_name_that_transformers_would_mistake_is_refused(name):
    with pytest.raises(ValueError, match="one of its own"):
        fastattn.hf.register(name)


def test_generate_batch_asks_for_an_upgrade_where_transformers_is_too_old(monkeypatch):
    monkeypatch.setattr(_transformers, "layers_update_the_paged_cache", lambda: False)
    with pytest.raises(ValueError, match="upgrade transformers"):
        tiny("llama")[1].generate_batch([[5, 6]], transformers.GenerationConfig(max_new_tokens=1))


@pytest.mark.skipif(IS_BEFORE_5_27, reason="it is refused")
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
def test_generate_batch(kind, problems):
    eager, ours = tiny(kind)
    prompts = [[5, 6, 7], list(range(3, 30)), [9]]
    generation = transformers.GenerationConfig(max_new_tokens=9, do_sample=False, eos_token_id=-1)
    # So few tokens a step that the long prompt is read in pieces, beside the others' decoding.
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16)
    outputs = ours.generate_batch(prompts, generation, batching, progress_bar=False)
    assert len(outputs) == len(prompts)
    for output in outputs.values():
        expected = eager.generate(torch.tensor([output.prompt_ids]), max_new_tokens=9)
        assert output.generated_tokens == expected[0, -9:].tolist()
    assert problems[-1].is_packed
    assert problems[-1].mask is None
    assert _transformers.implementation(ours.config) == "fastattn"


def test_a_decoder_layer_called_without_a_mask_is_causal():
    eager, ours = tiny("llama")
    eager.set_attn_implementation("sdpa")
    hidden = torch.randn(2, 6, 32)
    rotary = eager.model.rotary_emb(hidden, torch.arange(6)[None])
    expected, found = (m.model.layers[0](hidden, position_embeddings=rotary) for m in (eager, ours))
    assert_agree(found, expected)
