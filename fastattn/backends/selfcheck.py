"""Runs one kernel variant on small inputs, and compares it with the formula in fp64 on the CPU."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastattn import backends
from fastattn.backends import reference, samples, score_samples
from fastattn.core.buffers import unexpanded
from fastattn.core.problem import Problem, Result, Wanted
from fastattn.core.variants import Variant

# The tolerance, in eps times the result's magnitude. This check looks for broken code, and must
# never turn down a sound kernel on a card that we have not seen, so it is looser than the
# conformance rule. It allows for TF32.
_ALLOWED_EPS = 8
# The errors that docs/precision.md states for "int8": of the whole output on random inputs, and of
# any row, against the weighted mean of its values' norms.
_INT8_TYPICAL, _INT8_BOUND = 0.03, 0.15
_ROUNDING_MARGIN = 4
_TABLES = [f"the gradient of {name}" for name in Wanted._fields if name not in ("q", "k", "v")]
_FROM_ROUNDED_GRADIENTS = ("the gradient of q", "the gradient of k")

Results = dict[str, Tensor]


class Declined(Exception):
    """The back end says that it does not take the variant."""


def find_fault(backend: str, variant: Variant) -> str | None:
    """Which result is wrong and by how much, or None. It uses no autograd on the device."""
    faults = (_fault_on(small, backend, variant) for small in samples.small_problems(variant))
    return next(filter(None, faults), None)


def _fault_on(small: Problem, backend: str, variant: Variant) -> str | None:
    if missing := set(variant.options) - small.options():
        raise Declined(f"the check at first use has no sample of {', '.join(sorted(missing))}")
    problem = _map_tensors(small, lambda tensor: tensor.to(variant.device))
    if reason := backends.load(backend).unsupported(problem):
        raise Declined(reason)
    d_out = _noise((*small.q.shape[:3], variant.value_dim), seed=1).to(variant.dtype)
    if small.score_program:
        return _score_program_fault(backend, variant, small, problem, d_out)
    found = _results(backend, problem, d_out.to(variant.device), variant)
    exact = _exact(small, d_out, variant)

    if small.precision != "int8" or backends.load(backend).describe(problem).precision != "int8":
        return _mismatch(found, exact, _allowed(exact, d_out, _eps(variant.dtype)))
    allowed = _allowed(exact, d_out, _eps(torch.bfloat16))
    fault = _int8_fault(small, found["the output"], exact.pop("the output"))
    # Short calls of the same variant run the exact kernel.
    return (
        fault
        or _mismatch(found, exact, allowed)
        or _fault_on(small._replace(precision="exact"), backend, variant)
    )


def _score_program_fault(
    backend: str, variant: Variant, small: Problem, problem: Problem, d_out: Tensor
) -> str | None:
    """Checks a score program's kernel. A user's function may have steps, poles or huge slopes,
    which are not the kernel's fault.

    If its results differ from the formula's, they are also allowed a multiple of what rounding does
    to the formula's own. That test is weaker, so a smooth program must then pass the strict one.
    """
    smooth = score_samples.smooth_program("score_floats" in variant.options)
    try:
        exact = _exact(small, d_out, variant)
        found = _results(backend, problem, d_out.to(variant.device), variant)
        allowed = _allowed(exact, d_out, _eps(variant.dtype))
        fault = _mismatch(found, exact, allowed)
        if fault is None or variant.score_program == smooth:
            return fault
        for name, error in _rounding_errors(variant, small, d_out, exact).items():
            allowed[name] += _ROUNDING_MARGIN * error
        judged = {name: x for name, x in exact.items() if allowed[name] < math.inf}
        if fault := _mismatch(found, judged, allowed):
            return fault
    except IndexError:  # as when it indexes out of range, whatever its tables
        if variant.score_program == smooth:
            raise
    return find_fault(backend, variant._replace(score_program=smooth))


def _rounding_errors(
    variant: Variant, small: Problem, d_out: Tensor, exact: Results
) -> dict[str, float]:
    """How far each result moves in fp32, with the program's values and the output a little off."""
    text, eps, half = small.score_program, _eps(variant.dtype), torch.finfo(torch.float16)
    assert text is not None
    single, runs = _in_dtype(small, torch.float32), []
    for seed, sign in enumerate((1, -1), 2):
        # A kernel's backward pass computes the scores anew, and may round them the other way.
        first, second = (
            single._replace(score_program=score_samples.nudged(text, way, sign * 2 * eps))
            for way in (sign, -sign)
        )
        result = reference.forward(first, variant.with_stats)
        result = result._replace(out=result.out * (1 + eps * _noise(d_out.shape, seed)))
        runs.append(_with_gradients("reference", second, result, d_out.float(), variant))
    errors = {}
    for name, expected in exact.items():
        error = sum(_largest(run[name] - expected) for run in runs)
        # Kernels round the scores' gradients to 16 bits, where they may underflow or overflow.
        may_overflow = name in _FROM_ROUNDED_GRADIENTS and _largest(expected) > half.max / 32
        errors[name] = math.inf if may_overflow else error + half.tiny
    return errors


def _allowed(exact: Results, d_out: Tensor, eps: float) -> dict[str, float]:
    # A table's gradient is a sum in which terms of this size cancel.
    cancelled = _largest((exact["the output"] * d_out).sum(-1))
    return {
        name: _ALLOWED_EPS * eps * max(_largest(x), cancelled if name in _TABLES else 0)
        for name, x in exact.items()
    }


def _mismatch(found: Results, exact: Results, allowed: dict[str, float]) -> str | None:
    for name, expected in exact.items():
        error = _largest(found[name].cpu().double() - expected)
        if not error <= allowed[name] < math.inf:
            largest = _largest(expected)
            return f"{name} is off by {error:.3g}, where its largest value is {largest:.3g}"
    return None


def _int8_fault(small: Problem, found: Tensor, expected: Tensor) -> str | None:
    wide = _in_dtype(small, torch.float64)
    norms = wide._replace(v=wide.v.norm(dim=-1, keepdim=True))
    sizes = reference.forward(norms, False).out[..., 0]
    errors = (found.cpu().double() - expected).norm(dim=-1)
    if (errors <= _INT8_BOUND * sizes).all() and errors.norm() <= _INT8_TYPICAL * expected.norm():
        return None
    return f"the output is off by {errors.norm() / expected.norm():.1%}, past the bound of int8"


def _exact(small: Problem, d_out: Tensor, variant: Variant) -> Results:
    return _results("reference", _in_dtype(small, torch.float64), d_out.double(), variant)


def _results(backend: str, problem: Problem, d_out: Tensor, variant: Variant) -> Results:
    result = backends.load(backend).forward(problem, variant.with_stats)
    return _with_gradients(backend, problem, result, d_out, variant)


def _with_gradients(
    backend: str, problem: Problem, result: Result, d_out: Tensor, variant: Variant
) -> Results:
    module, wanted = backends.load(backend), variant.wanted
    results = {"the output": result.out}
    if variant.with_stats:
        assert result.stats is not None
        lse = result.stats.sum(0)
        results["the log-sum-exp"] = lse.masked_fill(lse.isneginf(), 0)
    if wanted:
        d_lse = None
        if variant.with_d_lse:
            assert result.stats is not None
            d_lse = _noise(d_out.shape[:3], seed=4).to(result.stats)
        gradients: Any = module.backward(problem, result, d_out, d_lse, wanted)
        for name, is_wanted, gradient in zip(Wanted._fields, wanted, gradients, strict=True):
            if is_wanted and getattr(problem, name) is not None:
                results[f"the gradient of {name}"] = gradient
    return results


def _eps(dtype: torch.dtype) -> float:
    return max(torch.finfo(dtype).eps, torch.finfo(torch.float16).eps)


def _largest(tensor: Tensor) -> float:
    return tensor.abs().max().item()


def _noise(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator("cpu").manual_seed(seed), device="cpu")


def _in_dtype(problem: Problem, dtype: torch.dtype) -> Problem:
    return _map_tensors(problem, lambda x: x.to(dtype) if x.is_floating_point() else x)


def _map_tensors(problem: Problem, function: Callable[[Tensor], Tensor]) -> Problem:
    """Applies `function` to each tensor, and keeps its strides of 0, which select code."""

    def mapped(x: Tensor) -> Tensor:
        return function(unexpanded(x)).expand(x.shape)

    return Problem._make(mapped(x) if isinstance(x, Tensor) else x for x in problem)
