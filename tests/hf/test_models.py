"""Small random models on fastattn against their twins on `eager`."""

import copy

import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    BridgeTowerConfig,
    StaticCache,
    masking_utils,
)

import fastattn.hf
from tests.hf import shrinking
from tests.hf.common import (
    assert_agree,
    assert_same_results,
    assert_twins_agree,
    batch,
    is_linear,
    logits_and_gradients,
    tiny,
)

DECODERS = ["llama", "gemma2", "gpt_oss"]


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("kind", DECODERS)
def test_logits_and_gradients_with_no_dense_mask(kind, padding, problems):
    assert_twins_agree(*tiny(kind), batch(padding))
    assert all(map(is_linear, problems))


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("kind", DECODERS)
def test_generation(kind, padding, cache, problems):
    settings = {"max_new_tokens": 8, "cache_implementation": cache, "do_sample": False}
    expected, found = (
        model.generate(
            **batch(padding, 7), **settings, output_logits=True, return_dict_in_generate=True
        )
        for model in tiny(kind)
    )
    assert torch.equal(found.sequences, expected.sequences)
    assert_agree(torch.stack(found.logits), torch.stack(expected.logits))
    assert all(is_linear(problem) for problem in problems if problem.max_q > 1)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", DECODERS)
def test_a_prompt_given_in_pieces(kind, static, problems):
    eager, ours = tiny(kind)
    inputs = batch("left")
    ids, mask = inputs.values()
    cache = StaticCache(ours.config, max_cache_len=20) if static else None
    pieces = []
    with torch.no_grad():
        for start, end in ((0, 3), (3, 4), (4, 11), (11, 14)):
            out = ours(ids[:, start:end], mask[:, :end], past_key_values=cache, use_cache=True)
            cache = out.past_key_values
            pieces.append(out.logits)
        assert_agree(torch.cat(pieces, 1)[mask.bool()], eager(**inputs).logits[mask.bool()])


def test_an_encoder_with_a_two_sided_window(problems):
    settings = {"local_attention": 6, "intermediate_size": 32, "cls_token_id": 1, "sep_token_id": 2}
    assert_twins_agree(*tiny("modernbert", AutoModel, **settings), batch("right"))
    assert all(map(is_linear, problems))


@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_cross_attention(kind, padding, problems):
    sizes = {"d_kv": 8, "d_ff": 32} if kind == "t5" else {"encoder_layers": 1, "decoder_layers": 1}
    inputs = batch(padding) | {"decoder_input_ids": batch("none", 9)["input_ids"]}
    assert_twins_agree(*tiny(kind, AutoModelForSeq2SeqLM, **sizes), inputs, torch.ones(3, 9))


def test_encoder_layers_that_call_themselves_causal(problems):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2}
    text = sizes | {"vocab_size": 96, "num_attention_heads": 2, "intermediate_size": 32}
    vision = sizes | {"image_size": 16, "patch_size": 4}
    config = BridgeTowerConfig(
        **sizes, num_attention_heads=2, text_config=text, vision_config=vision
    )
    model = shrinking.with_sharp_attention(AutoModel.from_config(config).eval())
    inputs = batch("none") | {"pixel_values": torch.randn(3, 3, 16, 16)}
    expected = model(**inputs).pooler_output
    assert_agree(fastattn.patch(model)(**inputs).pooler_output, expected)


def test_a_window_that_is_only_a_setting_for_the_models_own_mask(problems):
    from transformers.models.moonshine_streaming import modeling_moonshine_streaming as moonshine

    cls, audio = moonshine.MoonshineStreamingEncoder, torch.randn(1, 8000)
    sizes = {"hidden_size": 32, "intermediate_size": 32}
    config = cls.config_class(**sizes, num_attention_heads=2, num_key_value_heads=2)
    expected, found = (shrinking.build(cls, config, name)(audio) for name in ("eager", "fastattn"))
    assert_agree(found[0], expected[0])


def test_chunked_attention(problems):
    assert_twins_agree(*tiny("llama4_text"), batch("left"))


def test_a_model_that_changes_its_mask(problems):
    assert_twins_agree(*tiny("doge"), batch("right"))


@pytest.mark.parametrize("padding", ["none", "left"])
def test_a_model_with_attention_of_its_own_keeps_its_results(padding):
    assert_twins_agree(*tiny("bloom"), batch(padding))


@pytest.mark.parametrize("as_bool", [False, True])
def test_the_users_own_4d_mask_is_the_whole_rule(as_bool, problems):
    eager, ours = tiny("gemma2")
    ids = batch("none")["input_ids"]
    visible = (torch.rand(3, 1, 14, 14) < 0.5) | torch.eye(14, dtype=torch.bool)
    additive = torch.zeros(visible.shape).masked_fill(~visible, torch.finfo(torch.float32).min)
    assert_agree(ours(ids, visible if as_bool else additive).logits, eager(ids, additive).logits)


@pytest.mark.parametrize("overlay", ["or_mask_function", "and_mask_function"])
@pytest.mark.parametrize("create", ["create_causal_mask", "create_sliding_window_causal_mask"])
def test_custom_mask_functions(create, overlay, problems):
    ids, padding = batch("right").values()
    function = {overlay: lambda b, h, i, j: (j % 3 == 0) | (i == j)}
    logits = []
    for model in tiny("gemma2"):
        embeddings = model.get_input_embeddings()(ids)
        mask = getattr(masking_utils, create)(model.config, embeddings, padding, None, **function)
        logits.append(model(ids, mask).logits[padding.bool()])
    assert_agree(logits[1], logits[0])


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "gpt_oss"])
def test_output_attentions_and_their_gradients(kind):
    results = []
    for model in tiny(kind):
        out = model(**batch("none"), output_attentions=True)
        assert len(out.attentions) == 2
        results.append((out.logits, *out.attentions))
        if kind != "gpt_oss":  # its eager weights are a slice that nothing else reads
            results[-1] += torch.autograd.grad(out.logits.square().mean(), out.attentions)
    for expected, found in zip(*results, strict=True):
        assert_agree(found, expected)


@pytest.mark.parametrize("kind", ["falcon", pytest.param("opt", marks=pytest.mark.full)])
def test_compiled_layers_that_keep_output_attentions_to_themselves(kind):
    eager, ours = tiny(kind, num_hidden_layers=1, use_cache=False)
    if kind == "opt":  # transformers cannot install its hooks while it is being compiled
        ours(**batch("none"), output_attentions=True)
    ours.compile(fullgraph=True, backend="eager")
    expected, found = (model(**batch("none"), output_attentions=True) for model in (eager, ours))
    assert_agree(torch.stack(found.attentions), torch.stack(expected.attentions))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_dropout(reentrant, problems):
    ordinary = tiny("gemma2", attention_dropout=0.3, use_cache=False)[1].train()
    checkpointed = copy.deepcopy(ordinary)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs, results = batch("left"), []
    for model in (checkpointed, ordinary):
        torch.manual_seed(3)
        results.append(logits_and_gradients(model, inputs, inputs["attention_mask"]))
    assert_same_results(*results)
    assert len(problems) == 6
    assert all(is_linear(problem) and problem.dropout_p == 0.3 for problem in problems)


@pytest.mark.parametrize("part", ["model", pytest.param("layers", marks=pytest.mark.full)])
def test_compile_without_a_graph_break(part, problems):
    eager, ours = tiny("gemma2", use_cache=False)
    for module in [ours] if part == "model" else ours.model.layers:
        module.compile(fullgraph=True, backend="aot_eager")
    assert_twins_agree(eager, ours, batch("left"))


@pytest.mark.full
def test_a_compiled_layer_takes_each_new_mask_without_compiling_again(problems):
    eager, ours = tiny("llama", use_cache=False, num_hidden_layers=1)
    ours.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    assert_twins_agree(eager, ours, batch("none"))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_twins_agree(eager, ours, batch("none"))


@pytest.mark.full
def test_compile_with_changing_lengths(problems):
    eager, ours = tiny("bert", AutoModelForMaskedLM, intermediate_size=32, num_hidden_layers=1)
    ours.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    for length in (14, 9):
        assert_twins_agree(eager, ours, batch("right", length))
    assert all(map(is_linear, problems))


@pytest.mark.full
def test_compiled_generation_with_a_static_cache(problems):
    eager, ours = tiny("llama")
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend="aot_eager")
    settings = batch("left", 7) | {"max_new_tokens": 4, "cache_implementation": "static"}
    assert torch.equal(ours.generate(**settings), eager.generate(**settings))


@pytest.mark.full
def test_export(problems):
    eager, ours = tiny("gemma2", use_cache=False)
    exported = torch.export.export(ours, (), batch("none")).module()
    inputs = batch("right")
    real = inputs["attention_mask"].bool()
    assert_agree(exported(**inputs).logits[real], eager(**inputs).logits[real])


def test_autocast(problems):
    eager, ours = tiny("llama")
    inputs = batch("none")
    exact = eager(**inputs).logits
    with torch.autocast("cpu", torch.bfloat16):
        errors = [(model(**inputs).logits - exact).norm() for model in (ours, eager)]
    assert errors[0] <= 2 * errors[1]
    assert {problem.q.dtype for problem in problems} == {torch.bfloat16}


def test_switching_a_loaded_model(problems):
    model, _ = tiny("gpt_oss")
    inputs = batch("none")
    expected = model(**inputs).logits
    model.set_attn_implementation("fastattn")
    assert_agree(model(**inputs).logits, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", DECODERS)
def test_on_a_gpu(kind):
    eager, ours = (model.cuda() for model in tiny(kind))
    inputs = {name: tensor.cuda() for name, tensor in batch("left").items()}
    assert_twins_agree(eager, ours, inputs)
    settings = {"max_new_tokens": 4, "cache_implementation": "static", "disable_compile": True}
    assert torch.equal(ours.generate(**inputs, **settings), eager.generate(**inputs, **settings))


def test_register_checks_the_back_end():
    with pytest.raises(ValueError, match="backend"):
        fastattn.hf.register(backend="gpu")
