"""Real processes, joined by gloo on loopback, that run whatever function a test sends them."""

import contextlib
import datetime
import functools
import multiprocessing
import os
import socket
import traceback

import torch
import torch.distributed as dist

# Rings of 2, 3 and 4. In the smaller ones, a rank in the group differs from its rank in the world.
MEMBERS = {2: [1, 3], 3: [0, 2, 3], 4: [0, 1, 2, 3]}
PATIENCE_SECONDS = 240
groups = {}


class World:
    def __init__(self, size, folder, timeout_seconds):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "fastattn"])
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, str(folder / "store"), timeout_seconds, theirs)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def run(self, function, *args, ranks=None):
        """Call `function` in each process, and give what each returns. A dead one gives None."""
        pipes = self.pipes if ranks is None else [self.pipes[rank] for rank in ranks]
        for pipe in pipes:
            pipe.send((function, args))
        answers = []
        for pipe in pipes:
            assert pipe.poll(PATIENCE_SECONDS), "a rank hangs"
            try:
                answers.append(pipe.recv())
            except EOFError:
                answers.append((None, None))
        failures = [failure for _, failure in answers if failure]
        assert not failures, "\n".join(failures)
        return [value for value, _ in answers]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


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
