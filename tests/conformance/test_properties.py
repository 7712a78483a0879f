"""Identities that hold whatever the sizes, checked without the formula's help."""

import torch
from hypothesis import given
from hypothesis import strategies as st

import fastattn
from fastattn.conformance import assert_within_tolerance

lengths = st.integers(1, 200)
sides = st.none() | st.integers(0, 200)


def assert_same(found, q, k, v, **options):
    exact = fastattn.attention(q.double(), k.double(), v.double(), **options)
    assert_within_tolerance("out", found, exact, fastattn.attention_weights(q, k, **options) @ v)


def inputs(queries, keys):
    torch.manual_seed(0)
    return [torch.randn(1, 2, n, 8) for n in (queries, keys, keys)]


@given(lengths, lengths, sides, sides, st.integers(-50, 200))
def test_a_window_equals_its_dense_mask(queries, keys, left, right, offset):
    q, k, v = inputs(queries, keys)
    mask = torch.ones(1, 1, queries, keys, dtype=torch.bool)
    mask = mask if left is None else mask.triu(offset - left)
    mask = mask if right is None else mask.tril(offset + right)
    found = fastattn.attention(q, k, v, window=(left, right), q_offset=offset)
    assert_same(found, q, k, v, mask=mask)


@given(lengths, lengths, lengths)
def test_two_halves_merge_by_their_log_sum_exp(queries, first, second):
    q, k, v = inputs(queries, first + second)
    halves = zip(k.split([first, second], 2), v.split([first, second], 2), strict=True)
    outs, lses = zip(*(fastattn.attention(q, *kv, return_lse=True) for kv in halves), strict=True)
    assert_same((torch.stack(lses).softmax(0)[..., None] * torch.stack(outs)).sum(0), q, k, v)


@given(lengths, lengths, st.data())
def test_a_causal_row_is_a_decoding_step(queries, extra, data):
    q, k, v = inputs(queries, queries + extra)
    i = data.draw(st.integers(0, queries - 1))
    row, past = fastattn.attention(q, k, v, causal=True)[:, :, [i]], slice(i + extra + 1)
    assert_same(row, q[:, :, [i]], k[:, :, past], v[:, :, past])
