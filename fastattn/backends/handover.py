"""Says which calls a converted model leaves to torch, so that converting it never slows it."""

import functools
import math
import operator

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_exporting
from torch.jit import is_tracing

from fastattn import _torch, backends
from fastattn.backends import cards, choice, tuning, verdicts
from fastattn.backends.tuning import Work
from fastattn.core.problem import MAX_GPU_HEAD_DIM, MAX_HEAD_DIM
from fastattn.core.variants import FEW_QUERIES, Variant

__all__ = ["Work", "is_for_another_runtime", "why_torch", "work_of"]

_HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))
_ONE_TILE = 64  # keys
_NO_TILES_TO_SKIP = "it has no tiles to skip, and fastattn tune has not timed it on this card"


def why_torch(q: Tensor, k: Tensor, v: Tensor, work: Work, dropout_p: float = 0.0) -> str | None:
    """Why a converted model should leave this call to torch, or None if it is ours.

    A call that is replayed, as activation checkpointing does, gets the same answer.
    """
    if is_for_another_runtime():
        return "it is being traced for a runtime that does not know our operator"
    widest = MAX_HEAD_DIM if q.is_cpu else MAX_GPU_HEAD_DIM
    if not (0 < q.size(-1) <= widest and 0 < v.size(-1) <= widest):
        return f"our kernels take head dims from 1 to {widest}"
    if q.is_cpu:
        if _HAS_AMX and work in ("dense", "causal") and not dropout_p:
            is_bf16 = _dtype_in_use(q) == torch.bfloat16
            return "torch runs dense bf16 on this processor's AMX units" if is_bf16 else None
        return None
    if q.is_meta:
        return None
    if not q.is_cuda or q.dtype == torch.float64:
        return f"we have no fused kernel for {q.dtype} on {q.device.type}"
    return _why_torch_on_a_gpu(q, k, v, work, dropout_p)


def is_for_another_runtime() -> bool:
    """Whether the call is traced for ONNX, or by `torch.jit.trace`, as for OpenVINO."""
    return is_tracing() or (is_exporting() and torch.onnx.is_in_onnx_export())


def work_of(mask: Tensor | None, causal: bool = False) -> Work:
    """The kind of work under this bool or additive mask. A trained one hides nothing."""
    if mask is None:
        return "causal" if causal else "dense"
    return "bias" if mask.requires_grad else "masked"


def _dtype_in_use(q: Tensor) -> torch.dtype:
    kind = "cpu" if q.is_cpu else "cuda"
    is_cast = q.dtype != torch.float64 and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else q.dtype


def _why_torch_on_a_gpu(
    q: Tensor, k: Tensor, v: Tensor, work: Work, dropout_p: float
) -> str | None:
    # Lengths may be symbolic or ragged. Then the call counts as long, so that they get no guard.
    has_lengths = not (is_compiling() or q.is_nested)
    decoding = has_lengths and q.size(-2) <= FEW_QUERIES
    # A reentrant checkpoint runs a call without gradients first, and must drop the same entries.
    training = dropout_p > 0 or q.requires_grad or k.requires_grad or v.requires_grad
    dims = operator.index(q.size(-1)), operator.index(v.size(-1))
    call = q.device, _dtype_in_use(q), *dims
    reason, least_scores, least_keys = _rule(*call, work, decoding, bool(training))
    if least_scores == math.inf:
        return reason
    if has_lengths and (
        k.size(-2) < least_keys or q.numel() // dims[0] * k.size(-2) < least_scores
    ):
        return reason
    return _why_no_kernel(*call)


@_torch.constant_when_compiled
def _rule(
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    value_dim: int,
    work: Work,
    decoding: bool,
    training: bool,
) -> tuple[str, float, int]:
    """A reason to leave calls to torch, and the scores and keys below which it applies."""
    card = cards.at(device)
    tuned = card and tuning.for_card(card)
    kind = tuning.kind_of(work, dtype, max(head_dim, value_dim), decoding, training)
    if tuned and (least := _least_scores(tuned, kind)) is not None:
        return "fastattn tune measured torch faster for such calls on this card", least, 0
    # Only torch's flash kernel pads its rows to 16 bytes, and it takes no mask, bias or fp32.
    is_flash = dtype.itemsize == 2 and work in ("dense", "causal") and head_dim == value_dim <= 256
    if work == "unfused" or ((head_dim | value_dim) * dtype.itemsize % 16 and not is_flash):
        return "", 0, 0
    if dtype == torch.float32:
        return "torch's fp32 kernel uses tensor cores, and ours does not", math.inf, 0
    return _NO_TILES_TO_SKIP, 0 if work == "masked" else math.inf, _ONE_TILE + 1


_least_scores = functools.cache(tuning.Tuning.least_scores)


@_torch.constant_when_compiled
def _why_no_kernel(
    device: torch.device, dtype: torch.dtype, head_dim: int, value_dim: int
) -> str | None:
    """Why no GPU back end runs the commonest variant, with a padding mask, or None. Torch then
    beats our fallback, the formula."""
    card = cards.at(device)
    if card is None:
        return "there is no GPU here to check our kernels on"
    variant = Variant(device, dtype, head_dim, value_dim, mask=(False, False, True))
    refusals = []
    for name, _ in choice.gpu_candidates(card, variant):
        refusal = verdicts.refusal(name, card, variant)
        if refusal is None:
            return None
        refusals.append(backends.cannot_run(name, refusal))
    return "; ".join(refusals)
