"""What the compiler makes of the kernels, for cards that need not be here.

Every launch for an NVIDIA card also goes to the stand-in driver, which checks it.
"""

import pytest
import torch

from benchmarks.gpu_counts.examples import example
from benchmarks.gpu_counts.peers import FLASH_ATTENTION_2, TRITON_TUTORIAL
from fastattn.cache import quantize
from fastattn.conformance import Case, make_call
from fastattn.core.arguments import build_problem
from fastattn.kernels.tile_table import TABLE

TENSOR_CORES = {
    80: "mma.sync",
    86: "mma.sync",
    90: "wgmma",
    120: "mma.sync",
    100: "tcgen05.mma",
    "gfx942": "v_mfma",
}
TILED = ("forward_kernel", "keys_kernel", "queries_kernel", "decode_kernel")
RELEASES = [pytest.param(release, marks=pytest.mark.full) for release in ("3.6", "3.8", "3.9")]


def entries():
    """Each entry on its own target. Those for any card go to the smallest, and some to others."""
    places = [(86 if a == "any" else int(a.removeprefix("sm_")), size, w) for a, size, w in TABLE]
    return [*places, (120, 2, 128), ("gfx942", 2, 128), ("gfx942", 2, 512)]


IN_SAMPLE = {
    (90, 2, 128, False),
    (86, 2, 64, False),
}


@pytest.mark.parametrize(
    ("arch", "size", "width", "all_options"),
    [
        pytest.param(*entry, on, marks=() if (*entry, on) in IN_SAMPLE else pytest.mark.full)
        for entry in entries()
        for on in (False, True)
    ],
)
def test_table_entry(compile_calls, arch, size, width, all_options):
    """A kernel that does not fit shared memory raises as it is compiled."""
    dtype = torch.float32 if size == 4 else torch.float16 if all_options else torch.bfloat16
    options = ["all"] if all_options else []
    has_atomics = size == 2 and width <= 128
    judge = has_atomics and not all_options and arch in (80, 86, 90, 120)
    default, deterministic, decoding = compile_calls(
        arch,
        example(width, options, dtype),
        example(width, [*options, "deterministic"], dtype),
        example(width, options, dtype, queries=2),
        judge=judge,
    )
    assert default.kernels["keys_kernel"]["adds_to_dq"] == has_atomics
    assert ("queries_kernel" in deterministic.kernels) == has_atomics
    compiled = [
        item for call in (default, deterministic, decoding) for item in call.kernels.items()
    ]
    names = {name for name, _ in compiled}
    assert {*TILED, "merge_kernel"} <= names
    assert ("dense_bias_kernel" in names) == ("relative_bias_kernel" in names) == all_options
    for name, report in compiled:
        assert report["miscompiles"] == report.get("waste", []) == [], name
        instructions = report["instructions"]
        if size == 4 or name not in TILED:
            assert "tf32" not in instructions
        elif name == "decode_kernel" or width > 256:
            assert instructions & set(TENSOR_CORES.values()), name
        else:
            assert TENSOR_CORES[arch] in instructions, name
            assert ("cp.async.bulk.tensor" in instructions) == (arch in (90, 100, 120)), name


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    ("arch", "width", "option"),
    [
        *((arch, width, "") for arch in (80, 90) for width in (64, 96, 128)),
        (90, 80, ""),
        (80, 64, "mask"),
        (90, 128, "mask"),
        (80, 64, "block mask"),
        (90, 128, "block mask"),
        (80, 128, "deterministic"),
        (90, 128, "deterministic"),
    ],
)
def test_main_loops_are_lean(compile_calls, release, arch, width, option):
    only = ["keys_kernel", "queries_kernel"] if option == "deterministic" else TILED
    problems = [example(width, [option]), *([example(width)] if "mask" in option else [])]
    call, *unmasked = compile_calls(arch, *problems, release=release, only=only, judge=True)
    assert sorted(call.launched) == sorted(call.kernels)
    assert len(call.launched) == 2
    for name, report in call.kernels.items():
        assert report["miscompiles"] == report["waste"] == [], name
        (full, *_), (partial, *_) = report["counts"]
        plain = unmasked[0].kernels[name]["counts"][0][0] if unmasked else full
        assert full <= 1.1 * plain, name
        assert partial <= 1.5 * plain, name
        if report["adds_to_dq"] and width in (64, 128):
            assert plain <= 1.2 * FLASH_ATTENTION_2["backward", width].instructions
        elif name == "forward_kernel" and arch == 90 and width in (64, 128):
            assert plain <= 1.05 * TRITON_TUTORIAL["forward", width].instructions


@pytest.mark.parametrize("release", RELEASES)
def test_every_kernel_is_launched_as_it_was_compiled(compile_calls, release):
    features = ("strides", "blhd"), ("mask", "keys")
    call = make_call(Case(torch.float16, 2, 4, 2, 3, 900, 16, 16, features), "cpu")
    calls = compile_calls(
        90,
        example(16, ["all", "additive mask"]),
        example(16, ["deterministic"]),
        build_problem(call.q, call.k, call.v, **call.options),
        release=release,
    )
    launched = {name.removesuffix("_kernel") for call in calls for name in call.launched}
    assert launched == {
        *("scan", "bound", "transpose", "list_keys", "list_queries", "forward", "decode", "merge"),
        *("prepare", "keys", "round", "queries", "dense_bias", "relative_bias"),
    }
    assert not any(report["miscompiles"] for call in calls for report in call.kernels.values())


@pytest.mark.parametrize("release", RELEASES)
def test_blackwell_takes_descriptors_from_triton_3_8_on(compile_calls, release):
    (call,) = compile_calls(120, example(16), release=release, only=["forward_kernel"])
    has_descriptors = "cp.async.bulk.tensor" in call.kernels["forward_kernel"]["instructions"]
    assert has_descriptors == (release != "3.6")


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "tiles", "faults"),
    [
        (["deterministic"], {"keys": (64, 32, 8, 1)}, ["products, not 256", "asynchronous copy"]),
        ([], {"backward": (64, 64, 4, 2)}, ["spills"]),
    ],
    ids=["idle warps and no pipeline", "too many scores for the registers"],
)
def test_the_gates_catch_waste(compile_calls, options, tiles, faults):
    (call,) = compile_calls(
        80, example(128, options), only=["keys_kernel"], judge=True, tiles=tiles
    )
    for fault in faults:
        assert fault in " ".join(call.kernels["keys_kernel"]["waste"])


def test_lengths_never_compile_anything(compile_calls):
    lengths = [(200, 300), (2, 300), (17, 17), (256, 256), (33, 4097), (16, 16), (1, 1), (1, 9000)]
    options = ["kv_lengths", "q_offset"]
    calls = compile_calls(90, *(example(16, options, torch.float16, *pair) for pair in lengths))
    assert [bool(call.kernels) for call in calls] == [True, True, *[False] * 6]
    assert all(call.launched for call in calls)


@pytest.mark.full
def test_the_strides_of_masks_and_biases_never_compile_anything(compile_calls):
    lengths = [(200, 300), (17, 17), (256, 256), (33, 4097)]
    options = ["mask", "bias"]
    calls = compile_calls(90, *(example(16, options, torch.float16, *pair) for pair in lengths))
    assert [bool(call.kernels) for call in calls] == [True, False, False, False]


@pytest.mark.parametrize(
    ("precision", "torch_allows", "used"),
    [(None, False, False), (None, True, True), ("exact", True, False), ("high", False, True)],
)
def test_fp32_uses_tf32_only_where_it_is_allowed(compile_calls, precision, torch_allows, used):
    problem = example(16, (), torch.float32, queries=1)._replace(precision=precision)
    (call,) = compile_calls(80, problem, only=["decode_kernel"], tf32=torch_allows)
    assert ("tf32" in call.kernels["decode_kernel"]["instructions"]) == used


@pytest.mark.parametrize(
    ("arch", "queries"), [(90, 1), pytest.param(80, 200, marks=pytest.mark.full)]
)
def test_int8_keys_go_from_memory_to_tensor_cores(compile_calls, arch, queries):
    problem = example(64, (), torch.bfloat16, queries=queries)
    (k, k_scales), (v, v_scales) = quantize(problem.k), quantize(problem.v)
    (call,) = compile_calls(arch, problem._replace(k=k, v=v, k_scales=k_scales, v_scales=v_scales))
    kernel = call.kernels["decode_kernel" if queries == 1 else "forward_kernel"]
    assert kernel["instructions"] & {"mma.sync", "wgmma"}
    assert call.launched
