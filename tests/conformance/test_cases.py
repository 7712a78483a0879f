import random
from dataclasses import replace

import pytest
import torch

from fastattn.conformance import Case, make_call, option_cases, random_case, shape_cases, verify
from tests.conformance.every_target import TARGETS, each_target, marks


def sampled(cases_of, always=lambda case: False, telling=lambda case: False):
    params = []
    for target in TARGETS:
        rng = random.Random(target.name)
        for case in cases_of(target):
            in_sample = rng.randrange(target.sample) == 0 or always(case)
            case_marks = marks(target) + ([] if in_sample else [pytest.mark.full])
            case_marks += [pytest.mark.telling] * telling(case)
            params.append(pytest.param(target, case, id=f"{target.name}-{case}", marks=case_marks))
    return pytest.mark.parametrize(("target", "case"), params)


def check(target, case, launches):
    verify(make_call(case, target.device), target.backend)
    assert launches() > 0


def has_all_or_nothing(case):
    """The plain cases and those with every feature reach each kernel and each option."""
    return len(case.features) not in (1, 2)


@sampled(lambda t: option_cases(t.limits), always=has_all_or_nothing, telling=has_all_or_nothing)
def test_option(target, case, launches):
    check(target, case, launches)


def alone_and_small(target):
    """Every form of every option, at a size that even an emulator runs in a moment."""
    cases = [case for case in option_cases(target.limits) if len(case.features) in (1, 2)]
    sizes = {"queries": 21, "keys": 45, "head_dim": 16, "value_dim": 16}
    return [replace(case, **sizes) for case in cases if case.queries > sizes["queries"]]


@sampled(alone_and_small, always=lambda case: True)
def test_option_alone(target, case, launches):
    check(target, case, launches)


@each_target()
@pytest.mark.parametrize("deterministic", [False, True])
def test_every_score_rule_in_full_tiles(target, launches, deterministic):
    """Nothing is hidden, and whole tiles lie beyond the relative bias's radius on either side."""
    keys = min(640, target.limits.length)
    features = ("bias", "full"), ("dropout_p", "on")
    call = make_call(Case(torch.float16, 1, 2, 1, 128, keys, 16, 16, features), target.device)
    table = torch.linspace(-1, 1, 10, device=target.device).view(5, 2).T.contiguous()
    call.options |= {
        "softcap": 1.0,  # whose slope the gradients of the biases must not take
        "relative_bias": table.requires_grad_(),
        "q_offset": keys * 2 // 5,
        "alibi_slopes": torch.full((2,), 0.002, device=target.device),
        "deterministic": deterministic,
    }
    verify(call, target.backend)
    assert launches() > 0


@sampled(lambda t: shape_cases(t.limits))
def test_shape(target, case, launches):
    check(target, case, launches)


@sampled(lambda t: [random_case(t.limits, seed) for seed in range(t.random_cases)])
def test_mixture(target, case, launches):
    check(target, case, launches)


@sampled(lambda t: [random_case(t.limits, 1000 + seed) for seed in range(3 if t.emulated else 8)])
def test_compiled_mixture(target, case, launches):
    torch.compiler.reset()
    verify(make_call(case, target.device), target.backend, compiled=True)
    assert launches() > 0
