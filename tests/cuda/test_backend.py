"""What is particular to this back end. tests/conformance checks what all of them share."""

from unittest import mock

import pytest
import torch

import fastattn
from fastattn.backends import cuda
from fastattn.conformance import Case, CaseInputs, make_call, verify
from fastattn.core.arguments import Packing, build_problem
from fastattn.core.problem import Wanted
from tests.cuda.common import diagonal_blocks, inputs, on_both
from tests.cuda.emulation import emulate


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("architecture", "dim", "dtype", "reason"),
    [
        (80, 16, torch.float32, "float16 and bfloat16, not torch.float32"),
        (80, 257, torch.float16, "head dims to 256, not 257"),
        (75, 16, torch.bfloat16, "sm_80 or newer"),
    ],
)
def test_a_refusal_says_why(architecture, dim, dtype, reason):
    with emulate(architecture) as emulator, pytest.raises(RuntimeError, match=reason):
        fastattn.attention(*inputs(4, 4, dim, dtype), backend="cuda")
    assert emulator.launched == []


def test_cpu_tensors_never_reach_the_kernels():
    with mock.patch.object(cuda, "unavailable", return_value=None):
        assert "not on cpu" in cuda.unsupported(build_problem(*inputs(4, 4)))


def test_a_card_that_the_build_does_not_cover_is_refused():
    failure = RuntimeError("CUDA could not load the kernels: no kernel image is available")
    with emulate(), mock.patch.object(cuda.extension(), "architecture", side_effect=failure):
        reason = cuda.unsupported(build_problem(*inputs(4, 4)))
    assert "no kernel image" in reason
    assert "TORCH_CUDA_ARCH_LIST" in reason


@pytest.mark.parametrize(
    ("queries", "options", "kernel", "skipped"),
    [
        (256, {}, "plain", 0),
        (256, {"causal": True}, "plain", 2 / 8),
        (256, {"softcap": 9.0}, "general", 0),
        (256, {"mask": diagonal_blocks(256)}, "plain", 4 / 8),
        (256, {"mask": diagonal_blocks(256), "softcap": 9.0}, "general", 12 / 16),
        (256, {"bias": diagonal_blocks(256).float().log()}, "plain", 4 / 8),
        (1, {"window": (63, 0)}, "decode", 12 / 16),
    ],
)
def test_the_plan_names_the_kernel_and_counts_skipped_tiles(queries, options, kernel, skipped):
    with emulate():
        explanation = fastattn.explain(*inputs(queries, 256), backend="cuda", **options)
    assert (explanation.kernel, explanation.skipped) == (kernel, skipped)


@on_both
@pytest.mark.parametrize("layout", [(), (("layout", "paged"),), (("layout", "packed"),)], ids=str)
@pytest.mark.parametrize("splits", [1, 19])
def test_decode_in_any_number_of_splits(target, launches, layout, splits):
    features = (("kv_lengths", "on"), ("causal", "on"), ("sinks", "on"), ("frozen", "all"), *layout)
    case = Case(torch.float16, 2, 6, 1, queries=3, keys=500, features=features)
    with mock.patch.object(cuda, "_splits", return_value=splits):
        verify(make_call(case, target.device), "cuda")
    assert launches() > 0


def test_decode_splits_fill_the_card_but_not_a_short_window():
    q, k = torch.zeros(4, 32, 1, 128).half(), torch.zeros(1).half().expand(4, 8, 8192, 128)
    with emulate(), mock.patch.object(cuda, "_decode_capacity", return_value=396):
        assert cuda._splits(build_problem(q, k, k)) == 396 // (4 * 8)
        assert cuda._splits(build_problem(q, k, k, window=(100, 0))) == 1


@on_both
@pytest.mark.parametrize(("dim", "value_dim"), [(72, 80), (80, 80), (96, 88)])
@pytest.mark.parametrize("options", [{"causal": True}, {"softcap": 5.0}], ids=["plain", "general"])
def test_the_buckets_between_64_and_128(target, launches, dim, value_dim, options):
    q, k, v = (
        torch.randn(1, 1, n, width, device=target.device).half().requires_grad_()
        for n, width in ((70, dim), (140, dim), (140, value_dim))
    )
    verify(CaseInputs(q, k, v, options), "cuda")
    assert launches() > 0


@on_both
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("cap", [1e30, 1e38, torch.finfo(torch.float32).max])
def test_a_huge_softcap_changes_no_bit(target, launches, queries, cap):
    qkv = [t.requires_grad_() for t in inputs(queries, 100, device=target.device)]

    def results(**options):
        # Slopes of 0 select the same kernel with and without the cap.
        options |= {"alibi_slopes": torch.zeros(1, device=target.device), "return_lse": True}
        out, lse = fastattn.attention(*qkv, backend="cuda", **options)
        return out, lse, *torch.autograd.grad(out, qkv[1:], qkv[0].detach())

    assert all(map(torch.equal, results(softcap=cap), results()))
    assert launches() > 0


FIVE_PRODUCTS, SEVEN_PRODUCTS = (
    ["key_gradients", "round_query_sums"],
    ["key_gradients", "query_gradients"],
)


@pytest.mark.parametrize(
    ("trained", "is_deterministic", "launched"),
    [
        ("qkv", False, FIVE_PRODUCTS),
        ("qv", False, FIVE_PRODUCTS),
        ("qkv", True, SEVEN_PRODUCTS),
        ("qkvb", False, SEVEN_PRODUCTS),
        ("q", False, ["query_gradients"]),
        ("kv", False, ["key_gradients"]),
    ],
)
def test_which_kernels_the_backward_pass_takes(request, trained, is_deterministic, launched):
    if is_deterministic:
        request.getfixturevalue("deterministic")
    tensors = [*inputs(70, 140), torch.randn(1, 1, 70, 140)]
    q, k, v, bias = (
        t.requires_grad_(name in trained) for name, t in zip("qkvb", tensors, strict=True)
    )
    with emulate() as emulator:
        verify(CaseInputs(q, k, v, {"bias": bias}), "cuda")
    assert emulator.launched == ["forward", "row_terms", *launched]


@on_both
def test_nan_keys_spoil_no_gradient_of_the_next_packed_sequence(target, launches):
    """Their tile of queries reaches into its rows, and a zero times NaN must not be added there."""
    starts = torch.tensor([0, 21, 60], device=target.device)
    q, k, v = (t[0].transpose(0, 1) for t in inputs(60, 60, device=target.device))
    k[:21] = torch.nan
    q, k = q.requires_grad_(), k.requires_grad_()
    out = fastattn.varlen_attention(q, k, v, starts, starts, backend="cuda")
    for gradient in torch.autograd.grad(out, (q, k), torch.ones_like(out)):
        assert gradient[:21].isnan().all()
        assert gradient[21:].isfinite().all()
    assert launches() > 0


def table_gradient_call(shape, device):
    q, k, v = (torch.randn(3, 3, n, 16, device=device).half() for n in (140, 40, 40))
    tables = {"bias": shape, "relative_bias": (3, 21)}
    options = {
        name: torch.randn(size, device=device, requires_grad=True) for name, size in tables.items()
    }
    return CaseInputs(q, k, v, options)


def table_gradients(call):
    out = fastattn.attention(call.q, call.k, call.v, backend="cuda", **call.options)
    return torch.autograd.grad(out, list(call.options.values()), call.q)


BIAS_SHAPES = [(1, 3, 140, 40), (3, 1, 140, 40), (1, 1, 1, 40), (1, 1, 140, 1)]


@pytest.mark.parametrize("shape", BIAS_SHAPES, ids=str)
def test_deterministic_gradients_do_not_depend_on_the_order_of_threads(deterministic, shape):
    call = table_gradient_call(shape, "cpu")
    with emulate() as emulator:
        verify(call, "cuda")
        first = table_gradients(call)
        emulator.seed_order(1)
        assert all(map(torch.equal, first, table_gradients(call)))


def test_outside_deterministic_mode_the_order_of_threads_shows():
    call = table_gradient_call((1, 1, 140, 40), "cpu")
    with emulate():
        assert not any(map(torch.equal, table_gradients(call), table_gradients(call)))


@on_both
def test_a_bad_length_spoils_the_gradients_of_its_tables(target, launches):
    call = table_gradient_call((3, 1, 140, 40), target.device)
    lengths = torch.tensor([40, 41, 40], device=target.device)
    problem = call.problem()._replace(kv_lengths=lengths)
    result = cuda.forward(problem, with_stats=True)
    wanted = Wanted._make(name.endswith("bias") for name in Wanted._fields)
    gradients = cuda.backward(problem, result, call.q, None, wanted)
    assert result.stats[:, 1].isnan().all()
    assert gradients.bias[1].isnan().all()
    assert gradients.bias[::2].isfinite().all()
    assert gradients.relative_bias.isnan().all()
    assert launches() > 0


def test_aligned_inputs_are_read_in_place():
    cache = torch.zeros(2, 100, 3, 4, 24).half()
    keys = cache[:, :70, 1].transpose(1, 2)
    assert cuda._readable(keys) is keys
    assert cuda._readable(keys[..., 4:20]).data_ptr() % 16 == 0


def unbounded_packed_call(device):
    """Its longest sequence is bounded only by the total, as when the offsets live on a GPU."""
    starts = torch.tensor([0, 130, 130, 131, 150, 407, 420, 448, 512, 600], device=device)
    q, k, v = (torch.randn(1, 2, 600, 16, device=device).half().requires_grad_() for _ in "qkv")
    return CaseInputs(q, k, v, {"causal": True}, Packing(starts, starts, 600, 600))


@on_both
def test_tiles_can_follow_the_tokens_of_a_packed_batch(target, launches):
    verify(unbounded_packed_call(target.device), "cuda")
    assert launches() > 0


@on_both
@pytest.mark.parametrize("bad", [-300, 2**62])
def test_a_bad_offset_there_leaves_the_other_sequences_their_tiles(target, launches, bad):
    problem = unbounded_packed_call(target.device).problem()
    starts = problem.cu_seqlens_q.clone()
    starts[4] = bad
    sound, spoilt = (
        cuda.forward(p, with_stats=False).out
        for p in (problem, problem._replace(cu_seqlens_q=starts))
    )
    for rows in (slice(0, 131), slice(407, 600)):
        assert torch.equal(spoilt[:, :, rows], sound[:, :, rows])
    assert launches() > 0


def test_pages_that_must_be_padded_are_copied_without_their_pool():
    q, pool = torch.randn(2, 2, 1, 20).half(), torch.randn(500, 2, 16, 20).half()
    table = torch.tensor([[499, 7], [3, -1]])
    problem = build_problem(q, pool, pool, None, table, kv_lengths=[20, 16])
    copied = cuda._readable_inputs(problem)
    assert copied.k.shape == (4, 2, 16, 24)
    assert copied.page_table.tolist() == [[0, 1], [2, -1]]
    assert torch.equal(copied.v[:3, ..., :20], pool[[499, 7, 3]])
