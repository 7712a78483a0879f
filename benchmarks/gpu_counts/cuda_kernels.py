"""Compiles the CUDA C++ kernels with nvcc, and counts their main loops."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_counts.loops import ASYNCHRONOUS_COPIES, PRODUCTS, Counts, Loop, main_loops
from benchmarks.gpu_counts.sass import Kernel, read_kernels
from csrc.recipes import cuda as recipe
from csrc.recipes.compiling import CSRC, Unit, compile_units

TILED_KERNELS = ("forward", "key_gradients", "query_gradients")
BUCKETS = (64, 80, 96, 128, 256)
# What a trip through a main loop must take in, as regular expressions for `main_loops`. A plain
# kernel loads 64 bits or more only from a packed mask, and 16 only from a bias.
FULL_TILE = "|".join((*PRODUCTS, *ASYNCHRONOUS_COPIES, r"REDG?\.", "STS"))
PARTIAL_TILE = rf"{FULL_TILE}|LDG\.E\.(64|128)"
BIASED_TILE = rf"{FULL_TILE}|LDG\.E\.U16"

_MANGLED = re.compile(r"\d([a-z_]+)_kernel.*?KernelTraits.*?(Half|BFloat16)ELi(\d+)ELb([01])E")
_NARROW_DISPATCH = """#include "cuda/launch/dispatch.cuh"
template <class Run> void with_chosen_variants(Run run) {{
  using namespace fastattn::gpu;
  {calls}
}}
#define with_variant(problem, general, ...) with_chosen_variants(__VA_ARGS__)
#define with_decode_variant(problem, ...) with_chosen_variants(__VA_ARGS__)
"""


class KernelTraits(NamedTuple):
    """As in csrc/cuda/launch/dispatch.cuh."""

    element: str  # "Half" or "BFloat16"
    dim: int
    general: bool


def compile_kernel(
    name: str, architecture: int, variants: Sequence[KernelTraits] | None, folder: Path
) -> dict[KernelTraits, Kernel]:
    """The machine code of csrc/cuda/kernels/`name`.cu. With no `variants`, of all that it has."""
    folder = folder / f"{name}-sm_{architecture}"
    command = [*recipe.nvcc_command(recipe.find_nvcc()), f"-arch=sm_{architecture}"]
    if variants is not None:
        calls = (
            f"run(KernelTraits<{v.element}, {v.dim}, {int(v.general)}>{{}});" for v in variants
        )
        text, header = _NARROW_DISPATCH.format(calls=" ".join(calls)), folder / "variants.cuh"
        if not header.exists() or header.read_text(encoding="utf-8") != text:
            folder.mkdir(parents=True, exist_ok=True)
            header.write_text(text, encoding="utf-8")
        command += ["-include", str(header)]
    (binary,) = compile_units([Unit(name, CSRC / f"cuda/kernels/{name}.cu", command)], folder)
    return {
        KernelTraits(parts[2], int(parts[3]), parts[4] == "1"): kernel
        for kernel in read_kernels(Path(binary))
        if (parts := _MANGLED.search(kernel.name))
    }


def main_loop(kernel: Kernel, through: str = FULL_TILE) -> Loop:
    (loop,) = main_loops(kernel, through)
    return loop


def count(kernel: Kernel, through: str = FULL_TILE) -> Counts:
    """A thread takes one exponential a score, and online softmax up to four more for its rows."""
    loop = main_loop(kernel, through)
    exponentials = sum(i.mnemonic == "MUFU.EX2" for i in loop.trip)
    return loop.counts(scores=exponentials // 8 * 8 * 32)


def rows(
    architecture: int, head_dims: Sequence[int]
) -> Iterator[tuple[str, dict[tuple[str, int], Counts]]]:
    """The titles and counts, by (pass, head dim), that `make gpu-counts` prints."""
    title = f"CUDA C++, sm_{architecture}"
    try:
        recipe.find_nvcc()
    except recipe.CannotBuild as reason:
        yield f"{title}: {reason}", {}
        return
    variants = [KernelTraits("BFloat16", dim, False) for dim in head_dims if dim in BUCKETS]
    folder = CSRC.parent / "build" / "gpu-counts"
    passes = {
        step: compile_kernel(name, architecture, variants, folder)
        for step, name in (("forward", "forward"), ("backward", "key_gradients"))
    }
    for tile, through in [
        ("no mask, or a full tile of one", FULL_TILE),
        ("partial tile of a mask", PARTIAL_TILE),
        ("tile of a 16-bit bias", BIASED_TILE),
    ]:
        counts = {
            (step, v.dim): count(kernels[v], through)
            for step, kernels in passes.items()
            for v in variants
        }
        yield f"{title}, {tile}", counts
