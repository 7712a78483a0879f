"""torch's `linear`, on our kernel wherever that is the faster."""

import contextlib
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import Module, functional

from fastattn import _torch
from fastattn.backends import cpu
from fastattn.core import eager
from fastattn.core.errors import Refusal
from fastattn.host import marks, scope
from fastattn.layers import int8
from fastattn.layers.description import Projection, Weight

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# With no more rows than this, a product waits for memory, whichever instructions it has.
_FEW_ROWS = 16
_FEWEST_WEIGHTS = 2**13  # below this, torch's lower cost for a call decides

_CAPABILITIES = torch.cpu.get_capabilities()
_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
# torch multiplies these with instructions of their own, where our kernel widens them to fp32.
NATIVE_DTYPES = {
    dtype for dtype, names in _INSTRUCTIONS.items() if any(map(_CAPABILITIES.get, names))
}


def why_torch(x: Tensor, tensors: tuple[Tensor | None, ...] = ()) -> str | None:
    """Why the products of x, with these other tensors, are torch's. Gradients are not looked at."""
    if type(x) is Tensor and not x.is_cpu:
        return "it is not on a CPU"
    if not eager.is_plain_eager((x, *tensors)):
        return "the call is traced, or its tensors are not plain ones"
    if _torch.is_any_autocast_enabled():
        return "autocast is on"
    dtype = x.dtype
    if dtype not in DTYPES:
        return f"it is in {dtype}"
    if dtype in NATIVE_DTYPES and x.dim() and x.numel() > _FEW_ROWS * x.shape[-1]:
        return f"torch is faster on this many rows, with this processor's instructions for {dtype}"
    return None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    if is_compiling() or why_torch(x, (weight, bias)) or weight.numel() < _FEWEST_WEIGHTS:
        return functional.linear(x, weight, bias)
    try:
        if not _is_trained(x, weight, bias):
            return cpu.linear(x, Projection((Weight(weight, bias),)))
        # In fp32 our three products gain less than a node in Python costs.
        if x.dtype is not torch.float32:
            return _Linear.apply(x, weight, bias)
    except Refusal:
        pass  # torch takes more shapes, and raises as its callers expect
    return functional.linear(x, weight, bias)


def of_module(
    module: Module,
    name: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    rows: slice | None = None,
) -> Tensor:
    """`linear` with a module's parameter of this name, or with its 8-bit copy if `patch` says so.

    Only these `rows` of the weight and the bias are used.
    """
    rounds = (
        not is_compiling()
        and reads_int8(module)
        and name in _torch.parameters_of(module)
        and not why_torch(x, (weight, bias))
        and not _is_trained(x, weight, bias)
        and weight.dtype is x.dtype
        and weight.numel() > 0
    )
    if rounds:
        copy = int8.copy_of(module, name, weight, bias)
        with contextlib.suppress(Refusal):
            return cpu.linear(x, Projection((copy if rows is None else copy.rows(rows),)))
    return (
        linear(x, weight, bias) if rows is None else linear(x, *Weight(weight, bias).rows(rows)[:2])
    )


def with_int8(x: Tensor, weight: Weight) -> Tensor:
    """Multiplies by a weight that exists only in 8 bits. A tracer gets it widened."""
    if is_compiling() or why_torch(x) or _is_trained(x, x, None):
        assert weight.scales is not None
        return functional.linear(
            x, (weight.matrix * weight.scales[:, None]).to(x.dtype), weight.bias
        )
    return cpu.linear(x, Projection((weight,)))


def reads_int8(module: Module) -> bool:
    # A reentrant checkpoint first runs its function without gradients, and must then repeat it.
    return marks.weights_of(module) == "int8" and not scope.in_autograd_function()


def _is_trained(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = cpu.linear(x, Projection((Weight(weight, bias),)))
        wants_x, wants_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if wants_weight else None, weight if wants_x else None)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        """Takes the gradients through `linear` itself, so that they are differentiable."""
        x, weight = ctx.saved_tensors
        rows = d_out.reshape(-1, d_out.shape[-1])
        return (
            None if weight is None else linear(d_out, weight.T),
            None if x is None else linear(rows.T, x.reshape(-1, x.shape[-1]).T),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )
