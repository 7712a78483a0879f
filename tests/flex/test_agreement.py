"""Every pattern on every back end, against the formula in fp64 and against torch's own function."""

import functools
import importlib
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastattn
from fastattn.conformance import tolerance
from tests.flex import judging, patterns
from tests.flex.patterns import MASKS, SCORES, Setting
from tests.flex.sampling import on_each_target, runs_score_functions

torch_flex = importlib.import_module("torch.nn.attention.flex_attention")
ALL_MASKS = (*MASKS, patterns.top_blocks)
named = functools.partial(pytest.mark.parametrize, ids=lambda x: getattr(x, "__name__", str(x)))


def setting(target, queries=150):
    if target.emulated:
        return Setting(2, 2, min(queries, 70), 131, target.device)
    return Setting(queries=queries, device=target.device)


def dtype_for(target, number):
    return target.limits.dtypes[number % len(target.limits.dtypes)]


@on_each_target("mask", ALL_MASKS, [patterns.document, patterns.top_blocks])
def test_a_block_mask(target, launches, mask):
    number = ALL_MASKS.index(mask)
    size = (32, 16, 64, (48, 80), 128)[number % 5]
    options = {"dtype": dtype_for(target, number), "size": size, "backend": target.backend}
    judging.verify(mask=mask, s=setting(target), **options)
    assert launches() > 0


@on_each_target("score", SCORES, [patterns.graph_distance], runs_score_functions)
def test_a_score_function(target, launches, score):
    number = SCORES.index(score)
    options = {"dtype": dtype_for(target, number), "kv_heads": 2, "backend": target.backend}
    judging.verify(score, (None, patterns.document)[number % 2], setting(target), **options)
    assert launches() > 0


@on_each_target("mask", [patterns.tree, patterns.dilated], [patterns.tree])
def test_a_block_mask_over_few_queries(target, launches, mask):
    options = {"dtype": dtype_for(target, 0), "kv_heads": 1, "backend": target.backend}
    judging.verify(mask=mask, s=setting(target, 3), **options)
    assert launches() > 0


@on_each_target(
    "score",
    [patterns.relative, patterns.graph_distance, patterns.forgetting],
    [patterns.forgetting],
    runs_score_functions,
)
def test_a_score_function_over_few_queries(target, launches, score):
    options = {"dtype": dtype_for(target, 0), "kv_heads": 1, "backend": target.backend}
    judging.verify(score, patterns.tree, setting(target, 3), **options)
    assert launches() > 0


@given(
    st.sampled_from([None, *SCORES]),
    st.sampled_from([None, *ALL_MASKS]),
    st.integers(1, 200),
    st.integers(0, 200),
    st.sampled_from([16, 32, (16, 96), 128, 256]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
)
def test_any_lengths_and_blocks(score, mask, queries, more_keys, size, dtype):
    judging.verify(score, mask, Setting(2, 2, queries, queries + more_keys), dtype, size)


@pytest.mark.filterwarnings("ignore:.*(without torch.compile|return_lse is deprecated)")
@named(("score", "mask"), list(zip([*SCORES, None], ALL_MASKS, strict=True)))
def test_torchs_own_eager_function_agrees(score, mask):
    s = Setting(2, 2, 70, 96, dtype=torch.float64)
    qkv, score_mod = judging.inputs(s, torch.float64), score and score(s)
    blocks, mask_mod = patterns.block_mask(mask, s)
    # Its eager path reads the function alone, and its check of the device forbids only backward.
    theirs = torch_flex.create_block_mask(mask_mod, 2, 2, 70, 96, "cpu", 32)
    d_out, leaves = torch.randn_like(qkv[0]), [*qkv, *s.trained]
    with mock.patch.object(torch_flex, "_validate_device"):
        attend = functools.partial(torch_flex.flex_attention, *qkv, score_mod, theirs)
        expected = judging.results(lambda: attend(return_lse=True), leaves, d_out)
    attend = functools.partial(fastattn.flex_attention, *qkv, score_mod, blocks)
    found = judging.results(lambda: attend(return_lse=True), leaves, d_out)
    for ours, right in zip(found, expected, strict=True):
        # It keeps some sums in fp32.
        tolerance.assert_within("it", ours, right, 0, tolerance.magnitude(right), torch.float32)


@named("mask", MASKS)
@pytest.mark.parametrize("size", [16, 128, (32, 48)])
def test_create_block_mask_gives_torchs_lists(mask, size):
    function = mask(Setting())
    ours, theirs = (
        module.create_block_mask(function, 2, 4, 150, 201, "cpu", size)
        for module in (fastattn, torch_flex)
    )
    for own, other in zip(ours.as_tuple(), theirs.as_tuple(), strict=True):
        assert torch.equal(own, other) if torch.is_tensor(own) else own == other
