"""A packed batch gives each sequence what it would get alone."""

import copy
from itertools import accumulate

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers import AutoModel, DataCollatorWithFlattening, DynamicCache, StaticCache
from transformers.masking_utils import create_causal_mask

from tests.hf import shrinking
from tests.hf.common import VOCABULARY, assert_agree, tiny

ROWS = [[7, 1, 6], [4, 10]]


def packed(rows, first_position=0):
    sequences = [[torch.randint(2, VOCABULARY, (n,)) for n in row] for row in rows]
    ids = torch.stack([torch.cat(row) for row in sequences])
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
    return sequences, {"input_ids": ids, "position_ids": positions + first_position}


def alone(model, sequences, first_position=0):
    def run(ids):
        return model(ids[None], position_ids=first_position + torch.arange(len(ids))[None])[0][0]

    return torch.stack([torch.cat([run(ids) for ids in row]) for row in sequences])


def offsets(rows):
    lengths = [n for row in rows for n in row]
    cu = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    longest = {"max_length_q": max(lengths), "max_length_k": max(lengths)}
    return {"cu_seq_lens_q": cu, "cu_seq_lens_k": cu, **longest}


@pytest.mark.parametrize("extra", ["nothing", "offsets", "offsets and mask", "weights"])
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "gpt_oss"])
def test_no_attention_across_boundaries(kind, use_cache, extra):
    eager, ours = tiny(kind)
    sequences, inputs = packed(ROWS)
    inputs |= {
        "nothing": {},
        "offsets": offsets(ROWS),
        "offsets and mask": offsets(ROWS) | {"attention_mask": torch.ones(2, 14)},
        "weights": {"output_attentions": True},
    }[extra]
    found, expected = ours(**inputs, use_cache=use_cache).logits, alone(eager, sequences)
    assert_agree(found, expected)
    gradients = [
        torch.autograd.grad(logits.square().mean(), model.get_input_embeddings().weight)[0]
        for logits, model in ((found, ours), (expected, eager))
    ]
    assert_agree(*gradients)


@settings(max_examples=10)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=5), st.integers(0, 2))
def test_any_lengths(lengths, first_position):
    assume(max(lengths[:-1]) > 1)  # or else the positions never fall
    eager, ours = tiny("llama")
    sequences, inputs = packed([lengths], first_position)
    assert_agree(ours(**inputs).logits, alone(eager, sequences, first_position))


def test_it_takes_the_packed_layout_and_no_mask(problems):
    tiny("gemma2")[1](**packed(ROWS)[1])
    assert all(p.is_packed and p.batch == 5 and p.mask is None and p.bias is None for p in problems)


def test_offsets_alone(problems):
    eager, ours = tiny("llama")  # rotary positions are relative, so they need not restart
    sequences, inputs = packed(ROWS)
    assert_agree(ours(inputs["input_ids"], **offsets(ROWS)).logits, alone(eager, sequences))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_offsets_that_count_the_real_tokens_of_padded_rows(kind, side, problems):
    eager, ours = tiny(kind, AutoModel, intermediate_size=32)
    sequences, inputs = packed(ROWS)
    inputs["attention_mask"] = torch.ones(2, 14)
    pad = (3, 0) if side == "left" else (0, 3)
    inputs = {name: torch.nn.functional.pad(tensor, pad) for name, tensor in inputs.items()}
    found = ours(**inputs, **offsets(ROWS))[0]
    assert_agree(found[:, pad[0] : pad[0] + 14], alone(eager, sequences))


@pytest.mark.parametrize("edges", [[0, 7, 20], [0, 7, 28], [1, 14, 28], [0, 14, 7, 28], [28]])
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_offsets_that_do_not_fit_are_refused(kind, edges):
    ours, edges = tiny(kind, AutoModel, intermediate_size=32)[1], torch.tensor(edges)
    with pytest.raises(ValueError, match="cu_seq_lens_q and cu_seq_lens_k must rise"):
        ours(packed(ROWS)[1]["input_ids"], cu_seq_lens_q=edges, cu_seq_lens_k=edges)


@pytest.mark.parametrize("use_cache", [False, True])
def test_positions_do_not_overrule_a_given_mask(use_cache, problems):
    inputs = packed(ROWS)[1] | {"attention_mask": torch.ones(2, 14), "use_cache": use_cache}
    expected, found = (model(**inputs).logits for model in tiny("llama"))
    assert_agree(found, expected)


def test_nor_a_mask_function(problems):
    inputs, logits = packed(ROWS)[1], []
    for model in tiny("llama"):
        call = model.config, torch.zeros(2, 14, 32), None, None
        mask = create_causal_mask(*call, or_mask_function=lambda b, h, i, j: j < 3)
        logits.append(model(**inputs, attention_mask=mask).logits)
    assert_agree(*logits)


@pytest.mark.parametrize("beams", [1, 2])
def test_nor_the_mask_of_ones_that_generate_drops(beams, problems):
    inputs = packed(ROWS)[1] | {"attention_mask": torch.ones(2, 14), "num_beams": beams}
    inputs |= {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    expected, found = (torch.stack(model.generate(**inputs).logits) for model in tiny("llama"))
    assert_agree(found, expected)


def test_a_mask_that_each_layer_moves_keeps_the_boundaries(problems):
    eager, ours = tiny("llama")
    sequences, inputs = packed(ROWS)

    def move(layer, args, kwargs):
        kwargs["attention_mask"] = kwargs["attention_mask"].to("cpu", copy=True)

    ours.model.layers[1].register_forward_pre_hook(move, with_kwargs=True)
    assert_agree(ours(**inputs).logits, alone(eager, sequences))


def test_the_positions_of_padding_start_no_sequence(problems):
    eager, ours = tiny("llama")
    mask = torch.tensor([[0, 0, 1, 1, 0, 0, 1, 1, 1]])
    positions = (mask.cumsum(1) - 1) * mask
    inputs = {"input_ids": torch.arange(2, 11)[None], "attention_mask": mask}
    expected, found = (m(**inputs, position_ids=positions).logits for m in (eager, ours))
    assert_agree(found[mask.bool()], expected[mask.bool()])


def test_an_encoder(problems):
    sizes = {"local_attention": 6, "intermediate_size": 32, "cls_token_id": 1, "sep_token_id": 2}
    eager, ours = tiny("modernbert", AutoModel, **sizes)
    sequences, inputs = packed(ROWS)
    assert_agree(ours(**inputs, **offsets(ROWS))[0], alone(eager, sequences))


POSITIONS = st.lists(st.lists(st.integers(0, 4), min_size=6, max_size=6), min_size=2, max_size=2)


@given(POSITIONS | st.just([[4, 5, 6, 0, 1, 2], [0, 1, 1, 1, 5, 6]]), st.booleans())
def test_a_row_that_falls_has_the_boundaries_of_transformers_and_no_other_has_any(rows, use_cache):
    eager, ours = tiny("llama")
    ids, positions = torch.randint(2, VOCABULARY, (2, 6)), torch.tensor(rows)
    found = ours(ids, position_ids=positions, use_cache=use_cache).logits
    # Only without a cache does transformers' own mask show the boundaries.
    apart, whole = (eager(ids, position_ids=positions, use_cache=c).logits for c in (False, True))
    is_packed = (positions.diff() < 0).any(1) | (not use_cache)
    assert_agree(found, torch.where(is_packed[:, None, None], apart, whole))


def test_the_positions_of_an_encoder_are_no_boundaries():
    sizes = {"intermediate_size": 32, "cls_token_id": 1, "sep_token_id": 2}
    inputs = packed(ROWS)[1] | {"attention_mask": torch.ones(2, 14)}
    expected, found = (model(**inputs)[0] for model in tiny("modernbert", AutoModel, **sizes))
    assert_agree(found, expected)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("given_as", ["positions", "offsets"])
@pytest.mark.parametrize("cached", [0, 7])
@pytest.mark.parametrize("cls", [DynamicCache, StaticCache])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@torch.no_grad()
def test_the_first_sequence_continues_the_cache(kind, cls, cached, given_as):
    eager, ours = tiny(kind)
    sequences, inputs = packed([[9, 4, 3]])
    cache = cls(config=ours.config, **{"max_cache_len": 20} if cls is StaticCache else {})
    if cached:
        ours(inputs["input_ids"][:, :cached], past_key_values=cache)
    inputs = {name: tensor[:, cached:] for name, tensor in inputs.items()}
    if given_as == "offsets":
        inputs = {"input_ids": inputs["input_ids"]} | offsets([[9 - cached, 4, 3]])
    expected = alone(eager, sequences)[:, cached:]
    if cached and given_as == "positions":  # they pack nothing after cached tokens, as in `eager`
        expected = eager(**inputs, past_key_values=copy.deepcopy(cache)).logits
    assert_agree(ours(**inputs, past_key_values=cache).logits, expected)


@pytest.mark.parametrize("text_tokens", [1, 4], ids=["as many tokens as patches", "more tokens"])
def test_the_offsets_of_the_text_do_not_reach_the_vision_tower(text_tokens):
    eager, config, _ = shrinking.tiny_model("LlavaForConditionalGeneration")
    ours = shrinking.build(type(eager), config, "fastattn")
    ours.load_state_dict(eager.state_dict())
    images = shrinking.image_inputs(eager)["pixel_values"][:1]
    rows = [{"input_ids": [config.image_token_id] * 16}, {"input_ids": [5] * text_tokens}]
    inputs = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows)
    expected, found = (m(**inputs, pixel_values=images, use_cache=False) for m in (eager, ours))
    assert_agree(found.logits, expected.logits)


@pytest.mark.full
@pytest.mark.parametrize("with_offsets", [False, True])
def test_compiled(with_offsets, problems):
    eager, ours = tiny("llama")
    sequences, inputs = packed(ROWS)
    if with_offsets:
        inputs = {"input_ids": inputs["input_ids"]} | offsets(ROWS)
    ours.compile(fullgraph=True, backend="aot_eager")
    assert_agree(ours(**inputs).logits, alone(eager, sequences))
    if with_offsets:
        inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_q"] + 1
        with pytest.raises(RuntimeError, match="must rise from 0"):
            ours(**inputs)
