"""Parametrises a test over every back end and instruction set."""

import pytest

from tests.targets import cpu, cuda, reference, triton

TARGETS = [*reference.TARGETS, *cpu.TARGETS, *triton.TARGETS, *cuda.TARGETS]


def marks(target):
    return [pytest.mark.gpu] if target.device == "cuda" else []


def each_target(where=lambda target: True):
    params = [pytest.param(t, id=t.name, marks=marks(t)) for t in TARGETS if where(t)]
    return pytest.mark.parametrize("target", params)
