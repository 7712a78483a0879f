from unittest import mock

import pytest

import fastattn.hf
from fastattn import backends
from tests.targets import Unavailable


@pytest.fixture(autouse=True)
def _registered():
    fastattn.hf.register()


@pytest.fixture
def problems():
    """The problems that reach the CPU kernels. A test that asks for them must cause one."""
    cpu = backends.load("cpu")
    if reason := cpu.unavailable():
        raise Unavailable(reason)
    seen, forward = [], cpu.forward

    def spy(problem, with_stats):
        seen.append(problem)
        return forward(problem, with_stats)

    with mock.patch.object(cpu, "forward", spy):
        yield seen
    assert seen, "the cpu back end never ran"
