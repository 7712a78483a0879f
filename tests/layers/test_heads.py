"""Norms, rotary positions and the append, in their one pass."""

import pytest
import torch

from fastattn.core.errors import Refusal
from fastattn.layers.heads import Destination, Rotary, prepare_heads, split_heads
from tests.layers.formula import DTYPES, assert_right, each_instruction_set, new_norm, normalised

B, L, HEADS = 2, 3, (4, 2, 2)


def new_heads(dim, dtype=torch.float32):
    return split_heads(torch.randn(B, L, sum(HEADS) * dim).to(dtype), HEADS, dim)


def prepared(x, norm, angles, is_interleaved, dtype):
    x = x.to(dtype)
    if norm is not None and len(norm.weight) > x.shape[3]:
        x = (
            normalised(x.transpose(1, 2).flatten(2), norm)
            .unflatten(2, (-1, x.shape[3]))
            .transpose(1, 2)
        )
    else:
        x = normalised(x, norm)
    cos, sin = (table[:, None].to(dtype) for table in angles)
    pairs, out = cos.shape[-1], x.clone()
    first = slice(0, 2 * pairs, 2) if is_interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if is_interleaved else slice(pairs, 2 * pairs)
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


@each_instruction_set
@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize(
    ("dim", "rotated", "norm", "is_over_all_heads"),
    [
        (64, 64, None, False),
        (22, 10, "rms", False),
        (21, 20, "layer", True),
        (8, 0, "offset", False),
    ],
)
def test_against_the_formula(
    target, launches, dim, rotated, norm, is_over_all_heads, is_interleaved
):
    for dtype, batch in zip(DTYPES, (B, 1, B), strict=True):
        qkv = new_heads(dim, dtype)
        given, angles = [x.clone() for x in qkv], 9 * torch.rand(batch, L, rotated // 2)
        tables = halves = angles.cos().to(dtype), angles.sin().to(dtype)
        if batch == 1:  # as transformers has them
            tables = [
                x.repeat_interleave(2, 2) if is_interleaved else x.repeat(1, 1, 2) for x in halves
            ]
        norms = [
            new_norm(norm, dim * (heads if is_over_all_heads else 1), dtype) for heads in HEADS
        ]
        keys, values = torch.full((2, B, 2, 9, dim), 7, dtype=dtype)
        rotary, destination = Rotary(*tables, rotated, is_interleaved), Destination(keys, values, 4)
        prepare_heads(qkv, rotary, norm and tuple(norms[:2]), destination)
        for found, x, own in zip((qkv[0], keys[:, :, 4:7]), given, norms, strict=False):
            assert_right(
                found,
                lambda t, x=x, own=own, halves=halves: prepared(x, own, halves, is_interleaved, t),
            )
        assert torch.equal(values[:, :, 4:7], given[2])
        assert all((x[:, :, [0, 1, 2, 3, 7, 8]] == 7).all() for x in (keys, values))
    assert launches() == 3


def test_keys_change_in_place_if_they_have_no_destination():
    q, k, v = new_heads(8)
    k[:], old = q[:, :2], v.clone()
    prepare_heads((q, k, v), Rotary(*torch.randn(2, 1, L, 8), 8))
    assert torch.equal(k, q[:, :2])
    assert torch.equal(v, old)


def test_each_token_can_have_its_own_place():
    (q, k, v), (keys, values) = new_heads(8), torch.zeros(2, 4, 2, 9, 8)
    prepare_heads(
        (q, k, v),
        destination=Destination(keys, values, torch.tensor([6, 7, 8, 1, 2, 3]), 3 - 3 * TWO),
    )
    assert torch.equal(keys[3, :, 6:], k[0])
    assert torch.equal(values[0, :, 1:4], v[1])
    assert keys.count_nonzero() == k.numel()


CACHE, TABLE, TWO = torch.zeros(B, 2, 5, 8), torch.ones(1, L, 8), torch.tensor([0, 0, 0, 1, 1, 1])
CODES, SCALES = CACHE.to(torch.int8), CACHE[..., :1]


@pytest.mark.parametrize(
    "arguments",
    [
        {"destination": Destination(CACHE, CACHE, 3)},
        {"destination": Destination(CACHE, CACHE, -1)},
        {"destination": Destination(CACHE, CACHE[:1], 0)},
        {"destination": Destination(CACHE, CACHE[..., :4], 0)},
        {"destination": Destination(CACHE, CACHE, TWO, TWO + 1)},
        {"destination": Destination(CACHE, CACHE, TWO.int(), TWO)},
        {"destination": Destination(CODES, CODES, 0)},
        {"destination": Destination(CACHE, CACHE, 0, scales=(SCALES, SCALES))},
        {"destination": Destination(CODES, CODES, 0, scales=(SCALES, SCALES[:, :, 1:]))},
        {"destination": Destination(CODES, CODES, 0, scales=(SCALES, SCALES.half()))},
        {"destination": Destination(CODES, CODES, 0, None, (SCALES, SCALES), CACHE[:1, :, :1])},
        {"rotary": Rotary(TABLE, TABLE, 6)},
        {"rotary": Rotary(TABLE, TABLE, 16)},
        {"rotary": Rotary(TABLE, TABLE[:, :2], 8)},
        {"norms": (new_norm("rms", 9, torch.float32),) * 2},
    ],
)
def test_a_refused_call_writes_nothing(arguments):
    qkv = new_heads(8)
    old = qkv[0].clone()
    with pytest.raises(Refusal):
        prepare_heads(qkv, **{"rotary": Rotary(TABLE, TABLE, 8), **arguments})
    assert torch.equal(qkv[0], old)
    assert not CACHE.any()
