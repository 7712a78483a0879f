"""Caches with `window=`. `test_any_history` in test_caches.py has them too."""

import pytest
import torch
from torch.testing import assert_close

from fastattn import CacheFullError, KVCache, create_block_mask
from tests.dropin.support import randn
from tests.dropin.test_caches import KINDS, Mirrored, as_on_a_gpu, compiled, each_kind, recorded


def far_along(kind, **options):
    mirror = Mirrored(kind, capacity=20, window=5, **options)
    for _ in range(12):
        mirror.append(20, [20, 13])
    mirror.append(3)
    assert all(mirror.cache._forgotten > 0)
    return mirror


@each_kind
@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_memory_is_constant_with_beams(kind, quantize, is_compiled):
    def step(q, k, v):
        cache.append(k, v)
        return cache.attend(q)

    pool = {"pages": 9} if kind == "paged" else {}
    cache = KINDS[kind](2, 1, 4, 8, window=16, quantize=quantize, **pool)
    whole = KVCache(2, 1, 600, 8, quantize=quantize)
    graphs, memory = [], cache._k.data_ptr()
    run = compiled(step, lambda graph, _: graphs.append(graph) or graph) if is_compiled else step
    for number in range(150):
        if number % 40 == 0:
            cache.reorder([1, 1]), whole.reorder([1, 1])
            if is_compiled and kind == "paged":
                cache.reserve(160)
        q, k, v = (torch.randn(2, 1, 4, 8) for _ in "qkv")
        whole.append(k, v)
        assert_close(run(q, k, v), whole.attend(q, window=(16, 0)))
    assert cache.lengths == cache.positions.tolist() == [600, 600]
    assert (cache._k.data_ptr(), len(graphs)) == (memory, is_compiled)
    assert isinstance(cache, KVCache) == (kind == "contiguous")


@each_kind
def test_masks_and_offsets_count_from_the_first_token_ever(kind):
    mirror, q = far_along(kind), randn(2, 4, 3, 4)
    mask, bias = torch.rand(2, 1, 3, 243) > 0.3, randn(1, 4, 1, 243)
    first = [length - 4 for length in mirror.cache.lengths]
    out = mirror.cache.attend(q, mask=mask, bias=bias, q_offset=first)
    mirror.held = [row[:, :-1] for row in mirror.held]
    for b, keys in enumerate((242, 158)):
        own = {"mask": mask[b, None, ..., :keys], "bias": bias[..., :keys]}
        assert_close(out[b], mirror.expected(b, q[b], **own))


@each_kind
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: c.append(randn(2, 2, 21, 4), randn(2, 2, 21, 3)), CacheFullError, "in pieces"),
        (lambda c: c.truncate(100), ValueError, "cannot go back to 100"),
        (lambda c: c.attend(randn(2, 4, 140, 4)), ValueError, "has forgotten"),
        (lambda c: c.attend(randn(2, 4, 1, 4), q_offset=7), ValueError, "has forgotten"),
        (lambda c: c.attend(randn(2, 4, 1, 4), bias=randn(1, 1, 1, 242)), ValueError, "covers 242"),
        (lambda c: c.read(2), ValueError, "b must"),
    ],
)
def test_a_refused_call_changes_nothing(kind, call, error, message):
    mirror = far_along(kind)
    with pytest.raises(error, match=message):
        call(mirror.cache)
    mirror.check()
    mirror.truncate([243 - 18, 0])  # the last append, and 15 more
    mirror.append(2)
    mirror.check()


@each_kind
def test_a_score_function_gets_the_true_positions(kind):
    mirror, q, table = far_along(kind), randn(2, 4, 2, 4), randn(243)
    for _ in range(2):  # the second call follows a plan
        out = mirror.cache.attend(q, score_mod=lambda s, b, h, i, j: s + table[i] * table[j])
        for b, keys in enumerate(mirror.cache.lengths):
            bias = table[keys - 2 : keys, None] * table[:keys]
            assert_close(out[b], mirror.expected(b, q[b], bias=bias[None, None]))


def test_a_block_mask_is_refused():
    mask = create_block_mask(lambda b, h, i, j: j > 2, None, None, 1, 243, "cpu")
    with pytest.raises(TypeError, match="no BlockMask"):
        far_along("paged").cache.attend(randn(2, 4, 1, 4), mask=mask)


def test_a_recorded_append_never_reuses_a_page_that_beams_share():
    mirror = far_along("paged")
    mirror.reorder([0, 0])
    mirror.cache._lengths = mirror.cache._device_lengths.tolist()
    with recorded(as_on_a_gpu(mirror.cache)):
        for _ in range(2):
            mirror.append(13)
    assert mirror.cache.attend(randn(2, 4, 1, 4)).isnan().all()
    mirror.truncate([256, 256])
    mirror.check()
