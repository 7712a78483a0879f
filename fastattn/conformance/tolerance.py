"""The one rule for what counts as right."""

import math

import torch
from torch import Tensor

from fastattn.core.problem import score_dtype

# The few eps: for rounding the result to its dtype, and for sums taken in the dtype of scores.
ROUNDING_EPS = 2
SUMMATION_EPS = 6


class Mismatch(AssertionError):
    """A result is further from the formula than the rule allows."""


def assert_within_tolerance(
    name: str, found: Tensor, exact: Tensor, naive: Tensor, dtype: torch.dtype | None = None
) -> None:
    """Raises `Mismatch` unless `found` errs by at most twice what `naive`, the formula in `dtype`,
    does, plus a few eps."""
    dtype = dtype or found.dtype
    assert_within(name, found, exact, largest_error(naive, exact), magnitude(exact), dtype)


def assert_within(
    name: str, found: Tensor, exact: Tensor, naive_error: float, scale: float, dtype: torch.dtype
) -> None:
    if found.shape != exact.shape:
        raise Mismatch(f"{name} has shape {tuple(found.shape)}, not {tuple(exact.shape)}")
    info = max(torch.finfo(dtype), torch.finfo(found.dtype), key=lambda info: info.eps)
    few_eps = ROUNDING_EPS * info.eps + SUMMATION_EPS * torch.finfo(score_dtype(dtype)).eps
    # Below the smallest normal number, the spacing of a dtype stops shrinking.
    bound = 2 * naive_error + few_eps * (max(scale, info.tiny) if scale else 0)
    if not math.isfinite(bound):
        raise Mismatch(f"{name} cannot be judged: its bound is {bound}")
    error = largest_error(found, exact)
    if not error <= bound:
        raise Mismatch(f"{name} is off by {error:.3g}, where {bound:.3g} is allowed")


def largest_error(found: Tensor, exact: Tensor) -> float:
    """The largest absolute difference. Equal infinities agree, and any NaN gives NaN."""
    found, exact = found.detach().double(), exact.detach().double()
    errors = torch.where(found == exact, 0, found - exact).abs()
    return errors.max().item() if errors.numel() else 0.0


def magnitude(values: Tensor) -> float:
    finite = values.detach().nan_to_num(math.nan, 0, 0).abs()
    return finite.max().item() if finite.numel() else 0.0
