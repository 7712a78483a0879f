"""The main job as an H100 gets it: the choice, the check at first use, and compiled kernels."""

import warnings

import pytest

import fastattn.hf
from fastattn.backends import cards, choice
from fastattn.core import eager
from tests.triton.test_pretrained import assert_agrees_with_eager

LAYERS = 6


@pytest.mark.hub
@pytest.mark.full
@pytest.mark.parametrize("arch", [90], ids="sm_{}".format)
def test_a_pretrained_encoder_agrees_with_eager(card, monkeypatch):
    monkeypatch.setattr(cards, "at", lambda device: cards.Card("Compiled", card.name))
    monkeypatch.setattr(choice, "_MEANS_THE_CPU", ("cpu",))
    fastattn.hf.register()
    with eager.observed(), warnings.catch_warnings():
        warnings.filterwarnings("error", "fastattn")
        assert_agrees_with_eager(lambda model: model.set_attn_implementation("fastattn"))
    # The check of each pass runs the forward kernel, and that of the backward pass both.
    assert card.launched.count("forward_kernel") == LAYERS + 2
    assert card.launched.count("keys_kernel") == LAYERS + 1
