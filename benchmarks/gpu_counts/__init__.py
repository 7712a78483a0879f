"""Counts the instructions in the main loops of GPU kernels, with no GPU.

    for kernel in read_kernels(Path("kernels.cubin")):
        for loop in main_loops(kernel):
            print(kernel.name, loop.counts(scores=1024), loop.opcodes["LDGSTS"])

Counts guard against waste. They are no speed: they miss latency, bank conflicts and caches.
"""

from benchmarks.gpu_counts.loops import Counts, Loop, main_loops
from benchmarks.gpu_counts.sass import Instruction, Kernel, parse_kernels, read_kernels
from benchmarks.gpu_counts.wgmma import miscompiles

__all__ = [
    "Counts",
    "Instruction",
    "Kernel",
    "Loop",
    "main_loops",
    "miscompiles",
    "parse_kernels",
    "read_kernels",
]
