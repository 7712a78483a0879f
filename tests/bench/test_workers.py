import functools
import os
import time

import pytest
import torch

from fastattn.bench import contenders, measure, sides, timing, workers
from fastattn.bench.workloads import Workload

JOB = measure.Job(
    Workload("small", 1, 2, 32, 32, 16), ["cpu", "naive"], torch.device("cpu"), timing.Effort(1)
)


def _measure_with(fault, job, announce):
    """In the worker: the naive formula's backward row meets `fault`."""
    naive = contenders._naive
    contenders._naive = lambda inputs: naive(inputs) if inputs.d_out is None else fault()
    return measure.measure(job, announce)


def crashing(job, announce):
    return _measure_with(lambda: os._exit(1), job, announce)


def hanging(job, announce):
    return _measure_with(lambda: time.sleep(600), job, announce)


@pytest.mark.parametrize(
    ("task", "note"),
    [(crashing, "died"), pytest.param(hanging, "no result", marks=pytest.mark.full)],
)
def test_a_fatal_contender_costs_only_its_own_cell(task, note, monkeypatch):
    if task is hanging:
        monkeypatch.setattr(workers, "PATIENCE_SECONDS", 10)
    worker = workers.Worker()
    try:
        forward, training = worker.run(task, JOB)
    finally:
        worker.dismiss()
    assert forward.timed == ["torch", "cpu", "naive"]
    assert training.timed == ["torch", "cpu"]
    assert note in training.cells["naive"].note


def test_what_failed_in_the_warm_up_is_not_tried_again(cpu, monkeypatch):
    monkeypatch.setattr(cpu, "forward", lambda *_: 1 / 0)
    job = measure.warm(JOB)
    monkeypatch.undo()
    assert all("ZeroDivisionError" in row.cells["cpu"].note for row in measure.measure(job))


def pid_of_a_remote_peer(job, announce):
    return sides.remote("peer", functools.partial, os.getpid)()


def test_a_worker_leaves_no_peers_process_behind():
    worker = workers.Worker()
    try:
        pid = worker.run(pid_of_a_remote_peer, JOB)
    finally:
        worker.dismiss()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
