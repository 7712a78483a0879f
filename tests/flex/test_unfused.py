"""A score function that has no program, and one that defines its own gradient."""

import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

import fastattn
from fastattn.core.mods import replay, score_functions
from tests.flex import judging, patterns
from tests.flex.patterns import Setting

pytestmark = pytest.mark.filterwarnings("ignore:score_mod uses")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class _Reversed(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.tanh())
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(output))
    backward = staticmethod(lambda ctx, gradient: -gradient * ctx.saved_tensors[0])


class _Clipped(_Reversed):
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-0.1, 0.1))


def reversed_gradient(s):
    gains = s.parameter(s.heads)
    return lambda x, b, h, i, j: _Reversed.apply(x * gains[h])


def without_gradient(s):
    def score(x, b, h, i, j):
        with torch.no_grad():
            gate = x.sigmoid()
        return x * gate

    return score


@torch.library.custom_op("fastattn_tests::exp", mutates_args=())
def _not_exp(x: torch.Tensor) -> torch.Tensor:
    return x.cos()


_not_exp.register_vmap(lambda info, axes, x: (x.cos(), axes[0]))


def by_atan(s):
    table, flags = s.parameter(s.heads, 3), s.integers(2, s.keys) > 0
    return lambda x, b, h, i, j: torch.atan(x) * table[h, j % 3] + flags[j]


def by_rotation(s):
    angles = s.parameter(max(s.queries, s.keys))
    turns = torch.polar(torch.ones_like(angles), angles)
    return lambda x, b, h, i, j: x * (turns[i] * turns[j].conj()).real


def through_a_view(s):
    def score(x, b, h, i, j):
        y = x * 1
        y.unsqueeze(-1).mul_(2)
        return y

    return score


@pytest.mark.parametrize(
    ("score", "named"),
    [
        (by_atan, "atan"),
        (by_rotation, "complex"),
        (lambda s: lambda x, b, h, i, j: x + torch.ops.fastattn_tests.exp(i * j / 9), "exp"),
        (through_a_view, "a write in place"),
        (lambda s: lambda x, b, h, i, j: x + (x.tanh() > 2), "tanh on the way to a comparison"),
        (lambda s: lambda x, b, h, i, j: _Clipped.apply(x), "custom_function_call"),
    ],
)
def test_a_function_that_cannot_be_fused_is_right_and_warns_once(score, named, monkeypatch):
    monkeypatch.setattr(score_functions, "_warned_of", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            judging.verify(score, patterns.document, kv_heads=2)
    assert [(named in str(w.message), w.filename) for w in caught] == [(True, judging.__file__)]
    with pytest.raises(RuntimeError, match=f"the cpu back end cannot run.*{named}"):
        judging.verify(score, backend="cpu")


@pytest.mark.parametrize("score", [reversed_gradient, without_gradient])
def test_a_gradient_of_its_own_is_fused(score):
    judging.verify(score, patterns.causal, backend="cpu")


def test_a_gradient_of_its_own_holds_where_the_rest_is_not_fused():
    judging.verify(lambda s: lambda x, *_: _Reversed.apply(x).atan())


@pytest.mark.parametrize("heads", [None, 2])
def test_hidden_blocks_are_skipped(heads):
    def sinks_and_a_window(b, h, i, j):
        return (j < 10) | ((i - j - (0 if heads is None else 300 * h)).abs() < 30)

    q, k, v = judging.inputs(Setting(1, 2, 1024, 1024), torch.float32)
    mask = fastattn.create_block_mask(sinks_and_a_window, 1, heads, 1024, 1024, "cpu")
    with mock.patch.object(replay, "run", wraps=replay.run) as spy:
        found = fastattn.flex_attention(q, k, v, lambda x, *_: x.atan(), mask)
    expected = judging.formula(q, k, v, lambda x, *_: x.atan(), sinks_and_a_window)[0]
    for x in (found, expected):
        x.gradients = torch.autograd.grad(x.square().sum(), (q, k, v))
    torch.testing.assert_close((found, found.gradients), (expected, expected.gradients))
    scores = sum(call.args[1].numel() for call in spy.call_args_list)
    assert 0 < scores < (0.32 if heads is None else 0.5) * 2 * 1024**2


def test_a_fault_counts_only_where_the_score_is_visible():
    q, table = torch.randn(1, 1, 30, 4, requires_grad=True), torch.randn(9)

    def score(x, b, h, i, j):
        return (x * (i - j + 1.0).log()).atan() + table[i - j] + i // (i - j + 1)

    fastattn.attention(q, q, q, score_mod=score, window=(8, 0)).sum().backward()
    assert q.grad.isfinite().all()
    with pytest.raises(IndexError, match="score_mod indexes a tensor out of range"):
        fastattn.attention(q, q, q, score_mod=score, window=(9, 0))


def test_fp64_keeps_its_digits_and_its_gradient():
    q, times = torch.randn(1, 1, 20, 4), (1.7e9 + torch.arange(20.0).double()).requires_grad_()
    for function in (torch.abs, torch.atan):

        def score(x, b, h, i, j):
            return x - function(times[i] - times[j])  # noqa: B023

        both = fastattn.flex_attention(q, q, q, score), judging.formula(q, q, q, score)[0]
        torch.testing.assert_close(*both)
        gradients = [torch.autograd.grad(x.square().sum(), times)[0].float() for x in both]
        torch.testing.assert_close(*gradients)


def test_the_backward_pass_uses_the_state_of_its_own_call_or_raises():
    q, k, v = judging.inputs(Setting(1, 2, 20, 20), torch.float32)
    table, gain = torch.randn(20), 2.0

    def score(x, b, h, i, j):
        return (x * gain + table[j]).atan()

    expected = torch.autograd.grad(judging.formula(q, k, v, score)[0].square().sum(), q)
    losses = [fastattn.flex_attention(q, k, v, score).square().sum() for _ in range(2)]
    old, table, gain = table, torch.randn(20), 3.0
    torch.testing.assert_close(torch.autograd.grad(losses[0], q), expected)
    old.neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(losses[1], q)


def _unfused_mask(s):
    return lambda b, h, i, j: (i - j).atan() > -1.5


def _buckets(s):
    table = s.parameter(s.heads, 9)
    return lambda x, b, h, i, j: x + table[h, ((i - j).abs() + 1).log2().long()]


@pytest.mark.parametrize("score", [by_atan, _buckets, reversed_gradient, without_gradient])
def test_it_compiles_whole(score):
    compiled = torch.compile(fastattn.flex_attention, fullgraph=True, backend="aot_eager")
    judging.verify(score, _unfused_mask, Setting(1, 2, 40, 50), attend=compiled)


def test_a_gradient_of_its_own_is_kept_where_the_graph_must_break():
    compiled = torch.compile(fastattn.flex_attention, backend="aot_eager")
    score = lambda x, *_: _Reversed.apply(x).unsqueeze(-1).sum(-1)  # noqa: E731
    judging.verify(lambda s: score, s=Setting(1, 2, 9, 9), attend=compiled)


def test_an_exported_program_runs_in_another_process(tmp_path):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gains = torch.nn.Parameter(torch.rand(2))

        def forward(self, q):
            def score(x, b, h, i, j):
                return (2 - x).atan().to(torch.float64) * self.gains[h] + x.new_ones(()) / (j + 1)

            return fastattn.flex_attention(q, q, q, score)

    layer, q = Layer(), torch.randn(1, 2, 9, 4)
    for strict in (False, True):
        torch.export.save(
            torch.export.export(layer, (q,), strict=strict), tmp_path / f"{strict}.pt2"
        )
    torch.save((q, layer(q)), tmp_path / "pair.pt")
    program = """if True:
        import torch, fastattn
        q, expected = torch.load("pair.pt")
        for name in ("False.pt2", "True.pt2"):
            torch.testing.assert_close(torch.export.load(name).module()(q), expected)
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
