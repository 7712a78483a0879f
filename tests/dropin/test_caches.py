import contextlib
import copy
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from torch.testing import assert_close

import fastattn
from fastattn import CacheFullError, KVCache, PagedKVCache
from fastattn.cache import quantize
from tests.dropin.support import naive, problems, randn

KINDS = {"contiguous": KVCache, "paged": partial(PagedKVCache, page_size=16)}
each_kind = pytest.mark.parametrize("kind", KINDS)


def as_on_a_gpu(cache):
    """It keeps its lengths twice, and writes with tensor operations."""
    cache._is_on_cpu = cache._host_may_lag = False
    return cache


def recorded(cache):
    """As under CUDA graph capture, in which no length can be read or checked."""
    cache._host_may_lag = True
    return mock.patch.object(cache, "_is_recording", return_value=True)


class Mirrored:
    """A cache beside lists of what it should hold."""

    def __init__(self, kind, batch=2, capacity=70, **options):
        self.cache = KINDS[kind](batch, 2, capacity, 4, 3, dtype=torch.float64, **options)
        for tensor in self.cache._scales or self.cache._storage():
            tensor.fill_(torch.nan)
        self.held = [randn(2, 0, 7)] * batch

    def append(self, tokens, lengths=None):
        k, v = randn(len(self.held), 2, tokens, 7).split([4, 3], -1)
        self.cache.append(k, None if self.cache.latent else v, lengths)
        if self.cache.quantize:
            k, v = (values.double() * scales for values, scales in map(quantize, (k, v)))
        new = torch.cat([k, k[..., :3] if self.cache.latent else v], -1)
        counts = lengths or [tokens] * len(new)
        rows = zip(self.held, new, counts, strict=True)
        self.held = [torch.cat([old, row[:, :count]], 1) for old, row, count in rows]

    def reorder(self, order):
        self.cache.reorder(order)
        self.held = [self.held[source] for source in order]

    def truncate(self, lengths):
        self.cache.truncate(lengths)
        self.held = [row[:, :length] for row, length in zip(self.held, lengths, strict=True)]

    def expected(self, b, q, **options):
        row = self.held[b][None]
        if self.cache.window is not None:
            options["window"] = self.cache.window, 0
        return naive(q[None], row[..., :4], row[..., 4:], **options)[0]

    def check(self):
        lengths = [row.shape[1] for row in self.held]
        assert self.cache.lengths == self.cache.positions.tolist() == lengths
        queries = 2 if self.cache.window is None else 1
        q = randn(len(lengths), 4, queries, 4)
        for b, out in enumerate(self.cache.attend(q, causal=True, q_lengths=[queries] * len(q))):
            assert_close(out, self.expected(b, q[b], causal=True))
            kept = self.held[b][:, -(self.cache.window or 1000) :]
            assert_close(torch.cat(self.cache.read(b), -1), kept)


class History(RuleBasedStateMachine):
    """A call that the cache refuses must leave it as it was."""

    def __init__(self, kind, window):
        super().__init__()
        self.kind, self.window, self.mirror = kind, window, None

    @initialize(int8=st.booleans(), latent=st.booleans(), gpu=st.booleans(), fixed=st.booleans())
    def start(self, int8, latent, gpu, fixed):
        options = {"quantize": "int8" if int8 else None, "latent": latent, "window": self.window}
        self.pool = {"pages": 7} if fixed and self.kind == "paged" else {}
        self.mirror = Mirrored(self.kind, **options, **self.pool)
        self.is_on_gpu = gpu
        self.place()

    def place(self):
        if self.is_on_gpu:
            self.mirror.cache._lengths = self.mirror.cache._device_lengths.tolist()
            as_on_a_gpu(self.mirror.cache)

    @contextlib.contextmanager
    def step(self, tokens=0):
        lengths = self.mirror.cache.lengths
        try:
            yield lengths
        except CacheFullError:
            assert self.pool or (self.window is None and max(lengths) + tokens > 70)
        self.mirror.check()

    @rule(tokens=st.sampled_from([1, 16, 21, 35, 0]), is_ragged=st.booleans(), data=st.data())
    def append(self, tokens, is_ragged, data):
        with self.step(tokens) as lengths:
            counts = [data.draw(st.integers(0, tokens)) for _ in lengths] if is_ragged else None
            self.mirror.append(tokens, counts)

    @rule(steps=st.sampled_from([2, 9]))
    def append_as_a_cuda_graph_does(self, steps):
        cache = self.mirror.cache
        if self.is_on_gpu and (self.window or max(cache.lengths) + 5 * steps <= 70):
            with self.step():
                if self.kind == "paged":
                    cache.reserve(5 * steps)
                with recorded(cache):
                    for _ in range(steps):
                        self.mirror.append(5)

    @rule(data=st.data())
    def reorder(self, data):
        with self.step() as lengths:
            sources = st.integers(0, len(lengths) - 1)
            self.mirror.reorder(data.draw(st.lists(sources, min_size=1, max_size=4)))

    @rule(data=st.data())
    def truncate(self, data):
        with self.step() as lengths:
            wanted = [data.draw(st.integers(0, length)) for length in lengths]
            pairs = zip(wanted, self.mirror.cache._host_forgotten(), strict=True)
            is_lost = any(gone and 0 < n <= gone + self.window for n, gone in pairs)
            refusal = pytest.raises(ValueError, match="forgotten")
            with refusal if is_lost else contextlib.nullcontext():
                self.mirror.truncate(wanted)

    @rule(twin=st.sampled_from([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]))
    def go_on_with_a_copy(self, twin):
        with self.step():
            old, self.mirror.cache = self.mirror.cache, twin(self.mirror.cache)
            self.place()
            for tensor in (*self.mirror.cache.read(0), *old._storage()):
                tensor.zero_()

    def teardown(self):
        if self.mirror and self.kind == "paged":
            self.mirror.truncate([0] * self.mirror.cache.batch)
            assert self.mirror.cache.free_pages == self.mirror.cache.pages


@each_kind
@pytest.mark.parametrize("window", [None, 5])
def test_any_history(kind, window):
    effort = settings(max_examples=30, stateful_step_count=14)
    run_state_machine_as_test(lambda: History(kind, window), settings=effort)


@each_kind
def test_a_padded_prompt_keeps_its_positions(kind):
    mirror, q = Mirrored(kind), randn(2, 4, 16, 4)
    for lengths in ([16, 3], [2, 9]):
        mirror.append(16, lengths)
        out = mirror.cache.attend(q, causal=True)
        for b, length in enumerate(lengths):
            assert_close(out[b, :, :length], mirror.expected(b, q[b, :, :length], causal=True))
    # Cross-attention has no positions, so a chance match of lengths must hide no query.
    assert_close(mirror.cache.attend(q)[1], mirror.expected(1, q[1]))


@each_kind
def test_options_pass_through(kind):
    mirror, q = Mirrored(kind), randn(2, 4, 1, 4)
    mirror.append(21)
    options = {"mask": torch.rand(1, 1, 1, 21) > 0.3, "bias": randn(1, 4, 1, 21), "window": (9, 0)}
    out, lse = mirror.cache.attend(q, return_lse=True, **options)
    assert_close(out[1], mirror.expected(1, q[1], **options))
    assert lse.shape == (2, 4, 1)


@each_kind
def test_the_kernels_read_the_cache_in_place(kernels, kind):
    mirror = Mirrored(kind)
    for tokens in (20, 1, 30):
        mirror.append(tokens)
        mirror.check()
    assert len({problem.k.data_ptr() for problem in problems(kernels)}) == 1
    assert [problem.is_paged for problem in problems(kernels)] == [kind == "paged"] * 3


def test_a_latent_is_stored_once():
    cache = KVCache(1, 1, 99, 576, 512, latent=True)
    assert [x.nbytes for x in cache._storage()] == [100 * 576 * 4]
    with pytest.raises(TypeError, match="takes no v"):
        cache.append(torch.ones(1, 1, 1, 576), torch.ones(1, 1, 1, 512))
    with pytest.raises(ValueError, match="exceeds head_dim"):
        KVCache(1, 1, 99, 8, 16, latent=True)


def test_beams_share_full_pages():
    mirror = Mirrored("paged", batch=1, pages=6)
    mirror.append(50)
    mirror.reorder([0, 0, 0])
    assert mirror.cache.free_pages == 0
    mirror.append(5)
    mirror.check()
    with pytest.raises(CacheFullError, match="1 more pages"):
        mirror.reorder([0, 1, 2, 2])
    mirror.check()


@pytest.mark.parametrize("page_size", [16, 32, 256, 4096])
def test_page_sizes(page_size):
    mirror = Mirrored("paged", page_size=page_size)
    mirror.append(70, [70, 33])
    mirror.check()


NEW_K, NEW_V, Q = randn(2, 2, 5, 4), randn(2, 2, 5, 3), randn(2, 4, 1, 4)


@each_kind
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: c.append(randn(2, 2, 51, 4), randn(2, 2, 51, 3)), CacheFullError, "71 tokens"),
        (lambda c: c.append(NEW_K, NEW_K), ValueError, "v must have shape"),
        (lambda c: c.append(NEW_K[0], NEW_V), ValueError, "k must have shape"),
        (lambda c: c.append(NEW_K, NEW_V.float()), TypeError, "v is torch.float32"),
        (lambda c: c.append(NEW_K.to("meta"), NEW_V), ValueError, "k is on meta"),
        (lambda c: c.append(randn(2, 2, 5, 4, grad=True), NEW_V), ValueError, "no_grad"),
        (lambda c: c.append(NEW_K, NEW_V, [1, 6]), ValueError, r"lengths\[1\] is 6"),
        (lambda c: c.reorder([0, 2]), ValueError, r"order\[1\] is 2"),
        (lambda c: c.reorder([-1]), ValueError, r"order\[0\] is -1"),
        (lambda c: c.truncate([21, 0]), ValueError, r"lengths\[0\] is 21"),
        (lambda c: c.attend(Q[:1]), ValueError, "batch"),
        (lambda c: c.attend(Q, kv_lengths=[1, 1]), TypeError, "kv_lengths"),
        (lambda c: c.attend(Q, bias=randn(1, 1, 1, 19)), ValueError, "covers 19 keys"),
    ],
)
def test_a_refused_call_changes_nothing(kind, call, error, message):
    mirror = Mirrored(kind)
    mirror.append(20)
    with pytest.raises(error, match=message):
        call(mirror.cache)
    mirror.check()


@pytest.mark.parametrize("page_size", [8, 24])
def test_bad_page_sizes(page_size):
    with pytest.raises(ValueError, match="page_size"):
        PagedKVCache(1, 1, 64, 8, page_size=page_size)


@pytest.mark.parametrize("page", [-1, 3])
def test_bad_page_numbers(page):
    pool, table = randn(3, 2, 16, 4), torch.tensor([[0, 1], [2, page]])
    fastattn.paged_attention(Q, pool, pool, table, kv_lengths=[32, 16])
    with pytest.raises(ValueError, match=r"page_table\[1, 1\]"):
        fastattn.paged_attention(Q, pool, pool, table, kv_lengths=[32, 17])


@each_kind
def test_a_compiled_step_serves_every_length(kind):
    def step(cache, q, k, v):
        cache.append(k, v)
        return cache.attend(q, causal=True)

    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(step, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    caches = [Mirrored(kind, capacity=20).cache for _ in range(2)]
    for cache in caches:
        cache.append(NEW_K, NEW_V, [5, 2])
    if kind == "paged":
        caches[0].reserve(15)
    for _ in range(15):
        inputs = Q, randn(2, 2, 1, 4), randn(2, 2, 1, 3)
        assert_close(compiled(caches[0], *inputs), step(caches[1], *inputs))
    assert len(graphs) == 1
    assert caches[0].lengths == [20, 17]
    with pytest.raises(CacheFullError, match="21 tokens"):
        compiled(caches[0], *inputs)
    assert caches[0].lengths == [20, 17]


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


@pytest.mark.parametrize(
    ("kind", "tokens", "lengths", "message"),
    [
        ("paged", 3, None, "call reserve"),
        ("contiguous", 55, None, "71 tokens"),
        ("contiguous", 3, [1, 4], r"lengths\[1\] is 4"),
        ("contiguous", 3, [-1, 0], r"lengths\[0\] is -1"),
    ],
)
def test_a_recorded_append_that_cannot_be_served_loses_nothing(kind, tokens, lengths, message):
    mirror = Mirrored(kind)
    mirror.append(16)
    new = randn(2, 2, tokens, 4), randn(2, 2, tokens, 3), lengths and torch.tensor(lengths)
    with pytest.raises(ValueError, match=message):
        compiled(mirror.cache.append)(*new)
    mirror.check()

    cache = as_on_a_gpu(mirror.cache)
    with recorded(cache):
        cache.append(*new)
        cache.append(NEW_K[:, :, :0], NEW_V[:, :, :0])
    spoilt = [not 0 <= n <= 3 for n in lengths or [4, 4]]
    assert cache.attend(Q).isnan().all(-1).all(1)[:, 0].tolist() == spoilt
    assert cache.positions[spoilt].tolist() == [16] * sum(spoilt)
    with pytest.raises(CacheFullError, match="truncate it to at most the 16"):
        cache.append(NEW_K, NEW_V)
    cache.truncate(17)
    assert cache.attend(Q)[spoilt].isnan().all()
    cache.truncate(16)
    mirror.check()


@each_kind
def test_a_compiled_call_refuses_a_mask_that_is_too_short(kind):
    mirror = Mirrored(kind)
    mirror.append(20, [20, 9])
    attend, mask = compiled(mirror.cache.attend), torch.rand(1, 1, 1, 20) > 0.3
    assert_close(attend(Q, mask=mask), mirror.cache.attend(Q, mask=mask))
    with pytest.raises(ValueError, match=r"kv_lengths\[0\]"):
        attend(Q, mask=mask[..., :19])


@pytest.mark.full
@each_kind
def test_inductor_appends_without_copying_the_pool(kind):
    mirror = Mirrored(kind, capacity=4000)
    mirror.append(1)
    append = compiled(mirror.cache.append, "inductor")
    append(NEW_K, NEW_V)
    with torch.profiler.profile(profile_memory=True) as profile:
        append(NEW_K, NEW_V)
    assert max(event.cpu_memory_usage for event in profile.events()) < 4000
    assert mirror.cache.lengths == [11, 11]


@each_kind
@pytest.mark.parametrize("copied", [False, True])
def test_a_cache_from_inference_mode_works_outside_it(kind, copied):
    with torch.inference_mode():
        mirror = Mirrored(kind)
        mirror.append(20, [20, 5])
        mirror.reorder([0, 1, 1])
        mirror = copy.deepcopy(mirror) if copied else mirror
    mirror.reorder([2, 0, 1])
    mirror.append(17)
    mirror.truncate([3, 30, 22])
    mirror.check()


@each_kind
@pytest.mark.parametrize("order", [[1, 1], [1, 0, 1]])
def test_a_reorder_that_runs_out_of_memory_changes_nothing(kind, order):
    mirror = Mirrored(kind)
    mirror.append(20, [20, 5])
    select, calls = torch.Tensor.index_select, []

    def failing_for_values(*args):
        calls.append(args)
        if len(calls) == 2:
            raise MemoryError
        return select(*args)

    failing = mock.patch.object(torch.Tensor, "index_select", failing_for_values)
    with failing, pytest.raises(MemoryError):
        mirror.cache.reorder(order)
    mirror.append(30)
    mirror.check()


@each_kind
def test_autocast_leaves_the_cache_where_it_is(kernels, kind):
    cache, x = KINDS[kind](2, 2, 64, 8), torch.randn(2, 2, 5, 8)
    cache.append(x, x)
    with torch.autocast("cpu"):
        found = [cache.attend(q) for q in (x.bfloat16(), x.bfloat16().float())]
    assert {problem.k.data_ptr() for problem in problems(kernels)} == {cache._k.data_ptr()}
    assert_close(found, [naive(x.bfloat16().float(), x, x).bfloat16()] * 2)


@each_kind
def test_append_takes_what_attention_takes_under_autocast(kind):
    cache, k = KINDS[kind](1, 1, 64, 8, dtype=torch.bfloat16), torch.randn(1, 1, 5, 8)
    with torch.autocast("cpu"):
        with pytest.raises(TypeError, match="float64"):
            cache.append(k.double(), k)
        cache.append(k, k.half())
        assert_close(cache.attend(k), fastattn.attention(k, k, k.half()))


def test_a_query_s_gradient_is_never_taken_from_a_changed_cache():
    mirror, q = Mirrored("contiguous"), randn(2, 4, 1, 4, grad=True)
    mirror.append(9)
    (found,) = torch.autograd.grad(mirror.cache.attend(q)[0].sum(), q)
    assert_close(found, torch.autograd.grad(mirror.expected(0, q[0]).sum(), q)[0])
    out = mirror.cache.attend(q)
    mirror.cache.truncate(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=9))
def test_an_element_is_within_half_a_step_of_its_int8_form(row):
    x = torch.tensor(row)
    values, scales = quantize(x)
    step = max(x.abs().max().item() / 127, torch.finfo().tiny)
    assert (values.double() * scales - x).abs().max() <= 0.5001 * step
    cache = KVCache(1, 1, 1, len(row), quantize="int8")  # which rounds natively
    cache.append(*[x.view(1, 1, 1, -1)] * 2)
    assert torch.equal(cache.read(0)[1].flatten(), values * scales)


@each_kind
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_int8_cache_is_read_in_place_and_keeps_what_is_not_finite(kernels, kind, bad):
    cache, x = KINDS[kind](2, 2, 40, 16, quantize="int8"), torch.randn(2, 2, 20, 16)
    x[0, 0, 3, 5] = bad
    cache.append(x, x)
    compiled(cache.append)(x[:, :, :1], x[:, :, :1])
    with torch.autocast("cpu"):
        out = cache.attend(x[:, :, :1])
    (problem,) = problems(kernels)
    assert (problem.k.dtype, problem.k.data_ptr()) == (torch.int8, cache._k.data_ptr())
    assert out.dtype == torch.bfloat16
    assert out.isfinite().all(-1).flatten().tolist() == [False, True, True, True]
