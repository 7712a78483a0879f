"""Real processes, joined by gloo on loopback, that run whatever function a test sends them."""

import contextlib
import datetime
import functools
import multiprocessing
import multiprocessing.connection
import os
import socket
import tempfile
import traceback

import torch
import torch.distributed as dist

# Rings of 2, 3 and 4. In the smaller ones, a rank in the group differs from its rank in the world.
MEMBERS = {2: [1, 3], 3: [0, 2, 3], 4: [0, 1, 2, 3]}
PATIENCE_SECONDS = 240
groups = {}


class World:
    def __init__(self, size, folder, timeout_seconds):
        self._size, self._folder, self._timeout_seconds = size, folder, timeout_seconds
        self.pipes, self.processes = [], []

    def _start(self):
        size, store = self._size, os.path.join(tempfile.mkdtemp(dir=self._folder), "store")
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "fastattn"])
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, store, self._timeout_seconds, theirs)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def run(self, function, *args, ranks=None, may_die=()):
        """Call `function` in each process, and give what each returns.

        A rank that dies fails the test at once, unless it is in `may_die`: then it gives None.
        """
        if not self.processes:
            self._start()
        ranks = range(len(self.pipes)) if ranks is None else ranks
        waiting, answers = {self.pipes[rank]: rank for rank in ranks}, {}
        for pipe in waiting:
            pipe.send((function, args))
        while waiting:
            ready = multiprocessing.connection.wait(waiting, PATIENCE_SECONDS)
            if not ready:
                self._abandon(f"ranks {sorted(waiting.values())} hang")
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    answers[rank] = pipe.recv()
                except (EOFError, ConnectionResetError):
                    self.processes[rank].join()
                    if rank not in may_die:
                        self._abandon(f"rank {rank} died: status {self.processes[rank].exitcode}")
                    answers[rank] = (None, None)
        failures = [answers[rank][1] for rank in ranks if answers[rank][1]]
        assert not failures, "\n".join(failures)
        return [answers[rank][0] for rank in ranks]

    def _abandon(self, reason):
        """The ranks are out of step for good, so the next test gets new ones."""
        self.close()
        raise AssertionError(reason)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.pipes, self.processes = [], []


def _serve(rank, size, path, timeout_seconds, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = next(n for _, n in socket.if_nameindex() if n[:2] == "lo")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=timeout_seconds)
    store = dist.FileStore(path, size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    if size == 4:
        groups.update({n: dist.new_group(ranks, timeout) for n, ranks in MEMBERS.items()})
    with contextlib.suppress(EOFError):
        while True:
            function, args = pipe.recv()
            torch.manual_seed(0)
            try:
                pipe.send((function(*args), None))
            except BaseException:
                pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))


@functools.cache
def mesh(*shape):
    return dist.device_mesh.init_device_mesh("cpu", shape)
