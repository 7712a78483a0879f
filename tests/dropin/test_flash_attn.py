"""flash-attn's conventions are spelled out here a second time, apart from the package's."""

import math
from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fastattn.backends import cpu
from fastattn.cache import writing
from fastattn.compat import flash_attn as flash
from tests.dropin.support import passes, randn, watch_kernels, with_gradients

OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "causal": st.booleans(),
        "window_size": st.tuples(st.integers(-1, 4), st.integers(-1, 4)),
        "softcap": st.sampled_from([0.0, 1.5]),
        "softmax_scale": st.just(0.6),
        "alibi_slopes": st.just(torch.tensor([0.5, 0.25, 0.125, 0.0625])),
    },
)


def one_sequence(
    q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, softmax_scale=None, alibi_slopes=None
):
    """q is (L,H,D)."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (softmax_scale or q.shape[2] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * ahead.abs()
    left, right = (math.inf if side == -1 else side for side in window_size)
    hidden = (ahead < -left) | (ahead > (0 if causal else right))
    weights = torch._safe_softmax(scores.masked_fill(hidden, -math.inf), -1)
    return torch.einsum("hij,jhd->ihd", weights, v)


def batched(q, k, v, **options):
    return torch.stack([one_sequence(*row, **options) for row in zip(q, k, v, strict=True)])


@given(OPTIONS, st.integers(1, 7), st.integers(1, 7))
def test_dense_forms(options, queries, keys):
    q, kv = inputs = randn(2, queries, 4, 8, grad=True), randn(2, keys, 2, 2, 8, grad=True)
    qkv = randn(2, keys, 3, 4, 8, grad=True)
    expected = with_gradients(batched(q, *kv.unbind(2), **options), inputs)
    with watch_kernels() as spy:
        found = flash.flash_attn_func(q, *kv.unbind(2), deterministic=True, **options)
        assert_close(with_gradients(found, inputs), expected)
        found = flash.flash_attn_kvpacked_func(q, kv, **options)
        assert_close(with_gradients(found, inputs), expected)
        assert_close(
            with_gradients(flash.flash_attn_qkvpacked_func(qkv, **options), [qkv]),
            with_gradients(batched(*qkv.unbind(2), **options), [qkv]),
        )
    assert passes(spy) == (3, 3)


def packed(q, k, v, q_edges, k_edges, **options):
    spans = zip(pairwise(q_edges.tolist()), pairwise(k_edges.tolist()), strict=True)
    return torch.cat([one_sequence(q[a:b], k[c:d], v[c:d], **options) for (a, b), (c, d) in spans])


@given(OPTIONS, st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), max_size=3))
def test_varlen_forms(options, lengths):
    q_edges, k_edges = edges = torch.tensor([(0, 0), *lengths, (3, 3)]).cumsum(0).int().T
    q, kv = inputs = randn(q_edges[-1], 4, 8, grad=True), randn(k_edges[-1], 2, 2, 8, grad=True)
    qkv = randn(q_edges[-1], 3, 4, 8, grad=True)
    expected = with_gradients(packed(q, *kv.unbind(1), *edges, **options), inputs)
    with watch_kernels() as spy:
        found = flash.flash_attn_varlen_func(q, *kv.unbind(1), *edges, 6, 6, **options)
        assert_close(with_gradients(found, inputs), expected)
        found = flash.flash_attn_varlen_kvpacked_func(q, kv, *edges, 6, 6, **options)
        assert_close(with_gradients(found, inputs), expected)
        found = flash.flash_attn_varlen_qkvpacked_func(qkv, q_edges, torch.tensor(6), **options)
        expected = packed(*qkv.unbind(1), q_edges, q_edges, **options)
        assert_close(with_gradients(found, [qkv]), with_gradients(expected, [qkv]))
    assert passes(spy) == (3, 3)


def test_varlen_over_pages():
    q, k, v = randn(7, 4, 8), randn(4, 16, 2, 8), randn(4, 16, 2, 8)
    table, edges = torch.tensor([[3, 0], [1, 2]]), torch.tensor([[0, 5, 7], [0, 20, 29]])
    out, lse, _ = flash.flash_attn_varlen_func(
        q, k, v, *edges, 5, 20, causal=True, return_attn_probs=True, block_table=table
    )
    flat = [torch.cat([pool[3], pool[0, :4], pool[1, :9]]) for pool in (k, v)]
    assert_close(out, packed(q, *flat, *edges, causal=True))
    assert lse.shape == (4, 7)


def test_returned_probabilities_explain_the_output():
    q, k, v = randn(2, 6, 4, 8), randn(2, 4, 4, 8), randn(2, 4, 4, 8)
    out, lse, signed = flash.flash_attn_func(q, k, v, 0.5, causal=True, return_attn_probs=True)
    assert (signed < 0).any()
    assert_close(out, torch.einsum("bhij,bjhd->bihd", signed.relu() * 2, v))
    assert lse[:, :, :2].isposinf().all()
    scores = torch.einsum("bhd,bjhd->bhj", q[:, -1], k) / math.sqrt(8)
    assert_close(lse[:, :, -1], scores.logsumexp(-1))


def rotated(x, angles, interleaved):
    """x is (n,H,8) and angles (n,3), as a product of complex numbers."""
    pairs = x[..., :6].unflatten(-1, (3, 2)) if interleaved else x[..., :6].unflatten(-1, (2, 3)).mT
    turned = torch.view_as_real(
        torch.view_as_complex(pairs.contiguous()) * (1j * angles[:, None]).exp()
    )
    return torch.cat([(turned if interleaved else turned.mT).flatten(-2), x[..., 6:]], -1)


@settings(max_examples=80)
@given(
    options=OPTIONS,
    layout=st.sampled_from(["contiguous", "indexed", "paged"]),
    interleaved=st.sampled_from([None, False, True]),
    tokens=st.sampled_from([0, 1, 3]),
    left_padded=st.booleans(),
)
def test_kvcache(options, layout, interleaved, tokens, left_padded):
    starts, first = torch.tensor([14, 29], dtype=torch.int32), [3 * left_padded, 0]
    q, new, caches = randn(2, tokens or 2, 4, 8), randn(2, 2, tokens, 2, 8), randn(2, 3, 32, 2, 8)
    rows, angles = [0, 1] if layout == "contiguous" else [2, 0], randn(32, 3)
    arguments = {"cache_seqlens": starts, **options}
    if tokens:
        arguments |= {"k": new[0], "v": new[1]}
    if tokens and interleaved is not None:
        arguments |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        arguments["rotary_interleaved"] = interleaved
    if left_padded:
        arguments["cache_leftpad"] = torch.tensor(first)
    if layout == "indexed":
        arguments["cache_batch_idx"] = torch.tensor(rows)
    if layout == "paged":
        arguments["block_table"] = torch.tensor([[4, 5], [0, 1]])

    after, expected = caches.clone(), []
    for b, (row, start) in enumerate(zip(rows, starts.tolist(), strict=True)):
        query, key, end = q[b], new[0, b], start + tokens
        if "rotary_cos" in arguments:
            ordered = options.get("causal") or options.get("window_size", (-1, -1)) != (-1, -1)
            query = rotated(query, angles[start : end if ordered else start + 1], interleaved)
            key = rotated(key, angles[start:end], interleaved)
        after[0, row, start:end], after[1, row, start:end] = key, new[1, b]
        expected.append(one_sequence(query, *after[:, row, first[b] : end], **options))
    given_caches = caches.view(2, 6, 16, 2, 8) if layout == "paged" else caches
    with watch_kernels() as spy, mock.patch.object(cpu, "flash_step", wraps=cpu.flash_step) as step:
        out = flash.flash_attn_with_kvcache(q, *given_caches, **arguments)
    assert_close(out, torch.stack(expected))
    assert_close(caches, after)
    assert starts.tolist() == [14, 29]
    assert passes(spy) == (1 - step.call_count, 0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cache_seqlens": 15}, ValueError, "cache_seqlens"),
        ({"cache_seqlens": torch.tensor([3, -1])}, ValueError, r"cache_seqlens\[1\] is -1"),
        ({"cache_seqlens": None}, ValueError, "cache_seqlens must be given"),
        ({"cache_batch_idx": torch.tensor([0, 2])}, ValueError, r"cache_batch_idx\[1\]"),
        ({"block_table": torch.tensor([[0], [2]])}, ValueError, r"table\[1, 0\] is 2"),
        ({"v": None}, ValueError, "together"),
        ({"v": randn(2, 3, 2, 8)}, ValueError, "v must have shape"),
        ({"v": torch.randn(2, 2, 2, 8)}, TypeError, "v is torch.float32"),
        ({"q": randn(2, 2, 3, 8)}, ValueError, "heads"),
        ({"rotary_cos": randn(4, 4), "rotary_sin": randn(4, 4)}, ValueError, "covers 4"),
        ({"rotary_cos": randn(16, 5), "rotary_sin": randn(16, 5)}, ValueError, "half"),
        ({"window_size": 3}, TypeError, "window_size"),
    ],
)
def test_a_refused_call_leaves_the_cache_alone(change, error, message):
    cache, new = torch.zeros(2, 16, 2, 8, dtype=torch.float64), randn(2, 2, 2, 8)
    arguments = {"q": new, "k": new, "v": new, "cache_seqlens": 3}
    with pytest.raises(error, match=message):
        flash.flash_attn_with_kvcache(k_cache=cache, v_cache=cache, **arguments | change)
    assert not cache.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": torch.tensor([3, 15])}, r"cache_seqlens\[1\] is 15"),
        ({"cache_batch_idx": torch.tensor([0, 2])}, r"cache_batch_idx\[1\]"),
        ({"cache_leftpad": torch.tensor([0, 17])}, r"cache_leftpad\[1\]"),
        ({"block_table": torch.tensor([[0], [2]])}, r"pages \[2\]"),
        ({"rotary_cos": randn(4, 4), "rotary_sin": randn(4, 4)}, "covers 4"),
    ],
)
def test_a_compiled_step_refuses_what_an_eager_one_does(change, message):
    cache, new = torch.zeros(2, 2, 16, 2, 8, dtype=torch.float64), randn(2, 2, 2, 8)
    torch.compiler.reset()
    step = torch.compile(flash.flash_attn_with_kvcache, fullgraph=True, backend="eager")
    with pytest.raises(ValueError, match=message):
        step(new, *cache, new, new, **{"cache_seqlens": torch.tensor([3, 3])} | change)
    assert not cache.any()


@pytest.mark.parametrize("paged", [False, True])
def test_the_gpu_s_append_skips_a_sequence_with_a_bad_value(paged):
    caches, new = randn(2, 3, 2, 16, 8), randn(2, 3, 2, 2, 8)
    expected, blocks = caches.clone(), torch.tensor([2, 0, -1])
    expected[:, 2, :, 5:7] = new[:, 0]
    rows, table = (None, blocks[:, None]) if paged else (blocks, None)
    lengths = writing.scatter(caches, new, torch.tensor([5, -1, 4]), None, table, rows, 16)
    assert torch.equal(caches, expected)
    assert lengths.tolist() == [7, -1, -5]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_plain_step_is_one_native_call(dtype):
    caches, (k, v), q = randn(2, 3, 16, 2, 8), randn(2, 2, 2, 2, 8), randn(2, 2, 4, 8)
    starts, twins = torch.tensor([3, 0, 9, 0], dtype=dtype)[::2], caches.clone()
    step = partial(flash.flash_attn_with_kvcache, q, k=k, v=v, cache_seqlens=starts, causal=True)
    expected = step(*twins, cache_batch_idx=torch.arange(2))
    with mock.patch.object(cpu, "flash_step", wraps=cpu.flash_step) as native:
        for _ in range(2):
            assert_close(step(*caches), expected)
        starts += 6
        with pytest.raises(ValueError, match=r"cache_seqlens\[1\] is 15"):
            step(*caches)
    assert native.call_count == 3
    assert torch.equal(caches, twins)


def test_chosen_rows_are_read_in_place():
    cache, q = randn(3, 21, 2, 8), randn(2, 1, 2, 8)
    with watch_kernels() as spy:
        out = flash.flash_attn_with_kvcache(q, cache, cache, cache_batch_idx=torch.tensor([2, 0]))
    assert spy.forward.call_args.args[0].k.data_ptr() == cache.data_ptr()
    assert_close(out, flash.flash_attn_func(q, cache[[2, 0]], cache[[2, 0]]))


@pytest.mark.parametrize("how", ["eager", "compiled", "probabilities"])
def test_tokens_that_no_sequence_owns_give_zeros(how):
    x, edges = randn(16, 2, 8, grad=True), torch.tensor([2, 5, 13], dtype=torch.int32)
    slopes = torch.nn.Parameter(torch.rand(2, 2))

    def attend(x, edges, **options):
        return flash.flash_attn_varlen_func(
            x, x, x, edges, edges, 8, 8, alibi_slopes=slopes, **options
        )

    expected = torch.nn.functional.pad(attend(x[2:13], edges - 2), (0, 0, 0, 0, 2, 3))
    if how == "probabilities":
        found = attend(x, edges, return_attn_probs=True)[0]
        assert attend(x, edges, dropout_p=0.5, return_attn_probs=True)[2].shape == (2, 2, 8, 8)
    else:
        compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
        found = (compiled if how == "compiled" else attend)(x, edges)
    assert_close(with_gradients(found, [x]), with_gradients(expected, [x]))
