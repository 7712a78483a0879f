"""Puts the emulator beneath the real Python launcher."""

import contextlib
import ctypes
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from fastattn.backends import cuda
from tests.cuda.building import emulated_extension

LAUNCHERS = (
    "forward",
    "decode",
    "row_terms",
    "query_gradients",
    "key_gradients",
    "round_query_sums",
)


class CountingExtension:
    """Stands in front of the extension, and notes each launcher that is called."""

    def __init__(self, extension):
        self.extension = extension
        self.launched = []
        self.on_tensor = lambda tensor: None

    def __getattr__(self, name):
        if name in LAUNCHERS:
            self.launched.append(name)
        member = getattr(self.extension, name)

        def call(*args):
            for tensor in filter(torch.is_tensor, tree_leaves(args)):
                self.on_tensor(tensor)
            return member(*args)

        return call if callable(member) else member


@contextlib.contextmanager
def counting(extension):
    counter = CountingExtension(extension)
    with mock.patch.object(cuda, "extension", return_value=counter):
        yield counter


class Emulator:
    """The controls of tests/cuda/emulator."""

    def __init__(self, kernels):
        self.launched = kernels.launched
        kernels.on_tensor = self.allow
        self.library = ctypes.CDLL(kernels.__file__)

    def seed_order(self, seed):
        self.library.seed_order(seed)

    @contextlib.contextmanager
    def without_call(self, path, line):
        """Run as if the barrier or wait on this line were not there."""
        self.library.remove_call(bytes(path), line)
        try:
            yield
        finally:
            self.library.remove_call(b"", 0)

    def allow(self, tensor):
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        size = (last + 1) * tensor.element_size() if tensor.numel() else 0
        self.library.allow_memory(ctypes.c_size_t(tensor.data_ptr()), ctypes.c_size_t(size))

    def with_no_memory_allowed(self, function):
        def wrapper(*args, **kwargs):
            self.library.forget_memory()
            return function(*args, **kwargs)

        return wrapper


def _forget_devices():
    for cached in (cuda._refusal, cuda._architecture, cuda._decode_capacity):
        cached.cache_clear()


@contextlib.contextmanager
def emulate(architecture=80):
    """Within this, backend="cuda" takes CPU tensors."""
    with contextlib.ExitStack() as stack:
        emulator = Emulator(stack.enter_context(counting(emulated_extension(architecture))))
        emulator.seed_order(0)
        # A kernel may touch only the tensors that its own call has passed.
        passes = {
            name: emulator.with_no_memory_allowed(getattr(cuda, name))
            for name in ("describe", "forward", "backward")
        }
        machine = {"DEVICE_TYPE": "cpu", "unavailable": lambda: None, "current_stream": lambda _: 0}
        stack.enter_context(mock.patch.multiple(cuda, **machine, **passes))
        _forget_devices()
        stack.callback(_forget_devices)
        yield emulator
