"""Checks a back end against the formula in fp64. The tests and `fastattn check` share it."""

from fastattn.conformance.cases import Case, Limits, option_cases, random_case, shape_cases
from fastattn.conformance.compare import CaseInputs, verify
from fastattn.conformance.inputs import make_call
from fastattn.conformance.tolerance import Mismatch, assert_within_tolerance

__all__ = [
    "Case",
    "CaseInputs",
    "Limits",
    "Mismatch",
    "assert_within_tolerance",
    "make_call",
    "option_cases",
    "random_case",
    "shape_cases",
    "verify",
]
