"""The pytest plugin of a worker of gpu_tests.py. It takes tests from a queue, the best first.

The queue is a folder. A worker claims a test by making its file, and writes the outcome there.
"""

import faulthandler
import json
import os
import re
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import pytest

HUNG_SECONDS = 180
# A file marks them itself, or its tests take the `target` fixture, some of whose values are marked.
_HOLDS_GPU_TESTS = re.compile(r"mark\.gpu|every_target|def test\w*\([^)]*\btarget\b")
# Their GPU tests need packages from our extras, which a bare machine may lack.
_OPTIONAL_PATHS = ("tests/hf", "tests/models", "tests/cuda/test_pretrained.py")
_outcomes: list[str] = []  # of the running test's setup, call and teardown


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--queue", type=Path, help="the folder that the workers share")
    parser.addoption("--until", type=float, help="the time.time() after which no test starts")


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
    """Tests marked `telling` come first, then those that no emulator has run, then the rest.

    In each group, every test function gets a turn on each back end before any gets another.
    """
    turns: Counter[Any] = Counter()

    def rank(item: Any) -> tuple[int, int]:
        target = getattr(item, "callspec", None) and item.callspec.params.get("target")
        group = 0 if item.get_closest_marker("telling") else 2 if target else 1
        kind = group, item.nodeid.partition("[")[0], getattr(target, "name", target)
        turns[kind] += 1
        return group, turns[kind]

    items.sort(key=rank)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool | None:
    queue, until = session.config.getoption("--queue"), session.config.getoption("--until")
    if queue is None or session.testsfailed:
        return None
    (queue / f"{len(session.items)}.total").touch()
    for place, item in enumerate(session.items):
        if time.time() > until:
            break
        try:
            (queue / f"{place}.test").touch(exist_ok=False)
        except FileExistsError:
            continue
        _run(item, queue / f"{place}.test")
    return True


def _run(item: pytest.Item, path: Path) -> None:
    def record(outcome: str) -> None:
        path.write_text(json.dumps({"test": item.nodeid, "pid": os.getpid(), "outcome": outcome}))

    record("running")
    _outcomes.clear()
    faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True, file=sys.__stderr__)
    # Which test is next is not known yet, so only the session's fixtures are kept.
    item.config.hook.pytest_runtest_protocol(item=item, nextitem=item.session)
    if error := device_error():
        print(f"\n{item.nodeid} left the GPU unusable: {error}", flush=True)
        os._exit(1)  # with its test still "running", as after a crash
    faulthandler.cancel_dump_traceback_later()
    record(min(_outcomes, key=["failed", "skipped", "passed"].index))


def device_error() -> str | None:
    """After an illegal access, every later call of the process fails."""
    import torch

    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    _outcomes.append(report.outcome)
    if report.failed:  # now, since the worker may end before its summary
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)
