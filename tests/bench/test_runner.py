"""The runner's turns, ratios and checks, on timers that only pretend."""

import itertools
import os
import threading
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastattn.bench import runner, sides, tables, timing
from fastattn.bench.results import BenchReport, Cell, Row
from fastattn.bench.timing import Effort

CPU = torch.device("cpu")
times = st.lists(st.floats(0.1, 10), min_size=1, max_size=21)


def turns(effort, first_call=1.0, **seconds):
    """Each contender's times come from its list, over and over."""
    order = []
    timers = {name: partial(next, itertools.cycle(x)) for name, x in seconds.items()}
    estimates = dict.fromkeys(timers, first_call)
    return timing.interleave(timers, estimates, CPU, effort, order.append), order


def test_turns_alternate_and_a_slow_contender_sits_out():
    samples, order = turns(Effort(3, 1.0), a=[0.125], slow=[2.0], b=[0.25])
    assert order == ["a", "slow", "b", "b", "a", "a", "b"]
    assert samples == {"a": [0.125] * 3, "slow": [2.0], "b": [0.25] * 3}


@pytest.mark.parametrize(
    ("effort", "other", "rounds"),
    [
        (Effort(seconds=99), [1.0], 7),
        (Effort(seconds=99), [1.0, 1.1], 10),
        (Effort(seconds=99), [1.0, 2.0], 21),
        (Effort(seconds=0.5, least_rounds=7), [1.0, 2.0], 7),
    ],
)
def test_turns_go_on_until_every_time_is_steady(effort, other, rounds):
    samples, _ = turns(effort, steady=[1.0], other=other)
    assert len(samples["steady"]) == len(samples["other"]) == rounds


def test_a_first_call_that_uses_up_the_effort_is_not_repeated():
    assert turns(Effort(seconds=2), first_call=3.0, slow=[5.0]) == ({"slow": [3.0]}, [])


@given(times, times)
def test_the_printed_times_divide_to_the_ratio(theirs, ours):
    cells = {"sdpa": Cell(samples=theirs), "fastattn": Cell(samples=ours)}
    (table,) = tables.tables(BenchReport("cpu", {}, rows=[Row("m", "", "float32", "step", cells)]))
    (_, *milliseconds), (*_, ratio), _ = table.lines
    quotient = float(milliseconds[0]) / float(milliseconds[1])
    assert float(ratio.strip("~x")) == pytest.approx(quotient, rel=0.011, abs=0.006)
    if min(len(theirs), len(ours)) < 7:
        assert ratio.startswith("~")
        assert table.notes[-1].startswith("~ marks")


def test_each_setting_is_checked_and_the_fastest_is_timed(monkeypatch):
    monkeypatch.setattr(timing, "seconds_a_call", lambda f, device, calls=1: f() or 0.5)
    contenders = {"a": {"slow": lambda: 0.3, "fast": lambda: 0.1, "slower": lambda: 0.4}}
    cells, check = {"a": Cell()}, mock.Mock()
    runner.run(contenders, check, cells, CPU, Effort())
    assert (cells["a"].note, cells["a"].samples) == ("fast", [0.1] * 7)
    assert [call.args for call in check.call_args_list] == [("a", x) for x in (0.3, 0.1, 0.4)]


@pytest.mark.parametrize("wrong", [1.01, torch.nan])
def test_a_wrong_setting_keeps_its_contender_from_being_timed(wrong):
    settings = {"right": lambda: torch.ones(3), "wrong": lambda: torch.full([3], wrong)}
    contenders = {"first": lambda: torch.ones(3), "second": settings}
    cells = {name: Cell() for name in contenders}
    runner.run(contenders, runner.Agreement(1e-3), cells, CPU, Effort(rounds=1))
    assert [(c.status, len(c.samples)) for c in cells.values()] == [("ok", 1), ("disagrees", 0)]


def test_a_remote_contender_runs_and_ends_in_a_process_of_its_own():
    threads, cells, check = threading.active_count(), {"far": Cell()}, mock.Mock()
    with sides.ending_processes():
        contender = sides.remote("other", partial, os.getpid)
        runner.run({"far": contender}, check, cells, CPU, Effort(rounds=2))
    assert len(cells["far"].samples) == 2
    assert check.call_args.args[1] != os.getpid()
    assert threading.active_count() == threads
