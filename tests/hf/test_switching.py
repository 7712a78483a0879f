"""Switching a loaded model to fastattn, and back."""

import copy

import pytest
import torch
import transformers

import fastattn
from fastattn.hf.switching import switch, unswitch
from tests.hf.common import tiny, tiny_whisper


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


def backends_of(function, *args, **kwargs):
    with fastattn.report() as report:
        function(*args, **kwargs)
    return {call.backend for call in report.calls}


@pytest.mark.parametrize("first", [0, 1])
def test_models_that_share_a_config_stay_patched_until_the_last_is_unpatched(first):
    config, ids = tiny("llama")[0].config, torch.ones(1, 4, dtype=torch.long)
    config._attn_implementation = "sdpa"
    models = [fastattn.patch(transformers.LlamaModel(config)) for _ in range(2)]
    fastattn.unpatch(models[first])
    assert backends_of(models[1 - first], ids) == {"cpu"}
    fastattn.unpatch(models[1 - first])
    assert config._attn_implementation == "sdpa"


@pytest.mark.parametrize("is_copied_first", [False, True])
def test_a_layer_with_a_config_of_its_own_is_switched_both_ways(is_copied_first):
    model = tiny("llama")[0].model
    if not is_copied_first:
        fastattn.patch(model)
    model.layers[1] = copy.deepcopy(model.layers[1])
    if is_copied_first:
        fastattn.patch(model)
    config = model.layers[1].self_attn.config
    assert config._attn_implementation == "fastattn"
    fastattn.unpatch(model)
    assert config._attn_implementation == "eager"


@pytest.mark.filterwarnings("ignore")
def test_a_patch_survives_whispers_switch_to_eager():
    model, sound = fastattn.patch(tiny_whisper()), torch.randn(1, 80, 40)
    model.generation_config.update(alignment_heads=[[0, 0]], allow_custom_entries=True)
    model.generate(sound, return_token_timestamps=True, max_new_tokens=3)
    assert backends_of(model.generate, sound, max_new_tokens=3) == {"cpu"}
