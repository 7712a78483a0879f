"""Chunks, mask functions and selected blocks reach the kernels as block masks."""

import copy
from types import MethodType
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.profiler import profile
from transformers import StaticCache, masking_utils

import fastattn
from fastattn.backends import handover
from fastattn.hf import block_masks
from fastattn.hf.attention import attention_forward
from fastattn.hf.masks import build_mask
from fastattn.host import dense_cells
from tests.hf.common import (
    IS_BEFORE_5_27,
    assert_agree,
    assert_same_results,
    assert_twins_agree,
    batch,
    is_linear,
    logits_and_gradients,
    tiny,
)
from tests.hf.test_interface import ENCODER, formula, qkv

LENGTH = 150  # more than two cells, and no whole number of them
CPU = torch.device("cpu")


def from_three_queries():
    return mock.patch.multiple(block_masks, FEWEST_QUERIES=3, FEWEST_SCORES=0)


@pytest.fixture
def at_any_size():
    with from_three_queries():
        yield


def twins(kind, **settings):
    """In each, the first layer has the pattern under test."""
    if kind == "chunks":
        return tiny("llama4_text", attention_chunk_size=40, **settings)
    return tiny("minimax_m3_vl_text", **settings)


each_kind = pytest.mark.parametrize("kind", ["chunks", "selected blocks"])


def assert_used_block_masks(problems):
    assert problems[0].mask_cells is not None
    assert all(map(is_linear, problems))


def prefix_and_stripes(b, h, i, j):
    return (j < 20) | (j % 7 == 0) | (i == j)


def custom_mask(model, inputs, overlay="or_mask_function", function=prefix_and_stripes):
    ids, padding = inputs.values()
    embeddings = model.get_input_embeddings()(ids)
    return masking_utils.create_causal_mask(
        model.config, embeddings, padding, None, **{overlay: function}
    )


@each_kind
@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_logits_and_gradients(kind, padding, at_any_size, problems):
    assert_twins_agree(*twins(kind), batch(padding, LENGTH))
    assert_used_block_masks(problems)


def test_a_layer_that_holds_its_method_from_before_the_switch(problems):
    eager, ours = twins("selected blocks")
    ours.set_attn_implementation("sdpa")
    layer = ours.model.layers[0].self_attn
    layer._old_forward = MethodType(type(layer).forward.__wrapped__, layer)  # as accelerate does
    layer.forward = lambda *args, **kwargs: layer._old_forward(*args, **kwargs)
    assert_twins_agree(eager, fastattn.patch(ours), batch("left", 100))


@pytest.mark.parametrize("size", [4, 32])
def test_selected_blocks_of_a_short_input_or_of_any_size(size, problems):
    assert_twins_agree(*twins("selected blocks", index_block_size=size), batch("left", 100))


@each_kind
@pytest.mark.parametrize(
    "cache",
    [None, pytest.param("static", marks=pytest.mark.skipif(IS_BEFORE_5_27, reason="eager fails"))],
)
def test_generation_needs_a_block_mask_for_the_prompt_only(kind, cache, at_any_size, problems):
    settings = {"max_new_tokens": 4, "cache_implementation": cache, "do_sample": False}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    # In a row of mostly padding, the indexer of transformers 5.17 selects nothing but padding.
    inputs = {name: x[: 2 if IS_BEFORE_5_27 else 3] for name, x in batch("left", 126).items()}
    expected, found = (model.generate(**inputs, **settings) for model in twins(kind))
    assert_agree(torch.stack(found.logits), torch.stack(expected.logits))
    assert problems[0].mask_cells is not None
    assert all(problem.mask_cells is None for problem in problems if problem.max_q == 1)


@each_kind
@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_a_prompt_given_in_pieces(kind, static, at_any_size, problems):
    ids, mask = batch("left", LENGTH).values()
    logits = []
    for model in twins(kind):
        cache = StaticCache(model.config, max_cache_len=200) if static else None
        pieces = []
        for start, end in ((0, 30), (30, 100), (100, LENGTH)):
            out = model(ids[:, start:end], mask[:, :end], past_key_values=cache, use_cache=True)
            cache = out.past_key_values
            pieces.append(out.logits)
        logits.append(torch.cat(pieces, 1)[mask.bool()])
    assert_agree(logits[1], logits[0])
    assert all(problem.mask_cells is not None for problem in problems[::2])


def unfusable(b, h, i, j):
    return (torch.lgamma(j + 1.0) % 2 < 1) | (i == j)


@pytest.mark.parametrize(
    ("overlay", "function"),
    [
        ("or_mask_function", prefix_and_stripes),
        ("and_mask_function", prefix_and_stripes),
        ("and_mask_function", unfusable),
        ("block_sequence_ids", (torch.arange(LENGTH) // 50 - 1).expand(3, -1)),
    ],
)
def test_mask_functions_are_prepared_once_for_all_layers(overlay, function, at_any_size, problems):
    inputs, results = batch("right", LENGTH), []
    with mock.patch.object(
        block_masks, "from_function", wraps=block_masks.from_function
    ) as prepare:
        for model in tiny("llama"):
            masked = inputs | {"attention_mask": custom_mask(model, inputs, overlay, function)}
            results.append(logits_and_gradients(model, masked, inputs["attention_mask"]))
    assert_same_results(*results[::-1])
    assert_used_block_masks(problems)
    assert prepare.call_count == 1
    assert problems[0].mask_bits is problems[1].mask_bits


@settings(max_examples=25)
@given(st.integers(3, 140), st.integers(1, 140), st.integers(0, 70), st.integers(0, 9), st.data())
def test_any_block_mask_means_what_it_does_to_transformers(queries, keys, first, kv_offset, data):
    padding = torch.rand(2, keys + kv_offset) < data.draw(st.sampled_from([0.5, 1]))
    chunks = masking_utils.chunked_causal_mask_function(
        data.draw(st.integers(1, 140)), torch.tensor([0, 5])
    )
    q_offset = torch.tensor(first) if data.draw(st.booleans()) else first
    arguments = 2, queries, keys, q_offset, kv_offset, chunks, padding
    visible = masking_utils.sdpa_mask(*arguments, allow_is_causal_skip=False)
    with from_three_queries():
        mask = build_mask(*arguments)
    assert mask.cells is not None
    q, k, v = qkv(queries, keys)
    with mock.patch.object(handover, "why_torch", return_value=data.draw(st.booleans())):
        out, _ = attention_forward(ENCODER, q, k, v, mask)
    assert_agree(out, formula(q, k, v, mask=visible), scale=1)
    assert torch.equal(mask.detach() == 0, visible)


@settings(max_examples=30)
@given(st.integers(1, 400), st.integers(1, 400), st.sampled_from([0, 0.005, 0.02, 0.9]))
def test_sequences_are_kept_apart_in_any_block_mask(queries, keys, share_of_starts):
    selected, real = torch.rand(2, 3, queries, -(-keys // 96)) < 0.99, torch.rand(2, keys) < 0.999
    mask = block_masks.from_selected_blocks(selected, 96, real)
    rows, columns = ((torch.rand(2, n) < share_of_starts).cumsum(1) for n in (queries, keys))
    expected = selected.repeat_interleave(96, 3)[..., :keys] & real[:, None, None]
    assert torch.equal(dense_cells.as_bool(mask, queries, keys), expected)
    found = dense_cells.as_bool(block_masks.within_sequences(mask, rows, columns), queries, keys)
    assert torch.equal(found, expected & (rows[:, None, :, None] == columns[:, None, None]))


def test_packed_sequences(at_any_size, problems):
    eager, ours = tiny("gemma2", use_cache=False, sliding_window=50)
    ids = batch("none", LENGTH)["input_ids"]
    positions = torch.cat([torch.arange(n) for n in (70, 3, 77)])[None]
    assert_twins_agree(eager, ours, {"input_ids": ids, "position_ids": positions}, ids)
    assert_used_block_masks(problems)


def test_weights_and_checkpointing(at_any_size, problems):
    eager, ours = twins("chunks", use_cache=False)
    inputs = batch("none", LENGTH)
    ours.train().gradient_checkpointing_enable({"use_reentrant": True})
    assert_twins_agree(eager, ours, inputs)
    assert_used_block_masks(problems)
    expected, found = (m.eval()(**inputs, output_attentions=True) for m in (eager, ours))
    assert_agree(torch.stack(found.attentions), torch.stack(expected.attentions))


def test_a_model_that_changes_its_block_mask(at_any_size, problems):
    inputs = batch("right", LENGTH)
    expected, found = (m(inputs["input_ids"], custom_mask(m, inputs)).logits for m in tiny("doge"))
    assert_agree(*(x[inputs["attention_mask"].bool()] for x in (found, expected)))


def largest_allocation(run):
    with profile(profile_memory=True) as recorded:
        run()
    return max(event.self_cpu_memory_usage for event in recorded.events())


@pytest.mark.parametrize(
    "how", ["chunks", "function", "packed", pytest.param("compiled", marks=pytest.mark.full)]
)
def test_a_long_input_makes_nothing_of_size_l_by_s(how, problems):
    length = 4096
    kind = {"function": "llama", "packed": "gemma2"}.get(how, "llama4_text")
    model = tiny(kind, num_hidden_layers=1, use_cache=False)[1]
    inputs = {name: tensor[1:2] for name, tensor in batch("left", length).items()}

    def step():
        given = dict(inputs)
        if how == "function":
            given["attention_mask"] = custom_mask(model, inputs)
        elif how == "packed":
            given |= {"attention_mask": None, "position_ids": torch.arange(length)[None] % 1000}
        model(**given).logits.sum().backward()

    if how == "compiled":
        model.compile(fullgraph=True, backend="aot_eager")
        step()
    assert largest_allocation(step) < length**2 // 2
    assert_used_block_masks(problems)
    if how == "chunks":  # the measure does see a bool mask
        with mock.patch.object(block_masks, "FEWEST_SCORES", 2 * length**2):
            assert largest_allocation(step) >= length**2


@pytest.mark.parametrize(("queries", "keys"), [(1, 2**23), (16, 2**20), (512, 512)])
def test_decoding_steps_and_short_inputs_prepare_nothing(queries, keys):
    assert not block_masks.pays_off(queries, keys, CPU)


@pytest.mark.parametrize(
    ("kind", "part"),
    [
        ("chunks", "default"),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [("chunks", "layers"), ("selected blocks", "default")]
        ),
    ],
)
def test_compiled(kind, part, at_any_size, problems):
    torch.compiler.reset()
    eager, ours = twins(kind, use_cache=False)
    compiler = CompileCounterWithBackend("aot_eager")
    for module in ours.model.layers if part == "layers" else [ours]:
        module.compile(fullgraph=part == "layers", backend=compiler)
    assert_twins_agree(eager, ours, batch("left", LENGTH))
    assert compiler.frame_count == 1 or part == "layers"
    assert problems[0].mask_cells is not None


@pytest.mark.full
def test_compiled_with_changing_lengths_and_positions(at_any_size, problems):
    torch.compiler.reset()
    eager, ours = tiny("llama", use_cache=False, num_hidden_layers=1)
    ours.compile(fullgraph=True, backend="aot_eager")
    for length in (LENGTH, 200, 210):
        ids, positions = batch("none", length)["input_ids"], torch.arange(length)[None] % 90
        assert_twins_agree(eager, ours, {"input_ids": ids, "position_ids": positions}, ids)
    assert_used_block_masks(problems)


def test_a_model_loaded_for_flex_attention_is_patched_and_takes_block_masks(problems):
    eager = tiny("gemma2")[0]
    model = copy.deepcopy(eager)
    model.set_attn_implementation("flex_attention")
    inputs = batch("left", LENGTH)
    assert_twins_agree(eager, fastattn.patch(model), inputs)  # torch's has no backward on a CPU
    assert all(map(is_linear, problems))

    ids, index = inputs["input_ids"], torch.arange(LENGTH)
    hidden = ~prefix_and_stripes(0, 0, index[:, None], index)[None, None]
    additive = hidden * torch.finfo(torch.float32).min
    expected = logits_and_gradients(eager, inputs | {"attention_mask": additive}, ids)
    mask = fastattn.create_block_mask(prefix_and_stripes, None, None, LENGTH, LENGTH, CPU)
    assert_same_results(
        logits_and_gradients(model, inputs | {"attention_mask": mask}, ids), expected
    )
    assert problems[-1].mask_cells is not None
    with pytest.raises(ValueError, match="attention_mask was made for"):
        model(ids[:, :100], mask)
    assert fastattn.unpatch(model).config._attn_implementation == "flex_attention"
