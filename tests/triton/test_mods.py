"""Block masks and score functions: what is particular to Triton. tests/flex checks the rest."""

import functools
import math
from unittest import mock

import pytest
import torch

import fastattn
from benchmarks.gpu_counts.examples import example
from fastattn.backends import triton as backend
from fastattn.conformance import tolerance
from fastattn.core.arguments import build_problem
from fastattn.core.mods import program
from fastattn.core.problem import Wanted
from fastattn.flex.attention import with_score_mod
from tests.conformance.every_target import each_target
from tests.flex import judging, patterns
from tests.flex.patterns import Setting

on_triton = each_target(lambda target: target.backend == "triton")
full = functools.partial(pytest.param, marks=pytest.mark.full)
attention = functools.partial(fastattn.attention, backend="triton")
EVERY_GRADIENT = Wanted(*[True] * len(Wanted._fields))


def with_tiles(held, streamed):
    """The interpreter's own tiles are large and square, unlike those of any card."""
    from fastattn.kernels import tiles
    from fastattn.kernels.structs import Tiles

    def choose(slot):
        return Tiles(4 if slot.kernel == "decode" else held, streamed, 4, 2)

    return mock.patch.object(tiles, "choose", choose)


def assert_same(found, expected, dtype=torch.float32):
    for ours, right in zip(found, expected, strict=True):
        tolerance.assert_within("it", ours, right, 0, tolerance.magnitude(right), dtype)


def passes(problem, d_out):
    result = backend.forward(problem, with_stats=True)
    found = backend.backward(problem, result, d_out, None, EVERY_GRADIENT)
    return result.out, found.q, found.k, found.v, found.score_floats


def every_address(s):
    """The gradient's terms are summed by tile, query, key and diagonal, and not at all."""
    gain, by_query, by_key, by_distance, by_score = map(s.parameter, (2, 200, 200, 400, 7))
    return lambda x, b, h, i, j: (
        x * gain[h] + x.tanh() * by_query[i] + by_key[j] + by_distance[j - i] + by_score[i * j % 7]
    )


@on_triton
@pytest.mark.parametrize(
    ("sides", "queries"), [((64, 16), 40), ((16, 32), 3), full((16, 64), 70), full((128, 32), 140)]
)
def test_oblong_tiles(target, launches, sides, queries):
    s = Setting(1, 2, queries, queries + 60, target.device)
    with with_tiles(*sides):
        judging.verify(every_address, patterns.dilated, s, kv_heads=1, backend="triton")


@on_triton
@pytest.mark.parametrize("size", [1.0, full(1e-30), full(1e30)])
def test_deterministic_mode_adds_a_tables_gradient_in_integers(target, launches, size):
    s = Setting(1, 2, 40, 70, target.device)
    q, k, v = (x.detach() for x in judging.inputs(s, torch.float32))
    with torch.no_grad():
        problem, _ = with_score_mod(build_problem(q, k, v), every_address(s))
    found, expected = (passes(problem._replace(deterministic=x), q * size) for x in (True, False))
    # Each address has a scale of its own, so small sums are as good as large ones.
    torch.testing.assert_close(found[-1], expected[-1], atol=1e-12 * size, rtol=1e-6)
    assert expected[-1].count_nonzero() > 200


@on_triton
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_term_that_is_not_finite_spoils_only_its_address(target, launches, deterministic):
    q, table = torch.randn(1, 1, 20, 16, device=target.device), torch.ones(20, device=target.device)
    problem, _ = with_score_mod(build_problem(q, q, q), lambda x, b, h, i, j: x * table[i])
    d_out = q.clone()
    d_out[:, :, 7] = math.inf
    gradient = passes(problem._replace(deterministic=deterministic), d_out)[-1]
    assert (~gradient.isfinite()).nonzero().tolist() == [[7]]


@on_triton
@pytest.mark.parametrize("queries", [2, 20])
def test_a_fault_reads_and_writes_nothing_out_of_place(target, launches, queries):
    """The table lies amid NaN. An index out of range counts as 0, and a divisor of 0 as 1."""
    q, k, v = judging.inputs(Setting(1, 1, queries, 30, target.device), torch.float32)
    memory = torch.full((1000,), math.nan, device=target.device)
    table = memory[500:510].normal_()

    def faulty(x, b, h, i, j):
        x = x + table[j - 15] + table[(i + 1) * 2**50] * x + table[(x / 0).long()]
        return x + i // (j - 5) / 16

    def meant(x, b, h, i, j):
        first = table[j * 0]
        x = x + table[torch.where((j >= 5) & (j < 25), j - 15, 0)] + first * x + first
        return x + i // torch.where(j == 5, 1, j - 5) / 16

    def run(function, **changes):
        problem, _ = with_score_mod(build_problem(q, k, v), function)
        return passes(problem._replace(score_floats=table, **changes), q.detach())

    with torch.no_grad():
        assert_same(run(faulty)[:4], run(meant)[:4])
        # A stored graph may hold any constants, and so any address.
        count = len(with_score_mod(build_problem(q, k, v), meant)[0].score_constants)
        for wild in (300, -300, 2**40):
            constants = torch.full((count,), wild, device=target.device)
            assert all(x.isfinite().all() for x in run(meant, score_constants=constants))


@on_triton
@pytest.mark.parametrize("deterministic", [False, full(True)])
@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_padding_adds_no_nan_to_a_gradient(target, launches, deterministic):
    """Past either length the function is NaN, and so are the inputs. Some tiles are full."""
    q, k, v = torch.randn(3, 1, 1, 100, 16, device=target.device).half()
    table, length = torch.rand(100, device=target.device), torch.tensor([70], device=target.device)

    def run(q, k, v, **lengths):
        problem, _ = with_score_mod(
            build_problem(q, k, v, **lengths)._replace(deterministic=deterministic),
            lambda x, b, h, i, j: x * table[j] * ((69.5 - i).sqrt() + (69.5 - j).sqrt()) / 16,
        )
        return passes(problem, torch.ones_like(q))

    with with_tiles(64, 64):
        *expected, d_table = run(q[:, :, :70], k[:, :, :70], v[:, :, :70])
        for x in (q, k, v):
            x[:, :, 70:] = math.nan
        found = run(q, k, v, q_lengths=length, kv_lengths=length)
    padded = [torch.nn.functional.pad(x, (0, 0, 0, 30)) for x in expected]
    assert all(x.isfinite().all() for x in found)
    assert_same(found, [*padded, d_table], torch.float16)


@on_triton
def test_a_score_function_can_lift_a_suppressed_tile(target, launches):
    q, k, v = judging.inputs(Setting(1, 1, 20, 256, target.device), torch.float32)
    bias = torch.zeros(1, 1, 20, 256, device=target.device)
    bias[..., 128:] = -8192
    problem, _ = with_score_mod(
        build_problem(q, k, v, bias=bias), lambda x, b, h, i, j: (j >= 128) * 8192.0
    )
    out = backend.forward(problem, with_stats=False).out
    torch.testing.assert_close(out, v.detach().mean(2, keepdim=True).expand_as(out))


@on_triton
def test_a_block_mask_beside_an_additive_mask(target, launches):
    """Both have cells. The first rows see only suppressed keys."""
    s = Setting(1, 2, 130, 260, target.device)
    qkv = judging.inputs(s, torch.float16)
    bias = torch.zeros(1, 1, 130, 260, device=target.device)
    bias[..., :128] = -6000

    def function(b, h, i, j):
        return j < 2 * i + 100 * h

    blocks = fastattn.create_block_mask(function, 1, 2, 130, 260, target.device)
    dense = function(*judging.indices(1, 2, 130, 260, target.device))[None]

    def run(mask):
        attend = functools.partial(attention, *qkv, mask=mask, bias=bias, return_lse=True)
        return judging.results(attend, qkv, qkv[0].detach())

    assert_same(run(blocks), run(dense), torch.float16)


@on_triton
@pytest.mark.parametrize("queries", [2, 20])
def test_hidden_blocks_are_never_read(target, launches, queries):
    """Two heads of a group each see their own quarter of the keys."""
    s = Setting(1, 2, queries, 1024, target.device)
    q, k, v = (x.detach() for x in judging.inputs(s, torch.float16, kv_heads=1))
    blocks = fastattn.create_block_mask(
        lambda b, h, i, j: j // 256 == 2 * h, 1, 2, queries, 1024, target.device
    )
    expected = [
        attention(q[:, [h]], *(x[:, :, 512 * h : 512 * h + 256] for x in (k, v))) for h in (0, 1)
    ]
    for x in (k, v):
        x.unflatten(2, (2, 2, 256))[:, :, :, 1] = math.nan
    assert_same([attention(q, k, v, mask=blocks)], [torch.cat(expected, 1)], torch.float16)
    skipped = fastattn.explain(q, k, v, mask=blocks, backend="triton").skipped
    assert skipped == (0.5 if queries == 2 else 0.75)


@on_triton
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("cap", [1e38, torch.finfo(torch.float32).max])
def test_a_huge_softcap_changes_nothing(target, launches, queries, cap):
    """Its reciprocal is subnormal, and a score over it would lose most of its bits."""
    qkv = judging.inputs(Setting(1, 1, queries, 40, target.device), torch.float32)

    def run(**options):
        attend = functools.partial(attention, *qkv, return_lse=True, **options)
        return judging.results(attend, qkv, qkv[0].detach())

    for found, expected in zip(run(softcap=cap), run(), strict=True):
        assert torch.equal(found, expected)


def test_the_example_has_every_instruction():
    used = {x.op for x in program.parse(example(16, ["every instruction"]).score_program)}
    assert used == set(program.SIGNATURES) - {"visible", "offset", "to_fp32"}


@pytest.mark.full
@pytest.mark.parametrize(("arch", "release"), [(90, "3.6"), (80, "3.8"), (90, "3.9")])
def test_every_instruction_compiles_and_launches(compile_calls, arch, release):
    options = ["block mask", "every instruction"]
    calls = compile_calls(
        arch, example(16, options), example(16, options, queries=2), release=release
    )
    kernels = {name: report for call in calls for name, report in call.kernels.items()}
    names = {"list_keys", "list_queries", "transpose", "forward", "keys", "decode"}
    assert {f"{name}_kernel" for name in names} <= kernels.keys()
    assert "scan_kernel" not in kernels
    assert not any(report["miscompiles"] for report in kernels.values())
    assert all(call.launched for call in calls)
    assert set(calls[0].launched) == calls[0].kernels.keys()


@pytest.mark.full
def test_deterministic_mode_has_no_float_atomics(compile_calls):
    default, deterministic = compile_calls(
        80,
        example(16, ["table function"]),
        example(16, ["table function", "deterministic"]),
        only=["keys_kernel"],
    )
    assert default.kernels["keys_kernel"]["atomics"] == {"f32", "f64"}
    assert deterministic.kernels["keys_kernel"]["atomics"] == {"u64"}
    assert deterministic.launched == ["keys_kernel"] * 2


@pytest.mark.full
def test_a_block_mask_compiles_with_every_other_option(compile_calls):
    options = ["all", "block mask", "table function"]
    (call,) = compile_calls(90, example(16, options))
    assert {"dense_bias_kernel", "relative_bias_kernel", "keys_kernel"} <= set(call.launched)
    (call,) = compile_calls(80, example(16, ["block mask", "additive mask"]))
    assert {"scan_kernel", "forward_kernel", "keys_kernel"} <= set(call.launched)


def test_values_and_lengths_never_compile_anything(compile_calls):
    def problem(queries, keys, gain):
        table = torch.randn(keys)
        p = example(16, ["block mask"], queries=queries, keys=keys)
        return with_score_mod(p, lambda x, b, h, i, j: x * gain + table[keys - 1 - j])[0]

    sizes = [(200, 300, 0.5), (17, 1, 1.0), (256, 256, 16.0), (33, 4097, -3.0)]
    calls = compile_calls(80, *(problem(*each) for each in sizes))
    assert [bool(call.kernels) for call in calls] == [True, False, False, False]
    assert all(call.launched for call in calls)
