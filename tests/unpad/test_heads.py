import contextlib

import pytest
import torch

from tests.hf.common import assert_agree, assert_same_results
from tests.unpad.common import batch, runs, twins

pytestmark = pytest.mark.filterwarnings("error:fastattn runs")


def loss_and_gradients(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return loss.detach(), {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def assert_same_loss(stock, ours, inputs, why_padded=None):
    stock.set_attn_implementation("sdpa")  # On `eager`, padding that sees no key sees them all.
    expected = loss_and_gradients(stock, inputs)
    warns = pytest.warns(match=why_padded) if why_padded else contextlib.nullcontext()
    with warns, runs(inputs["attention_mask"], packed=not why_padded):
        assert_same_results(loss_and_gradients(ours, inputs), expected)


def ignoring_padding(labels, inputs):
    return inputs | {"labels": labels.masked_fill(inputs["attention_mask"] == 0, -100)}


@pytest.mark.parametrize(
    "kind", ["bert", "roberta", "distilbert", "electra", "modernbert", "llama"]
)
def test_classifiers(kind):
    labels = {"labels": torch.tensor([0, 1, 1, 0])}
    assert_same_loss(*twins(kind, "AutoModelForSequenceClassification"), batch() | labels)
    stock, ours = twins(kind, "AutoModelForTokenClassification")
    labels = torch.randint(2, (4, 12))
    assert_same_loss(stock, ours, ignoring_padding(labels, batch()))
    assert_same_loss(stock, ours, batch() | {"labels": labels}, "label -100")


@pytest.mark.parametrize("kind", ["bert", "modernbert", "llama"])
def test_language_models(kind):
    stock, ours = twins(kind, "AutoModelForCausalLM" if kind == "llama" else "AutoModelForMaskedLM")
    inputs = batch()
    assert_same_loss(stock, ours, ignoring_padding(inputs["input_ids"], inputs))
    assert_same_loss(stock, ours, inputs | {"labels": inputs["input_ids"]}, "label -100")


def test_left_padding_predicts_the_first_token_unless_its_label_is_ignored():
    stock, ours = twins("llama", "AutoModelForCausalLM")
    inputs = batch("left")
    inputs = ignoring_padding(inputs["input_ids"], inputs)
    assert_same_loss(stock, ours, inputs, "label -100")
    inputs["labels"][inputs["attention_mask"].cumsum(1) == 1] = -100
    assert_same_loss(stock, ours, inputs)


def test_electra_masks_its_own_loss():
    inputs = batch() | {"labels": torch.randint(2, (4, 12))}
    assert_same_loss(*twins("electra", "AutoModelForPreTraining"), inputs)


@pytest.mark.parametrize("summary", ["first", "mean"])
def test_multiple_choice(summary):
    inputs = {name: tensor.view(2, 2, 12) for name, tensor in batch().items()}
    models = twins("electra", "AutoModelForMultipleChoice", summary_type=summary)
    why_padded = "summary_type" if summary == "mean" else None
    assert_same_loss(*models, inputs | {"labels": torch.tensor([0, 1])}, why_padded)


def test_question_answering():
    stock, ours = twins("distilbert", "AutoModelForQuestionAnswering")
    inputs, span = batch(), torch.tensor([5, 3, 1, 0])
    assert_same_loss(
        stock, ours, inputs | {"start_positions": span, "end_positions": span}, "softmax"
    )
    real = inputs["attention_mask"].bool()
    for return_dict in (True, False):
        with runs(real, packed=True):
            found = ours(**inputs, return_dict=return_dict)
        for scores, expected in zip(found[:2], stock(**inputs)[:2], strict=True):
            assert_agree(scores[real], expected[real])
            assert not scores.softmax(1)[~real].any()


def test_a_decoder_that_scores_its_padding_runs_padded():
    inputs = batch()
    inputs["input_ids"][inputs["attention_mask"] == 0] = 2  # not the config's padding id
    for auto, more in (("SequenceClassification", {}), ("CausalLM", {"logits_to_keep": 1})):
        stock, ours = twins("llama", f"AutoModelFor{auto}")
        with pytest.warns(match="scores a position in the padding"):
            assert_agree(ours(**inputs, **more).logits, stock(**inputs, **more).logits)
