"""Times causal ring attention on ranks of one thread, beside one such process doing it all.

    python benchmarks/ring.py [--ranks 2] [--length 16384]

The lone process calls `fastattn.attention`, so the ring's own costs all count against it.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import fastattn
from fastattn.bench import machine
from fastattn.cli.options import positive
from fastattn.distributed import ring_attention, shard

HEAD_DIM = 64


def step(function: Any, inputs: list[Tensor], backward: bool) -> list[Tensor]:
    with torch.set_grad_enabled(backward):
        out = function(*inputs, causal=True)
    return [out.detach(), *(torch.autograd.grad(out, inputs, out) if backward else ())]


def seconds_until_all_finish(function: Callable[[], object] | None) -> float:
    dist.barrier()
    began = time.perf_counter()
    if function is not None:
        function()
    dist.barrier()
    return time.perf_counter() - began


def run_rank(rank: int, args: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.FileStore(store), rank=rank, world_size=args.ranks)
    torch.manual_seed(0)
    whole = [torch.randn(1, args.heads, args.length, HEAD_DIM).requires_grad_() for _ in range(3)]
    local = [shard(tensor.detach(), 2).requires_grad_() for tensor in whole]
    # The first call loads code, which is not the memory in question.
    step(ring_attention, [tensor[:, :, :8] for tensor in local], backward=True)
    for backward in (False, True):
        alone = partial(step, fastattn.attention, whole, backward) if rank == 0 else None
        ring = partial(step, ring_attention, local, backward)
        found, ring_bytes = machine.with_peak_memory(ring, torch.device("cpu"))
        if alone is not None:
            expected, alone_bytes = machine.with_peak_memory(alone, torch.device("cpu"))
            torch.testing.assert_close(found[0], shard(expected[0], 2))
        pairs = [[seconds_until_all_finish(f) for f in (alone, ring)] for _ in range(args.rounds)]
        if rank == 0:
            times = "".join(f"{statistics.median(t):10.2f}" for t in zip(*pairs, strict=True))
            ratio = statistics.median(one / many for one, many in pairs)
            memory = megabytes(alone_bytes, whole) + megabytes(ring_bytes, local)
            print(f"{'forward+backward' if backward else 'forward':18}{times}{ratio:8.2f}{memory}")
    dist.destroy_process_group()


def megabytes(added: int | None, inputs: list[Tensor]) -> str:
    if added is None:
        return f"{'?':>12}"
    return f"{(added + sum(tensor.nbytes for tensor in inputs)) / 2**20:12.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("ranks", 2), ("length", 16384), ("heads", 2), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=positive, default=default, help="default %(default)s")
    args = parser.parse_args()
    print(f"causal, fp32, 1 x {args.heads} x {args.length} x {HEAD_DIM}, {args.ranks} ranks")
    header = f"{'alone, s':>10}{'ring, s':>10}{'ratio':>8}{'alone, MB':>12}{'a rank, MB':>12}"
    print(" " * 18 + header, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (args, str(Path(folder, "store"))), args.ranks)


if __name__ == "__main__":
    main()
