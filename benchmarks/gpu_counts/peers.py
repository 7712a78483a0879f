"""The counts that ours stand beside: bf16, by (pass, head dim)."""

from benchmarks.gpu_counts.loops import Counts

# For sm_80, read from the library of torch 2.14.1.
FLASH_ATTENTION_2 = {
    ("forward", 64): Counts(410, 64, 18),
    ("forward", 128): Counts(607, 128, 40),
    ("backward", 64): Counts(769, 160, 72),
    ("backward", 128): Counts(1103, 320, 144),
}
# Triton's fused-attention tutorial for sm_90, compiled by Triton 3.6.
TRITON_TUTORIAL = {
    ("forward", 64): Counts(304, 64, 0),
    ("forward", 128): Counts(245, 128, 0),
}
