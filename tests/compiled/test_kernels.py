"""What Triton's compiler makes of our kernels agrees with the formula, by the usual rule."""

import functools
import importlib
import pkgutil
from dataclasses import replace

import pytest
import torch

import fastattn.kernels
from fastattn.cache import quantize
from fastattn.conformance import Case, Limits, make_call, option_cases, verify
from fastattn.conformance.cases import FEATURES
from fastattn.core.variants import FEW_QUERIES
from tests.cpu.test_precision import INT8_BOUNDS, assert_int8_is_within_its_bound
from tests.flex import judging, patterns
from tests.triton.test_mods import every_address

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
full = functools.partial(pytest.param, marks=pytest.mark.full)
on_both = pytest.mark.parametrize("arch", [80, 90], ids="sm_{}".format)


def small(dtype=FP16, **features):
    """Its lengths give each loop full and partial tiles, and enough to fill a pipeline."""
    return Case(dtype, queries=150, keys=300, features=tuple(features.items()))


def check(case, **options):
    call = make_call(case)
    verify(replace(call, options=call.options | options), "triton")


def check_int8(case):
    assert_int8_is_within_its_bound(make_call(case), *INT8_BOUNDS, "triton")


def kernel_names():
    package = fastattn.kernels
    names = (f"{package.__name__}.{x.name}" for x in pkgutil.iter_modules(package.__path__))
    return {
        n for name in names for n in vars(importlib.import_module(name)) if n.endswith("_kernel")
    }


@on_both
def test_every_kernel_runs(card):
    check(small(mask="blocks", causal="on"))
    check(small(BF16, bias="heads", relative_bias="near"), deterministic=True)
    check(replace(small(layout="paged"), batch=1, queries=2, keys=640))
    check_int8(small())
    assert set(card.launched) == kernel_names()


def option_params():
    """Each option and layout runs on both architectures, and its further forms take turns."""
    params = []
    for case in option_cases(Limits((FP16, BF16, BF16, FP16, FP32), length=640)):
        (name, form), *others = case.features or [("layout", "dense")]
        on_both = len(others) > 1 or name == "layout" or form == FEATURES[name][0]
        is_sampled = form == "packed" or (len(others) > 1 and case.dtype == FP32)
        if case.dtype == FP32:  # its tiles are small
            case = replace(case, queries=min(case.queries, 40), keys=min(case.keys, 100))
        if case.queries <= FEW_QUERIES:  # its backward kernels are those of its longer twin
            case = replace(case, features=tuple((dict(case.features) | {"frozen": "all"}).items()))
        for arch in (80, 90) if on_both else [(80, 90)[case.seed % 2]]:
            params.append(
                (pytest.param if is_sampled else full)(arch, case, id=f"sm_{arch}-{case}")
            )
    return params


@pytest.mark.parametrize(("arch", "case"), option_params())
def test_option(card, case):
    check(case)


@on_both
@pytest.mark.parametrize(
    ("dtype", "dims"),
    [(BF16, (128, 128)), full(FP16, (20, 8)), full(FP16, (96, 80)), full(BF16, (256, 192))],
    ids=str,
)
def test_head_dims(card, dtype, dims):
    case = replace(small(dtype, causal="on"), batch=1, head_dim=dims[0], value_dim=dims[1])
    check(case)
    check(replace(case, queries=1))


@on_both
@pytest.mark.parametrize("precision", ["exact", full("high")])
def test_fp32(card, precision):
    check(replace(small(FP32, causal="on"), batch=1, queries=40, keys=70), precision=precision)


@on_both
@pytest.mark.parametrize("score", [patterns.graph_distance, *map(full, (every_address, None))])
@pytest.mark.parametrize("queries", [150, full(3)])
def test_a_score_function_under_a_block_mask(card, score, queries):
    s = patterns.Setting(1, 2, queries, 200)
    judging.verify(score, patterns.dilated, s, FP16, kv_heads=1, backend="triton")


@pytest.mark.full
@on_both
@pytest.mark.parametrize(
    "score", [patterns.softcap, patterns.forgetting, patterns.alibi, patterns.exact_steps]
)
def test_a_score_function(card, score):
    judging.verify(score, None, patterns.Setting(1, 1, 150, 200), BF16, backend="triton")


@pytest.mark.full
@on_both
def test_a_captured_tensors_gradient_in_deterministic_mode(card):
    torch.use_deterministic_algorithms(True)
    try:
        judging.verify(
            patterns.relative, None, patterns.Setting(1, 1, 70, 90), FP16, backend="triton"
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert card.launched.count("keys_kernel") == 2


@pytest.mark.full
@on_both
@pytest.mark.parametrize(
    "case", [small(BF16, causal="on"), replace(small(mask="keys"), head_dim=128)], ids=str
)
def test_int8_products(card, case):
    check_int8(case)
    assert "round_keys_kernel" in card.launched


@on_both
@pytest.mark.parametrize("case", [replace(small(), queries=2), full(small(BF16))], ids=str)
def test_int8_keys_and_values(card, case):
    call = make_call(case)
    (k, k_scales), (v, v_scales) = quantize(call.k.detach()), quantize(call.v.detach())
    options = {"k_scales": k_scales, "v_scales": v_scales}
    verify(replace(call, q=call.q.detach(), k=k, v=v, options=options), "triton")
