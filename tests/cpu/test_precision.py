"""`precision="high"` and `"int8"`: which one runs, and that each integer kernel is right."""

import contextlib
import math
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import fastattn
from fastattn.backends import cpu
from fastattn.conformance import (
    CaseInputs,
    make_call,
    option_cases,
    random_case,
    shape_cases,
    verify,
)
from fastattn.core.arguments import Packing
from fastattn.reference import chunked
from tests.cpu.helpers import kernel_threads
from tests.targets import NoHardware
from tests.targets.cpu import TARGETS, installed

TARGET = {target.name: target for target in TARGETS}
# Each integer kernel: its target, whether it has dot products, and what the two precisions run as.
KERNELS = {
    "avx512-vnni": ("cpu-avx512", True, "high", "int8"),
    "avx-vnni": ("cpu-avx2", True, "high", "int8"),
    "avx2": ("cpu-avx2", False, "high", "high"),
    "neon-dot": ("cpu-neon", True, "exact", "int8"),
    "avx512-vnni-simulated": ("cpu-avx512-simulated", True, "high", "int8"),
    "neon-dot-qemu": ("cpu-neon-qemu", True, "exact", "int8"),
}
# The errors that docs/precision.md states for "int8" on random inputs: of the whole output, and of
# any row against the weighted mean of the norms of its values.
INT8_BOUNDS = 0.03, 0.15


def results(q, k, v, precision, d_out=None, **options):
    """The output, and the gradients if the precision has any."""
    if precision == "int8":
        return [fastattn.attention(q, k, v, precision=precision, **options)]
    inputs = [t.detach().requires_grad_() for t in (q, k, v)]
    out = fastattn.attention(*inputs, precision=precision, **options)
    return [
        out,
        *torch.autograd.grad(out, inputs, torch.ones_like(out) if d_out is None else d_out),
    ]


@contextlib.contextmanager
def running(kernel, precision):
    """Makes the kernel round at any size, and proves that it does."""
    target, dot_products, *_ = KERNELS[kernel]
    with TARGET[target].activate() as launches:
        cpu._extension().set_integer_rules(dot_products, True)
        try:
            q = torch.randn(1, 1, 20, 16)
            is_native = not TARGET[target].emulated
            if is_native and fastattn.explain(q, q, q, precision=precision).precision != precision:
                raise NoHardware(f"this processor has no {kernel}")
            found, exact = (fastattn.attention(q, q, q, precision=p) for p in (precision, "exact"))
            assert (found - exact).abs().max() > (2e-3 if precision == "int8" else 1e-5)
            before = launches()
            yield
            assert launches() > before
        finally:
            cpu._extension().set_integer_rules(True, False)


def kernels_of(precision, emulated=True):
    return [
        name
        for name, (target, _, *ran) in KERNELS.items()
        if precision in ran and (emulated or not TARGET[target].emulated)
    ]


def each_kernel(*precisions):
    pairs = [(kernel, p) for p in precisions for kernel in kernels_of(p, emulated=False)]
    return pytest.mark.parametrize(("kernel", "precision"), pairs)


def sampled_cases(precision):
    params = []
    for kernel in kernels_of(precision):
        target, rng = TARGET[KERNELS[kernel][0]], random.Random(kernel)
        # bf16 has a dot product of its own beside AVX-512's, and fp64 is never rounded.
        dtypes = (torch.float32, torch.bfloat16, torch.float32, torch.float16)
        limits = replace(target.limits, dtypes=dtypes, length=min(target.limits.length, 385))
        cases = option_cases(limits) + shape_cases(limits)
        cases += [random_case(limits, seed) for seed in range(target.random_cases // 2)]
        for case in cases:
            if case.queries > 3:
                marks = [pytest.mark.full] if rng.randrange(2 * target.sample) else []
                params.append(pytest.param(kernel, case, id=f"{kernel}-{case}", marks=marks))
    return pytest.mark.parametrize(("kernel", "case"), params)


def assert_int8_is_within_its_bound(call, whole, row, backend="cpu"):
    with torch.no_grad():
        torch.manual_seed(0)
        problem = call.problem()
        torch.manual_seed(0)
        found = call.run(backend, precision="int8")[0]
        exact = chunked.attend(problem, problem.score_dtype)[0]
        norms = problem.v.float().norm(dim=-1, keepdim=True).expand_as(problem.v)
        sizes = chunked.attend(problem._replace(v=norms), problem.score_dtype)[0][..., 0]
    errors = (found - exact).norm(dim=-1)
    assert (errors <= row * sizes).all()
    assert errors.norm() <= whole * exact.norm() or not errors.any()


@sampled_cases("high")
def test_high_conforms(kernel, case):
    call = make_call(case)
    call.options["precision"] = "high"
    with running(kernel, "high"):
        verify(call, "cpu")


@sampled_cases("int8")
def test_int8_conforms(kernel, case):
    with running(kernel, "int8"):
        assert_int8_is_within_its_bound(make_call(case), *INT8_BOUNDS)


def qkv(seed, queries=130, keys=200, dim=32):
    torch.manual_seed(seed)
    return [torch.randn(1, 2, n, dim) for n in (queries, keys, keys)]


seeds = st.integers(0, 2**20)
quickly = settings(
    max_examples=10, phases=[Phase.generate], suppress_health_check=[HealthCheck.too_slow]
)
HIDING = {
    "causal": lambda: {"causal": True},
    "window": lambda: {"window": (150, 20)},
    "mask": lambda: {"mask": (torch.rand(1, 1, 200, 200) < 0.5) | (torch.arange(200) < 96)},
    "padding": lambda: {"mask": torch.rand(1, 1, 1, 200) < 0.7},
    "bias": lambda: {"bias": torch.rand(1, 2, 200, 200).sub(0.3).clamp(min=0).log()},
    "table": lambda: {"relative_bias": torch.tensor([[0.0, 0.0, -math.inf]] * 2)},
}


@each_kernel("high", "int8")
@pytest.mark.parametrize("hiding", HIDING)
@quickly
@given(seeds, st.integers(0, 199), st.sampled_from([0.0, 1e-25, 3.0, 300.0, 1e15]), st.booleans())
def test_a_hidden_token_changes_no_bit(kernel, precision, hiding, seed, token, size, is_spiky):
    q, k, v = qkv(seed, 200)
    options = HIDING[hiding]()
    others = torch.arange(200) != token
    is_blind = others & (fastattn.attention_weights(q * 0, k, **options)[..., token] == 0)
    with running(kernel, precision):
        before = results(q, k, v, precision, **options)
        for tensor in (q, k, v):
            tensor[:, :, token, : 1 if is_spiky else None] *= size
        after = results(q, k, v, precision, **options)
    for found, expected in zip(after[:2], before[:2], strict=True):
        assert torch.equal(found[is_blind], expected[is_blind])


@each_kernel("high", "int8")
@quickly
@given(seeds, st.integers(0, 2), st.sampled_from([math.nan, math.inf, -math.inf]), st.booleans())
def test_what_is_not_finite_reaches_the_same_outputs(kernel, precision, seed, which, value, causal):
    inputs = qkv(seed)
    inputs[which][0, 0, seed % 130, seed % 32] = value
    with running(kernel, precision):
        found, exact = (results(*inputs, p, causal=causal) for p in (precision, "exact"))
    tolerance = 0.1 if precision == "int8" else 5e-3
    torch.testing.assert_close(found[0], exact[0], atol=tolerance, rtol=0, equal_nan=True)
    for gradient, expected in zip(found[1:], exact[1:], strict=False):
        assert torch.equal(gradient.isfinite(), expected.isfinite())


def spread(inputs, kind, size):
    q, k, v = inputs
    if kind == "channels":  # the scores stay as they were
        q[..., :2] *= size
        k[..., :2] /= size
    elif kind == "tensors":
        q *= size
        k /= size
        v *= size
    elif kind == "value rows":
        v[:, :, ::7] *= size
    elif kind == "value channel":
        v[..., 3] *= size
    elif kind == "shared key":  # the weights stay as they were
        k += min(size, 30) * torch.randn(k.shape[-1])
    elif kind == "sink":
        q[..., 0], k[..., 0], k[:, :, 0, 0] = 4, 0, 14
        v[:, :, 0] /= size


SPREADS = ("channels", "tensors", "value rows", "value channel", "shared key", "sink")


@each_kernel("high", "int8")
@pytest.mark.parametrize("kind", SPREADS)
@quickly
@given(seeds, st.sampled_from([3.0, 10.0, 100.0, 1e4, 1e14]))
def test_outliers_and_wide_ranges_stay_right(kernel, precision, kind, seed, size):
    inputs = qkv(seed)
    spread(inputs, kind, size)
    d_out = torch.randn_like(inputs[0])
    with running(kernel, precision):
        found, exact = (results(*inputs, p, d_out) for p in (precision, "exact"))
    # Each channel by itself, since an outlier would hide the others' errors.
    sizes = exact[0].norm(dim=2)
    errors = (found[0] - exact[0]).norm(dim=2) / sizes.clamp(min=sizes.median(-1, True).values)
    assert errors.max() < (0.25 if precision == "int8" else 5e-3)
    for gradient, expected in zip(found[1:], exact[1:], strict=False):
        gradient, expected = gradient.double(), expected.double()
        assert (gradient - expected).norm() < 2e-2 * expected.norm()


@each_kernel("high", "int8")
@pytest.mark.parametrize("dim", [1, 1024])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_overflow(kernel, precision, dim, sign):
    """Equal rows give the largest products, and even weights on one channel the largest sums."""
    q = torch.full((1, 1, 64, dim), dim**-0.25)
    k = sign * q[:, :, :1].expand(-1, -1, 192, -1)
    v = torch.full((1, 1, 192, 1), float(sign))
    with running(kernel, precision):
        out, lse = fastattn.attention(q, k, v, precision=precision, return_lse=True)
    torch.testing.assert_close(out, v[:, :, :64], atol=2e-3, rtol=0)
    torch.testing.assert_close(lse, torch.full_like(lse, sign + math.log(192)), atol=2e-3, rtol=0)


@each_kernel("int8")
def test_the_keys_mean_costs_int8_nothing(kernel, precision):
    q, k, v = qkv(0)
    exact = fastattn.attention(q, k, v)
    with running(kernel, precision):
        plain, shifted = (results(q, k + mean, v, precision)[0] - exact for mean in (0, 5))
    assert 0.8 < shifted.norm() / plain.norm() < 1.2


@each_kernel("high")
@pytest.mark.parametrize("threads", [2, 5])
def test_gradients_repeat_bit_for_bit(kernel, precision, threads):
    edges = torch.tensor([0, 500, 2, 70]).cumsum(0)
    q, k, v = (t.requires_grad_() for t in qkv(0, 572, 572))
    options = {"precision": precision, "causal": True, "relative_bias": torch.randn(2, 9)}
    call = CaseInputs(q, k, v, options, Packing(edges, edges))
    with running(kernel, precision), kernel_threads(threads):
        verify(call, "cpu")
        first, *rest = (torch.autograd.grad(call.run("cpu")[0].sum(), (q, k, v)) for _ in range(3))
    assert all(all(map(torch.equal, first, again)) for again in rest)


@pytest.fixture
def avx2():
    """Every processor with AVX2 gains from "high"."""
    if "avx2" not in installed().instruction_sets():
        raise NoHardware("this processor has no avx2")
    before = torch.get_float32_matmul_precision()
    with cpu.limit_instruction_set("avx2"):
        yield
    torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize(
    ("dtype", "setting", "asked", "queries", "ran"),
    [
        (torch.float32, "highest", None, 256, "exact"),
        (torch.float32, "high", None, 256, "high"),
        (torch.float32, "medium", None, 256, "high"),
        (torch.float32, "high", "exact", 256, "exact"),
        (torch.float32, "highest", "high", 256, "high"),
        (torch.float32, "highest", "high", 30, "exact"),
        (torch.float32, "highest", "int8", 1, "exact"),
        (torch.bfloat16, "high", None, 256, "exact"),
        (torch.bfloat16, "highest", "high", 256, "high"),
        (torch.float16, "high", None, 256, "exact"),
        (torch.float64, "high", "int8", 256, "exact"),
    ],
)
def test_explain_names_the_precision_that_runs(avx2, dtype, setting, asked, queries, ran):
    q, k, v = (t.to(dtype) for t in qkv(0, queries, 256))
    exact = fastattn.attention(q, k, v, precision="exact")
    fastattn.attention(q, k, v, precision=asked)  # a plan must not keep the old setting
    torch.set_float32_matmul_precision(setting)
    explanation = fastattn.explain(q, k, v, precision=asked)
    assert explanation.precision == ran
    assert ("at high precision" in str(explanation)) == (ran == "high")
    assert torch.equal(fastattn.attention(q, k, v, precision=asked), exact) == (ran == "exact")


def test_every_way_in_takes_the_precision(avx2):
    q, k, v = qkv(0, 256, 256)
    high = fastattn.attention(q, k, v, precision="high")
    assert not torch.equal(high, fastattn.attention(q, k, v))

    def attend(q):
        return fastattn.scaled_dot_product_attention(q, k, v, precision="high")

    assert torch.equal(attend(q), high)
    assert torch.equal(torch.compile(attend, backend="aot_eager", fullgraph=True)(q), high)
    assert torch.equal(torch.vmap(attend)(q[None])[0], high)
    pages = torch.zeros(1, 1, dtype=torch.int64)
    assert torch.equal(fastattn.paged_attention(q, k, v, pages, precision="high"), high)


def test_int8_refuses_every_derivative():
    q, k, v = qkv(0, 20, 20)

    def total(q):
        return fastattn.attention(q, k, v, precision="int8").sum()

    total(q)
    for differentiate in (
        lambda: total(q.clone().requires_grad_()),
        lambda: torch.func.grad(total)(q),
        lambda: torch.vmap(total)(q[None].clone().requires_grad_()).sum().backward(),
        lambda: torch.func.jvp(total, (q,), (q,)),
    ):
        with pytest.raises(ValueError, match='precision="int8" has no backward'):
            differentiate()
    with torch.no_grad():
        assert total(q.requires_grad_()).isfinite()


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match=r"precision must be .*int8"):
        fastattn.attention(*qkv(0), precision="fp8")


@pytest.mark.parametrize("precision", ["exact", "high"])
@pytest.mark.parametrize(("queries", "dims"), [(1, (576, 512)), (130, (1024, 1024))])
def test_the_widest_heads(precision, queries, dims):
    """576 and 512 are those of latent attention. The packed batch needs two kinds of arithmetic."""
    edges = torch.tensor([0, queries, queries + 1]), torch.tensor([0, 200, 203])
    shapes = (8, queries + 1, dims[0]), (1, 203, dims[0]), (1, 203, dims[1])
    q, k, v = (torch.randn(1, *shape, requires_grad=True) for shape in shapes)
    verify(CaseInputs(q, k, v, {"precision": precision}, Packing(*edges)), "cpu")
