"""`score_mod` as an option of every attention function, where its query is a position."""

import pytest
import torch

import fastattn
from fastattn.conformance import tolerance
from tests.conformance.every_target import each_target
from tests.flex import judging
from tests.flex.patterns import Setting
from tests.flex.sampling import runs_score_functions

pytestmark = pytest.mark.filterwarnings("ignore:score_mod uses")


def bias_function(kind, table):
    """A bias from every index. It is fused, fused with a line that torch computes, or not fused."""

    def bias(b, h, i, j):
        if kind == "line":
            return (
                table[h, ((i - j).abs() + 1).log2().long()] + torch.lgamma(i.abs() + 1.0) * j / 999
            )
        found = table[h, (j - i) % 11] + (i * j % 3 + b) / 4
        return found.atan() if kind == "unfused" else found

    return bias


def dense(bias, batch, heads, queries, keys, offsets, device="cpu"):
    b, h, i, j = judging.indices(batch, heads, queries, keys, device)
    first = torch.tensor(offsets, device=device).view(-1, 1, 1, 1)
    return bias(b, h, i + first, j).expand(batch, heads, queries, keys)


def as_score_mod(bias):
    return lambda x, b, h, i, j: x + bias(b, h, i, j)


KINDS = pytest.mark.parametrize("kind", ["fused", "line", "unfused"])


@each_target(runs_score_functions)
@pytest.mark.parametrize(("kind", "queries"), [("fused", 40), ("line", 2)])
def test_with_every_other_option_it_is_the_bias_that_it_means(target, launches, kind, queries):
    s = Setting(2, 2, queries, 70, target.device)
    qkv, bias = judging.inputs(s, torch.float32, 1), bias_function(kind, s.parameter(2, 11))
    options = {"dropout_p": 0.2, "softcap": 3.0, "window": (30, 5), "kv_lengths": [70, 45]}
    options |= {"relative_bias": s.parameter(2, 9), "sinks": s.parameter(2), "return_lse": True}

    def run(**given):
        torch.manual_seed(0)
        return judging.results(
            lambda: fastattn.attention(*qkv, backend=target.backend, **options, **given),
            [*qkv, *s.trained],
            qkv[0].detach(),
        )

    as_dense = dense(bias, 2, 2, queries, 70, [70 - queries, 45 - queries], target.device)
    for found, right in zip(run(score_mod=as_score_mod(bias)), run(bias=as_dense), strict=True):
        tolerance.assert_within("it", found, right, 1e-6, tolerance.magnitude(right), torch.float32)
    assert launches() > 0


@KINDS
@pytest.mark.parametrize("offset", [None, 0, -3, [5, 900]])
def test_the_query_is_its_position(kind, offset):
    q, (k, v) = torch.randn(2, 2, 7, 8), torch.randn(2, 2, 2, 30, 8)
    bias = bias_function(kind, torch.randn(2, 11))
    as_dense = dense(bias, 2, 2, 7, 30, 23 if offset is None else offset)
    for _ in range(2):  # the second call follows a plan
        found = fastattn.attention(q, k, v, score_mod=as_score_mod(bias), q_offset=offset)
        torch.testing.assert_close(found, fastattn.attention(q, k, v, bias=as_dense))
    found = fastattn.attention_weights(q, k, score_mod=as_score_mod(bias), q_offset=offset)
    torch.testing.assert_close(found, fastattn.attention_weights(q, k, bias=as_dense))


@KINDS
def test_a_packed_batch_trains(kind):
    q, k = torch.randn(12, 2, 8, requires_grad=True), torch.randn(30, 2, 8, requires_grad=True)
    table = torch.randn(2, 11, requires_grad=True)
    bias, edges = bias_function(kind, table), ([0, 5, 12], [0, 21, 30])

    def run(**given):
        torch.manual_seed(0)
        out = fastattn.varlen_attention(q, k, k, *edges, causal=True, dropout_p=0.1, **given)
        return out, torch.autograd.grad(out.square().sum(), (q, k, table))

    expected = run(bias=dense(bias, 2, 2, 7, 21, [16, 2]))
    torch.testing.assert_close(run(score_mod=as_score_mod(bias)), expected)


@KINDS
@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("make", [fastattn.KVCache, fastattn.PagedKVCache])
@torch.no_grad()
def test_a_model_decodes_as_it_trained(kind, make, quantize):
    q, k, v = torch.randn(3, 2, 2, 24, 8)
    if quantize:
        k, v = (torch.mul(*fastattn.cache.quantize(x)) for x in (k, v))
    score = as_score_mod(bias_function(kind, torch.randn(2, 11)))
    expected = fastattn.attention(q, k, v, score_mod=score, causal=True)
    cache, lengths = make(2, 2, 64, 8, quantize=quantize), torch.tensor([20, 9])
    cache.append(k[:, :, :20], v[:, :, :20], lengths)
    prompt = cache.attend(q[:, :, :20], score_mod=score, causal=True)
    torch.testing.assert_close(prompt[1, :, :9], expected[1, :, :9])
    for step in range(4):
        own = [x[[0, 1], :, lengths + step][:, :, None] for x in (q, k, v, expected)]
        cache.append(*own[1:3])
        torch.testing.assert_close(cache.attend(own[0], score_mod=score), own[3])


def test_a_cache_aligns_the_ends_though_there_are_as_many_queries_as_keys():
    q, cache = torch.randn(2, 2, 6, 8), fastattn.KVCache(2, 2, 9, 8)
    cache.append(q, q)
    cache.truncate([6, 4])
    options = {"score_mod": lambda x, b, h, i, j: x * i, "mask": torch.ones(1, 1, 6, 6).bool()}
    expected = fastattn.attention(q, q, q, kv_lengths=[6, 4], q_offset=[0, -2], **options)
    torch.testing.assert_close(cache.attend(q, **options), expected)


@pytest.mark.parametrize(("asked", "runs"), [("exact", "exact"), ("int8", "high")])
def test_a_precision_is_a_permission(asked, runs):
    q = torch.randn(1, 2, 512, 64)
    found = fastattn.flex_attention(q, q, q, lambda x, *_: x.tanh(), precision=asked)
    expected = fastattn.attention(q, q, q, score_mod=lambda x, *_: x.tanh(), precision=runs)
    assert torch.equal(found, expected)
    exact = judging.formula(q, q, q, lambda x, *_: x.tanh())[0]
    torch.testing.assert_close(found, exact, atol=1e-3, rtol=0)
