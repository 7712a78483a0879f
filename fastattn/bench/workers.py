"""Runs workloads in other processes, which compile side by side and then time one at a time.

A kernel that faults or hangs spoils its whole process. Here that costs only its own cell: the
process is replaced, and the row runs again without it.
"""

import multiprocessing
import os
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from fastattn.bench import measure, runner, sides
from fastattn.bench.measure import Job
from fastattn.bench.results import Row

# How long one contender may take to compile and run before it counts as hung.
PATIENCE_SECONDS = 120


class Worker:
    def __init__(self) -> None:
        self.dismissed = False
        self.start()

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, torch.get_num_threads()))
        self.process.start()
        theirs.close()

    def dismiss(self) -> None:
        self.dismissed = True
        self.process.kill()

    def run(self, task: Callable[[Job, measure.Announce], Any], job: Job) -> Any:
        while True:
            self.connection.send((task, job))
            running, (kind, value) = None, self.receive(None)
            while kind == "running":
                running, (kind, value) = value, self.receive(PATIENCE_SECONDS)
            if kind == "done":
                return value
            self.process.kill()
            self.process.join()
            if running is None or self.dismissed:
                raise RuntimeError(f"the workload {job.workload.name} could not run: {value}")
            job = job.with_failure(running, value)
            self.start()

    def receive(self, patience: float | None) -> tuple[str, Any]:
        try:
            if self.connection.poll(patience):
                return self.connection.recv()
        except (EOFError, OSError):
            return "lost", "its process died"
        return "lost", f"it gave no result in {patience} s"


def measure_all(
    jobs: Sequence[Job], processes: int, warmed: Callable[[], None] = lambda: None
) -> Iterator[list[Row]]:
    """Each job's rows, in order. `warmed` is called as each one finishes compiling."""
    waiting: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    workers = [Worker() for _ in range(min(processes, len(jobs)))]
    # Masks and biases take longest to compile, so they go first.
    plain = [not (job.workload.mask or job.workload.bias) for job in jobs]
    for index in [*sorted(range(len(jobs)), key=plain.__getitem__), *[None] * len(workers)]:
        waiting.put(index)
    ready: dict[int, tuple[Worker, Job]] = {}

    def warm_up(worker: Worker) -> None:
        for index in iter(waiting.get, None):
            ready[index] = worker, worker.run(measure.warm, jobs[index])
            warmed()

    with ThreadPoolExecutor(len(workers)) as pool:
        try:
            list(pool.map(warm_up, workers))
            for _, (worker, job) in sorted(ready.items()):
                yield worker.run(measure.measure, job)
        finally:
            for worker in workers:
                worker.dismiss()


def _serve(connection: Any, threads: int) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers fill the cores already
    torch.set_num_threads(threads)
    try:
        while True:
            task, job = connection.recv()
            if job.device.type == "cuda":
                torch.cuda.set_device(job.device.index or 0)
            with sides.ending_processes():  # a worker is killed, and a peer's would outlive it
                result = task(job, lambda turn: connection.send(("running", turn)))
            torch.cuda.empty_cache()
            connection.send(("done", result))
    except (EOFError, KeyboardInterrupt):
        return
    except Exception as error:
        connection.send(("lost", runner.brief(error)))
