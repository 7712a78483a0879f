"""The check at a kernel's first use, with Triton's interpreter standing in for a card."""

import json
import warnings
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastattn
from fastattn import backends, conformance
from fastattn.backends import (
    cards,
    handover,
    isolation,
    samples,
    selfcheck,
    triton,
    tuning,
    verdicts,
)
from fastattn.core import variants
from fastattn.core.arguments import build_problem
from fastattn.core.problem import Wanted
from tests.choice.stand_ins import INTERPRETER, forget
from tests.conformance.every_target import each_target
from tests.dropin.support import naive, with_gradients


def inputs(grad=False):
    return [torch.randn(1, 2, 40, 16, requires_grad=grad) for _ in range(3)]


@pytest.fixture(autouse=True)
def _confirmed_in_this_process(monkeypatch):
    """A new one would not see the faults that these tests plant."""
    monkeypatch.setattr(isolation, "in_new_process", lambda function, *args: function(*args))
    monkeypatch.setattr(
        verdicts, "_set_up_and_check", lambda name, _, x, __: verdicts._check(name, x)
    )


@pytest.fixture
def checks():
    with mock.patch.object(selfcheck, "find_fault", wraps=selfcheck.find_fault) as spy:
        yield spy


@pytest.fixture
def wrong_forward(monkeypatch):
    """Triton's causal kernel lets each query see one key too many."""
    forward = triton.forward

    def planted(problem, with_stats):
        return forward(problem._replace(right=problem.right or 1), with_stats)

    monkeypatch.setattr(triton, "forward", planted)


def test_a_wrong_kernel_is_never_chosen(interpreted_card, wrong_forward, checks):
    q, k, v = inputs()
    for _ in ("this process", "the next"):
        with pytest.warns(UserWarning, match="failed its check: the output is off") as warned:
            outs = [fastattn.attention(q, k, v, causal=True) for _ in range(2)]
        assert len(warned) == 1
        assert_close(outs, [naive(q, k, v, causal=True)] * 2)
        explanation = fastattn.explain(q, k, v, causal=True)
        assert explanation.backend == "reference"
        assert "(forward, float32, head dims 16 and 16, right) failed" in explanation.why
        with pytest.raises(RuntimeError, match=r"triton back end cannot run .* failed its check"):
            fastattn.attention(q, k, v, causal=True, backend="triton")
        forget()
    assert checks.call_count == 2  # found and confirmed
    assert fastattn.explain(q, k, v).backend == "triton"


def test_a_wrong_backward_kernel_leaves_the_forward_one_in_use(interpreted_card, monkeypatch):
    backward = triton.backward

    def planted(*args):
        gradients = backward(*args)
        gradients.k[:, :, -1] = 0
        return gradients

    monkeypatch.setattr(triton, "backward", planted)
    qkv = inputs(grad=True)
    with pytest.warns(UserWarning, match="the gradient of k is off"):
        found = with_gradients(fastattn.attention(*qkv), qkv)
    assert_close(found, with_gradients(naive(*qkv), qkv))
    assert fastattn.explain(*qkv).backend == "triton"


def test_a_kernel_that_cannot_compile_is_tried_again_by_the_next_process(interpreted_card):
    q, k, v = inputs()
    with mock.patch.object(triton, "forward", side_effect=RuntimeError("no C compiler")):
        with pytest.warns(UserWarning, match="RuntimeError: no C compiler") as warned:
            outs = [fastattn.attention(q, k, v, causal=causal) for causal in (False, True)]
        assert len(warned) == 1
        assert_close(outs[0], naive(q, k, v))
        assert "no C compiler" in handover._why_torch_on_a_gpu(q, k, v, "unfused", 0.0)
    forget()
    assert fastattn.explain(q, k, v).backend == "triton"


def test_a_full_card_gives_no_verdict(interpreted_card):
    with (
        mock.patch.object(triton, "forward", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        fastattn.attention(*inputs())
    assert fastattn.explain(*inputs()).backend == "triton"


def test_a_verdict_holds_for_one_card_compiler_and_version(
    interpreted_card, checks, cache_folder, monkeypatch
):
    def checks_of_a_new_process():
        forget()
        checks.reset_mock()
        fastattn.attention(*inputs())
        return checks.call_count

    assert [checks_of_a_new_process() for _ in range(2)] == [1, 0]
    (path,) = cache_folder.rglob("*.json")
    stored = json.loads(path.read_text())
    assert (stored["card"]["name"], stored["fault"]) == ("Stand-in", None)
    assert stored["code"]
    checks.side_effect = lambda *args: None
    path.write_text("{")
    assert checks_of_a_new_process() == 1
    for package in ("triton", "fastattn", "torch"):
        monkeypatch.setitem(tuning.versions(), package, "99")
        assert checks_of_a_new_process() == 1
    monkeypatch.setattr(cards, "at", lambda device: INTERPRETER._replace(name="Another"))
    assert checks_of_a_new_process() == 1


def test_it_needs_no_writable_folder(interpreted_card, checks, cache_folder):
    cache_folder.write_text("a file in the folder's place")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert [fastattn.explain(*inputs()).backend for _ in range(2)] == ["triton"] * 2
    assert checks.call_count == 1


def test_it_disturbs_neither_the_generator_nor_the_callers_modes(interpreted_card, checks):
    qkv = inputs(grad=True)

    def step():
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.float16):
            out = checkpoint(fastattn.attention, *qkv, dropout_p=0.3, use_reentrant=False)
        return *with_gradients(out, qkv), torch.get_rng_state()

    assert_close(step(), step(), rtol=0, atol=0)
    assert checks.call_count == 2


def variant_of_case(case, device="cpu"):
    problem = conformance.make_call(case, device).problem()
    tensors = [getattr(problem, name) for name in Wanted._fields]
    wanted = Wanted(*(tensor is not None and tensor.requires_grad for tensor in tensors))
    with_d_lse = any(wanted) and ("lse", "on") in case.features
    return variants.variant_of(problem, any(wanted), wanted if any(wanted) else None, with_d_lse)


def test_the_small_call_has_the_variant_that_it_stands_for_and_a_sound_kernel_passes():
    limits = conformance.Limits(head_dim=128, length=257)
    cases = conformance.option_cases(limits)
    shared = conformance.Case(torch.float16, features=(("strides", "shared"), ("layout", "packed")))
    cases = [
        *cases[::3],
        *cases[-6:],
        shared,
        *(conformance.random_case(limits, n) for n in range(12)),
    ]
    for case in cases:
        variant = variant_of_case(case)
        for small in samples.small_problems(variant):
            assert variants.variant_of(small, *variant[-3:]) == variant, case
        assert selfcheck.find_fault("cpu", variant) is None, case


def test_it_sees_a_lost_gradient_of_the_log_sum_exp(monkeypatch):
    cpu = backends.load("cpu")
    backward = cpu.backward
    monkeypatch.setattr(cpu, "backward", lambda p, r, d_out, _, w: backward(p, r, d_out, None, w))
    variant = variant_of_case(conformance.Case(torch.bfloat16, features=(("lse", "on"),)))
    assert "the gradient of q is off" in selfcheck.find_fault("cpu", variant)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("few_queries", [False, True])
@pytest.mark.parametrize("slip", ["key", "scale", "nan"])
def test_it_sees_a_small_slip(dtype, few_queries, slip, monkeypatch):
    cpu = backends.load("cpu")
    forward = cpu.forward

    def planted(p, with_stats):
        if slip == "key":  # a whole tile's worth for few queries, which seldom lean on any one
            kept = p.max_k - (16 if few_queries else 1)
            p = p._replace(k=p.k[:, :, :kept], v=p.v[:, :, :kept], max_k=kept)
        result = forward(p._replace(scale=p.scale * 1.1) if slip == "scale" else p, with_stats)
        if slip == "nan":
            result.out[-1, -1, -1, -1] = torch.nan
        return result

    monkeypatch.setattr(cpu, "forward", planted)
    variant = variants.Variant(torch.device("cpu"), dtype, 64, 64, few_queries)
    assert "the output is off" in selfcheck.find_fault("cpu", variant)


@each_target(lambda target: target.backend in tuning.GPU_BACKENDS)
@pytest.mark.parametrize(
    "index", [0, -1, *(pytest.param(n, marks=pytest.mark.full) for n in (-4, -6))]
)
def test_the_gpu_kernels_pass(target, launches, index):
    variant = variant_of_case(conformance.option_cases(target.limits)[index], target.device)
    assert selfcheck.find_fault(target.backend, variant) is None
    assert launches()


@pytest.mark.parametrize(
    ("broken", "fault"),
    [(None, None), ("int8", "past the bound of int8"), ("exact", "where its largest value is")],
)
def test_int8_is_held_to_its_own_bound_and_its_short_calls_to_the_exact_one(
    interpreted_card, broken, fault, monkeypatch
):
    forward, ran = triton.forward, []

    def planted(problem, with_stats):
        ran.append(triton.describe(problem).precision)
        slip = 1.05 if ran[-1] == broken else 1
        return forward(problem._replace(scale=problem.scale * slip), with_stats)

    monkeypatch.setattr(triton, "forward", planted)
    q = torch.randn(1, 2, 40, 32, dtype=torch.float16)
    variant = variants.variant_of(build_problem(q, q, q)._replace(precision="int8"), True)
    found = selfcheck.find_fault("triton", variant)
    assert fault in found if fault else found is None
    assert ran == (["int8"] if broken == "int8" else ["int8", "exact"])
