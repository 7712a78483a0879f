"""What the compiler makes of the kernels, for cards that need not be here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fastattn.kernels.tile_table import TABLE
from tests.targets.triton import require_triton

SHARED_KILOBYTES = {80: 163, 86: 99, 90: 227, 100: 227, 120: 99, "gfx942": 64}
TENSOR_CORES = {
    80: "mma.sync",
    86: "mma.sync",
    90: "wgmma",
    120: "mma.sync",
    100: "tcgen05.mma",
    "gfx942": "v_mfma",
}
MAIN_KERNELS = ("forward_kernel", "queries_kernel", "keys_kernel")


@pytest.fixture(scope="module")
def compile_calls():
    require_triton()
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.triton.ahead_of_time"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], env=environment, **pipes
    ) as child:

        def ask(arch, **request):
            request |= {"arch": arch, "shared": SHARED_KILOBYTES[arch] * 1024}
            print(json.dumps(request), file=child.stdin, flush=True)
            answer = json.loads(child.stdout.readline())
            assert not isinstance(answer, str), answer
            return [{kernel["name"]: kernel for kernel in call} for call in answer]

        yield ask


def entries():
    """Each entry on its own target. Those for any card go to the smallest, and some to others."""
    places = [(86 if a == "any" else int(a.removeprefix("sm_")), size, w) for a, size, w in TABLE]
    return [*places, (120, 2, 128), ("gfx942", 2, 128), ("gfx942", 2, 512)]


IN_SAMPLE = {
    (90, 2, 128, False),
    (90, 2, 64, True),
    (80, 2, 128, False),
    (86, 2, 64, False),
    (100, 2, 128, False),
    (120, 2, 128, False),
    ("gfx942", 2, 128, False),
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
    dtype = "float32" if size == 4 else "float16" if all_options else "bfloat16"
    training, decoding = compile_calls(
        arch, dtype=dtype, head_dim=width, options="all" if all_options else []
    )
    kernels = training | decoding
    assert {*MAIN_KERNELS, "decode_kernel", "merge_kernel"} <= set(kernels)
    assert ("dense_bias_kernel" in kernels) == ("relative_bias_kernel" in kernels) == all_options
    assert max(kernel["shared"] for kernel in kernels.values()) <= SHARED_KILOBYTES[arch] * 1024
    for name in (*MAIN_KERNELS, "decode_kernel"):
        instructions = set(kernels[name]["instructions"])
        if size == 4:
            assert "tf32" not in instructions
        elif name == "decode_kernel" or width > 256:
            assert instructions & set(TENSOR_CORES.values()), name
        else:
            assert TENSOR_CORES[arch] in instructions, name
            assert ("cp.async.bulk.tensor" in instructions) == (arch in (90, 100, 120)), name
        if size == 2 and width <= 128 and not all_options and arch != "gfx942":
            assert kernels[name]["spilled"] == 0, name


def test_lengths_never_compile_anything(compile_calls):
    lengths = [(200, 300), (2, 300), (17, 17), (256, 256), (33, 4097), (16, 16), (1, 1), (1, 9000)]
    options = ["kv_lengths", "q_offset"]
    calls = compile_calls(90, dtype="float16", head_dim=16, options=options, lengths=lengths)
    assert [bool(call) for call in calls] == [True, True, *[False] * 6]


@pytest.mark.full
def test_the_strides_of_masks_and_biases_never_compile_anything(compile_calls):
    lengths = [(200, 300), (17, 17), (256, 256), (33, 4097)]
    options = ["mask", "bias"]
    calls = compile_calls(90, dtype="float16", head_dim=16, options=options, lengths=lengths)
    assert [bool(call) for call in calls] == [True, False, False, False]


@pytest.mark.parametrize("allowed", [False, True])
def test_fp32_uses_tf32_only_when_torch_allows_it(compile_calls, allowed):
    request = {"dtype": "float32", "head_dim": 16, "lengths": [(1, 300)], "tf32": allowed}
    (kernels,) = compile_calls(80, **request)
    assert ("tf32" in kernels["decode_kernel"]["instructions"]) == allowed
