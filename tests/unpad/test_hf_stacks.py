import concurrent.futures
import copy
import inspect
import io

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import fastattn.hf
from fastattn.dropin.unpad import chunks
from fastattn.host.families import family_of
from tests.hf.common import assert_agree, assert_same_results, logits_and_gradients
from tests.unpad.common import (
    MASKS,
    SETTINGS,
    WIDTH,
    batch,
    chunks_of,
    runs,
    tokens_seen,
    twins,
)


def assert_match(stock, ours, inputs, packed=True):
    """Real tokens and gradients, and that the call ran as expected."""
    mask = inputs["attention_mask"]
    expected = logits_and_gradients(stock, inputs, mask)
    with runs(mask, packed):
        assert_same_results(logits_and_gradients(ours, inputs, mask), expected)


@pytest.mark.parametrize("kind", SETTINGS)
def test_real_tokens_and_gradients_match_with_any_padding(kind):
    stock, ours = twins(kind)
    is_encoder = not family_of(type(stock)).is_decoder
    has_window = kind in ("modernbert", "mistral", "qwen2", "gemma2", "gemma3_text")
    packed = {"right": True, "left": not is_encoder, "empty": not is_encoder}
    for padding in MASKS:
        assert_match(stock, ours, batch(padding), packed.get(padding, not has_window))


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "modernbert", "mistral"])
@torch.no_grad()
def test_chunks_give_every_output_in_its_padded_shape(kind):
    stock, ours = twins(kind)
    inputs = batch() | {"output_hidden_states": True}
    real, expected = inputs["attention_mask"].bool(), stock(**inputs)
    with chunks_of(10), tokens_seen() as counts:
        found = ours(**inputs)
    assert counts[::2] == [12, 7, 3] or counts[::2] == [12, 10]
    assert (type(found), found.keys()) == (type(expected), expected.keys())
    assert found.hidden_states[-1] is found.last_hidden_state is found[0]
    for states, wanted in zip(found.hidden_states, expected.hidden_states, strict=True):
        assert_agree(states, wanted * real[..., None])
        assert not states[~real].any()
    if "pooler_output" in expected:
        assert_agree(found.pooler_output, expected.pooler_output)


@pytest.fixture(scope="module")
def pairs():
    return {kind: twins(kind) for kind in ("roberta", "llama", "mistral")}


@given(
    kind=st.sampled_from(["roberta", "llama", "mistral"]),
    rows=st.lists(st.lists(st.booleans(), min_size=9, max_size=9), min_size=1, max_size=6),
    length=st.integers(1, 9),
    chunk=st.integers(1, 30),
)
def test_any_mask_and_chunk_size(pairs, kind, rows, length, chunk):
    stock, ours = pairs[kind]
    real = torch.tensor(rows)[:, :length]
    inputs = batch(real)
    with torch.no_grad(), chunks_of(chunk):
        found, expected = ours(**inputs)[0], stock(**inputs)[0]
    assert_agree(found[real], expected[real], scale=1)


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "modernbert", "llama"])
def test_given_positions_and_embeddings(kind):
    stock, ours = twins(kind)
    inputs = batch()
    for rows in (1, 4):
        assert_match(stock, ours, inputs | {"position_ids": torch.randint(1, 40, (rows, 12))})
    if kind == "bert":
        assert_match(stock, ours, inputs | {"token_type_ids": torch.randint(2, (4, 12))})
    mask, embeddings = inputs["attention_mask"], torch.randn(4, 12, WIDTH, requires_grad=True)
    gradients = []
    for model in (stock, ours):
        with runs(mask, model is ours):
            out = model(inputs_embeds=embeddings, attention_mask=mask.float())[0]
        gradients += torch.autograd.grad(out[mask.bool()].logsumexp(-1).sum(), embeddings)
    assert_agree(*gradients)


def test_decoders_made_bidirectional():
    assert_match(*twins("gemma3_text", use_bidirectional_attention=True), batch("left"))
    assert_match(*twins("llama"), batch() | {"is_causal": False})


def test_rows_stay_apart_whatever_else_the_config_holds():
    assert_match(*twins("bert", patch_size=16), batch())


def test_roberta_skips_a_padding_id_that_the_mask_shows():
    inputs = batch()
    inputs["input_ids"][0, 3] = 0
    assert_match(*twins("roberta"), inputs)


def test_positional_arguments_tuples_and_chosen_hidden_states():
    stock, ours = twins("bert")
    ids, mask = batch().values()
    with runs(mask, packed=True):
        found = ours(ids, mask, return_dict=False, output_hidden_states=[1])
    expected = stock(ids, mask, return_dict=False, output_hidden_states=[1])
    assert type(found) is tuple
    assert_agree(found[1], expected[1])
    assert [states is None for states in found[2]] == [states is None for states in expected[2]]
    assert_agree(found[2][1], expected[2][1] * mask[..., None])
    with pytest.raises(TypeError, match="multiple values"):
        ours(ids, mask, attention_mask=mask)
    with pytest.raises(ValueError, match="exactly one"):
        ours(ids, mask, inputs_embeds=torch.zeros(4, 12, WIDTH))


@torch.no_grad()
def test_too_little_padding_is_not_packed_but_gives_the_same(monkeypatch):
    _, ours = twins("bert")
    inputs = batch()
    packed = ours(**inputs)
    monkeypatch.setattr(chunks, "_COST_OF_PACKING", 2**40)
    with runs(inputs["attention_mask"], packed=False):
        torch.testing.assert_close(ours(**inputs).to_tuple(), packed.to_tuple(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["modernbert", "llama"])
def test_gradient_checkpointing(kind, reentrant):
    stock, ours = twins(kind, use_cache=True)
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_match(stock, ours, batch())


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_autocast_is_as_close_to_fp32_as_the_stock_model(kind):
    stock, ours = twins(kind)
    inputs = batch()
    real = inputs["attention_mask"].bool()
    exact = stock(**inputs)[0][real]
    with torch.autocast("cpu"):
        expected = stock(**inputs)[0][real]
        with runs(real, packed=True):
            found = ours(**inputs)[0][real]
    assert found.dtype == expected.dtype
    assert (found - exact).norm() < 2 * (expected - exact).norm()
    found.sum().backward()


def test_dropout_stays_on_in_training():
    _, ours = twins("bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.5)
    inputs = batch()
    with runs(inputs["attention_mask"], packed=True):
        assert not torch.allclose(ours.train()(**inputs)[0], ours(**inputs)[0])


def test_attention_weights_run_padded():
    stock, ours = twins("bert")
    inputs = batch() | {"output_attentions": True}
    torch.testing.assert_close(ours(**inputs).attentions, stock(**inputs).attentions)


def test_cross_attention_runs_padded():
    stock, ours = twins("bert", is_decoder=True, add_cross_attention=True, use_cache=False)
    assert_match(stock, ours, batch())
    assert_match(stock, ours, batch() | {"encoder_hidden_states": torch.randn(4, 5, WIDTH)}, False)


def test_a_4d_mask_runs_padded():
    stock, ours = twins("llama")
    inputs = batch() | {"attention_mask": torch.randn(4, 1, 12, 12)}
    assert_agree(ours(**inputs)[0], stock(**inputs)[0])


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("given", [None, transformers.DynamicCache, fastattn.hf.Cache])
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@torch.no_grad()
def test_a_packed_run_fills_the_cache(kind, given):
    inputs, steps = batch("left"), []
    mask = inputs["attention_mask"]
    stock, ours = twins(kind, use_cache=True)
    for model in (stock, ours):
        cache = given and given(config=model.config)
        with chunks_of(14), tokens_seen() as counts:
            filled = model(**inputs, past_key_values=cache).past_key_values
        assert counts[::2] == ([12, 15] if model is ours else [48])
        assert cache is None or filled is cache
        step = torch.full((4, 1), 5), torch.nn.functional.pad(mask, (0, 1), value=1)
        steps.append(model(*step, past_key_values=filled)[0])
    assert_agree(steps[1], steps[0])


def test_a_decoder_trains_unpadded_with_its_default_cache_and_generates_as_before():
    stock, ours = twins("llama", "AutoModelForCausalLM", use_cache=True)
    assert_match(stock.train(), ours.train(), batch())
    stock, ours = stock.eval(), ours.eval()
    inputs = {name: tensor[:3] for name, tensor in batch("left").items()}
    expected = stock.generate(**inputs, max_new_tokens=4)
    for use_cache in (True, False):
        with fastattn.report() as report:
            found = ours.generate(**inputs, max_new_tokens=4, use_cache=use_cache)
        assert torch.equal(found, expected)
        assert next(x for x in report.layers if x.feature == "unpadded").why_not is None


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_beams_and_an_int8_cache_go_on_from_an_unpadded_prompt():
    stock, ours = twins("gemma2", "AutoModelForCausalLM", use_cache=True)
    inputs = {name: tensor[:3] for name, tensor in batch("left").items()}
    inputs |= {"max_new_tokens": 3, "num_beams": 2}
    expected, found = (
        model.generate(**inputs, past_key_values=fastattn.hf.Cache(model.config, quantize="int8"))
        for model in (fastattn.patch(stock), ours)
    )
    assert torch.equal(found, expected)


@pytest.mark.parametrize("limit", [8, 64])
def test_rope_that_depends_on_the_length(limit):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    stock, ours = twins("llama", rope_parameters=rope, max_position_embeddings=limit)
    inputs = {name: tensor[1:] for name, tensor in batch().items()}
    assert_match(stock, ours, inputs, packed=limit > 12)


def test_another_attention_implementation_runs_padded():
    stock, ours = twins("bert")
    ours.set_attn_implementation("sdpa")
    assert_match(stock, ours, batch(), packed=False)


@torch.no_grad()
def test_compiled_and_mapped_models_take_any_mask():
    stock, ours = twins("bert", num_hidden_layers=1)
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    for padding in ("right", "holes"):
        inputs = batch(padding)
        assert_agree(compiled(**inputs)[0], stock(**inputs)[0])
    ids, mask = inputs.values()
    mapped = torch.vmap(lambda each: ours(each, mask)[0])(ids[None])
    assert_agree(mapped[0], stock(**inputs)[0])


def test_threads_share_a_model():
    stock, ours = twins("bert")
    batches = [batch(padding) for padding in ["right", "holes", "left"] * 6]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda inputs: ours(**inputs).pooler_output, batches))
    for pooled, inputs in zip(found, batches, strict=True):
        assert_agree(pooled, stock(**inputs).pooler_output)


def test_copies_and_pickles_are_unpadded_and_use_their_own_weights():
    stock, ours = twins("bert", "AutoModelForTokenClassification")
    stored = io.BytesIO()
    torch.save(ours, stored)
    copies = [copy.deepcopy(ours), torch.load(io.BytesIO(stored.getvalue()), weights_only=False)]
    for weight in ours.parameters():
        weight.detach().zero_()
    for each in copies:
        assert_match(stock, each, batch())


def test_unpatch_gives_the_stock_model_again():
    stock, ours = twins("bert", "AutoModelForTokenClassification")
    inputs = batch()
    ours(**inputs)
    fastattn.unpatch(ours)
    assert [type(part) for part in ours.modules()] == [type(part) for part in stock.modules()]
    assert torch.equal(ours(**inputs).logits, stock(**inputs).logits)


def test_a_forward_that_was_wrapped_as_for_offloading_is_unpadded():
    stock, _ = twins("bert")
    ours = copy.deepcopy(stock)
    ours.inner_forward = ours.forward
    ours.forward = lambda *args, **kwargs: ours.inner_forward(*args, **kwargs)
    assert_match(stock, fastattn.patch(ours, unpad=True), batch())


def test_the_model_looks_and_saves_as_before(tmp_path):
    stock, ours = twins("bert", "AutoModelForMaskedLM")
    kind = type(ours)
    assert type(fastattn.patch(ours, unpad=True)) is kind
    assert isinstance(ours, type(stock))
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["BertForMaskedLM"]
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict())
