"""Pretrained models on fastattn against `eager`, on padded batches of text."""

import pytest
import torch
import transformers
from transformers import AutoTokenizer

import fastattn
from tests.hf.common import assert_same_results, is_linear, logits_and_gradients

pytestmark = pytest.mark.hub

TEXTS = ["The tide came in over the flats long before anyone had moved the boat.", "It rained."]


def load(name, auto, side):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = getattr(transformers, auto).from_pretrained(name, attn_implementation="fastattn")
    return model, tokenizer, dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))


def on_both(model, run):
    found = run()
    model.set_attn_implementation("eager")
    expected = run()
    model.set_attn_implementation("fastattn")
    return found, expected


SIDES = ["left", pytest.param("right", marks=pytest.mark.full)]


@pytest.mark.parametrize("side", SIDES)
def test_bert(side, problems):
    model, _, inputs = load("google-bert/bert-base-uncased", "AutoModelForMaskedLM", side)
    real = inputs["attention_mask"]
    assert_same_results(*on_both(model, lambda: logits_and_gradients(model, inputs, real)))
    assert len(problems) == 12
    assert all(map(is_linear, problems))


@pytest.mark.parametrize("side", SIDES)
def test_distilgpt2(side, problems):
    model, tokenizer, inputs = load("distilbert/distilgpt2", "AutoModelForCausalLM", side)
    real = inputs["attention_mask"]
    assert_same_results(*on_both(model, lambda: logits_and_gradients(model, inputs, real)))
    if side == "left":
        settings = {"max_new_tokens": 8, "pad_token_id": tokenizer.pad_token_id}
        assert torch.equal(*on_both(model, lambda: model.generate(**inputs, **settings)))
    assert all(map(is_linear, problems))


@pytest.mark.parametrize("side", SIDES)
def test_t5(side, problems):
    model, tokenizer, inputs = load("google-t5/t5-small", "AutoModelForSeq2SeqLM", side)
    answers = tokenizer(TEXTS[::-1], padding=True, padding_side="right", return_tensors="pt")
    pair = inputs | {"decoder_input_ids": answers.input_ids}
    real = answers.attention_mask
    assert_same_results(*on_both(model, lambda: logits_and_gradients(model, pair, real)))
    assert len(problems) == 18
    assert torch.equal(
        *on_both(model, lambda: model.generate(**inputs, max_new_tokens=8, num_beams=2))
    )


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.full),
    ],
)
@torch.no_grad()
def test_fused_layers_give_the_stock_tokens_and_8_bits_nearly_its_loss(name):
    model, tokenizer, inputs = load(name, "AutoModelForCausalLM", "left")
    model.float().set_attn_implementation("eager")
    settings = {"max_new_tokens": 16, "pad_token_id": tokenizer.pad_token_id}
    expected = model.generate(**inputs, **settings)
    loss = model(expected[:1], labels=expected[:1]).loss
    with fastattn.report() as report:
        fastattn.patch(model)(**inputs)
    assert {layer.why_not for layer in report.layers} == {None}
    assert torch.equal(model.generate(**inputs, **settings), expected)
    fastattn.patch(model, weights="int8")
    assert 0 < abs(model(expected[:1], labels=expected[:1]).loss / loss - 1) < 0.02
