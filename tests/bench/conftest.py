import pytest

from fastattn import backends
from fastattn.bench import machine, timing
from tests.targets import Unavailable


@pytest.fixture(autouse=True)
def cpu():
    """The CPU back end, with the measuring cut short: these tests judge no speed."""
    backend = backends.load("cpu")
    if reason := backend.unavailable():
        raise Unavailable(reason)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(timing._SAMPLE_SECONDS, "cpu", 1e-4)
        patch.setattr(machine, "_COPIED_FLOATS", {"cpu": 2**16, "cuda": 2**16})
        yield backend
