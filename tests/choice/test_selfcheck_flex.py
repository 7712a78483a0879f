"""The first-use check of block masks and score functions. The CPU kernels stand in for a GPU's."""

import math
from unittest import mock

import pytest
import torch

from fastattn import backends
from fastattn.backends import samples, score_samples, selfcheck, tuning
from fastattn.core import variants
from fastattn.core.arguments import build_problem
from fastattn.core.mods import validation
from fastattn.core.problem import Wanted
from fastattn.flex.attention import with_score_mod
from tests.conformance.every_target import each_target
from tests.flex import judging, patterns
from tests.flex.patterns import Setting
from tests.flex.test_functions import FUSED

TABLE = torch.ones(4096)
ODD = {
    "a step": lambda x, b, h, i, j: x + 5 * (x > 0.5),
    "stairs": lambda x, b, h, i, j: (x * x * x).floor() + x,
    "buckets": lambda x, b, h, i, j: x + TABLE[((i - j).abs() + 1).float().log2().long()],
    "a pole": lambda x, b, h, i, j: 1 / x,
    "nan": lambda x, b, h, i, j: x.log(),
    "overflow": lambda x, b, h, i, j: x * j.float().exp(),
    "one key": lambda x, b, h, i, j: x * (j * j + i),
    "absorption": lambda x, b, h, i, j: x + j * j * j * j - j * j * j * j,
    "chaos": lambda x, b, h, i, j: (x * (j * j * j)).sin(),
    "underflow": lambda x, b, h, i, j: x * (-(j.float().sqrt().sqrt().exp().exp())).exp() / (j + 1),
    "all hidden": lambda x, b, h, i, j: torch.where(j < -1, x, -math.inf),
    "a far index": lambda x, b, h, i, j: x + TABLE[j * j * j * j],
    "a zero divisor": lambda x, b, h, i, j: x + i // (i + 7 - j),
}


def variant_of(score=None, mask=None, dtype=torch.float16, queries=70, backward=True, s=None):
    s = s or Setting(2, 2, queries, 131)
    problem = build_problem(
        *judging.inputs(s, dtype), mask=mask and patterns.block_mask(mask, s)[0]
    )
    if score:
        problem, obstacle = with_score_mod(problem, score(s))
        assert obstacle is None
    wanted = Wanted._make(getattr(problem, name) is not None for name in Wanted._fields)
    return variants.variant_of(problem, True, wanted if backward else None)


def plant(monkeypatch, change):
    cpu = backends.load("cpu")
    for name in ("forward", "backward"):
        real = getattr(cpu, name)
        monkeypatch.setattr(cpu, name, lambda p, *args, real=real: real(change(p), *args))


def learned_slopes(s):
    slopes = s.parameter(s.heads)
    return lambda x, b, h, i, j: x + slopes[h] * (j - i)


@pytest.mark.parametrize("score", [None, learned_slopes, *patterns.SCORES])
def test_a_usual_function_passes_the_strict_check_with_its_own_program(score):
    for mask, queries in ((patterns.dilated, 70), (None, 3)):
        variant = variant_of(score, mask, queries=queries)
        small = next(samples.small_problems(variant))
        validation.check(small)
        assert variants.variant_of(small, True, variant.wanted) == variant
        with mock.patch.object(samples, "small_problems", wraps=samples.small_problems) as made:
            assert selfcheck.find_fault("cpu", variant) is None
        assert made.call_count == 1


def test_a_variant_holds_the_program_but_no_value_or_length():
    def scaled(factor, table):
        return lambda s: lambda x, b, h, i, j: factor * x + table[j]

    first = variant_of(scaled(2.5, torch.ones(131).int()))
    assert first == variant_of(scaled(7.5, torch.zeros(500).int()), queries=90)
    assert first != variant_of(scaled(2.5, torch.ones(131).long()))
    assert variant_of(patterns.alibi) != variant_of(patterns.softcap)
    assert variant_of(mask=patterns.causal) != variant_of()
    assert tuning.kind_of_variant(variant_of(mask=patterns.causal)).work == "masked"


def test_the_small_problem_is_the_same_each_time_and_leaves_the_generator_alone():
    variant, state = variant_of(patterns.graph_distance, patterns.tree), torch.get_rng_state()
    first, second = (next(samples.small_problems(variant)) for _ in range(2))
    assert all(torch.equal(a, b) for a, b in zip(first, second, strict=True) if torch.is_tensor(a))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ODD)
@pytest.mark.parametrize(
    ("dtype", "queries"),
    [
        (torch.float16, 3),
        pytest.param(torch.float32, 70, marks=pytest.mark.full),
        pytest.param(torch.bfloat16, 70, marks=pytest.mark.full),
    ],
)
def test_an_odd_function_neither_condemns_a_sound_kernel_nor_excuses_a_wrong_one(
    name, dtype, queries, monkeypatch
):
    variant = variant_of(lambda s: ODD[name], dtype=dtype, queries=queries)
    assert selfcheck.find_fault("cpu", variant) is None
    if name != "all hidden":  # for which any kernel that gives zeros is right
        plant(monkeypatch, lambda p: p._replace(v=p.v.roll(1, 2)))
        assert "is off" in selfcheck.find_fault("cpu", variant)


@each_target(lambda target: target.backend == "triton")
@pytest.mark.parametrize(
    "name",
    [
        name if name == "one key" else pytest.param(name, marks=pytest.mark.full)
        for name in ("one key", "a pole", "chaos")
    ],
)
def test_nor_does_it_condemn_triton(target, launches, name):
    """Its decode and backward kernels round a score differently, which a huge slope magnifies."""
    variant = variant_of(lambda s: ODD[name], queries=3)
    assert (
        selfcheck.find_fault("triton", variant._replace(device=torch.device(target.device))) is None
    )
    assert launches()


@pytest.mark.full
@pytest.mark.parametrize("name", FUSED)
def test_no_operation_condemns_a_sound_kernel(name):
    assert selfcheck.find_fault("cpu", variant_of(lambda s: FUSED[name])) is None


def swapped(old, new):
    return lambda p: p._replace(score_program=p.score_program.replace(old, new))


SLIPS = {
    "bits swapped": (None, lambda p: p._replace(mask_bits=p.mask_bits.flip(2))),
    "empty cells read": (None, lambda p: p._replace(mask_cells=p.mask_cells.abs() % 5)),
    "one head's cells": (None, lambda p: p._replace(mask_cells=p.mask_cells[:, :1].contiguous())),
    "floats shifted": (
        patterns.relative,
        lambda p: p._replace(score_floats=p.score_floats.roll(1)),
    ),
    "integers shifted": (
        patterns.graph_distance,
        lambda p: p._replace(score_integers=p.score_integers.roll(1)),
    ),
    # The smooth program has none of these operations, so only the user's own can show them.
    "a wrong exp": (patterns.temperature, swapped("exp ", "sigmoid ")),
    "a wrong log": (patterns.forgetting, swapped("log ", "sqrt ")),
    "a wrong clamp": (patterns.relative, swapped("minimum ", "maximum ")),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_it_sees_a_slip(slip, monkeypatch):
    score, change = SLIPS[slip]
    variant = variant_of(score, patterns.dilated, backward=False)
    plant(monkeypatch, change)
    assert "is off" in selfcheck.find_fault("cpu", variant)


def test_it_sees_a_wrong_gradient_of_a_captured_tensor(monkeypatch):
    cpu = backends.load("cpu")
    backward = cpu.backward

    def planted(*args):
        gradients = backward(*args)
        return gradients._replace(score_floats=gradients.score_floats * 1.2)

    monkeypatch.setattr(cpu, "backward", planted)
    fault = selfcheck.find_fault("cpu", variant_of(patterns.temperature))
    assert "the gradient of score_floats is off" in fault


def test_a_nudged_program_is_still_a_program():
    small = next(samples.small_problems(variant_of(patterns.forgetting)))
    validation.check(
        small._replace(score_program=score_samples.nudged(small.score_program, 1, 0.1))
    )


@each_target(lambda target: target.backend in tuning.GPU_BACKENDS)
def test_the_gpu_kernels_pass(target, launches):
    score = None if target.backend == "cuda" else patterns.relative
    variant = variant_of(score, patterns.dilated, queries=3 if target.emulated else 70)
    variant = variant._replace(device=torch.device(target.device))
    assert selfcheck.find_fault(target.backend, variant) is None
    assert launches()
