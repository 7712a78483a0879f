"""The pytest plugin with which gpu_check.py runs the GPU tests on a bare machine, against time."""

import random
import re
import time
from collections import Counter
from pathlib import Path
from typing import Any

import pytest

OUT_OF_TIME = "gpu-check had no time left for it"
# A file marks them itself, or its tests take the `target` fixture, some of whose values are marked.
_HOLDS_GPU_TESTS = re.compile(r"mark\.gpu|every_target|def test\w*\([^)]*\btarget\b")
# Their GPU tests need packages from our extras, which a bare machine may lack.
_OPTIONAL_PATHS = ("tests/hf", "tests/models", "tests/cuda/test_pretrained.py")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--until", type=float, help="the time.time() after which no test starts")
    parser.addoption("--require", action="append", default=[], help="a target that must pass tests")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Tally(config))


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """A file is imported only if it may have GPU tests."""
    paths = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    texts = (path.read_text("utf-8") for path in paths if path.suffix == ".py")
    return None if any(map(_HOLDS_GPU_TESTS.search, texts)) else True


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Any:
    report = yield
    if report.failed and collector.nodeid.startswith(_OPTIONAL_PATHS):
        missing = re.search(r"ModuleNotFoundError: (.*)", report.longreprtext)
        if missing and "fastattn" not in missing[1].partition(":")[0]:
            report.outcome, report.longrepr = "skipped", (str(collector.path), 1, missing[1])
    return report


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """A run that is cut short has then seen a fair share of every file and back end."""
    random.Random(0).shuffle(items)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    until = item.config.getoption("--until")
    if until is not None and time.time() > until:
        pytest.skip(OUT_OF_TIME)


class _Tally:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.passed = Counter(dict.fromkeys(config.getoption("--require"), 0))
        self.unreached = 0

    def write(self, text: str) -> None:
        terminal: Any = self.config.pluginmanager.get_plugin("terminalreporter")
        terminal.write(f"\n{text}\n", flush=True)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:  # now, since the run may be ended before its summary
            self.write(f"FAILED {report.nodeid}\n{report.longreprtext}")
        elif report.skipped:
            self.unreached += OUT_OF_TIME in report.longreprtext
        elif report.when == "call":
            self.passed.update(target for target in self.passed if target in report.nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for target, count in self.passed.items():
            self.write(f"{target} passed {count} tests")
        if self.unreached:
            self.write(f"{self.unreached} tests were not reached: run this stage alone for more")
        if not all(self.passed.values()):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
