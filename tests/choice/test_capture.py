"""A variant that is first met during graph capture is checked in another process, or not used."""

import sys
import warnings
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import fastattn
from fastattn.backends import cards, choice, isolation, samples, triton, tuning, verdicts
from fastattn.core.arguments import build_problem
from fastattn.core.problem import Result, Wanted
from fastattn.core.variants import Variant
from tests.choice.stand_ins import INTERPRETER, forget, pretended
from tests.dropin.support import naive


def inputs():
    return [torch.randn(1, 2, 3, 16) for _ in range(3)]


@pytest.fixture
def capturing(interpreted_card, monkeypatch):
    """While it returns True, to allocate for a check or wait for the device fails the test."""
    is_capturing = mock.Mock(return_value=True)
    monkeypatch.setattr(verdicts, "is_capturing", is_capturing)
    for module, name in ((verdicts, "_wait_for"), (samples, "small_problems")):
        real = getattr(module, name)

        def guarded(*args, real=real):
            if is_capturing():
                pytest.fail("the capture was disturbed")
            return real(*args)

        monkeypatch.setattr(module, name, guarded)
    return is_capturing


def check_a_wrong_kernel(*args):
    """Runs in the other process."""
    forward = triton.forward
    triton.forward = lambda p, with_stats: forward(p._replace(scale=2 * p.scale), with_stats)
    print("noise on stdout")
    return verdicts._set_up_and_check(*args)


def test_a_wrong_kernel_is_never_captured(capturing, interpreted_card, monkeypatch):
    monkeypatch.setattr(verdicts, "_set_up_and_check", check_a_wrong_kernel)
    qkv, before = inputs(), interpreted_card()
    for _ in ("this process", "the next, which finds the verdict stored"):
        with pytest.warns(UserWarning, match="failed its check: the output is off"):
            assert_close(fastattn.attention(*qkv), naive(*qkv))
        forget()
        monkeypatch.setattr(isolation, "in_new_process", None)
    assert interpreted_card() == before


@pytest.mark.full
def test_a_sound_kernel_is_captured_without_a_warning(capturing, interpreted_card):
    qkv, before = inputs(), interpreted_card()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_close(fastattn.attention(*qkv), naive(*qkv))
    assert interpreted_card() > before


def test_with_no_other_process_it_is_left_out_until_the_capture_ends(capturing, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    qkv = inputs()
    with pytest.warns(UserWarning, match="no Python to start.*once before capture") as warned:
        outs = [fastattn.attention(*qkv) for _ in range(2)]
    assert len(warned) == 1
    assert_close(outs, [naive(*qkv)] * 2)
    assert fastattn.explain(*qkv).backend == "reference"
    with pytest.raises(RuntimeError, match="once before capture"):
        fastattn.attention(*qkv, backend="triton")
    for capturing.return_value in (False, True):
        assert fastattn.explain(*qkv).backend == "triton"


def test_a_backward_pass_after_the_capture_does_not_read_another_back_ends_scan():
    failure = isolation.ProcessFailed("the card is busy")
    with pretended("sm_90"), mock.patch.object(triton, "backward") as backward:
        q = torch.empty(1, 1, 99, 64, dtype=torch.float16, device="cuda:0")
        problem = build_problem(q, q, q)
        assert choice.choose(problem._replace(backend="cuda"), True)[0] == "cuda"
        with (
            mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True),
            mock.patch.object(isolation, "in_new_process", side_effect=failure),
            pytest.warns(UserWarning, match="the card is busy"),
        ):
            assert choice.choose(problem, True)[0] == "cuda"
        wanted = Wanted._make(name == "q" for name in Wanted._fields)
        choice.backward(problem, Result(q, q, tiles=q), q, None, wanted)
    assert backward.call_args.args[1].tiles is None


def test_the_other_process_takes_the_callers_card_tiles_and_tf32(interpreted_card, monkeypatch):
    matmul, tuned = mock.Mock(), tuning.Tuning(INTERPRETER, {}, [], [])
    monkeypatch.setattr(torch.backends.cuda, "matmul", matmul)
    monkeypatch.setattr(
        verdicts, "_check", lambda *_: (matmul.fp32_precision, tuning.for_card(INTERPRETER))
    )
    variant = Variant(torch.device("cpu"), torch.float32, 16, 16, tf32=True)
    assert verdicts._set_up_and_check("triton", INTERPRETER, variant, tuned) == ("tf32", tuned)
    with pytest.raises(RuntimeError, match="another card"):
        verdicts._set_up_and_check("triton", cards.Card("Other", "sm_80"), variant, tuned)


@pytest.mark.parametrize(
    ("function", "argument", "reason"),
    [(int, "x", "ValueError: invalid literal"), (sys.exit, 3, "it ended with status 3")],
)
def test_a_process_that_fails_says_why(function, argument, reason):
    with pytest.raises(isolation.ProcessFailed, match=reason):
        isolation.in_new_process(function, argument)


@pytest.mark.gpu
def test_a_real_capture_survives_a_first_use():
    q = torch.randn(1, 2, 200, 64, device="cuda", dtype=torch.float16)
    graph = torch.cuda.CUDAGraph()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fastattn")
        with torch.cuda.graph(graph):
            out = fastattn.attention(q, q, q, causal=True)
    graph.replay()
    assert_close(out, fastattn.attention(q, q, q, causal=True))
