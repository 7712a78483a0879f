"""A call that finds a plan must do just what the validator would have done with it."""

import contextlib
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastattn
from fastattn.compat import flash_attn
from fastattn.core import arguments, eager, plans
from tests.core.test_arguments import BAD, GOOD


@contextlib.contextmanager
def validations():
    with mock.patch.object(arguments, "_validated", wraps=arguments._validated) as spy:
        yield spy


def outcome(function, args, options):
    """The results with their layouts and gradients, or the error."""
    torch.manual_seed(0)
    try:
        results = function(*args, **options)
    except (TypeError, ValueError) as error:
        return repr(error)
    results = [results] if torch.is_tensor(results) else list(results)
    leaves = [x for x in (*args, *options.values()) if getattr(x, "requires_grad", False)]
    if results[0].requires_grad:
        results += torch.autograd.grad(results[0].sum(), leaves)
    return [(x.dtype, x.stride(), x.nan_to_num().tolist()) for x in results]


SIZES = st.sampled_from([0, 1, 2, 3, 5])
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float64])


def per_score(draw, dtype):
    shape = [draw(st.sampled_from([1, 2])) for _ in "BH"] + [draw(SIZES), draw(SIZES)]
    if draw(st.booleans()):
        return (torch.randn(1, 1, 1, shape[3]) * 2).to(dtype).expand(shape)
    return (torch.randn(shape) * 2).to(dtype)


OPTIONS = {
    "mask": lambda draw: per_score(draw, draw(st.sampled_from([torch.bool, torch.int32]))),
    "bias": lambda draw: per_score(draw, draw(DTYPES)).requires_grad_(draw(st.booleans())),
    "causal": lambda draw: draw(st.sampled_from([True, False, 1])),
    "window": lambda draw: draw(st.sampled_from([(1, 0), [1, None], (1.0, 0), (-1, 0)])),
    "q_offset": lambda draw: draw(st.sampled_from([0, 1, 1.0, [0, 1], torch.tensor([1, 0])])),
    "kv_lengths": lambda draw: draw(st.sampled_from([list, torch.tensor]))([2, draw(SIZES)]),
    "q_lengths": lambda draw: torch.tensor([draw(SIZES), 0, 1, 0])[
        :: draw(st.sampled_from([1, 2]))
    ],
    "sinks": lambda draw: torch.randn(2, 2, dtype=draw(DTYPES))[:, 0],
    "alibi_slopes": lambda draw: torch.rand(draw(st.sampled_from([(2,), (2, 2), (3,)]))),
    "dropout_p": lambda draw: draw(st.sampled_from([0, 0.5])),
    "return_lse": lambda draw: draw(st.booleans()),
}


@settings(max_examples=120)
@given(st.data(), st.sets(st.sampled_from(sorted(OPTIONS)), max_size=2), st.booleans())
def test_near_misses_never_share_a_plan(data, names, as_torch):
    """Each call differs from the one before in one argument, and follows any plan that is there."""
    draw = data.draw
    makers = {name: OPTIONS[name] for name in names} | {
        "queries": lambda draw: draw(SIZES),
        "keys": lambda draw: draw(SIZES),
        "extra values": lambda draw: draw(st.sampled_from([0, 0, 0, 1])),
        "dtype": lambda draw: draw(DTYPES),
        "trained": lambda draw: draw(st.booleans()),
        "mode": lambda draw: draw(st.sampled_from(["none", "no_grad", "bfloat16", "float16"])),
    }
    state = {name: makers[name](draw) for name in sorted(makers)}
    for _ in range(6):
        changed = draw(st.sampled_from(sorted(makers)))
        state[changed] = makers[changed](draw)
        rows = state["queries"], state["keys"], state["keys"] + state["extra values"]
        args = [torch.randn(2, 2, n, 4, dtype=state["dtype"]) for n in rows]
        args[0].requires_grad_(state["trained"])
        function, options = fastattn.attention, {name: state[name] for name in sorted(names)}
        if as_torch:
            function = fastattn.scaled_dot_product_attention
            mask = options.get("mask", options.get("bias"))
            options = {"attn_mask": mask, "dropout_p": options.get("dropout_p", 0.0)}
        mode = {"none": torch.enable_grad, "no_grad": torch.no_grad}.get(state["mode"])
        with mode() if mode else torch.autocast("cpu", getattr(torch, state["mode"])):
            with eager.observed():
                expected = outcome(function, args, options)
            assert [outcome(function, args, options) for _ in "12"] == [expected] * 2


@pytest.mark.parametrize(("change", "message"), BAD, ids=[message for _, message in BAD])
def test_a_bad_argument_is_refused_after_a_good_call(change, message):
    fastattn.attention(**GOOD)
    fastattn.attention(**GOOD, kv_lengths=[5, 5], q_lengths=[3, 3])
    first, second = (outcome(fastattn.attention, [], GOOD | change) for _ in "12")
    assert first == second
    assert message in first


def decoding_steps():
    q, new = torch.randn(2, 4, 1, 8), torch.randn(2, 2, 1, 8)
    past, pool = torch.randn(2, 2, 50, 8), torch.randn(8, 2, 16, 8)
    caches = fastattn.KVCache(2, 2, 50, 8), fastattn.PagedKVCache(2, 2, 50, 8, page_size=16)
    table, tokens = torch.arange(8).view(2, 4), torch.randn(9, 2, 8)
    flash = [x.transpose(1, 2) for x in (q, past, past, new, new)]

    def keys(n):
        return past[:, :, :n], past[:, :, :n]

    def mask(n):
        return torch.ones(2, 1, 1, n, dtype=torch.bool)

    def step(cache):
        cache.append(new, new)
        return cache.attend(q, causal=True)

    return {
        "attention": lambda n: fastattn.attention(q, *keys(n), mask=mask(n), kv_lengths=[n, 1]),
        "sdpa": lambda n: fastattn.scaled_dot_product_attention(
            q, *keys(n), mask(n)[0, 0], enable_gqa=True
        ),
        "paged": lambda n: fastattn.paged_attention(q, pool, pool, table, kv_lengths=[n, 3]),
        "packed": lambda n: fastattn.varlen_attention(
            tokens, tokens, tokens, *[[0, n % 2 + 4, 9]] * 2
        ),
        "KVCache": lambda n: step(caches[0]),
        "PagedKVCache": lambda n: step(caches[1]),
        "flash": lambda n: flash_attn.flash_attn_with_kvcache(
            *flash, cache_seqlens=torch.tensor([n, 2], dtype=torch.int32)
        ),
    }


@pytest.mark.parametrize("name", decoding_steps())
def test_decoding_is_validated_once(name):
    step = decoding_steps()[name]
    with validations() as spy:
        for length in range(2, 40):
            step(length)
    assert spy.call_count == 1


def test_a_compiled_call_is_validated_once():
    x = torch.randn(1, 2, 5, 8)
    compiled = torch.compile(fastattn.attention, fullgraph=True, backend="eager")
    compiled(x, x, x)
    before = sum(map(len, plans._caches))
    compiled(x, x, x)
    assert sum(map(len, plans._caches)) == before == 1


def test_plans_keep_no_tensor_and_stay_few():
    x = torch.randn(1, 2, 5, 8)
    for offset in range(plans._MOST_PLANS + 10):
        fastattn.attention(x, x, x, bias=x[..., :5], q_offset=offset)
    kept = [plan for cache in plans._caches for plan in cache.values()]
    assert len(kept) == 10
    assert not any(map(torch.is_tensor, kept[0].constants))


def test_a_lazily_negated_tensor_is_not_read_as_it_lies():
    x = torch.randn(1, 2, 5, 8)
    expected = fastattn.attention(x, x, -x)
    assert torch.equal(fastattn.attention(x, x, torch._neg_view(x)), expected)


@pytest.mark.parametrize("kept_bytes", [0, 8])
@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "mask", "sinks", "kv_lengths"])
@pytest.mark.parametrize("when", ["forward", "backward", "compiled"])
def test_a_tensor_whose_storage_shrank_is_refused(name, kept_bytes, when):
    call = {x: torch.randn(2, 4, 5, 5, requires_grad=True) for x in ("q", "k", "v", "bias")}
    call |= {"mask": torch.ones(2, 4, 5, 5, dtype=torch.bool), "sinks": torch.randn(4)}
    call["kv_lengths"] = torch.tensor([5, 3])
    function = fastattn.attention
    if when == "compiled":
        function = torch.compile(function, fullgraph=True, backend="eager")
    out = function(**call)
    call[name].untyped_storage().resize_(kept_bytes)
    with pytest.raises(ValueError, match=f"{name} .* more than the {kept_bytes} bytes") as raised:
        out.sum().backward() if when == "backward" else function(**call)
    del raised  # a report would print the tensor
