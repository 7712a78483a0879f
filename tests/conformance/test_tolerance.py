"""The judge itself: it must reject small faults, and the formula must be the textbook's."""

import math

import pytest
import torch

import fastattn
from fastattn.backends import reference
from fastattn.conformance import Case, Mismatch, assert_within_tolerance, make_call, verify

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def without_one_key(p):
    return p._replace(mask=(torch.arange(p.max_k) != 100).view(1, 1, 1, -1))


def shifted_by_one(p):
    return p._replace(q_offset=p.max_k - p.max_q + 1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fault", [without_one_key, shifted_by_one])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_small_fault_is_rejected(monkeypatch, dtype, fault, direction):
    call = make_call(Case(dtype, features=(("causal", "on"),)))
    verify(call, "reference")
    sound = getattr(reference, direction)
    monkeypatch.setattr(reference, direction, lambda p, *rest: sound(fault(p), *rest))
    with pytest.raises(Mismatch, match="is off by"):
        verify(call, "reference")


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_what_is_not_finite_fails(bad):
    good, bad = torch.ones(2), torch.tensor([1, bad])
    with pytest.raises(Mismatch, match="is off by"):
        assert_within_tolerance("out", bad, good, good)
    with pytest.raises(Mismatch, match="cannot be judged"):
        assert_within_tolerance("out", good, good, bad)


def test_the_formula_matches_a_loop_over_scores():
    q, k, v = (torch.randn(2, h, n, 3, dtype=torch.float64) for h, n in ((4, 4), (2, 7), (2, 7)))
    bias, table, sinks, slopes = (torch.randn(s).double() for s in ((4, 7), (4, 3), 4, 4))
    mask, q_lengths, kv_lengths = torch.rand(4, 7) < 0.8, [4, 2], [6, 7]
    out, lse = fastattn.attention(
        *(q, k, v),
        mask=mask[None, None],
        bias=bias[None, None],
        window=(3, 1),
        q_lengths=q_lengths,
        kv_lengths=kv_lengths,
        scale=0.7,
        softcap=2.0,
        alibi_slopes=slopes,
        relative_bias=table,
        sinks=sinks,
        return_lse=True,
        backend="reference",
    )
    for b, h, i in torch.cartesian_prod(*map(torch.arange, (2, 4, 4))).tolist():
        p = i + kv_lengths[b] - q_lengths[b]
        total, weighted = math.exp(sinks[h]), torch.zeros(3, dtype=torch.float64)
        for j in range(kv_lengths[b]):
            if i < q_lengths[b] and mask[i, j] and p - 3 <= j <= p + 1:
                score = 2 * math.tanh(0.7 * q[b, h, i] @ k[b, h // 2, j] / 2) + bias[i, j]
                score += table[h, max(-1, min(1, j - p)) + 1] - slopes[h] * abs(j - p)
                total += math.exp(score)
                weighted += math.exp(score) * v[b, h // 2, j]
        torch.testing.assert_close(out[b, h, i], weighted / total)
        assert lse[b, h, i].item() == pytest.approx(math.log(total))
