"""Only a kernel's own fault is stored, and a check that hangs or crashes does so once."""

import signal
import threading
import time
from unittest import mock

import pytest
import torch

from fastattn.backends import isolation, selfcheck, verdicts
from fastattn.core.variants import Variant
from tests.choice.stand_ins import INTERPRETER, forget

VARIANT = Variant(torch.device("cpu"), torch.float16, 16, 16)
ILLEGAL = RuntimeError("an illegal memory access was encountered")
pytestmark = pytest.mark.filterwarnings("ignore:fastattn will not use")


@pytest.fixture
def here(card):
    """The check in this process."""
    with mock.patch.object(selfcheck, "find_fault", return_value=None) as check:
        yield check


@pytest.fixture
def elsewhere():
    """The check in a new process."""
    with mock.patch.object(isolation, "in_new_process", return_value=(None, True)) as check:
        yield check


def next_run():
    forget()
    return verdicts.refusal("triton", INTERPRETER, VARIANT)


@pytest.mark.parametrize(
    "outcome", [[ILLEGAL], ["the output is off"]], ids=["error", "overwritten"]
)
@pytest.mark.parametrize("is_busy", [False, True])
def test_the_callers_error_on_a_side_stream_is_not_stored(here, elsewhere, outcome, is_busy):
    """It comes after the wait for the check's own stream, and so in the midst of the check."""
    here.side_effect = outcome
    elsewhere.side_effect = isolation.ProcessFailed("exclusive mode") if is_busy else None
    with mock.patch.object(verdicts, "_wait_for", side_effect=[None, ILLEGAL]):
        refusal = next_run()
    assert ("passes in a new process" in refusal) != is_busy
    here.side_effect = None
    assert next_run() is None


def test_a_fault_that_a_new_process_confirms_is_stored(here, elsewhere):
    here.side_effect, elsewhere.return_value = ILLEGAL, ("it left the GPU unusable", True)
    with mock.patch.object(verdicts, "_wait_for", side_effect=[None, ILLEGAL]):
        assert all("left the GPU unusable" in next_run() for _ in range(2))
    assert (here.call_count, elsewhere.call_count) == (1, 1)


def test_a_check_that_hangs_ends_and_is_not_run_again(here, elsewhere, monkeypatch):
    monkeypatch.setattr(isolation, "MOST_SECONDS", 0.05)
    release = threading.Event()
    here.side_effect = lambda *_: release.wait()
    elsewhere.side_effect = isolation.Stuck("it took too long")
    try:
        assert all("it took too long" in next_run() for _ in range(2))
    finally:
        release.set()
    assert here.call_count <= elsewhere.call_count == 1  # on a busy machine, it may not have begun


def test_the_callers_own_long_work_is_not_taken_for_a_hang(here, elsewhere, monkeypatch):
    monkeypatch.setattr(isolation, "MOST_SECONDS", 1)
    monkeypatch.setattr(verdicts, "_wait_for", lambda device: time.sleep(1.2))
    assert next_run() is None
    assert not elsewhere.called


@pytest.mark.parametrize("hangs", [False, True])
def test_a_check_that_never_ended_is_next_made_in_another_process(here, elsewhere, hangs):
    here.side_effect = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        next_run()
    elsewhere.side_effect = isolation.Stuck("it took too long") if hangs else None
    assert [next_run() is None for _ in range(2)] == [not hangs] * 2
    assert (here.call_count, elsewhere.call_count) == (1, 1)


def test_one_interrupt_does_not_bar_a_kernel_where_no_other_process_can_run(here, elsewhere):
    here.side_effect = [KeyboardInterrupt, None]
    elsewhere.side_effect = isolation.ProcessFailed("exclusive mode")
    with pytest.raises(KeyboardInterrupt):
        next_run()
    assert "never ended" in next_run()
    assert next_run() is None


def test_another_ranks_running_check_is_not_taken_for_an_abandoned_one(here, elsewhere):
    with verdicts.VerdictFile("triton", INTERPRETER, VARIANT).attempt():
        assert next_run() is None
    assert (here.call_count, elsewhere.call_count) == (1, 0)


def test_a_process_that_hangs_or_crashes_is_stuck(monkeypatch):
    with pytest.raises(isolation.Stuck, match="SIGABRT"):
        isolation.in_new_process(signal.raise_signal, int(signal.SIGABRT))
    monkeypatch.setattr(isolation, "MOST_SECONDS", 0.2)
    with pytest.raises(isolation.Stuck, match="took over"):
        isolation.in_new_process(time.sleep, 60)
