"""A stand-in for the extension that runs each call on the NEON kernels, under qemu-user."""

import atexit
import contextlib
import ctypes
import functools
import struct
import subprocess
from unittest import mock

from fastattn.backends import cpu, native
from tests.cpu import builds


@functools.cache
def _server():
    program = builds.neon_server()
    server = subprocess.Popen(
        [builds.tool("qemu-aarch64"), program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    atexit.register(server.communicate)
    return server


class _Pointer:
    def __init__(self, tensor):
        self.tensor = tensor


class _View(_Pointer):
    pass


class _Request:
    """Copies the memory behind a call's tensors to the server, and back."""

    def __init__(self, fields):
        self.storages = {}
        self.fields = self.encode(fields)

    def encode(self, value):
        if isinstance(value, tuple):
            return b"".join(map(self.encode, value))
        if not isinstance(value, _Pointer):
            return struct.pack("d" if isinstance(value, float) else "q", value)
        tensor = value.tensor
        if tensor is None:
            return self.encode((-1, 0))
        storage = tensor.untyped_storage()
        number, _ = self.storages.setdefault(storage.data_ptr(), (len(self.storages), storage))
        fields = (number, tensor.data_ptr() - storage.data_ptr())
        if isinstance(value, _View):
            _, dtype, sizes, strides = _native_view(tensor)
            fields += (dtype, *zip(sizes, strides, strict=True))
        return self.encode(fields)

    def run(self, is_backward):
        server = _server()
        buffers = [
            (ctypes.c_char * s.nbytes()).from_address(s.data_ptr())
            for _, s in self.storages.values()
        ]
        server.stdin.write(self.encode((is_backward, len(buffers))))
        for buffer in buffers:
            server.stdin.write(self.encode(len(buffer)) + buffer.raw)
        server.stdin.write(self.fields)
        server.stdin.flush()
        for buffer in buffers:
            assert server.stdout.readinto(buffer) == len(buffer), "the NEON kernels crashed"


_native_view = native.view


class _Extension:
    def __init__(self, local):
        self.local = local

    def instruction_sets(self):
        return ("neon",)

    def scan_bytes(self, *views):
        return self.local.scan_bytes(*(_native_view(view.tensor) for view in views))

    def forward(self, name, call):
        _Request(_with_views(call)).run(is_backward=False)

    def backward(self, name, call, views):
        _Request(_with_views((call, views))).run(is_backward=True)


def _with_views(call):
    if isinstance(call, tuple):
        return tuple(map(_with_views, call))
    return _View(None) if call is None else call


@contextlib.contextmanager
def extension():
    _server()
    with mock.patch.object(native, "view", _View), mock.patch.object(native, "address", _Pointer):
        yield _Extension(cpu._extension())
