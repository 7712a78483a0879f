"""The layer kernels' steps in torch's own operations, and the rule that judges them."""

import pytest
import torch
from torch.nn import functional as F

from fastattn.conformance.tolerance import assert_within_tolerance
from fastattn.layers.description import Activation, Norm
from tests.targets import cpu

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ACTIVATIONS = {
    Activation.NONE: lambda x: x,
    Activation.RELU: F.relu,
    Activation.GELU: lambda x: x * torch.special.ndtr(x.double()).to(x.dtype),
    Activation.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
    Activation.SILU: F.silu,
    Activation.QUICK_GELU: lambda x: x * torch.sigmoid(1.702 * x),
}
each_instruction_set = pytest.mark.parametrize("target", cpu.TARGETS, ids=lambda t: t.name)


def new_norm(kind, width, dtype):
    weight, bias = (1 + torch.randn(width) / 4).to(dtype), torch.randn(width).to(dtype)
    return {
        None: None,
        "layer": Norm(weight, bias, 1e-5, True),
        "bare": Norm(None, None, 1e-3, True),
        "rms": Norm(weight, None, 1e-6, False),
        "offset": Norm(bias, None, 1e-6, False, 1.0),
    }[kind]


def normalised(x, norm):
    if norm is None:
        return x
    x = x - x.mean(-1, keepdim=True) if norm.centres else x
    wide = x.float() if x.itemsize < 4 else x
    x = (wide * (wide.square().mean(-1, keepdim=True) + norm.eps).rsqrt()).to(x.dtype)
    x = x if norm.weight is None else x * (norm.weight.to(x.dtype) + norm.weight_offset)
    return x if norm.bias is None else x + norm.bias.to(x.dtype)


def projected(x, projection, residual, dtype):
    x, results = normalised(x.to(dtype), projection.norm_before), []
    for matrix, bias, scales in projection.weights:
        matrix = matrix if scales is None else matrix * scales.double()[:, None]
        results.append(F.linear(x, matrix.to(dtype), None if bias is None else bias.to(dtype)))
    y, activate = torch.cat(results, -1), ACTIVATIONS[projection.activation]
    half = y.shape[-1] // 2
    y = activate(y[..., :half]) * y[..., half:] if projection.is_gated else activate(y)
    y = y if projection.gain is None else y * projection.gain.to(dtype)
    y = normalised(y, projection.norm_after)
    return normalised(y if residual is None else y + residual.to(dtype), projection.norm_of_sum)


def assert_right(found, formula):
    """`formula` takes a dtype."""
    assert_within_tolerance("the result", found, formula(torch.float64), formula(found.dtype))
