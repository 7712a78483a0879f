"""A card whose kernels are compiled by our launcher and Triton, and run by `executor.py`."""

import atexit
import contextlib
import ctypes
import functools
import os
import pickle
import subprocess
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia import compiler as nvidia
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.gpu_counts.triton_kernels import Compiler
from fastattn.backends import triton as backend
from tests.targets import Unavailable

BUILD = Path(__file__).parents[2] / "build"
_PYTHON = Path(os.environ.get("TTSEM", BUILD / "ttsem"), "bin", "python")
_ELEMENTS = {torch.float16: "f16", torch.bfloat16: "bf16"}


class Fault(AssertionError):
    """A stray access, a race, or an operation that the executor does not know."""


class Card(Compiler):
    def __init__(self, arch):
        super().__init__(arch)
        self.processors = 4  # so that short calls split too
        self.launched = []

    def compile(self, kernel, config, args):
        with _down_to_the_ir(kernel.__name__):
            return super().compile(kernel, config, args)

    def run(self, compiled, programs, args):
        leaves = _leaves(args[:-1])
        memory = _Memory([getattr(x, "base", x) for x in leaves])
        launch = {
            "text": compiled.asm["ttgir"],
            "name": compiled.name,
            "programs": programs,
            "arguments": [value for x in leaves for value in _parameters(x, memory)],
            "buffers": memory.contents(),
        }
        executor = _executor()
        pickle.dump(launch, executor.stdin)
        executor.stdin.flush()
        answer = pickle.load(executor.stdout)
        if isinstance(answer, str):
            raise Fault(f"{compiled.name}: {answer}")
        memory.update(answer)
        self.launched.append(compiled.name)

    @contextlib.contextmanager
    def in_use(self):
        """Within it, backend="triton" takes CPU tensors."""
        _executor()
        with super().in_use(), mock.patch.object(backend, "_is_interpreted", return_value=True):
            yield


class _Memory:
    """The bytes that a launch's tensors span, set so far apart that a stray access hits none."""

    def __init__(self, arguments):
        self.spans = []
        tensors = [x for x in arguments if torch.is_tensor(x) and x.numel()]
        for begin, end in sorted(map(_span, tensors)):
            if self.spans and begin < self.spans[-1][1]:
                self.spans[-1][1] = max(self.spans[-1][1], end)
            else:
                self.spans.append([begin, end])

    def address(self, pointer):
        for place, (begin, end) in enumerate(self.spans, 1):
            if begin <= pointer < end:
                return (place << 40) + begin % 256 + pointer - begin
        return 0  # of an empty tensor

    def contents(self):
        return {self.address(a): bytearray(ctypes.string_at(a, b - a)) for a, b in self.spans}

    def update(self, contents):
        for begin, end in self.spans:
            ctypes.memmove(begin, bytes(contents[self.address(begin)]), end - begin)


def _span(tensor):
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _leaves(arg):
    if isinstance(arg, tuple):
        return [leaf for part in arg for leaf in _leaves(part)]
    return [] if arg is None else [arg]


def _parameters(arg, memory):
    if not isinstance(arg, TensorDescriptor):
        return [memory.address(arg.data_ptr()) if torch.is_tensor(arg) else arg]
    fields = {name: tuple(getattr(arg, name)) for name in ("shape", "strides", "block_shape")}
    fields |= {"base": memory.address(arg.base.data_ptr()), "element": _ELEMENTS[arg.base.dtype]}
    return [fields, *arg.shape, *arg.strides]


@functools.cache
def _executor():
    if not _PYTHON.exists():
        raise Unavailable("make test-compiled installs the executor")
    command = [_PYTHON, "-I", Path(__file__).with_name("executor.py")]
    executor = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(executor.communicate)
    return executor


@contextlib.contextmanager
def _down_to_the_ir(name):
    """Skips LLVM's optimiser and ptxas, whose work is not run. Such kernels are cached apart."""

    def make_ptx(self, source, metadata, *_):
        metadata["name"] = name
        return ""

    with (
        triton.knobs.cache.scope(),
        mock.patch.object(nvidia.llvm, "optimize_module"),
        mock.patch.multiple(nvidia.CUDABackend, make_ptx=make_ptx, make_cubin=lambda *_: b""),
    ):
        triton.knobs.cache.dir = str(BUILD / "compiled-ir")
        yield
