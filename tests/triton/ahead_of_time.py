"""Sends calls through the real launchers to a device that compiles and runs nothing.

This is a program of its own, since a process that has loaded the interpreter cannot compile. It
reads one JSON request a line, and answers each with what the compiler made, or a traceback.
"""

import json
import re
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastattn.core.arguments import build_problem
from fastattn.core.problem import Wanted
from fastattn.kernels import backward, decode, devices, forward


class Compiler(devices.Device):
    def __init__(self, arch, shared):
        target = GPUTarget("hip", arch, 64) if arch == "gfx942" else GPUTarget("cuda", arch, 32)
        super().__init__(target, shared, processors=132, cache=50 * 2**20)

    def run(self, compiled, programs, args):
        pass


def make_problem(dtype, head_dim, options, queries, keys):
    def normal(*shape):
        return torch.randn(shape).to(dtype)

    q, k = normal(2, 4, queries, head_dim), normal(2, 2, keys, head_dim)
    every = {
        "mask": torch.ones(2, 1, queries, keys, dtype=torch.bool),
        "bias": torch.randn(1, 4, queries, keys),
        "window": (100, 3),
        "q_offset": [1, 2],
        "q_lengths": [1, queries],
        "kv_lengths": [1, keys],
        "softcap": 30.0,
        "alibi_slopes": torch.rand(4),
        "relative_bias": normal(4, 9),
        "sinks": normal(4),
        "dropout_p": 0.1,
    }
    chosen = every if options == "all" else {name: every[name] for name in options}
    return build_problem(q, k, k, causal=True, **chosen)


def describe(compiled):
    report = {"name": compiled.name, "shared": compiled.metadata.shared}
    report["stages"] = compiled.metadata.num_stages
    assembly = compiled.asm["ptx" if "ptx" in compiled.asm else "amdgcn"]
    instructions = r"wgmma|tcgen05\.mma|mma\.sync|v_mfma|cp\.async\.bulk\.tensor|tf32"
    report["instructions"] = sorted(set(re.findall(instructions, assembly)))
    if "cubin" in compiled.asm:
        with tempfile.TemporaryDirectory() as folder:
            binary = Path(folder, "kernel.cubin")
            binary.write_bytes(compiled.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary]
            usage = subprocess.check_output(command, text=True)
        registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
        report |= {"registers": int(registers), "spilled": int(stack)}
    return report


def compile_calls(
    arch, shared, dtype, head_dim, options=(), lengths=((200, 300), (2, 300)), tf32=False
):
    """What is compiled for each pair of lengths in turn. Few queries take no backward pass."""
    device, reports = Compiler(arch, shared), []
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    with mock.patch.object(devices, "device_at", return_value=device):
        for queries, keys in lengths:
            known = len(device.kernels)
            problem = make_problem(getattr(torch, dtype), head_dim, options, queries, keys)
            if queries <= decode.MAX_QUERIES:
                decode.decode(problem)
            else:
                result = forward.forward(problem)
                backward.backward(problem, result, result.out, None, Wanted(*[True] * 6))
            reports.append([describe(kernel) for kernel in list(device.kernels.values())[known:]])
    return reports


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            answer = compile_calls(**json.loads(line))
        except Exception:
            answer = traceback.format_exc()
        print(json.dumps(answer), flush=True)
