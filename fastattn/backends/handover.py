"""Says which calls a converted model leaves to torch, so that converting it never slows it."""

from typing import Literal

import torch
from torch import Tensor

from fastattn.core.problem import MAX_HEAD_DIM

# What a call asks beyond q, k and v. "masked" may have tiles to skip: a mask, a window, lengths or
# packing. "bias" adds to every score. "unfused" is what no kernel of torch's has: softcap, sinks.
Work = Literal["dense", "causal", "masked", "bias", "unfused"]

_HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))


def why_torch(q: Tensor, k: Tensor, v: Tensor, work: Work, dropout_p: float = 0.0) -> str | None:
    """Why a converted model should leave this call to torch, or None if it is ours."""
    if not (0 < q.size(-1) <= MAX_HEAD_DIM and 0 < v.size(-1) <= MAX_HEAD_DIM):
        return f"our kernels take head dims from 1 to {MAX_HEAD_DIM}"
    if q.is_cpu:
        if _HAS_AMX and work in ("dense", "causal") and not dropout_p:
            is_bf16 = _dtype_in_use(q) == torch.bfloat16
            return "torch runs dense bf16 on this processor's AMX units" if is_bf16 else None
        return None
    if q.is_meta:
        return None
    if not q.is_cuda or q.dtype == torch.float64:
        return f"we have no fused kernel for {q.dtype} on {q.device.type}"
    if work == "unfused":
        return None
    if _dtype_in_use(q) == torch.float32:
        return "torch's fp32 kernel uses tensor cores, and ours does not"
    return None if work == "masked" else "it has no tiles to skip that torch would compute"


def work_of(mask: Tensor | None, causal: bool = False) -> Work:
    """The work of a call with this bool or additive mask. One that is trained hides nothing."""
    if mask is None:
        return "causal" if causal else "dense"
    return "bias" if mask.requires_grad else "masked"


def _dtype_in_use(q: Tensor) -> torch.dtype:
    kind = "cpu" if q.is_cpu else "cuda"
    is_cast = q.dtype != torch.float64 and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else q.dtype
