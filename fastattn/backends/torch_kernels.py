"""Asks torch which of its own kernels it would run for a call.

Its rule changes with the release, the card, cuDNN and `sdpa_kernel`, so we keep no copy of it.
"""

import operator
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from fastattn import _torch
from fastattn.backends import isolation
from fastattn.core import eager
from fastattn.core.problem import Problem

_SAMPLE_LENGTH = 128


def chosen_for(p: Problem, mask_rank: int) -> SDPBackend:
    """The kernel that torch's SDPA would run for `p`, given a mask of this rank."""
    mask = p.bias if p.mask is None else p.mask
    # torch does not treat a causal bias that aligns the last query and key as `is_causal`.
    # The branch turns a symbolic answer into a constant.
    is_causal = True if p.right == 0 and p.q_offset == 0 else False  # noqa: SIM210
    if eager.is_plain_eager((p.q, p.k, p.v, mask)):
        if mask is not None and mask_rank < 4:
            mask = mask[(0,) * (4 - mask_rank)]
        return _KERNELS[_choice(p.q, p.k, p.v, mask, p.dropout_p, is_causal)]
    # A tracer cannot record the question, and must get no guard on the lengths.
    numbers = mask_rank, p.heads, p.kv_heads, p.q.shape[3], p.v.shape[3]
    rank, *sizes = [operator.index(number) for number in numbers]
    is_trained = p.q.requires_grad or p.k.requires_grad or p.v.requires_grad
    mask_form = None if mask is None else (min(rank, 4), mask.dtype, mask.requires_grad)
    options = is_trained and torch.is_grad_enabled(), mask_form, p.seed is not None, is_causal
    return _KERNELS[_choice_for_a_sample(p.q.device, p.q.dtype, *sizes, *options)]


_KERNELS = {kernel.value: kernel for kernel in SDPBackend.__members__.values()}


def _choice(q: Any, k: Any, v: Any, mask: Any, dropout_p: float, is_causal: bool) -> int:
    is_grouped = q.shape[1] != k.shape[1]
    try:
        return _torch.fused_sdp_choice(q, k, v, mask, dropout_p, is_causal, enable_gqa=is_grouped)
    except RuntimeError:  # `sdpa_kernel` allows none that takes the call
        return SDPBackend.ERROR.value


@_torch.constant_when_compiled
def _choice_for_a_sample(device: torch.device, *traits: Any) -> int:
    if device.type == "cuda" and not torch.cuda.is_available():
        return SDPBackend.ERROR.value  # the GPU is only being traced for
    return isolation.in_new_thread(_sample_choice, device, *traits)


def _sample_choice(
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    kv_heads: int,
    head_dim: int,
    value_dim: int,
    is_trained: bool,
    mask_form: tuple[int, torch.dtype, bool] | None,
    has_dropout: bool,
    is_causal: bool,
) -> int:
    def sample(*shape: int, dtype: torch.dtype = dtype, is_trained: bool = is_trained) -> Any:
        row = torch.empty(shape[-1:], device=device, dtype=dtype, requires_grad=is_trained)
        return row.expand(shape)

    sizes = (heads, head_dim), (kv_heads, head_dim), (kv_heads, value_dim)
    q, k, v = (sample(1, count, _SAMPLE_LENGTH, width) for count, width in sizes)
    mask = None
    if mask_form is not None:
        shape = (1, 1, _SAMPLE_LENGTH, _SAMPLE_LENGTH)[4 - mask_form[0] :]
        mask = sample(*shape, dtype=mask_form[1], is_trained=mask_form[2])
    return _choice(q, k, v, mask, 0.5 * has_dropout, is_causal)
