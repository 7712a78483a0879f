"""The answers of the paths that exist for speed: atomics, bits, pieces and skipped biases."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastattn
from fastattn.backends import triton as backend
from fastattn.conformance import CaseInputs, verify
from fastattn.core.arguments import build_problem
from fastattn.core.problem import Wanted
from tests.conformance.every_target import each_target

on_triton = each_target(lambda target: target.backend == "triton")
on_interpreter = each_target(lambda target: target.name == "triton-interpreter")


def operands(target, queries, keys, width=16, value_width=None, dtype=torch.float16, heads=1):
    shapes = (heads, queries, width), (1, keys, width), (1, keys, value_width or width)
    return [torch.randn(1, *s, device=target.device).to(dtype).requires_grad_() for s in shapes]


@pytest.fixture
def kernels_run(launches):
    from fastattn.kernels.call import KernelLaunch

    with mock.patch.object(
        KernelLaunch, "launch", autospec=True, side_effect=KernelLaunch.launch
    ) as spy:
        yield lambda: {call.args[1].fn.__name__ for call in spy.call_args_list}


@pytest.fixture
def deterministic(request):
    torch.use_deterministic_algorithms(request.param)
    yield request.param
    torch.use_deterministic_algorithms(False)


@on_triton
@pytest.mark.parametrize("deterministic", [False, True], indirect=True)
@pytest.mark.parametrize(("width", "value_width"), [(80, 96), (72, 64)])
def test_head_dims_in_two_pieces(target, kernels_run, deterministic, width, value_width):
    mask = torch.rand(1, 1, 70, 150, device=target.device) < 0.7
    verify(CaseInputs(*operands(target, 70, 150, width, value_width), {"mask": mask}), "triton")
    assert ("queries_kernel" in kernels_run()) == deterministic
    assert ("round_kernel" in kernels_run()) != deterministic


@on_triton
def test_decode_merges_two_pieces(target, kernels_run):
    q, k, v = (x.detach() for x in operands(target, 1, 600, 96, 80))
    assert "split 2 ways" in fastattn.explain(q, k, v, backend="triton").why
    verify(CaseInputs(q, k, v), "triton")


@on_interpreter
@pytest.mark.parametrize("arch", [80, 90, 120])
def test_each_order_of_fragments_gives_the_gradient(target, kernels_run, arch):
    """The interpreter's own tiles divide evenly by rows, and no card's do at this head dim."""
    from fastattn.kernels import devices, tiles
    from fastattn.kernels.structs import Tiles

    device = devices.Interpreter()
    device.has_wgmma, device.has_vector_atomics = arch == 90, arch >= 90
    with (
        mock.patch.object(devices, "device_at", return_value=device),
        mock.patch.object(tiles, "choose", return_value=Tiles(128, 64 if arch == 90 else 32, 8, 2)),
    ):
        verify(CaseInputs(*operands(target, 40, 130, 96)), "triton")
    assert "round_kernel" in kernels_run()


@on_triton
def test_keys_past_the_end_of_a_held_tile_add_nothing_to_dq(target, launches):
    """Their scores of 0 would have infinite weights beside these."""
    q, k, v = operands(target, 128, 100)
    bias = torch.full((1, 2, 1, 100), -200.0, device=target.device)
    verify(
        CaseInputs(q.detach().expand(1, 2, -1, -1).requires_grad_(), k, v, {"bias": bias}), "triton"
    )


@on_triton
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_fused_exponent_holds_for_scores_of_any_size(target, launches, dtype):
    """Each query has two equal best keys in different tiles, at sizes from 1 to past 2**32."""
    sizes = torch.logspace(0, math.log10(60000), 100) * torch.tensor([1, -1]).repeat(50)
    q, k, v = (x.detach().zero_() for x in operands(target, 100, 300, dtype=dtype))
    q[..., :4] = sizes[:, None]
    k[..., :4], v[..., 0] = 30000, 100
    for best, value in ((3, 1), (200, 2)):
        k[:, :, best, :4], v[:, :, best, 0] = 59000, value
        k[:, :, best + 1, :4], v[:, :, best + 1, 0] = 7000, -value
    out, lse = fastattn.attention(q, k, v, scale=0.3, return_lse=True, backend="triton")
    torch.testing.assert_close(out[0, 0, :, 0].cpu(), (1.5 * sizes.sign()).to(dtype))
    torch.testing.assert_close(lse, (q.float() @ k.float().mT * 0.3).logsumexp(-1))


@on_triton
@settings(max_examples=8)
@given(st.integers(17, 150), st.integers(1, 600), st.sampled_from(["", "queries", "keys"]))
def test_bits_are_the_mask_by_query_and_by_key(target, launches, queries, keys, shared_by):
    from fastattn.kernels.call import KernelLaunch
    from fastattn.kernels.scan import bits_by_key, scan

    def unpacked(bits, rows, columns):
        words = bits.data.as_strided((2, rows, bits.words), (bits.head, bits.row, 1))
        column = torch.arange(columns, device=target.device)
        return words[..., (column // 32).clamp_max(bits.words - 1)] >> column % 32 & 1 == 1

    shape = 1, 2, 1 if shared_by == "queries" else queries, 1 if shared_by == "keys" else keys
    mask = torch.rand(shape, generator=torch.Generator().manual_seed(keys)).to(target.device) < 0.5
    call = KernelLaunch(build_problem(*operands(target, queries, keys, heads=2), mask=mask))
    by_query, expected = scan(call).bits, mask[0].expand(2, queries, keys)
    assert torch.equal(unpacked(by_query, queries, keys), expected)
    assert torch.equal(unpacked(bits_by_key(call, by_query), keys, queries), expected.mT)


def half_suppressed(target, level=-1e9):
    q, k, v = operands(target, 130, 256, dtype=torch.bfloat16)
    bias = torch.zeros(1, 1, 130, 256, device=target.device)
    bias[..., 128:] = level
    return q, k, v, bias


@on_triton
@pytest.mark.parametrize("deterministic", [False, True], indirect=True)
@pytest.mark.parametrize("level", [torch.finfo(torch.float32).min, -1e4])
def test_suppressed_tiles_are_never_read(target, launches, deterministic, level):
    """The bias is poisoned behind the scan's back, so any use of those tiles would show."""
    from fastattn.kernels import forward

    q, k, v, bias = (x.detach() for x in half_suppressed(target, level))
    assert fastattn.explain(q, k, v, bias=bias, backend="triton").skipped == 0.5
    expected = build_problem(q, k[:, :, :128], v[:, :, :128])._replace(deterministic=deterministic)
    problem = build_problem(q, k, v, bias=bias)._replace(deterministic=deterministic)
    scan = forward.scan

    def scan_then_poison(call):
        scanned = scan(call)
        bias[..., 128:] = math.nan
        return scanned

    def passes(problem):
        result = backend.forward(problem, with_stats=True)
        wanted = Wanted(True, True, True, False, False, False)
        d_q, d_k, d_v, *_ = backend.backward(problem, result, q, None, wanted)
        assert not d_k[:, :, 128:].any()
        return result.out, d_q, d_k[:, :, :128], d_v[:, :, :128]

    with mock.patch.object(forward, "scan", scan_then_poison):
        torch.testing.assert_close(passes(problem), passes(expected), atol=0.02, rtol=0.02)


@on_triton
@pytest.mark.parametrize("cause", ["row", "product", "alibi", "relative", "position"])
def test_suppressed_tiles_are_visited_where_they_matter(target, launches, cause):
    q, k, v, bias = half_suppressed(target, -6000.0)
    options = {"bias": bias}
    if cause == "row":
        bias[:, :, 129, :128] = -6000
    elif cause == "product":
        with torch.no_grad():
            q[:, :, 129], k[:, :, 200] = 32, 64
    elif cause == "alibi":
        options |= {"alibi_slopes": bias.new_tensor([-64.0]), "q_offset": -100}
    elif cause == "relative":
        options["relative_bias"] = bias.new_tensor([[0.0] * 200 + [6000.0]])
    else:
        options["window"] = (10, 10)
    hidden = options | {"bias": bias.masked_fill(bias < 0, -math.inf)}
    outputs = (fastattn.attention(q, k, v, **o, backend="reference") for o in (options, hidden))
    assert not torch.allclose(*outputs, atol=0.05)
    verify(CaseInputs(q, k, v, options), "triton")


@on_triton
@pytest.mark.parametrize(("name", "value"), [("k", math.nan), ("v", math.nan), ("v", math.inf)])
def test_a_suppressed_key_that_is_not_finite_reaches_the_output(target, launches, name, value):
    q, k, v, bias = (x.detach() for x in half_suppressed(target))
    {"k": k, "v": v}[name][:, :, 200, 3] = value
    assert fastattn.attention(q, k, v, bias=bias, backend="triton")[..., 3].isnan().all()
