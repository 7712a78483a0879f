"""Every other way in either follows a `BlockMask` or refuses it."""

import pytest
import torch
from torch.testing import assert_close

import fastattn
from tests.dropin.support import naive, qkv, randn, with_gradients
from tests.dropin.test_caches import Mirrored, as_on_a_gpu, each_kind


def random_mask(queries, keys):
    """A block mask for two sequences, and what it shows. Its function fails past the last key."""
    visible = torch.rand(2, 1, queries, keys) < 0.6
    arguments = 2, None, queries, keys, "cpu"
    return fastattn.create_block_mask(lambda b, h, i, j: visible[b, 0, i, j], *arguments), visible


@each_kind
@pytest.mark.parametrize("way", ["cpu", "as on a gpu", "int8"])
@pytest.mark.parametrize("keys", [21, 32, 70])
def test_caches_take_one_that_covers_their_longest_sequence(kind, way, keys):
    mirror = Mirrored(kind, quantize="int8" if way == "int8" else None)
    if way == "as on a gpu":
        as_on_a_gpu(mirror.cache)
    mirror.append(21, [21, 9])
    q = randn(2, 4, 3, 4)
    for _ in range(2):  # the second call must not reuse the first one's mask
        mask, visible = random_mask(3, keys)
        out = mirror.cache.attend(q, mask=mask)
        for b, length in enumerate((21, 9)):
            held = mirror.held[b][None]
            own = visible[b, None, ..., :length]
            assert_close(out[b, None], naive(q[b, None], held[..., :4], held[..., 4:], mask=own))


@each_kind
def test_a_compiled_cache_takes_one(kind):
    mirror = Mirrored(kind)
    mirror.append(21, [21, 9])
    q, (mask, visible) = randn(2, 4, 3, 4), random_mask(3, 21)
    attend = torch.compile(mirror.cache.attend, fullgraph=True, backend="eager")
    assert_close(attend(q, mask=mask), mirror.cache.attend(q, mask=visible))


@each_kind
@pytest.mark.parametrize(("keys", "message"), [(20, "covers 20 keys"), (99, "the capacity")])
def test_caches_refuse_one_that_does_not_fit(kind, keys, message):
    mirror = Mirrored(kind)
    mirror.append(21)
    with pytest.raises(ValueError, match=message):
        mirror.cache.attend(randn(2, 4, 3, 4), mask=random_mask(3, keys)[0])


def test_a_packed_batch_counts_from_the_start_of_each_sequence():
    inputs = [randn(tokens, 2, 4, grad=True) for tokens in (100, 90, 90)]

    def attend(mask):
        out = fastattn.varlen_attention(*inputs, [0, 30, 100], [0, 80, 90], mask=mask)
        return with_gradients(out, inputs)

    for _ in range(2):
        assert_close(*map(attend, random_mask(70, 80)))


def test_pages():
    q, k, v, table = randn(2, 2, 3, 4), randn(5, 2, 16, 4), randn(5, 2, 16, 4), [[4, 0], [1, 3]]

    def attend(mask):
        return fastattn.paged_attention(
            q, k, v, torch.tensor(table), kv_lengths=[20, 32], mask=mask
        )

    for _ in range(2):
        assert_close(*map(attend, random_mask(3, 32)))


def test_torchs_interfaces_refuse_one():
    mask, x = random_mask(7, 7)[0], torch.randn(2, 7, 8)
    with pytest.raises(TypeError, match="attn_mask must be a tensor, not BlockMask"):
        fastattn.scaled_dot_product_attention(*qkv(kv_heads=4, keys=7), mask)
    module = fastattn.nn.MultiheadAttention(8, 2, batch_first=True)
    for name in ("attn_mask", "key_padding_mask"):
        with pytest.raises(TypeError, match=f"{name} must be a tensor, not BlockMask"):
            module(x, x, x, **{name: mask}, need_weights=False)
    with pytest.raises(TypeError, match="attn_mask must be a tensor, not BlockMask"):
        module(x, x, x, attn_mask=mask, need_weights=False, is_causal=True)
