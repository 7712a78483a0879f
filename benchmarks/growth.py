"""Shows on the CPU that time grows with the visible scores, and memory with the length.

    python benchmarks/growth.py [--lengths 2048 8192 32768 131072]

Each row is a forward and a backward pass over one causal head of width 64, in fp32.
"""

import argparse
from functools import partial

import torch
from torch import Tensor

import fastattn
from fastattn.bench import machine, timing
from fastattn.cli.options import positive

CPU = torch.device("cpu")
WINDOW = 1024


def step(inputs: list[Tensor], seen: int) -> None:
    out = fastattn.attention(*inputs, window=(seen - 1, 0))
    torch.autograd.grad(out, inputs, out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lengths", type=positive, nargs="+", default=[2048, 8192, 32768, 131072])
    lengths = parser.parse_args().lengths
    # The first call loads code and touches scratch, which is not the memory in question.
    step([torch.randn(1, 1, 1024, 64, requires_grad=True) for _ in range(3)], 1024)
    print(f"{'length':>8}{'keys seen':>11}{'seconds':>10}{'ns a score':>12}{'bytes a token':>15}")
    for length in lengths:
        inputs = [torch.randn(1, 1, length, 64, requires_grad=True) for _ in range(3)]
        for seen in sorted({min(WINDOW, length), length}):
            scores = seen * (seen + 1) // 2 + (length - seen) * seen
            call = partial(step, inputs, seen)
            first, memory = machine.with_peak_memory(partial(timing.seconds_a_call, call, CPU), CPU)
            seconds = first if first > 1 else timing.seconds_a_call(call, CPU, 5)
            each = "?" if memory is None else round(memory / length)
            print(f"{length:8}{seen:11}{seconds:10.3f}{1e9 * seconds / scores:12.2f}{each:>15}")


if __name__ == "__main__":
    main()
