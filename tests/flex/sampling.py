"""Triton's interpreter is slow, so the default run gives it only a sample of the patterns."""

import pytest

from tests.conformance.every_target import TARGETS, marks


def on_each_target(name, values, sample, where=lambda target: True):
    """Parametrises a test by `target` and `name`."""
    params = []
    for value in values:
        for target in filter(where, TARGETS):
            is_left_out = target.name == "triton-interpreter" and value not in sample
            own = [*marks(target), *[pytest.mark.full] * is_left_out]
            label = f"{getattr(value, '__name__', value)}-{target.name}"
            params.append(pytest.param(target, value, id=label, marks=own))
    return pytest.mark.parametrize(("target", name), params)


def runs_score_functions(target):
    """CUDA C++ leaves them to Triton."""
    return target.backend != "cuda"
