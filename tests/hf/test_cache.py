"""`hf.Cache` gives what a `DynamicCache` gives, without its copies."""

import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForSeq2SeqLM, DynamicCache, MistralConfig, StaticCache

from fastattn import hf
from tests.hf.common import assert_agree, batch, tiny

DETAILS = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}


def cache_of(output):
    return next(output[name] for name in ("cache", "past_key_values") if name in output)


def states(tokens, rows=3):
    return torch.randn(rows, 2, tokens, 4), torch.randn(rows, 2, tokens, 6)


def filled(*steps):
    cache = hf.Cache()
    for tokens in steps:
        cache.update(*states(tokens), 0)
    return cache


def memory(cache):
    return cache.layers[0].keys.untyped_storage().data_ptr()


ROWS = st.lists(st.integers(0, 2), min_size=3, max_size=3)
STEPS = st.one_of(
    st.tuples(st.just("append"), st.sampled_from([1, 1, 2, 40])),
    st.tuples(st.just("append and crop"), st.integers(0, 3)),
    st.tuples(st.just("reorder"), ROWS),
    st.tuples(st.just("reorder"), ROWS),
    st.tuples(st.just("select"), ROWS),
    st.tuples(st.sampled_from(["hold", "branch", "assign", "deepcopy"]), st.none()),
)


@settings(max_examples=100)
@given(st.lists(STEPS, min_size=8, max_size=30), st.sampled_from([None, 2, 5]), st.booleans())
def test_any_steps_leave_what_a_dynamic_cache_holds(steps, window, is_inference):
    config = MistralConfig(num_hidden_layers=1, sliding_window=window)
    ours, theirs = hf.Cache(config), DynamicCache(config=config)
    held = []

    def append(caches, tokens):
        new = states(tokens)
        # While it records the past, transformers 5.17 returns more keys than its own mask covers.
        covered, _ = caches[1].get_mask_sizes(tokens, *[0] * isinstance(caches[1], DynamicCache))
        found, expected = (cache.update(*new, 0) for cache in caches)
        torch.testing.assert_close(found, [x[:, :, -covered:] for x in expected], rtol=0, atol=0)

    with torch.inference_mode() if is_inference else torch.no_grad():
        for step, argument in [("append", 3), ("append", 1), *steps]:
            if step == "append":
                append((ours, theirs), argument)
            elif step == "append and crop":
                ours.activate_past_recording(), theirs.activate_past_recording()
                append((ours, theirs), 3)
                ours.crop(-argument), theirs.crop(-argument)
            elif step == "hold":
                held.append((ours.layers[0].keys, theirs.layers[0].keys))
            elif step == "branch":
                branches = [copy.copy(cache.layers[0]) for cache in (ours, theirs)]
                append(branches, 1)
                held.append([layer.keys for layer in branches])
            elif step == "deepcopy":
                ours = copy.deepcopy(ours)
            for cache in (ours, theirs):
                if step == "reorder":
                    cache.reorder_cache(torch.tensor(argument))
                elif step == "select":
                    cache.batch_select_indices(torch.tensor(argument))
                elif step == "assign":
                    cache.layers[0].keys = cache.layers[0].keys.flip(0)
            torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0)
            assert ours.get_mask_sizes(2, 0) == theirs.get_mask_sizes(2, 0)
    assert all(torch.equal(*pair) for pair in held)


@torch.no_grad()
def test_appending_cropping_and_reordering_stay_in_one_buffer():
    cache = filled(100, 1)
    before = memory(cache)
    for _ in range(20):
        cache.update(*states(3), 0)
        cache.crop(-1)
        cache.reorder_cache(torch.tensor([1, 0, 0]))
        assert memory(cache) == before


@torch.no_grad()
def test_beams_do_not_copy_the_tokens_that_they_share():
    cache = filled(100, 1)
    cache.reorder_cache(torch.tensor([0, 0, 0]))
    cache.update(*states(1), 0)
    cache.layers[0].keys[1, :, :101] = 7  # it would be overwritten by a copy
    last = cache.layers[0].keys[0, :, 101].clone()
    cache.reorder_cache(torch.tensor([2, 0, 0]))
    assert (cache.layers[0].keys[1, :, :101] == 7).all()
    assert torch.equal(cache.layers[0].keys[1, :, 101], last)


@torch.no_grad()
def test_a_sliding_layer_needs_memory_for_its_window_alone():
    cache = hf.Cache(MistralConfig(num_hidden_layers=1, sliding_window=8))
    for tokens in [1000] + [1] * 300:
        cache.update(*states(tokens), 0)
    assert cache.layers[0].keys.untyped_storage().nbytes() < states(80)[0].nbytes


@torch.no_grad()
def test_states_that_do_not_fit_are_refused_and_change_nothing():
    cache = filled(4, 1)
    for wrong in (states(1, rows=1), (states(1)[0], states(1)[0])):
        with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
            cache.update(*wrong, 0)
    assert cache.layers[0].keys.shape[2] == cache.layers[0].values.shape[2] == 5


def test_it_continues_outside_inference_mode_and_with_gradients():
    with torch.inference_mode():
        cache = filled(4, 1)
    with torch.no_grad():
        cache.update(*states(1), 0)
    new = [state.requires_grad_() for state in states(1)]
    loss = cache.update(*new, 0)[0].square().sum()
    with torch.no_grad():
        cache.update(*states(1), 0)
    assert torch.equal(torch.autograd.grad(loss, new[0])[0], 2 * new[0])


@torch.no_grad()
def test_it_is_rebuilt_and_saved_as_a_dynamic_cache_is():
    cache, file = filled(4, 1), io.BytesIO()
    torch.save(cache, file)
    file.seek(0)
    new = states(1)
    twins = [type(cache)(cache), DynamicCache(cache), torch.load(file, weights_only=False)]
    expected = cache.update(*new, 0)
    for twin in twins:
        torch.testing.assert_close(twin.update(*new, 0), expected, rtol=0, atol=0)


def seq2seq(kind, layers=2):
    sizes = {"d_kv": 8, "d_ff": 32, "num_layers": layers, "num_hidden_layers": layers}
    sizes = sizes if kind == "t5" else {"encoder_layers": 1, "decoder_layers": layers}
    return tiny(kind, AutoModelForSeq2SeqLM, decoder_start_token_id=1, **sizes)


@pytest.mark.parametrize("search", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "t5", "bart"])
def test_generate_uses_it(kind, search):
    models = seq2seq(kind) if kind in ("t5", "bart") else tiny(kind)
    inputs = batch("left", 7)
    if "prompt_lookup_num_tokens" in search:
        inputs = {"input_ids": inputs["input_ids"][:1, :4].repeat(1, 2)}
    expected, found = (m.generate(**inputs, **search, **DETAILS, max_new_tokens=12) for m in models)
    assert torch.equal(found.sequences, expected.sequences)
    assert_agree(torch.stack(found.logits), torch.stack(expected.logits))
    for output, cls in ((expected, DynamicCache), (found, hf.Cache)):
        for part in ("self_attention_cache", "cross_attention_cache"):
            assert type(getattr(cache_of(output), part, cache_of(output))) is cls


def test_an_assistant_model():
    eager, ours = tiny("gemma2")
    assistant = tiny("gemma2", num_hidden_layers=1)[1]
    ids = batch("none", 7)["input_ids"][:1]
    found = ours.generate(ids, max_new_tokens=12, assistant_model=assistant)
    assert torch.equal(found, eager.generate(ids, max_new_tokens=12))


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize(
    ("choice", "cls"),
    [
        (lambda: {"cache_implementation": "dynamic"}, DynamicCache),
        (lambda: {"cache_implementation": "static"}, StaticCache),
        (lambda: {"past_key_values": DynamicCache()}, DynamicCache),
    ],
)
def test_the_callers_choice_of_cache_stands(choice, cls):
    output = tiny("llama")[1].generate(**batch("left"), **DETAILS, **choice(), max_new_tokens=2)
    assert type(cache_of(output)) is cls


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_an_encoder_decoder_takes_it_from_the_caller():
    eager, ours = seq2seq("t5")
    cache, arguments = hf.Cache(ours.config), batch("right") | {"max_new_tokens": 5}
    found = ours.generate(**arguments, past_key_values=cache)
    assert torch.equal(found, eager.generate(**arguments))
    assert cache.get_seq_length() == 5
