"""The linear kernel against the formula in fp64, on every instruction set."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastattn.backends import cpu
from fastattn.bench.machine import threads
from fastattn.core.errors import Refusal
from fastattn.layers import int8
from fastattn.layers.description import Activation, Norm, Projection, Weight
from tests.layers.formula import (
    ACTIVATIONS,
    DTYPES,
    assert_right,
    each_instruction_set,
    new_norm,
    projected,
)

FEW, MANY = 5, 45  # rows, for each of the two products
LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "gaps": lambda x: torch.stack([x, torch.full_like(x, math.nan)], -1)[..., 0],
    "padded": lambda x: torch.nn.functional.pad(x, (1, 2), value=math.nan)[..., 1:-2],
}
FORMS = {
    "plain": {"bias": False},
    "q, k and v": {"widths": (37, 16, 5), "before": "rms"},
    "layer norm before": {"before": "layer"},
    "norm without parameters": {"before": "bare"},
    "gate of two": {"widths": (35, 35), "gated": True, "activation": Activation.SILU},
    "gate of halves": {"widths": (70,), "gated": True, "activation": Activation.GELU},
    "residual and gain": {"residual": True, "gain": True},
    "norm of the sum": {"residual": True, "of_sum": "layer"},
    "norm of the result": {"residual": True, "after": "offset"},
    **{kind.name: {"activation": kind} for kind in Activation if kind},
}


def new_call(rows, depth, dtype=torch.float32, widths=(37,), layout="dense", **form):
    def vector(size):
        return LAYOUTS["gaps"](torch.randn(size).to(dtype))

    def weight(features):
        matrix = (2 * torch.randn(features, depth) / max(depth, 1) ** 0.5).to(dtype)
        return Weight(LAYOUTS[layout](matrix), vector(features) if form.get("bias", True) else None)

    width = sum(widths) // (1 + form.get("gated", False))
    projection = Projection(
        tuple(map(weight, widths)),
        new_norm(form.get("before"), depth, dtype),
        form.get("activation", Activation.NONE),
        form.get("gated", False),
        vector(width) if form.get("gain") else None,
        new_norm(form.get("after"), width, dtype),
        new_norm(form.get("of_sum"), width, dtype),
    )
    residual = torch.randn(rows, width).to(dtype) if form.get("residual") else None
    return (0.5 + torch.randn(rows, depth)).to(dtype), projection, residual


def in_8_bits(projection):
    return projection._replace(weights=tuple(map(int8.rounded, projection.weights)))


def check(x, projection, residual):
    found = cpu.linear(x, projection, residual)
    assert found.dtype == x.dtype
    assert found.is_contiguous()
    assert_right(found, partial(projected, x, projection, residual))


@each_instruction_set
@pytest.mark.parametrize("form", FORMS)
def test_each_form(target, launches, form):
    for rows in (FEW, MANY):
        for dtype in DTYPES:
            check(*new_call(rows, 83, dtype, **FORMS[form]))
    assert launches() == 6


@each_instruction_set
def test_any_sizes_and_strides(target, launches):
    @given(
        st.sampled_from([0, 1, 2, 3, 4, 7, 14, 15, 28, 29, 41, 65, 130]),
        st.sampled_from([0, 1, 7, 16, 33, 64, 129, 530]),
        st.lists(st.sampled_from([0, 1, 3, 17, 50, 97]), min_size=1, max_size=4),
        st.sampled_from(DTYPES),
        st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
        st.integers(1, 5),
    )
    def run(rows, depth, widths, dtype, layouts, count):
        x, projection, residual = new_call(rows, depth, dtype, widths, layouts[0], residual=True)
        with threads(count):
            check(LAYOUTS[layouts[1]](x), projection, LAYOUTS[layouts[2]](residual))

    run()
    assert launches()


@each_instruction_set
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_several_blocks_of_depth_features_and_rows(target, launches, layout):
    with threads(3):
        check(*new_call(2, 8300, widths=(40,), layout=layout, before="rms"))
        check(*new_call(3, 64, widths=(3300,), layout=layout))
        check(*new_call(270, 70, widths=(110,), layout=layout, residual=True, of_sum="layer"))
    assert launches() == 3


def test_rows_wider_than_the_scratch_area():
    check(*new_call(30, 300_000, widths=(3,), before="layer"))


@each_instruction_set
@pytest.mark.parametrize("rows", [1, FEW, MANY])
@pytest.mark.parametrize("depth", [64, 83, 1088])
def test_8_bit_weights(target, launches, rows, depth):
    """Inputs that 16 bits hold exactly leave only the rounding of floats."""
    _, projection, residual = new_call(rows, depth, **FORMS["gate of halves"], residual=True)
    x = torch.randint(-32766, 32767, (rows, depth)).index_fill(1, torch.tensor(1), 32766)
    x = x * 2.0 ** torch.randint(-17, -13, (rows, 1))
    check(x, in_8_bits(projection), residual)
    assert launches() == 1


@each_instruction_set
@pytest.mark.parametrize("rows", [1, MANY])
def test_8_bit_weights_cannot_overflow(target, launches, rows):
    weight = int8.rounded(Weight(torch.ones(8, 16384)))
    found = cpu.linear(-torch.ones(rows, 16384), Projection((weight,)))
    torch.testing.assert_close(found, torch.full((rows, 8), -16384.0))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [FEW, MANY])
def test_8_bit_weights_round_their_inputs_to_16_bits(rows, dtype):
    x, projection, _ = new_call(rows, 128, dtype, before="layer")
    projection = in_8_bits(projection)
    found, exact = cpu.linear(x, projection), projected(x, projection, None, torch.float64)
    assert (found - exact).norm() < max(1e-4, torch.finfo(dtype).eps) * exact.norm()


@each_instruction_set
@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("rows", [FEW, MANY])
def test_a_row_does_not_depend_on_the_others(target, launches, rows, rounds):
    form = {"before": "layer", "activation": Activation.GELU, "residual": True, "of_sum": "rms"}
    x, projection, residual = new_call(rows, 128, **form)
    projection = in_8_bits(projection) if rounds else projection
    clean = cpu.linear(x, projection, residual)
    x[0, 5], x[1, 7], x[2] = math.nan, math.inf, 1e12 * x[2]
    found = cpu.linear(x, projection, residual)
    assert found[:2].isnan().all()
    assert found[2:].isfinite().all()
    assert torch.equal(found[3:], clean[3:])


@each_instruction_set
@pytest.mark.parametrize("kind", Activation)
def test_activations_at_every_size(target, launches, kind):
    extremes = torch.tensor([0, 1e-30, 30, 90, 200, 1e4, 1e12, 3e38, math.inf, math.nan])
    x = torch.cat([torch.linspace(-12, 12, 2001), extremes, -extremes])[:, None]
    found = cpu.linear(x, Projection((Weight(torch.ones(1, 1)),), activation=kind))
    exact = ACTIVATIONS[kind](x.double())
    assert torch.equal(found.isnan(), exact.isnan())
    assert ((found == exact) | ((found - exact).abs() <= 2e-7 * x.abs()) | exact.isnan()).all()


@each_instruction_set
@pytest.mark.parametrize("rows", [FEW, MANY])
def test_a_weight_that_is_not_finite_spoils_only_its_feature(target, launches, rows):
    x, projection, _ = new_call(rows, 83)
    matrix = projection.weights[0].matrix
    matrix[3, 82], matrix[36, 0] = math.nan, -math.inf
    found, exact = cpu.linear(x, projection), projected(x, projection, None, torch.float64)
    torch.testing.assert_close(found, exact.float(), equal_nan=True)


@pytest.mark.parametrize("rows", [1, 20, 300])
def test_results_repeat_bit_for_bit_and_the_jobs_follow_the_work(rows):
    call = new_call(rows, 512, widths=(4096,))
    with threads(1):
        expected = cpu.linear(*call)
    with threads(64):
        before = cpu._extension().jobs_run()
        assert torch.equal(cpu.linear(*call), expected)
        assert cpu._extension().jobs_run() - before >= 64
        before = cpu._extension().jobs_run()
        cpu.linear(*new_call(1, 64))
        assert cpu._extension().jobs_run() - before == 1


def test_leading_axes_of_any_strides():
    x, projection, residual = new_call(24, 16, residual=True)
    check(x.view(2, 3, 4, 16).transpose(0, 2), projection, residual.view(4, 3, 2, 37))
    check(x[0], projection, residual[0])
    check(x[:1].expand(3, 8, 16), projection, residual.view(3, 8, 37))


W, X = torch.ones(6, 4), torch.ones(2, 4)
BAD = {
    "4 columns": (X, Projection((Weight(W.T),))),
    "a weight must be of the input's dtype": (X, Projection((Weight(W.half()),))),
    "a weight must be float32": (X, Projection((Weight(W.to(torch.int8)),))),
    "the input must be float32": (X.double(), Projection((Weight(W.double()),))),
    "the input must be .*features": (X[0, 0], Projection((Weight(W),))),
    "a bias must be a vector of 6": (X, Projection((Weight(W, torch.ones(4)),))),
    "a bias must be of the input's": (X, Projection((Weight(W, torch.ones(6).half()),))),
    "a norm's weight": (X, Projection((Weight(W),), Norm(torch.ones(6), None, 0, True))),
    "the gain": (X, Projection((Weight(W),), gain=torch.ones(1, 6))),
    "a gate needs": (X, Projection((Weight(W), Weight(W[:4])), is_gated=True)),
    "from 1 to 4 weights": (X, Projection((Weight(W),) * 5)),
    "the residual must be of the result's shape": (X, Projection((Weight(W),)), torch.ones(6)),
    "at most 2..28": (X[:1, None].expand(2**15, 2**15, 4), Projection((Weight(W),))),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments_are_refused_before_any_kernel_runs(message):
    before = cpu._extension().jobs_run()
    with pytest.raises(Refusal, match=message):
        cpu.linear(*BAD[message])
    assert cpu._extension().jobs_run() == before
