"""The emulator is strict enough that passing through it means something."""

import re
import subprocess

import pytest
import torch

from csrc.recipes.compiling import CSRC
from fastattn.conformance import Case, Mismatch, make_call, verify
from tests.cuda import building
from tests.cuda.emulation import emulate

SOURCES = sorted(path for path in (CSRC / "cuda").rglob("*.*") if path.name != "hardware.cuh")


@pytest.fixture(scope="module")
def run():
    with building.lock():
        command, machine = building.emulator_command(80), building.machine_objects(80)
        program = building.host_program("small_kernels", command, *machine)
    return lambda name, seed=0: subprocess.check_output([program, name, str(seed)], text=True)


def test_shared_memory_starts_as_nan_in_every_block(run):
    assert run("fresh_memory").split() == ["nan", "nan"]


def test_a_copy_spoils_its_target_at_once_and_lands_only_at_its_wait(run):
    assert run("two_groups").split() == ["nan", "1", "nan", "5", "nan", "0"]


def test_the_seed_shuffles_blocks_warps_and_lanes(run):
    orders = [[int(thread) for thread in run("order", seed).split()] for seed in range(12)]
    assert all(sorted(order) == list(range(128)) for order in orders)
    assert {order[0] // 32 for order in orders} == {0, 1, 2, 3}
    assert len({order[0] % 32 for order in orders}) > 4
    assert run("order", 5) == run("order", 5)


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        ("misaligned_shared", "misaligned shared access"),
        ("misaligned_global", "misaligned global access"),
        ("past_shared", "shared access out of bounds"),
        ("past_global", "global access out of bounds"),
        ("half_a_warp", "wait in different places"),
        ("half_a_block", "others never reach"),
    ],
)
def test_a_fault_stops_the_launch(run, kernel, fault):
    assert fault in run(kernel)


def find_line(file, text, occurrence):
    lines = (CSRC / "cuda" / file).read_text(encoding="utf-8").splitlines()
    return [number for number, line in enumerate(lines, 1) if text in line][occurrence]


PREFILL = Case(torch.float16, 1, 2, 1, queries=60, keys=200)
DECODE = Case(torch.float16, 1, 4, 1, queries=3, keys=300)
TRAINED_BIAS = Case(torch.float16, 1, 1, 1, queries=70, keys=70, features=(("bias", "full"),))


@pytest.mark.parametrize(
    ("case", "file", "call", "occurrence"),
    [
        (PREFILL, "tiles/shared_tiles.cuh", "sync_block()", 0),
        (PREFILL, "tiles/shared_tiles.cuh", "wait_for_copies<", 0),
        (PREFILL, "tiles/shared_tiles.cuh", "sync_block()", 1),
        (PREFILL, "kernels/key_gradients.cu", "wait_for_copies<", 0),
        (PREFILL, "kernels/key_gradients.cu", "sync_block()", 0),
        (DECODE, "kernels/decode.cu", "sync_block()", 0),
        (DECODE, "kernels/decode.cu", "sync_block()", 1),
        (DECODE, "kernels/decode.cu", "wait_for_copies<", 0),
        (DECODE, "kernels/decode.cu", "wait_for_copies<", 1),
        (TRAINED_BIAS, "scores/table_gradients.cuh", "sync_block()", 0),
        (TRAINED_BIAS, "scores/table_gradients.cuh", "sync_block()", 1),
    ],
    ids=str,
)
def test_it_catches_a_removed_barrier_or_wait_in_the_real_kernels(case, file, call, occurrence):
    with emulate() as emulator:
        verify(make_call(case), "cuda")
        removal = emulator.without_call(CSRC / "cuda" / file, find_line(file, call, occurrence))
        with removal, pytest.raises(Mismatch):
            verify(make_call(case), "cuda")


def test_the_fragment_layouts_are_those_of_cute():
    headers = building.package_folder("cutlass_library") / "source" / "include"
    command = [building.nvcc(), "-std=c++17", "-w", f"-I{headers}", f"-I{building.EMULATOR}"]
    with building.lock():
        program = building.host_program("layouts_against_cute", command)
    mma_elements, loaded_bits = (128 + 64 + 128) + 2 * (256 + 128 + 128), 2 * 32 * 128
    assert int(subprocess.check_output([program])) == mma_elements + loaded_bits


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_only_the_thin_header_knows_the_hardware(path):
    built_ins = r"\basm\b|__CUDA|__shared__|__sync|__shfl|threadIdx|blockIdx|<<<|\bcuda[A-Z]"
    assert re.findall(built_ins, path.read_text(encoding="utf-8")) == []
