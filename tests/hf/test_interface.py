"""The two registered functions, called as transformers calls them."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import masking_utils

import fastattn
from fastattn.backends import handover
from fastattn.hf.attention import attention_forward
from fastattn.hf.masks import build_mask
from fastattn.host import on_torch
from tests.hf.common import assert_agree, assert_twins_agree, batch, is_linear, tiny

CAUSAL, ENCODER = SimpleNamespace(is_causal=True), SimpleNamespace(is_causal=False)


def qkv(queries, keys):
    return torch.randn(2, 2, queries, 8), torch.randn(2, 2, keys, 8), torch.randn(2, 2, keys, 8)


def formula(q, k, v, **options):
    return fastattn.attention(q, k, v, backend="reference", **options).transpose(1, 2)


@st.composite
def mask_arguments(draw):
    queries, keys, width = draw(st.integers(1, 9)), draw(st.integers(1, 9)), draw(st.integers(1, 9))
    kv_offset, q_offset = draw(st.integers(0, 3)), draw(st.integers(0, 9))
    causal, sliding = draw(st.booleans()), draw(st.booleans())
    side = "causal" if causal else "bidirectional"
    function = getattr(masking_utils, f"{'sliding_window_' * sliding}{side}_mask_function")
    padding = st.lists(st.booleans(), min_size=keys + kv_offset, max_size=keys + kv_offset)
    padding = draw(st.none() | st.lists(padding, min_size=2, max_size=2))
    q_offset = draw(st.sampled_from([q_offset, kv_offset, max(0, kv_offset + keys - queries)]))
    return {
        "batch_size": 2,
        "q_length": queries,
        "kv_length": keys,
        "q_offset": torch.tensor(q_offset) if draw(st.booleans()) else q_offset,
        "kv_offset": kv_offset,
        "mask_function": function(width) if sliding else function,
        "attention_mask": padding and torch.tensor(padding),
        "local_size": width if sliding else None,
        "config": SimpleNamespace(sliding_window=width),
        "allow_is_causal_skip": causal and draw(st.booleans()),
        "allow_is_bidirectional_skip": not causal and draw(st.booleans()),
    }


@settings(max_examples=100)
@given(mask_arguments(), st.booleans())
def test_any_mask_means_what_it_does_to_transformers(arguments, is_torchs):
    always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    visible = masking_utils.sdpa_mask(**arguments | always)
    q, k, v = qkv(arguments["q_length"], arguments["kv_length"])
    mask = build_mask(**arguments)
    with mock.patch.object(handover, "why_torch", return_value=is_torchs):
        out, _ = attention_forward(ENCODER, q, k, v, mask)
    assert_agree(out, formula(q, k, v, mask=visible), scale=1)
    assert torch.equal(mask == 0, visible)


@pytest.mark.parametrize(
    ("module", "queries", "kwargs", "options"),
    [
        (CAUSAL, 4, {}, {"causal": True, "q_offset": 0}),
        (CAUSAL, 1, {}, {}),
        (CAUSAL, 4, {"is_causal": False}, {}),
        (ENCODER, 4, {}, {}),
        (ENCODER, 4, {"is_causal": True}, {"causal": True, "q_offset": 0}),
        (CAUSAL, 7, {"sliding_window": 3}, {"causal": True}),
        (CAUSAL, 1, {"sliding_window": 3}, {}),
        (ENCODER, 7, {"sliding_window": 3}, {}),
    ],
)
def test_no_mask(module, queries, kwargs, options, problems):
    q, k, v = qkv(queries, 7)
    assert_agree(attention_forward(module, q, k, v, None, **kwargs)[0], formula(q, k, v, **options))


def test_a_mask_that_hides_nothing_overrules_the_hints(problems):
    q, k, v = qkv(4, 7)
    mask = build_mask(2, 4, 4, mask_function=masking_utils.bidirectional_mask_function)
    out, _ = attention_forward(CAUSAL, q, k, v, mask, is_causal=True, sliding_window=2)
    assert_agree(out, formula(q, k, v))
    assert is_linear(problems[0])


def test_no_dropout_in_eval():
    q, k, v = qkv(4, 7)
    out, _ = attention_forward(torch.nn.Module().eval(), q, k, v, None, dropout=0.5)
    assert_agree(out, formula(q, k, v))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "change", [lambda m: m[:, :, 3:, 1].fill_(-1e9), lambda m: m.add_(torch.eye(6))]
)
def test_a_change_to_the_mask_is_kept(change, mode, problems):
    q, k, v = qkv(6, 6)
    with mode():
        mask, real = build_mask(2, 6, 6), masking_utils.eager_mask(2, 6, 6)
        change(mask), change(real)
        assert_agree(attention_forward(CAUSAL, q, k, v, mask)[0], formula(q, k, v, bias=real))


def test_reading_the_mask_leaves_it_a_description(problems):
    mask = build_mask(2, 6, 6)
    assert (mask[:, 0] == 0).sum() == 2 * 21
    attention_forward(CAUSAL, *qkv(6, 6), mask)
    assert is_linear(problems[0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_moved_or_cast_stays_a_description(mode, problems):
    padding, (q, k, v) = torch.arange(6) < torch.tensor([[6], [4]]), qkv(6, 6)
    with mode():
        mask = build_mask(2, 6, 6, attention_mask=padding)
        moved, elsewhere = mask.to("cpu", torch.float64, copy=True).clone(), mask.to("meta")
        out, _ = attention_forward(CAUSAL, q, k, v, moved)
    assert_agree(out, formula(q, k, v, causal=True, mask=padding[:, None, None]))
    assert is_linear(problems[0])
    assert (moved.dtype, elsewhere.device.type) == (torch.float64, "meta")
    assert elsewhere.pattern == mask.pattern
    assert elsewhere.visible.is_meta


def test_a_position_bias_beside_an_additive_mask(problems):
    q, k, v = qkv(5, 7)
    bias, additive = torch.randn(1, 2, 5, 7), torch.randn(5, 7)
    out, _ = attention_forward(CAUSAL, q, k, v, additive, position_bias=bias)
    assert_agree(out, formula(q, k, v, bias=bias + additive))


@pytest.mark.parametrize("with_weights", [False, True])
def test_a_sink_for_each_query(with_weights, problems):
    q, k, v = qkv(5, 7)
    sinks = torch.randn(2, 2, 5, 1, requires_grad=True)
    weights = torch.cat([q @ k.mT, sinks], -1).softmax(-1)[..., :-1]
    expected = (weights @ v).transpose(1, 2)
    kwargs = {"scaling": 1.0, "sinks": sinks, "output_attentions": with_weights}
    out, _ = attention_forward(ENCODER, q, k, v, None, **kwargs)
    assert_agree(out, expected)
    assert_agree(*(torch.autograd.grad(result.sum(), sinks)[0] for result in (out, expected)))


def test_listed_keys(problems):
    q, k, v = qkv(1, 7)
    indices = torch.tensor([[[0, 5, -1]], [[6, 2, 3]]])
    visible = torch.tensor([[1, 0, 0, 0, 0, 1, 0], [0, 0, 1, 1, 0, 0, 1]])[:, None, None]
    out, _ = attention_forward(CAUSAL, q, k, v, None, indices=indices)
    assert_agree(out, formula(q, k, v, mask=visible))


def test_a_query_for_which_an_indexer_selects_no_key_is_as_in_eager():
    (q, k, v), indices = qkv(1, 7), torch.tensor([[[0, 5]], [[-1, -1]]])
    additive = torch.full((2, 1, 1, 7), torch.finfo(torch.float32).min)
    additive[0, ..., [0, 5]] = 0
    call = {"indices": indices, "output_attentions": True, "scaling": 1.0}
    _, weights = attention_forward(CAUSAL, q, k, v, additive, **call)
    assert_agree(weights, (q @ k.mT + additive).softmax(-1))


def test_queries_shared_by_the_batch(problems):
    q, k, v = qkv(3, 7)
    out, _ = attention_forward(ENCODER, q[:1], k, v, None)
    assert_agree(out, formula(q[:1].expand_as(q), k, v))


def test_what_it_cannot_do_is_refused():
    blocks = {"block_indices": torch.zeros(2, 3, 1)}
    with pytest.raises(ValueError, match="block_indices, but no mask"):
        attention_forward(CAUSAL, *qkv(3, 3), None, **blocks)
    with pytest.raises(NotImplementedError, match="size of the blocks"):
        attention_forward(CAUSAL, *qkv(3, 3), build_mask(2, 3, 3), **blocks)
    with pytest.raises(TypeError, match="must be a tensor"):
        attention_forward(CAUSAL, *qkv(3, 3), {"full_attention": None})


@pytest.mark.parametrize(
    ("kind", "padding", "name", "left_to_torch"),
    [
        ("llama", "none", "fastattn", 2),
        ("llama", "none", "fastattn_cpu", 0),
        ("llama", "left", "fastattn", 0),
        ("gemma2", "none", "fastattn", 0),
        ("gpt_oss", "none", "fastattn", 0),
    ],
)
def test_only_unmasked_calls_go_to_torch_where_it_is_faster(kind, padding, name, left_to_torch):
    fastattn.hf.register("fastattn_cpu", backend="cpu")
    eager, ours = tiny(kind)
    ours.set_attn_implementation(name)
    with (
        mock.patch.object(handover, "why_torch", lambda q, k, v, work, p: work != "masked"),
        mock.patch.object(on_torch, "attend", wraps=on_torch.attend) as spy,
    ):
        assert_twins_agree(eager, ours, batch(padding))
    assert spy.call_count == left_to_torch
