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
    assert torch.equal(layer.keys, rounded(2 * keys))
    cache.reset()
    assert cache.get_seq_length() == 0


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
