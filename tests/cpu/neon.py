"""A stand-in for the extension that runs each call on the NEON kernels, under qemu-user."""

import atexit
import ctypes
import functools
import struct
import subprocess

import torch
from torch.utils._pytree import tree_leaves

from tests.cpu import builds


@functools.cache
def _server():
    program = builds.neon_server()
    server = subprocess.Popen(
        [builds.tool("qemu-aarch64"), program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    atexit.register(server.communicate)
    return server


class Extension:
    """The real module reads the call. Its tensors' memory goes to the server, and comes back."""

    def __init__(self):
        self.server, self.local = _server(), builds.load(builds.neon_relay())

    def __getattr__(self, name):
        return getattr(self.local, name)

    def forward(self, *args):
        self.run(self.local.forward, args)

    def weights(self, *args):
        self.run(self.local.weights, args)

    def backward(self, *args):
        self.run(self.local.backward, args)

    def linear(self, name, threads, x, projection, residual):
        # The module's own copies of uneven rows would be gone before the server is asked.
        x, residual = (t if t is None or t.dim() < 3 else t.contiguous() for t in (x, residual))
        return self.run(self.local.linear, (name, threads, x, projection, residual))

    def move_heads(self, *args):
        self.run(self.local.move_heads, args)

    def run(self, function, args):
        requests = []

        @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        def keep(address, size):
            requests.append(ctypes.string_at(address, size))

        ctypes.CDLL(self.local.__file__).set_sender(keep)
        result = function(*args)
        storages = (x.untyped_storage() for x in tree_leaves((args, result)) if torch.is_tensor(x))
        sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
        buffers = [(ctypes.c_char * size).from_address(at) for at, size in sizes.items() if size]
        self.server.stdin.write(requests[0] + struct.pack("q", len(buffers)))
        for buffer in buffers:
            header = struct.pack("qq", ctypes.addressof(buffer), len(buffer))
            self.server.stdin.write(header + buffer.raw)
        self.server.stdin.flush()
        for buffer in buffers:
            assert self.server.stdout.readinto(buffer) == len(buffer), "the NEON kernels crashed"
        return result
