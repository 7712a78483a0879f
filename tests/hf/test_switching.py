"""Switching a loaded model to fastattn, and back."""

import copy

import torch

from fastattn.hf.switching import switch, unswitch
from tests.hf.common import tiny


def test_it_names_the_layers_that_keep_their_own_attention():
    model = torch.nn.ModuleDict({"new": tiny("llama")[0], "old": tiny("bloom")[0]})
    layers = switch(model)
    assert layers.switched == [f"new.model.layers.{i}.self_attn" for i in range(2)]
    assert layers.kept == [f"old.transformer.h.{i}.self_attention" for i in range(2)]


def test_unswitch_gives_back_the_first_implementation():
    model = tiny("llama")[0]
    attributes = set(vars(model))
    switch(model), switch(model)
    for switched in (copy.deepcopy(model), model):
        assert switched.config._attn_implementation == "fastattn"
        unswitch(switched)
        assert switched.config._attn_implementation == "eager"
        assert set(vars(switched)) == attributes
