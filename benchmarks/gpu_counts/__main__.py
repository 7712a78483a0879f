"""Prints the counts of our GPU kernels' main loops beside FlashAttention-2's. It needs no GPU."""

import argparse
import functools
import time
import timeit
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
import triton

from benchmarks.gpu_counts import cuda_kernels, peers
from benchmarks.gpu_counts.examples import example
from benchmarks.gpu_counts.loops import Counts
from benchmarks.gpu_counts.stand_in import StandIn
from benchmarks.gpu_counts.triton_kernels import TILED_KERNELS, Compiler
from fastattn.backends import triton as backend

Row = tuple[str, Mapping[tuple[str, int], Counts]]  # its title, and counts by (pass, head dim)
PASSES = ("forward", "backward")


def peer_rows(library: Path) -> Iterator[Row]:
    counted = peers.flash_attention_2(library) if library.exists() else None
    source = f"counted in {library.name}" if counted else "recorded from torch 2.14.1"
    yield f"FlashAttention-2, sm_80, {source}", counted or peers.FLASH_ATTENTION_2
    yield "Triton's tutorial, sm_90, recorded with Triton 3.6", peers.TRITON_TUTORIAL


def triton_rows(arch: int, head_dims: list[int]) -> Iterator[Row]:
    @functools.cache
    def count(option: str) -> list[dict[tuple[str, int], Counts]]:
        """Of full tiles, then of partial ones. The kernels of a pass are added up."""
        tiles: list[dict[tuple[str, int], Counts]] = [{}, {}]
        for head_dim in head_dims:
            for built in Compiler(arch, TILED_KERNELS).take(example(head_dim, [option])):
                key = "forward" if built.compiled.name == "forward_kernel" else "backward", head_dim
                for found, counts in zip(tiles, built.counts(), strict=True):
                    found[key] = Counts(
                        *map(sum, zip(counts, found.get(key, (0, 0, 0)), strict=True))
                    )
        return tiles

    title = f"Triton {triton.__version__}, sm_{arch}"
    yield title, count("")[0]
    yield f"{title}, full tile of a mask", count("mask")[0]
    yield f"{title}, partial tile of a mask", count("mask")[1]
    yield f"{title}, full tile of a block mask", count("block mask")[0]
    yield f"{title}, partial tile of a block mask", count("block mask")[1]
    yield f"{title}, deterministic", count("deterministic")[0]


def host_microseconds() -> dict[str, float]:
    """From the back end's entry to the driver, which is a stand-in. CPU time, best of 100 runs."""
    problems = {"forward": example(64), "decode with a merge": example(64, queries=1, keys=4000)}
    device, times = StandIn(90), {}
    device.checks = False
    with device.in_use():
        for name, problem in problems.items():
            call = functools.partial(backend.forward, problem, with_stats=False)
            runs = timeit.repeat(call, timer=time.thread_time, number=20, repeat=100)
            times[name] = min(runs) / 20 * 1e6
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_counts", description=__doc__)
    parser.add_argument("--head-dims", type=int, nargs="+", default=[64, 128])
    parser.add_argument("--archs", type=int, nargs="+", choices=(80, 86, 90, 120), default=[80, 90])
    parser.add_argument(
        "--torch-library",
        type=Path,
        default=Path(torch.__file__).parent / "lib" / "libtorch_cuda.so",
        help="where to count FlashAttention-2; default: this torch's, if it is a CUDA build",
    )
    args = parser.parse_args()
    # Compiled first, so that the build's messages stay out of the table.
    cuda_rows = [row for arch in args.archs for row in cuda_kernels.rows(arch, args.head_dims)]
    columns = [(kind, head_dim) for kind in PASSES for head_dim in args.head_dims]
    print("bf16, for a warp and 1,024 scores: instructions / m16n8k16 products / LDSM\n")
    print("| |", *(f"{kind}, D={head_dim} |" for kind, head_dim in columns))
    print("| --- |", *["--- |"] * len(columns))
    groups = [peer_rows(args.torch_library), iter(cuda_rows)]
    groups += [triton_rows(arch, args.head_dims) for arch in args.archs]
    for group in groups:
        for title, counts in group:
            print(f"| {title} |", *(f"{counts.get(key, '')} |" for key in columns), flush=True)
    times = ", ".join(f"{name} {took:.0f} µs" for name, took in host_microseconds().items())
    print(f"\nHost time of a Triton call on sm_90, over the stand-in driver: {times}")


if __name__ == "__main__":
    main()
