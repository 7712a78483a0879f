"""The signature, the compiler, transforms, memory and pictures."""

import inspect
import sys

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex

import fastattn
from fastattn.autograd import operators
from fastattn.core.arguments import build_problem
from fastattn.flex.attention import with_score_mod
from tests.cpu.test_memory import run
from tests.flex import judging, patterns
from tests.flex.patterns import Setting


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(("name", "count"), [("flex_attention", 10), ("create_block_mask", 11)])
def test_the_signature_is_torchs(name, count):
    ours, theirs = (
        [
            (x.name, x.kind, x.default)
            for x in inspect.signature(getattr(m, name)).parameters.values()
        ]
        for m in (fastattn, torch_flex)
    )
    count = min(count, len(theirs))  # older releases have fewer
    assert ours[:count] == theirs[:count]


@pytest.mark.parametrize("function", [torch.tanh, torch.atan])
def test_the_log_sum_exp_and_the_row_maxima(function):
    q, k, v = judging.inputs(Setting(), torch.float32)
    request = torch_flex.AuxRequest(lse=True, max_scores=True)
    backend = "cpu" if function is torch.tanh else "reference"
    _, aux = fastattn.flex_attention(
        q, k, v, lambda x, *_: function(x), scale=0.1, return_aux=request, backend=backend
    )
    scores = function(q @ k.mT * 0.1)
    assert isinstance(aux, torch_flex.AuxOutput)
    torch.testing.assert_close(tuple(aux), (scores.logsumexp(-1), scores.amax(-1)))
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sum(), k) for x in (aux.lse, scores.logsumexp(-1)))
    )
    assert fastattn.flex_attention(q, k, v, return_aux=torch_flex.AuxRequest())[1] == (None, None)


def test_keys_may_be_shared_by_the_batch_and_heads_need_the_flag():
    q, (k, v) = torch.randn(3, 4, 9, 8), torch.randn(2, 1, 2, 9, 8)
    found = fastattn.flex_attention(q, k, v, enable_gqa=True)
    torch.testing.assert_close(found, judging.formula(q, k, v)[0])
    with pytest.raises(ValueError, match="enable_gqa=True"):
        fastattn.flex_attention(q, k, v)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_an_empty_call(queries, keys):
    mask = fastattn.create_block_mask(lambda b, h, i, j: i >= j, 1, 1, queries, keys, "cpu")
    q, k = torch.ones(1, 1, queries, 4), torch.ones(1, 1, keys, 4)
    assert torch.equal(fastattn.flex_attention(q, k, k, lambda x, *_: x + 1, mask), q * 0)


@pytest.mark.parametrize(
    ("score", "mask"),
    list(zip(patterns.SCORES, patterns.MASKS, strict=True)),
    ids=lambda x: x.__name__,
)
def test_it_compiles_whole(score, mask):
    compiled = torch.compile(fastattn.flex_attention, fullgraph=True, backend="aot_eager")
    judging.verify(score, mask, attend=compiled)


def test_a_block_mask_breaks_no_graph_without_fullgraph():
    graphs = []
    mask = fastattn.create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 40, 40, "cpu")

    def layer(q):
        return fastattn.flex_attention(q.sin(), q, q, block_mask=mask).cos()

    compiled = torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph)
    q = torch.randn(1, 2, 40, 8)
    torch.testing.assert_close(compiled(q), layer(q))
    assert len(graphs) == 1


@pytest.mark.parametrize("fullgraph", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_compiled_layer_follows_new_lengths_and_values(fullgraph):
    def layer(q, ids, table, gain):
        length = q.shape[2]
        mask = fastattn.create_block_mask(
            lambda b, h, i, j: ids[i] == ids[j], None, None, length, length, q.device, 16
        )
        return fastattn.flex_attention(
            q, q * 2, q, lambda x, b, h, i, j: x * gain + table[j - i + length - 1], mask
        ).sin()

    compiled = torch.compile(
        layer, fullgraph=fullgraph, backend="inductor" if fullgraph else "aot_eager"
    )
    for length, gain in ((40, 0.5), (40, 0.5), (100, 0.25), (70, 2.0)):
        q, table = torch.randn(1, 2, length, 8), torch.randn(2 * length - 1)
        leaves, ids = [q.requires_grad_(), table.requires_grad_()], torch.randint(3, (length,))
        found, expected = (f(q, ids, table, gain) for f in (compiled, layer))
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(x.sum(), leaves) for x in (found, expected))
        )


@pytest.mark.parametrize("strict", [False, True])
def test_it_exports(strict):
    s = Setting(1, 2, 40, 40)
    qkv, mask = judging.inputs(s, torch.float32), patterns.block_mask(patterns.dilated, s)[0]

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gains = torch.nn.Parameter(torch.rand(2))

        def forward(self, q, k, v):
            def score(x, b, h, i, j):
                return x * self.gains[h] + 3 / (i + 1) + ((j + 1).log2().floor() + (i & j)) / 9

            return fastattn.flex_attention(q, k, v, score, mask)

    layer, others = Layer(), torch.randn(3, 1, 2, 40, 16)
    exported = torch.export.export(layer, tuple(qkv), strict=strict).module()
    torch.testing.assert_close(exported(*others), layer(*others))


def test_gradients_for_each_sample():
    samples, table = torch.randn(3, 2, 2, 20, 8), torch.randn(2, 20)

    def loss(attend):
        return lambda table, q: (
            attend(q, q, q, lambda x, b, h, i, j: x + table[b, j]).square().sum()
        )

    ours, formula = loss(fastattn.flex_attention), loss(lambda *x: judging.formula(*x)[0])
    found, expected = (
        torch.vmap(torch.func.grad(f), (None, 0))(table, samples) for f in (ours, formula)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("function", [torch.erf, torch.atan])
def test_forward_mode_and_second_derivatives(function):
    leaves = [torch.randn(x, dtype=torch.float64) for x in ((1, 1, 3, 2), (1, 1, 3, 2), (3, 2))]
    backend = "cpu" if function is torch.erf else "reference"

    def attend(q, k, table):
        def score(x, b, h, i, j):
            return function(x * table[j, 0]) + table[i] @ table[j] + (x * x + 1) ** 1.5

        return fastattn.attention(q, k, k, score_mod=score, causal=True, backend=backend)

    leaves = [x.requires_grad_() for x in leaves]
    assert torch.autograd.gradcheck(attend, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, leaves, fast_mode=True)


def test_a_second_derivative_through_a_gradient_of_its_own_is_refused():
    q = torch.randn(1, 1, 4, 8, requires_grad=True)
    out = fastattn.flex_attention(q, q, q, lambda x, *_: x * x.detach())
    (d_q,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="double backward"):
        d_q.sum().backward()


def test_a_mask_for_each_sample():
    q, ids = torch.randn(3, 1, 2, 90, 8), torch.randint(3, (3, 90)).sort().values

    def layer(q, ids):
        mask = fastattn.create_block_mask(
            lambda b, h, i, j: ids[i] == ids[j], 1, 1, 90, 90, "cpu", 16
        )
        return fastattn.flex_attention(q, q, q, block_mask=mask), mask.kv_indices

    expected = [torch.stack(x) for x in zip(*map(layer, q, ids), strict=True)]
    torch.testing.assert_close(torch.vmap(layer)(q, ids), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_follows_storage_and_lengths():
    added = run("""
        import torch.nn.attention.flex_attention
        def step(n):
            x, line = torch.ones(1, 2, n, 4), torch.rand(2 * n)
            keep, by_distance = (line[:n] > 0.1).expand(1, 2, n, n), line.unfold(0, n, 1)
            before = megabytes("VmRSS")
            for function, size in (
                (lambda b, h, i, j: (i == j) & keep[b, h, i, j], 128),
                (lambda b, h, i, j: (i == j) & (by_distance[i, j].atan() > 0), 128),
                (lambda b, h, i, j: i == j, 127),
            ):
                diagonal = lambda b, h, i, j: i == j
                mask = fastattn.create_block_mask(diagonal, 1, 1, n, n, "cpu", size)
                mask.mask_mod = function
                fastattn.flex_attention(x, x, x, lambda s, b, h, i, j: s + by_distance[i, j], mask)
            fastattn.create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 50, 50, "cpu", 2**30)
            return megabytes("VmHWM") - before
        step(64)
        print(step(16384))
    """)
    assert float(added) < 100


@pytest.mark.parametrize(
    "change",
    [
        {"score_program": "score;exp 1;result 1"},
        {"score_program": "score;system 0"},
        {"score_program": "score;result 0"},
        {"score_constants": torch.zeros(1, dtype=torch.int64)},
        {"score_floats": None},
        {"softcap": 1.0},
        {"mask_cells": torch.zeros(1, 1, 1, 1, dtype=torch.int32)},
    ],
)
def test_the_operator_refuses_a_damaged_program(change):
    q, table = torch.randn(1, 1, 4, 8), torch.randn(4)
    problem, _ = with_score_mod(build_problem(q, q, q), lambda x, b, h, i, j: x + table[j])
    with pytest.raises(ValueError, match=r"program|operands|mask_cells"):
        operators.forward(*problem._replace(**change))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_training_at_length_65536_adds_under_200_megabytes():
    added = run("""
        def step(length):
            q, k, v = (torch.ones(1, 2, length, 64, requires_grad=True) for _ in range(3))
            d_out, table = torch.ones_like(q), torch.zeros(2, 257, requires_grad=True)
            ids = torch.arange(length) // 1000
            before = megabytes("VmRSS")
            mask = fastattn.create_block_mask(
                lambda b, h, i, j: ids[i] == ids[j], None, None, length, length, "cpu"
            )
            out = fastattn.flex_attention(
                q, k, v, lambda x, b, h, i, j: x + table[h, (j - i).clamp(-128, 128) + 128], mask
            )
            torch.autograd.grad(out, (q, k, v, table), d_out)
            return megabytes("VmHWM") - before - 4 * q.nbytes / 2**20
        step(1)
        print(step(65536))
    """)
    assert float(added) < 200


def test_a_picture_shows_the_scores_and_leaves_hidden_ones_blank(tmp_path):
    s = Setting()
    (blocks, function), score = patterns.block_mask(patterns.dilated, s), patterns.relative(s)
    at = judging.indices(2, 4, 150, 201)
    expected = torch.where(function(*at), score(torch.zeros(()), *at), torch.nan)[3].detach()
    for mask in (blocks, function):
        figure = fastattn.plot_mod(
            150, 201, mask=mask, score_mod=score, head=3, path=tmp_path / "a.png"
        )
        drawn = torch.from_numpy(figure.axes[0].images[0].get_array().filled(torch.nan))
        torch.testing.assert_close(drawn, expected, equal_nan=True)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert fastattn.plot_mod(10**6, mask=function).axes[0].images[0].get_array().shape == (
        1024,
        1024,
    )
