"""A function is traced once, unless what it reads could have changed."""

import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fastattn
from fastattn.core import arguments
from fastattn.core.mods import block_masks, tracing
from tests.flex import judging

GAIN = 1


def assert_is_right(score, length=12):
    q, k, v = torch.randn(3, 1, 2, length, 8)
    found = fastattn.flex_attention(q, k, v, score)
    torch.testing.assert_close(found, judging.formula(q, k, v, score)[0])


def test_new_tensors_values_and_lengths_trace_nothing_anew():
    def layer(table, slopes):
        def distance(i, j):
            return (i - j).abs().clamp(max=4)

        return lambda x, b, h, i, j: x * slopes[h] + table[distance(i, j)]

    with mock.patch.object(tracing, "_record", wraps=tracing._record) as spy:
        for length in (12, 1, 70):
            table = torch.randn(5)
            score = layer(table, torch.rand(2))
            assert_is_right(score, length)
            table.neg_()
            assert_is_right(score, length)
    assert spy.call_count == 1


def test_a_known_mask_and_function_skip_the_validator():
    q, k = torch.randn(1, 2, 1, 8), torch.randn(1, 2, 70, 8)

    def layer(slopes, limit):
        mask = fastattn.create_block_mask(lambda b, h, i, j: j < limit, 1, 1, 1, 70, "cpu")
        return (lambda x, b, h, i, j: F.gelu(x) + slopes[h] * j), mask

    with mock.patch.object(arguments, "_validated", wraps=arguments._validated) as spy:
        for limit in (70, 30, 31):
            score, mask = layer(torch.rand(2) / 9, limit)
            expected = judging.formula(q, k, k, score, mask.mask_mod)[0]
            torch.testing.assert_close(fastattn.flex_attention(q, k, k, score, mask), expected)
    assert spy.call_count == 1
    with mock.patch.object(block_masks, "_checked_lists") as check:
        fastattn.flex_attention(q, k, k, score, mask)
    assert not check.called
    with pytest.raises(ValueError, match="was made for"):
        fastattn.flex_attention(q, k[:, :, 1:], k[:, :, 1:], score, mask)


def by_global(x, b, h, i, j):
    return x * GAIN


def test_a_global_that_is_bound_anew_is_read_anew(monkeypatch):
    for gain in (1, 3, 0.5, torch.tensor(2.0)):
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert_is_right(by_global)


def _attribute(holder):
    holder.data = 1.0
    return lambda x, b, h, i, j: x * holder.data, lambda: setattr(holder, "data", 3.0)


def _item():
    gains = [1.0]
    return lambda x, b, h, i, j: x * gains[0], lambda: gains.insert(0, 3.0)


def _read_from_a_tensor(read):
    gain = torch.ones(1)
    return lambda x, b, h, i, j: x * read(gain), lambda: gain.fill_(3)


def _attribute_of_a_tensor():
    table = torch.ones(2)
    table.pi = 1.0
    return lambda x, b, h, i, j: x * table[h] * table.pi, lambda: setattr(table, "pi", 3.0)


def _default():
    def score(x, b, h, i, j, gain=1.0):
        return x * gain

    return score, lambda: setattr(score, "__defaults__", (3.0,))


def _layout():
    table = torch.randn(2, 2)
    return lambda x, b, h, i, j: x * table[h, 0], table.t_


def _shared_tensor():
    first = second = torch.rand(2)

    def separate():
        nonlocal second
        second = first + 1

    return lambda x, b, h, i, j: x * first[h] * second[h], separate


CHANGES = {
    "an object's attribute": lambda: _attribute(types.SimpleNamespace()),
    "a module's attribute": lambda: _attribute(types.ModuleType("settings")),
    "a function's attribute": lambda: _attribute(lambda: None),
    "a list's item": _item,
    "a tensor's number": lambda: _read_from_a_tensor(lambda x: x.item()),
    "a tensor's exponential": lambda: _read_from_a_tensor(lambda x: x[0].exp()),
    "a tensor's attribute": _attribute_of_a_tensor,
    "a default": _default,
    "a tensor's strides": _layout,
    "one tensor under two names": _shared_tensor,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name):
    score, change = CHANGES[name]()
    assert_is_right(score)
    change()
    assert_is_right(score)
