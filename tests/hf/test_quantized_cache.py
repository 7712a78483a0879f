"""`hf.Cache(quantize="int8")` against a `DynamicCache` that holds the same rounded numbers."""

import copy

import pytest
import torch
from transformers import DynamicCache, EncoderDecoderCache, MambaConfig, MistralConfig

import fastattn
from fastattn import hf
from tests.hf.common import assert_agree, batch, tiny
from tests.hf.test_cache import DETAILS, seq2seq, states

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def rounded(tensor):
    codes, scales = fastattn.cache.quantize(tensor)
    return codes * scales


class RoundingCache(DynamicCache):
    def update(self, keys, values, layer, *args, **kwargs):
        is_prompt = self.get_seq_length(layer) == 0
        stored = super().update(rounded(keys), rounded(values), layer)
        return (keys, values) if is_prompt else stored


@pytest.mark.parametrize("search", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "t5"])
def test_generation_reads_the_int8_keys_in_place(kind, search, problems):
    # With one layer, both models round the very same numbers.
    eager, ours = seq2seq(kind, layers=1) if kind == "t5" else tiny(kind, num_hidden_layers=1)
    inputs = batch("left", 7)
    if "prompt_lookup_num_tokens" in search:
        inputs = {"input_ids": inputs["input_ids"][:1, :4].repeat(1, 2)}
    theirs = RoundingCache(config=eager.config)
    theirs = EncoderDecoderCache(theirs, DynamicCache()) if kind == "t5" else theirs
    settings = inputs | search | DETAILS | {"max_new_tokens": 10}
    expected = eager.generate(**settings, past_key_values=theirs)
    found = ours.generate(**settings, past_key_values=hf.Cache(ours.config, quantize="int8"))
    assert torch.equal(found.sequences, expected.sequences)
    assert_agree(torch.stack(found.logits), torch.stack(expected.logits))
    assert problems[-2 if kind == "t5" else -1].k.dtype == torch.int8


@pytest.mark.parametrize("implementation", ["eager", "fastattn"])
@torch.no_grad()
def test_weights_and_other_implementations_get_floats(implementation):
    eager, ours = tiny("llama", num_hidden_layers=1)
    ours.set_attn_implementation(implementation)
    ids, results = batch("none")["input_ids"], []
    for model, cache in ((ours, hf.Cache(ours.config, "int8")), (eager, RoundingCache())):
        model(ids[:, :9], past_key_values=cache)
        results.append(model(ids[:, 9:], past_key_values=cache, output_attentions=True))
    assert_agree(results[0].logits, results[1].logits)
    assert_agree(results[0].attentions[0], results[1].attentions[0])


@torch.no_grad()
def test_its_keys_are_read_assigned_and_copied():
    cache = hf.Cache(MistralConfig(num_hidden_layers=1), quantize="int8")
    keys, values = states(5)
    cache.update(keys, values, 0)
    layer = cache.layers[0]
    for twin in (copy.deepcopy(layer), copy.copy(layer)):
        twin.update(*states(1))
        assert torch.equal(twin.values[:, :, :5], rounded(values))
    assert torch.equal(layer.keys, rounded(keys))
    layer.keys = 2 * keys
    layer.crop(0)  # any step rounds them in
    assert torch.equal(layer.keys, rounded(2 * keys))
    layer.keys.data[1] = 0
    layer.values = layer.values[:, :, :4]
    layer.keys = layer.keys[:, :, :4]
    cache.reorder_cache(torch.tensor([1, 0, 0]))
    assert type(layer.keys) is torch.Tensor
    assert [bool(row.any()) for row in layer.keys] == [False, True, True]
    cache.reset()
    assert cache.get_seq_length() == 0


@pytest.mark.parametrize("window", [None, 4])
@torch.no_grad()
def test_reading_it_or_holding_its_views_changes_nothing(window):
    config = MistralConfig(num_hidden_layers=1, sliding_window=window)
    watched, alone = hf.Cache(config, "int8"), hf.Cache(config, "int8")
    compiled = torch.compile(lambda *new: watched.update(*new, 0), backend="eager", fullgraph=True)
    for step in range(90):
        new = [x.bfloat16() + 20 for x in states(1 if step else 6)]
        found = compiled(*new) if step == 85 else watched.update(*new, 0)
        assert all(map(torch.equal, found, alone.update(*new, 0)))
        found = getattr(found[0], "codes", None), list(watched) if step % 9 == 0 else None
        for cache in (watched, alone):
            cache.reorder_cache(torch.tensor([1, 0, 0]))


@pytest.mark.parametrize("kind", ["qwen2", "gpt_oss"])
@torch.no_grad()
def test_a_large_key_bias_is_taken_out_and_padding_has_no_say(kind):
    model, inputs = tiny(kind, num_hidden_layers=1, num_key_value_heads=2)[1], batch("left", 7)
    model.model.layers[0].self_attn.k_proj.bias[-1] += 300
    settings = inputs | DETAILS | {"max_new_tokens": 2, "min_new_tokens": 2, "num_beams": 2}

    def last_logits(cache):
        return model.generate(**settings, past_key_values=cache).logits[-1]

    cache = hf.Cache(model.config, "int8")
    found, expected = last_logits(cache), last_logits(hf.Cache(model.config))
    assert cache.layers[0].offsets.max() > 250
    assert (found - expected).norm() < 0.01 * expected.norm()
    settings["input_ids"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, 9)
    assert torch.equal(last_logits(hf.Cache(model.config, "int8")), found)


def test_what_it_cannot_do_is_refused():
    config = MistralConfig(num_hidden_layers=1)
    with pytest.raises(ValueError, match="quantize"):
        hf.Cache(config, quantize="int4")
    with pytest.raises(TypeError, match="config"):
        hf.Cache(quantize="int8")
    with pytest.raises(ValueError, match="no layer"):
        hf.Cache(MambaConfig(), quantize="int8")
    with pytest.raises(RuntimeError, match="no gradients"):
        hf.Cache(config, "int8").update(*[state.requires_grad_() for state in states(1)], 0)
