"""The counts that ours stand beside: bf16, by (pass, head dim)."""

from pathlib import Path

from benchmarks.gpu_counts.loops import Counts, main_loops
from benchmarks.gpu_counts.sass import read_kernels

# The causal kernels for sm_80, read from the library of torch 2.14.1.
FLASH_ATTENTION_2 = {
    ("forward", 64): Counts(410, 64, 18),
    ("forward", 128): Counts(607, 128, 40),
    ("backward", 64): Counts(768, 160, 72),
    ("backward", 128): Counts(1103, 320, 144),
}
# Triton's fused-attention tutorial for sm_90, compiled by Triton 3.6.
TRITON_TUTORIAL = {
    ("forward", 64): Counts(304, 64, 0),
    ("forward", 128): Counts(245, 128, 0),
}

# The bf16 kernels that an A100 runs: the first template arguments of their traits, which are
# the head dim, queries and keys of a tile, warps, and in backward the warps' layouts.
_TRAITS = {
    ("forward", 64): (64, 128, 128, 4),
    ("forward", 128): (128, 128, 64, 4),
    ("backward", 64): (64, 128, 128, 8, 4, 4, 4),
    ("backward", 128): (128, 64, 128, 8, 2, 4, 2),
}


def flash_attention_2(library: Path) -> dict[tuple[str, int], Counts] | None:
    """Counted in torch's `libtorch_cuda.so`, or None if that lacks one of the kernels."""
    names = {key: _mangled(key[0], traits) for key, traits in _TRAITS.items()}
    kernels = {k.name: k for k in read_kernels(library, "sm_80", list(names.values()))}
    if set(names.values()) - kernels.keys():
        return None
    found = {}
    for key, (_, queries, keys, warps, *_) in _TRAITS.items():
        # Forward has a loop for the tiles that it masks, too.
        found[key] = min(
            loop.counts(queries * keys / warps) for loop in main_loops(kernels[names[key]])
        )
    return found


def _mangled(kind: str, traits: tuple[int, ...]) -> str:
    """Causal, with no dropout, window, ALiBi or soft cap, and sizes that fill the tiles."""
    numbers = [f"Li{n}E" for n in traits]
    kernel, short, last_flags = (
        ("16flash_fwd_kernel", "fwd", "Lb0ELb0E")
        if kind == "forward"
        else ("44flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel", "bwd", "Lb0E")
    )
    return (
        f"_ZN13pytorch_flash{kernel}I23Flash_{short}_kernel_traitsI{''.join(numbers)}Lb0ELb0E"
        f"N7cutlass10bfloat16_tE19Flash_kernel_traitsI{''.join(numbers[:4])}S3_EE"
        f"Lb0ELb1ELb0ELb0ELb1ELb1E{last_flags}EEvNS_16Flash_{short}_paramsE"
    )
