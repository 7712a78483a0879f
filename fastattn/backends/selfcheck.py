"""Runs one kernel variant on a small input, and compares it with the formula in fp64 on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastattn import backends
from fastattn.backends.variants import Variant, small_problem
from fastattn.core.problem import Problem, Wanted

# Of a result's scale. This check looks for broken code, and must never turn down a sound kernel
# on a card that we have not seen, so it is looser than the conformance rule. It allows for TF32.
_ALLOWED_EPS = 8
# The errors that docs/precision.md states for "int8": of the whole output on random inputs, and of
# any row, against the weighted mean of its values' norms.
_INT8_TYPICAL, _INT8_BOUND = 0.03, 0.15
_TABLES = ("the gradient of bias", "the gradient of relative_bias", "the gradient of sinks")


class Declined(Exception):
    """The back end says that it does not take the variant."""


def find_fault(backend: str, variant: Variant) -> str | None:
    """Which result is wrong and by how much, or None. It uses no autograd on the device."""
    small = small_problem(variant)
    problem = _map_tensors(small, lambda tensor: tensor.to(variant.device))
    if reason := backends.load(backend).unsupported(problem):
        raise Declined(reason)
    shape, generator = (*small.q.shape[:3], variant.value_dim), torch.Generator("cpu")
    d_out = torch.randn(shape, generator=generator.manual_seed(1), device="cpu").to(variant.dtype)
    found = _results(backend, problem, d_out.to(variant.device), variant)
    wide = _map_tensors(small, lambda x: x.double() if x.is_floating_point() else x)
    exact = _results("reference", wide, d_out.double(), variant)

    is_int8 = (
        small.precision == "int8" and backends.load(backend).describe(problem).precision == "int8"
    )
    finest = torch.bfloat16 if is_int8 else torch.float16
    eps = max(torch.finfo(variant.dtype).eps, torch.finfo(finest).eps)
    # A table's gradient is a sum in which terms of this size cancel.
    cancelled = (exact["the output"] * d_out).sum(-1).abs().max().item()
    if is_int8 and (fault := _int8_fault(wide, found["the output"], exact.pop("the output"))):
        return fault
    for name, expected in exact.items():
        scale = max(expected.abs().max().item(), cancelled if name in _TABLES else 0)
        error = (found[name].cpu().double() - expected).abs().max().item()
        if not error <= _ALLOWED_EPS * eps * scale:
            return f"{name} is off by {error:.3g}, where its largest value is {scale:.3g}"
    if is_int8:
        # Short calls of the same variant run the exact kernel.
        settings = tuple("exact" if x == "int8" else x for x in variant.settings)
        return find_fault(backend, variant._replace(settings=settings))
    return None


def _int8_fault(wide: Problem, found: Tensor, expected: Tensor) -> str | None:
    norms = wide._replace(v=wide.v.norm(dim=-1, keepdim=True))
    sizes = backends.load("reference").forward(norms, False).out[..., 0]
    errors = (found.cpu().double() - expected).norm(dim=-1)
    if (errors <= _INT8_BOUND * sizes).all() and errors.norm() <= _INT8_TYPICAL * expected.norm():
        return None
    return f"the output is off by {errors.norm() / expected.norm():.1%}, past the bound of int8"


def _results(backend: str, problem: Problem, d_out: Tensor, variant: Variant) -> dict[str, Tensor]:
    module, wanted = backends.load(backend), variant.wanted
    result = module.forward(problem, variant.with_stats)
    results = {"the output": result.out}
    if variant.with_stats:
        assert result.stats is not None
        lse = result.stats.sum(0)
        results["the log-sum-exp"] = lse.masked_fill(lse.isneginf(), 0)
    if wanted:
        gradients: Any = module.backward(problem, result, d_out, None, wanted)
        for name, is_wanted, gradient in zip(Wanted._fields, wanted, gradients, strict=True):
            if is_wanted and getattr(problem, name) is not None:
                results[f"the gradient of {name}"] = gradient
    return results


def _map_tensors(problem: Problem, function: Callable[[Tensor], Tensor]) -> Problem:
    return Problem._make(function(x) if isinstance(x, Tensor) else x for x in problem)
