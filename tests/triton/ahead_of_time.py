"""Sends calls through the real compiler and launchers, and runs no kernel.

This is a program of its own, since a process that has loaded the interpreter cannot compile. It
reads pickled requests, and answers each with what the compiler made, or a traceback.
"""

import os
import pickle
import re
import sys
import traceback
from unittest import mock

import torch
import triton

from benchmarks.gpu_counts.stand_in import StandIn
from benchmarks.gpu_counts.triton_kernels import TILED_KERNELS, Compiler
from fastattn.kernels.structs import Tiles
from fastattn.kernels.tiles import default


def describe(built, judge):
    compiled = built.compiled
    assembly = compiled.asm["ptx" if "ptx" in compiled.asm else "amdgcn"]
    instructions = r"wgmma|tcgen05\.mma|mma\.sync|v_mfma|cp\.async\.bulk\.tensor|tf32"
    report = {
        "instructions": set(re.findall(instructions, assembly)),
        "multiplies_integers": bool(re.search(r"mma\S*\.s32\.s8\.s8", assembly)),
        "atomics": set(re.findall(r"\b(?:atom|red)\.\S*\.(\w+)\s", assembly)),
        "adds_to_dq": built.adds_to_dq,
    }
    report["miscompiles"] = built.miscompiles() if "wgmma" in report["instructions"] else []
    if judge and compiled.name in TILED_KERNELS:
        report |= {"waste": built.waste(), "counts": list(map(tuple, built.counts()))}
    return report


def take(arch, problems, only=None, judge=False, tf32=False, tiles=None):
    """For each problem: reports on the kernels that it newly compiled, and its checked launches."""
    device = StandIn(arch, only) if isinstance(arch, int) else Compiler(arch, only)
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    answers = []

    def choose(slot):
        return Tiles(*tiles[slot.kernel]) if slot.kernel in (tiles or {}) else default(slot)

    for problem in problems:
        device.launched = []
        is_forward_only = problem.is_paged or problem.is_quantized or problem.precision == "int8"
        with_backward = problem.max_q > 16 and not is_forward_only
        with mock.patch("fastattn.kernels.tiles.choose", choose):
            built = device.take(problem, with_backward)
        reports = {each.compiled.name: describe(each, judge) for each in built}
        answers.append((reports, device.launched))
    return answers


if __name__ == "__main__":
    # Compilers print to standard output.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    answer = triton.__version__
    while True:
        pickle.dump(answer, answers)
        answers.flush()
        if not sys.stdin.buffer.peek(1):
            break
        request = pickle.load(sys.stdin.buffer)
        try:
            answer = take(**request)
        except Exception:
            answer = traceback.format_exc()
