"""An int8 cache whose keys have channels far from zero."""

import pytest
import torch

import fastattn
from tests.dropin.test_caches import KINDS, as_on_a_gpu, compiled, each_kind

PROMPT = 40
SCORE_OPTIONS = {
    "softcap": 900.0,
    "sinks": torch.tensor([-90.0, 0.0, 40.0, 130.0]),
    "score_mod": lambda score, b, h, i, j: score.abs(),
}


def tokens(offset=300, rows=2):
    torch.manual_seed(0)
    q, k, v = torch.randn(rows, 4, 50, 32), *torch.randn(2, rows, 2, 50, 32)
    return q, k + offset * torch.randn(rows, 2, 1, 32) * (torch.arange(32) % 3 == 0), v


def assert_near(found, expected):
    assert (found - expected).norm() < 0.03 * expected.norm()


def decoded(cache, q, k, v, lengths=None, **options):
    """The outputs for the prompt, and for one more token."""
    cache.append(k[:, :, :PROMPT], v[:, :, :PROMPT], lengths)
    first = cache.attend(q[:, :, :PROMPT], causal=True, **options)
    cache.append(k[:, :, PROMPT, None], v[:, :, PROMPT, None])
    return first, cache.attend(q[:, :, PROMPT, None], **options)


@each_kind
@pytest.mark.parametrize("place", [lambda cache: cache, as_on_a_gpu])
@pytest.mark.parametrize("option", ["none", *SCORE_OPTIONS, "window", "latent"])
def test_every_option_sees_the_whole_keys(kind, place, option):
    q, k, v = tokens()
    options = {option: SCORE_OPTIONS[option]} if option in SCORE_OPTIONS else {}
    kind_of = {"window": {"window": 9}, "latent": {"latent": True, "value_dim": 2}}.get(option, {})
    cache = place(KINDS[kind](2, 2, 64, 32, quantize="int8", **kind_of))
    if option == "latent":
        k[..., 0] = 1
        v = k[..., :2]
    for part in (slice(PROMPT), slice(PROMPT, None)):
        cache.append(k[:, :, part], None if cache.latent else v[:, :, part])
        cache.reorder([1, 0])
        q, k, v = q.flip(0), k.flip(0), v.flip(0)
    reach = {"window": (9, 0)} if option == "window" else {}
    found = cache.attend(q[:, :, -8:], return_lse=True, **options)
    expected = fastattn.attention(q[:, :, -8:], k, v, return_lse=True, **options, **reach)
    assert_near(found[0], expected[0])
    assert (found[1] - expected[1]).abs().max() < 0.1
    assert (cache.read(1)[0][:, -9:] - k[1, :, -9:]).abs().max() < 0.1


@each_kind
@pytest.mark.parametrize("offset", [0, 300])
@pytest.mark.parametrize("junk", [0.0, 1e4, torch.nan])
@pytest.mark.parametrize("hiding", ["lengths", "mask", "causal", "truncate"])
def test_a_hidden_token_changes_no_bit(kind, offset, junk, hiding):
    q, k, v = tokens(offset)
    hidden = {"mask": slice(30), "truncate": slice(0)}.get(hiding, slice(25, PROMPT))
    options = {"lengths": {"lengths": [25, 25]}}.get(hiding, {})
    if hiding == "mask":
        options["mask"] = torch.arange(50).view(1, 1, 1, 50) >= 30
    results = []
    for has_junk in (False, True):
        cache = KINDS[kind](2, 2, 64, 32, quantize="int8")
        if has_junk:
            k[:, :, hidden] = junk
        if has_junk and hiding == "truncate":
            cache.append(torch.full_like(k, junk), v)
            cache.truncate(0)
        prompt, step = decoded(cache, q, k, v, **options)
        results.append([prompt[:, :, :25]] if hiding == "causal" else [prompt, step])
    assert all(map(torch.equal, *results))


@each_kind
def test_a_new_request_gets_offsets_of_its_own_and_compiled_steps_use_them(kind):
    def step(q, k, v):
        cache.append(k, v)
        return cache.attend(q)

    q, k, v = tokens()
    cache = KINDS[kind](2, 2, 64, 32, quantize="int8")
    cache.append(torch.cat([k[:1], -k[1:]])[:, :, :PROMPT], v[:, :, :PROMPT])
    cache.truncate([PROMPT, 0])
    cache.append(k[:, :, :PROMPT], v[:, :, :PROMPT], [0, PROMPT])
    found = compiled(step)(*(x[:, :, PROMPT, None] for x in (q, k, v)))
    assert_near(found, fastattn.attention(q[:, :, PROMPT, None], k[:, :, :41], v[:, :, :41]))
