"""Pretrained models on fastattn against `eager`, on padded batches of text."""

import pytest
import torch
import transformers
from transformers import AutoTokenizer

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
