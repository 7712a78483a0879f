"""torch's `BlockMask` as the mask of every function, and when it is prepared again."""

import gc
from unittest import mock

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import BlockMask

import fastattn
from fastattn.conformance import tolerance
from fastattn.core.arguments import build_problem
from fastattn.core.mods import cells, reuse
from tests.conformance.every_target import each_target
from tests.flex import judging, patterns
from tests.flex.patterns import Setting


def both_forms(s, maker=patterns.document):
    blocks, function = patterns.block_mask(maker, s)
    sizes = s.batch, s.heads, s.queries, s.keys
    return blocks, function(*judging.indices(*sizes, s.device)).expand(sizes)


@each_target()
def test_with_every_other_option_it_is_the_dense_mask_that_it_means(target, launches):
    s, dtype = Setting(2, 2, 70, 131, target.device), target.limits.dtypes[0]
    qkv = judging.inputs(s, dtype, kv_heads=1)
    tables = {
        "bias": s.parameter(1, 2, 70, 131),
        "relative_bias": s.parameter(2, 9),
        "sinks": s.parameter(2),
    }
    options = {"dropout_p": 0.2, "softcap": 3.0, "window": (40, 5), "q_offset": 2, **tables}
    options |= {"kv_lengths": [131, 60], "alibi_slopes": s.parameter(2).detach() / 50}
    d_out = torch.randn_like(qkv[0])

    def run(mask):
        torch.manual_seed(0)
        return judging.results(
            lambda: fastattn.attention(
                *qkv, mask=mask, return_lse=True, backend=target.backend, **options
            ),
            [*qkv, *tables.values()],
            d_out,
        )

    for found, expected in zip(*map(run, both_forms(s, patterns.dilated)), strict=True):
        tolerance.assert_within("it", found, expected, 0, tolerance.magnitude(expected), dtype)
    assert launches() > 0


def _packed(q, k, v, mask):
    edges = [0, 30, 100]
    q, k, v = (torch.cat([x[0, :, :30], x[1]], 1).transpose(0, 1) for x in (q, k, v))
    return fastattn.varlen_attention(q, k, v, edges, edges, mask=mask)


def _cached(q, k, v, mask):
    cache = fastattn.KVCache(2, 2, 70, 16)
    with torch.no_grad():
        cache.append(k, v)
        return cache.attend(q, mask=mask)


def _double_backward(q, k, v, mask):
    out = fastattn.attention(q, k, v, mask=mask)
    (d_q,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
    return torch.autograd.grad(d_q.square().sum(), k)[0]


WAYS_IN = {
    "packed": _packed,
    "cached": _cached,
    "weights": lambda q, k, v, mask: fastattn.attention_weights(q, k, mask=mask),
    "int8": lambda *qkv, mask: fastattn.attention(
        *(x.detach() for x in qkv), mask=mask, precision="int8"
    ),
    "vmap": lambda q, k, v, mask: torch.vmap(lambda q: fastattn.attention(q, k, v, mask=mask))(
        torch.stack([q, -q])
    ),
    "jvp": lambda q, k, v, mask: torch.func.jvp(
        lambda q: fastattn.attention(q, k, v, mask=mask), (q,), (v,)
    )[1],
    "double backward": _double_backward,
}


@pytest.mark.parametrize("name", WAYS_IN)
def test_every_way_in_takes_one(name):
    s = Setting(2, 2, 70, 70)
    qkv = judging.inputs(s, torch.float32)
    torch.testing.assert_close(*(WAYS_IN[name](*qkv, mask=mask) for mask in both_forms(s)))


@pytest.fixture
def preparations():
    with mock.patch.object(cells, "from_blocks", wraps=cells.from_blocks) as spy:
        yield spy


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_it_is_prepared_once_and_again_after_any_change(preparations, mode, is_fused):
    q, k, v = torch.randn(3, 1, 2, 40, 8)
    with mode():
        ids, reach = torch.arange(40) // 10, 5

        def function(b, h, i, j):
            same = ids[i] == ids[j] if is_fused else (ids[i] - ids[j]).atan() == 0
            return same & (i - j < reach)

        mask = fastattn.create_block_mask(function, None, None, 40, 40, "cpu")

        def count():
            dense = function(*judging.indices(1, 1, 40, 40))[None, None]
            for _ in range(2):
                found = fastattn.flex_attention(q, k, v, block_mask=mask)
                torch.testing.assert_close(found, fastattn.attention(q, k, v, mask=dense))
            return preparations.call_count

        assert count() == 1
        ids[:15] = 0
        assert count() == 2
        ids.numpy()[30:] = 0
        assert count() == 3
        ids = torch.arange(40) % 2
        assert count() == 4
        reach = 9
        assert count() == 5
        mask.kv_num_blocks.zero_()
        assert not fastattn.flex_attention(q, k, v, block_mask=mask).any()


def test_what_was_prepared_goes_with_the_mask():
    gc.collect()
    before = len(reuse._prepared)
    mask = patterns.block_mask(patterns.document, Setting(1, 1, 20, 20))[0]
    fastattn.attention(*torch.randn(3, 1, 1, 20, 8), mask=mask)
    assert len(reuse._prepared) == before + 1
    del mask
    gc.collect()
    assert len(reuse._prepared) == before


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(reuse, "is_compared", lambda lists: False)


@pytest.mark.usefixtures("as_on_an_accelerator")
@pytest.mark.parametrize("create", [fastattn.create_block_mask, torch_flex.create_block_mask])
def test_an_accelerator_sees_a_write_that_changes_no_version(create):
    q, ids = torch.randn(1, 1, 300, 8), torch.arange(300) // 10
    mask = create(lambda b, h, i, j: ids[i] == ids[j], 1, 1, 300, 300, "cpu", 64)
    for sizes in (10, 10, 5):
        ids.data.copy_(torch.arange(300) // sizes)
        expected = fastattn.attention(q, q, q, mask=(ids[:, None] == ids)[None, None])
        torch.testing.assert_close(fastattn.attention(q, q, q, mask=mask), expected)
    mask.kv_num_blocks.data.zero_()
    assert not fastattn.attention(q, q, q, mask=mask).any()
    mask.kv_num_blocks.fill_(5)  # more partial blocks than were counted
    torch.testing.assert_close(fastattn.attention(q, q, q, mask=mask), expected)


@pytest.mark.usefixtures("as_on_an_accelerator")
def test_compiled_layers_that_each_build_a_mask_on_an_accelerator():
    def model(x, ids):
        for layer in range(1, 4):
            own = ids // (9 * layer)
            mask = fastattn.create_block_mask(
                lambda b, h, i, j: own[i] == own[j],  # noqa: B023
                *(1, 1, 80, 80, "cpu"),
            )
            x = fastattn.flex_attention(x, x, x, block_mask=mask)
        return x

    x, ids = torch.randn(1, 1, 80, 8), torch.arange(80)
    torch.testing.assert_close(torch.compile(model, fullgraph=True)(x, ids), model(x, ids))


@pytest.mark.usefixtures("as_on_an_accelerator")
def test_an_accelerator_evaluates_only_the_edge_of_a_mask_that_we_created():
    q = torch.randn(1, 1, 640, 8)
    mask = fastattn.create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 640, 640, "cpu", 64)
    with mock.patch.object(cells, "from_blocks", wraps=cells.from_blocks) as spy:
        sizes = [len(build_problem(q, q, q, mask=mask).mask_bits) for _ in range(2)]
    assert sizes == [10, 10]
    assert [call.args[4] for call in spy.call_args_list] == [None, 10]


@pytest.mark.parametrize("room", [3, 100])
def test_cells_are_made_without_reading_a_value(room):
    """A meta tensor has no values, so what would wait for a device raises."""
    ids = torch.arange(300, device="meta")
    lists = torch.empty(1, 1, 5, device="meta").int(), torch.empty(1, 1, 5, 5, device="meta").int()
    mask = BlockMask.from_kv_blocks(
        *lists, None, None, 60, lambda b, h, i, j: ids[i] == ids[j], (300, 300), False
    )
    q = torch.empty(1, 1, 300, 8, device="meta")
    with mock.patch.object(cells, "most_with_bits", return_value=room):
        assert len(build_problem(q, q, q, mask=mask).mask_bits) == min(room, 25)


@pytest.mark.parametrize("size", [1, 8, 60, (7, 200), (128, 65), 2**30])
@pytest.mark.parametrize("maker", [patterns.dilated, patterns.top_blocks])
def test_blocks_of_any_side(maker, size):
    s = Setting(2, 2, 150, 201)
    blocks, function = patterns.block_mask(maker, s, size)
    dense = function(*judging.indices(2, 2, 150, 201)).expand(2, 2, 150, 201)
    q, k = torch.zeros(2, 2, 150, 1), torch.zeros(2, 2, 201, 1)
    for backend in ("cpu", "reference"):
        assert torch.equal(
            fastattn.attention_weights(q, k, mask=blocks, backend=backend) > 0, dense
        )


def test_listed_blocks_with_no_function_need_no_bits():
    q, blocks = torch.randn(2, 4, 256, 8), patterns.top_blocks(Setting(2, 4, 256, 256), 64)[0]
    assert len(build_problem(q, q, q, mask=blocks).mask_bits) == 1


def test_backward_keeps_the_mask_of_its_forward_pass():
    ids = torch.arange(40) // 10
    mask = fastattn.create_block_mask(lambda b, h, i, j: ids[i] == ids[j], 1, 1, 40, 40, "cpu")
    q = torch.randn(1, 1, 40, 8, requires_grad=True)
    with torch.inference_mode():
        fastattn.attention(q, q, q, mask=mask)
    expected = torch.autograd.grad(fastattn.attention(q, q, q, mask=mask).sum(), q)
    out = fastattn.attention(q, q, q, mask=mask)
    ids.zero_()
    fastattn.attention(q, q, q, mask=mask)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), q), expected)


def test_the_function_applies_to_partial_blocks_alone_and_with_the_real_head():
    def lists(*rows):
        return torch.ones(2, dtype=torch.int32), torch.tensor(rows, dtype=torch.int32)

    limits = torch.full((16,), 4)  # it has no entry for the keys of the other blocks

    def function(b, h, i, j):
        return j < limits[j] + h

    partial, full = lists([0], [0]), lists([1], [2])
    mask = BlockMask.from_kv_blocks(*partial, *full, 16, function, (32, 48), compute_q_blocks=False)
    dense = torch.zeros(1, 2, 32, 48, dtype=torch.bool)
    dense[0, 0, :, :4] = dense[0, 1, :, :5] = dense[..., :16, 16:32] = dense[..., 16:, 32:] = True
    q, k = torch.randn(1, 2, 32, 8), torch.randn(1, 2, 48, 8)
    assert torch.equal(fastattn.attention_weights(q, k, mask=mask) > 0, dense)


def test_explain_gives_the_share_skipped():
    q = torch.randn(1, 1, 1920, 8)
    mask = fastattn.create_block_mask(
        lambda b, h, i, j: i // 192 == j // 192, 1, 1, 1920, 1920, "cpu"
    )
    found = fastattn.explain(q, q, q, mask=mask, score_mod=lambda x, b, h, i, j: x.tanh())
    assert (found.backend, found.skipped) == ("cpu", pytest.approx(0.9))
    found = fastattn.explain(
        q, q, q, mask=mask, score_mod=lambda x, b, h, i, j: x.atan(), backend="reference"
    )
    assert (found.backend, found.why) == ("reference", "score_mod uses atan")


def _made(function=lambda b, h, i, j: i >= j, batch=1, queries=32, size=16):
    return fastattn.create_block_mask(function, batch, 1, queries, 32, "cpu", size)


def _changed(**attributes):
    mask = _made()
    vars(mask).update(attributes)
    return mask


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (
            lambda: _made(queries=31),
            ValueError,
            r"\(1, 1, 31, 32\), but the call has \(2, 2, 32, 32\)",
        ),
        (lambda: _made(batch=3), ValueError, r"\(3, 1, 32, 32\)"),
        (lambda: _made(size=0), ValueError, "BLOCK_SIZE must be from 1"),
        (lambda: _changed(BLOCK_SIZE=(32, 16)), ValueError, "kv_num_blocks must have shape"),
        (lambda: _changed(kv_indices=torch.full((1, 1, 2, 2), 2)), ValueError, "lists block 2"),
        (lambda: _made(lambda b, h, i, j: i - j), TypeError, "must return a bool tensor"),
        (lambda: _made(lambda b, h, i, j: torch.ones(9)[j] > 0), IndexError, "mask_mod indexes"),
        (lambda: _made()[:, :, 0:2], RuntimeError, "sliced BlockMask"),
        (lambda: torch.ones(1, 1, 32, 32), TypeError, "must be a BlockMask"),
    ],
)
def test_a_bad_mask_is_named(make, error, message):
    with pytest.raises(error, match=message):
        fastattn.flex_attention(*torch.randn(3, 2, 2, 32, 8), block_mask=make())
