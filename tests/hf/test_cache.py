"""`hf.Cache` gives what a `DynamicCache` gives, without its copies."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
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
    return cache.layers[0].peek()[0].untyped_storage().data_ptr()


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


ROWS = st.lists(st.integers(0, 2), min_size=3, max_size=3)


class BesideADynamicCache(RuleBasedStateMachine):
    """Each rule does the same to both caches. Only some read them, since a read moves the keys."""

    @initialize(window=st.sampled_from([None, 2, 5]), is_inference=st.booleans())
    def start(self, window, is_inference):
        config = MistralConfig(num_hidden_layers=1, sliding_window=window)
        self.caches, self.held = [hf.Cache(config), DynamicCache(config=config)], []
        self.mode = torch.inference_mode() if is_inference else torch.no_grad()
        self.mode.__enter__()
        self.append(3, False)

    def teardown(self):
        if hasattr(self, "mode"):
            self.mode.__exit__(None, None, None)
            assert_equal(*map(list, self.caches))
            assert all(torch.equal(*pair) for pair in self.held)

    def update(self, layers, tokens):
        new = states(tokens)
        # While it records the past, transformers 5.17 returns more keys than its own mask covers.
        covered, _ = layers[1].get_mask_sizes(tokens)
        assert layers[0].get_mask_sizes(tokens) == layers[1].get_mask_sizes(tokens)
        found, expected = ([x[:, :, -covered:] for x in layer.update(*new)] for layer in layers)
        assert_equal(found, expected)
        return found[0], expected[0]

    @property
    def layers(self):
        return [cache.layers[0] for cache in self.caches]

    @rule(tokens=st.sampled_from([1, 1, 2, 40]), holds=st.booleans())
    def append(self, tokens, holds):
        keys = self.update(self.layers, tokens)
        if holds:
            self.update(self.layers, 1)
            self.held.append(keys)

    @rule(tokens=st.integers(0, 3), holds=st.booleans())
    def append_and_crop(self, tokens, holds):
        for cache in self.caches:
            cache.activate_past_recording()
        self.held += [self.update(self.layers, 3)][:holds]
        for cache in self.caches:
            cache.crop(-tokens)
        self.update(self.layers, 1)
        for cache in self.caches:
            cache.crop(0)

    @rule(orders=st.lists(ROWS, min_size=1, max_size=4), edits=st.booleans())
    def search_with_beams(self, orders, edits):
        for rows in orders:
            for cache in self.caches:
                cache.reorder_cache(torch.tensor(rows))
            for keys in self.update(self.layers, 1)[: 2 * edits]:
                keys[1] += 1
            keys = None

    @rule(rows=ROWS)
    def select(self, rows):
        for cache in self.caches:
            cache.batch_select_indices(torch.tensor(rows))

    @rule(way=st.sampled_from(["in place", "data", "numpy", "assignment"]))
    def edit(self, way):
        for layer in self.layers:
            if way == "assignment":
                layer.keys = layer.keys.flip(0)
            else:
                keys = layer.keys
                {"in place": keys, "data": keys.data, "numpy": keys.numpy()}[way][1] += 1

    @rule()
    def hold(self):
        self.held.append([layer.values for layer in self.layers])

    @rule()
    def branch(self):
        self.held.append(self.update([copy.copy(layer) for layer in self.layers], 1))

    @rule(twin=st.sampled_from([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]))
    def replace_by_a_copy(self, twin):
        self.caches = [twin(cache) for cache in self.caches]


TestBesideADynamicCache = BesideADynamicCache.TestCase
TestBesideADynamicCache.settings = settings(max_examples=60, stateful_step_count=15)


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
    buffer, _, row, keys, _ = cache.layers[0].reserve(*states(1))
    assert (row, keys.shape[2]) == (102, 103)
    del keys, _
    buffer[1, :, :101] = 7  # it would be overwritten by a copy
    last = buffer[0, :, 101].clone()
    cache.reorder_cache(torch.tensor([2, 0, 0]))
    assert (cache.layers[0].keys[1, :, :101] == 7).all()
    assert torch.equal(cache.layers[0].keys[1, :, 101], last)


@torch.no_grad()
def test_beams_carry_an_edit_to_what_update_returned():
    cache = filled(9)
    cache.reorder_cache(torch.tensor([0, 0, 0]))
    cache.update(*states(1), 0)[0][1] = 7
    cache.reorder_cache(torch.tensor([1, 0, 0]))
    assert [bool((row == 7).all()) for row in cache.layers[0].keys] == [True, False, False]


@torch.no_grad()
def test_a_layer_that_is_read_at_every_step_copies_nothing_for_the_read():
    cache = filled(4, 1)
    assert cache.layers[0].keys is cache.layers[0].keys
    keys, _ = cache.update(*states(1), 0)
    assert cache.layers[0].keys.data_ptr() == keys.data_ptr()


@pytest.mark.parametrize("source", ["keys", "update"])
def test_keys_that_autograd_saved_outlive_an_append(source):
    with torch.no_grad():
        cache = filled(4)
        keys, _ = cache.update(*states(1), 0)
    keys = cache.layers[0].keys if source == "keys" else keys
    probe = torch.ones(4, requires_grad=True)
    loss = (keys * probe).sum()
    with torch.no_grad():
        cache.update(*states(1), 0)
    torch.testing.assert_close(torch.autograd.grad(loss, probe)[0], keys.sum((0, 1, 2)))


@pytest.mark.filterwarnings("ignore")
def test_it_is_an_input_to_export():
    from transformers.integrations.executorch import register_dynamic_cache_export_support

    model = tiny("llama", num_hidden_layers=1)[1]
    output = model.generate(torch.tensor([[3, 4, 5]]), **DETAILS, max_new_tokens=2)
    inputs = {"input_ids": output.sequences[:, -1:], "past_key_values": cache_of(output)}
    register_dynamic_cache_export_support()
    program = torch.export.export(model, (), copy.deepcopy(inputs), strict=False)
    assert_agree(program.module()(**copy.deepcopy(inputs)).logits, model(**inputs).logits)


@torch.no_grad()
def test_a_sliding_layer_needs_memory_for_its_window_alone():
    cache = hf.Cache(MistralConfig(num_hidden_layers=1, sliding_window=8))
    for tokens in [1000] + [1] * 300:
        cache.update(*states(tokens), 0)
    assert cache.layers[0].peek()[0].untyped_storage().nbytes() < states(80)[0].nbytes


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
        twin = copy.deepcopy(cache)
    with torch.no_grad():
        cache.update(*states(1), 0), twin.update(*states(1), 0)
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


@pytest.mark.parametrize("window", [None, 3])
@torch.no_grad()
def test_a_compiled_step_takes_over_from_the_buffers(window):
    config = MistralConfig(num_hidden_layers=1, sliding_window=window)
    caches = hf.Cache(config), DynamicCache(config=config)
    compiled = torch.compile(lambda c, *new: c.update(*new, 0), backend="eager", fullgraph=True)
    for step in (lambda c, *new: c.update(*new, 0), compiled) * 2:
        new = states(2)
        assert_equal(step(caches[0], *new), caches[1].update(*new, 0))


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
