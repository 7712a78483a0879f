import contextlib
import os
from pathlib import Path

import hypothesis
import pytest
import torch

# First, because it picks Triton's interpreter before any test module can import Triton.
import tests.targets.triton  # noqa: F401
from fastattn.core import plans
from tests.targets import NoHardware, Unavailable

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run everything, not a seeded sample")


def pytest_ignore_collect(collection_path):
    """tests/compiled needs a process with Triton's compiler, and has a target of its own."""
    if collection_path == Path(__file__).with_name("compiled"):
        return os.environ.get("TRITON_INTERPRET") != "0" or None
    return None


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [i for i in items if not i.get_closest_marker("full")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Turn a missing target into a skip, wherever in a test it was noticed."""
    report = yield
    excusable = (NoHardware,) if os.environ.get("CI") else (NoHardware, Unavailable)
    if call.excinfo and call.excinfo.errisinstance(excusable):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1], str(call.excinfo.value))
    return report


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory):
    """The tests neither follow the user's tuning nor add to their verdicts."""
    os.environ["FASTATTN_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_plans():
    """A plan holds its route, which another test may have chosen under a mock."""
    plans.forget()


@pytest.fixture
def launches(target):
    """Activates the test's `target`, and counts its kernel launches."""
    with contextlib.ExitStack() as stack:
        count = stack.enter_context(target.activate())
        before = count()
        yield lambda: count() - before
