"""`create_block_mask` decides most blocks from bounds, and must still give torch's lists."""

import operator
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import flex_attention as torch_flex

import fastattn
from fastattn.core.mods import cells
from fastattn.flex import masks

IDS = torch.arange(200) // 37
LEAVES = [
    lambda b, h, i, j: i,
    lambda b, h, i, j: j,
    lambda b, h, i, j: i - j,
    lambda b, h, i, j: (j - i + 40 * h) // 30,
    lambda b, h, i, j: i // 20 - 2,
    lambda b, h, i, j: j // 20 - 3 * b,
    lambda b, h, i, j: IDS[i],
    lambda b, h, i, j: IDS[j],
    lambda b, h, i, j: h + 2,
    lambda b, h, i, j: i * 2**60,  # which overflows
]


def applied(functions, *operands):
    def join(function, *parts):
        return lambda b, h, i, j: function(*(part(b, h, i, j) for part in parts))

    return st.builds(join, st.sampled_from(functions), *operands)


def compared(numbers):
    return applied([operator.lt, operator.le, operator.eq, operator.ne], numbers, numbers)


ARITHMETIC = [operator.add, operator.sub, operator.mul, torch.minimum, torch.maximum]
NUMBERS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        applied(ARITHMETIC, inner, inner)
        | applied([torch.abs, lambda x: x % 50], inner)
        | applied([torch.where], compared(inner), inner, inner)
    ),
    max_leaves=5,
)
FLAGS = st.recursive(
    compared(NUMBERS),
    lambda inner: applied([operator.and_, operator.or_], inner, inner),
    max_leaves=3,
)


@settings(max_examples=150)
@given(
    FLAGS,
    st.sampled_from([(1, 200), (96, 96), (150, 131)]),
    st.sampled_from([16, (48, 32), (16, 256), (7, 60)]),
    st.sampled_from([1, 2**16]),
)
def test_any_mask_gives_torchs_lists(function, lengths, size, at_a_time):
    with mock.patch.object(masks, "_BLOCKS_AT_A_TIME", at_a_time):
        found = fastattn.create_block_mask(function, 2, 2, *lengths, "cpu", size)
    expected = torch_flex.create_block_mask(function, 2, 2, *lengths, "cpu", size)
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        assert torch.equal(getattr(found, name), getattr(expected, name))


def test_a_block_is_counted_in_strips():
    def function(b, h, i, j):
        return (i * j) % 7 < 7 - (i > 130).long()

    with mock.patch.object(cells, "SCORES_AT_A_TIME", 1000):
        found = fastattn.create_block_mask(function, 1, 1, 200, 200, "cpu", 100)
    assert found.full_kv_num_blocks.tolist() == [[[2, 0]]]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch has no such argument")
@pytest.mark.parametrize("from_the_last", [False, True])
def test_the_order_of_torchs_deterministic_backward(from_the_last):
    arguments = (lambda b, h, i, j: i >= j), 1, 1, 70, 70, "cpu", 16, False, True, True
    found, expected = (
        vars(module.create_block_mask(*arguments, from_the_last))
        for module in (fastattn, torch_flex)
    )
    assert found.pop("mask_mod") is expected.pop("mask_mod")
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("function", "undecided"),
    [
        (lambda b, h, i, j: i >= j, 64),
        (lambda b, h, i, j: ((i // 16 - j // 16).abs() < 2) & ((i % 16 - j % 16).abs() < 2), 190),
    ],
)
def test_only_the_edges_of_a_mask_are_evaluated(function, undecided):
    with mock.patch.object(masks, "_count", wraps=masks._count) as spy:
        fastattn.create_block_mask(function, 4, 4, 1024, 1024, "cpu", 16)
    assert len(spy.call_args.args[2]) == undecided
