"""Runs our launcher and Triton's own, on CPU tensors, down to a stand-in for the CUDA driver.

It must be a process's only driver, and that process cannot have loaded Triton's interpreter.
"""

import ctypes
import functools
import os
import re
import struct
import subprocess
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import triton
from torch import Tensor
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.gpu_counts.triton_kernels import SKIPPED, Compiler
from fastattn.kernels.devices import Device, source_of

_TENSOR_MAP = struct.Struct("=2Q5Q4Q5II")  # as stand_in_driver.c lays it out
_OBSERVER = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p))
_FORMATS = {"f32": "f", "u32": "i", "b32": "i", "u64": "q", "b64": "q"}


class StandIn(Compiler):
    """With `checks` set, a launch raises unless the driver gets what the kernel expects."""

    def __init__(self, arch: int, only: Collection[str] | None = None) -> None:
        super().__init__(arch, only)
        self.driver, self.checks = _load_driver(), True
        self.launched: list[str] = []
        ctypes.c_int.in_dll(self.driver, "shared_memory_limit").value = self.shared_memory

    def run(self, compiled: CompiledKernel, programs: int, args: tuple[Any, ...]) -> None:
        if compiled is SKIPPED:
            return None
        if not self.checks:
            return Device.run(self, compiled, programs, args)
        seen: list[list[str]] = []

        @_OBSERVER
        def observe(config: Any, parameters: Any) -> None:
            seen.append(list(_faults(compiled, programs, args, config[:7], parameters)))

        observer = ctypes.c_void_p.in_dll(self.driver, "observer")
        observer.value = ctypes.cast(observe, ctypes.c_void_p).value
        try:
            Device.run(self, compiled, programs, args)
        finally:
            observer.value = None
        if seen != [[]]:
            raise AssertionError(f"{compiled.name}: {seen or 'no launch was checked'}")
        self.launched.append(compiled.name)
        return None


@functools.cache
def _load_driver() -> ctypes.CDLL:
    folder = tempfile.TemporaryDirectory()
    library, source = (
        Path(folder.name, "libcuda.so.1"),
        Path(__file__).with_name("stand_in_driver.c"),
    )
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{headers}"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
    # Once it is loaded, its soname answers for the driver.
    os.environ["TRITON_LIBCUDA_PATH"] = folder.name
    loaded = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    loaded.folder = folder
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    driver.get_device_capability = lambda device: (9, 0)  # only for the size of a warp
    triton.runtime.driver.set_active(driver)
    return loaded


def _faults(
    compiled: CompiledKernel, programs: int, args: tuple[Any, ...], config: list[int], received: Any
) -> Iterator[str]:
    *values, built_for = args
    if config != [programs, 1, 1, 32 * built_for.warps, 1, 1, compiled.metadata.shared]:
        yield f"the grid, block and shared memory are {config}"
    if source_of(compiled.src.fn, built_for, values).signature != compiled.src.signature:
        yield "it was compiled for arguments of other types"
    declaration = compiled.asm["ptx"].split(".entry")[1].split(")")[0]
    declared = re.findall(r"\.param\s+(?:\.align \d+ )?\.(\w+)", declaration)
    expected = [*_flatten(tuple(values)), 0, 0]  # Triton adds two scratch buffers, unused here
    if len(declared) != len(expected):
        yield f"it takes {len(declared)} parameters, not {len(expected)}"
        return
    for n, (of_type, value) in enumerate(zip(declared, expected, strict=True)):
        if isinstance(value, TensorDescriptor):
            is_right = _describes(ctypes.string_at(received[n], _TENSOR_MAP.size), value)
        else:
            # Packing raises on an integer that its parameter cannot hold.
            packed = struct.pack(_FORMATS[of_type], value)
            is_right = ctypes.string_at(received[n], len(packed)) == packed
        if not is_right:
            yield f"parameter {n} is not {value}"


def _flatten(arg: Any) -> list[Any]:
    if isinstance(arg, tuple):
        return [value for part in arg for value in _flatten(part)]
    if isinstance(arg, TensorDescriptor):
        return [arg, *arg.shape, *arg.strides]
    return [] if arg is None else [arg.data_ptr() if isinstance(arg, Tensor) else arg]


def _describes(tensor_map: bytes, descriptor: TensorDescriptor) -> bool:
    """Whether the map reaches just the elements of the descriptor's tensor, by its tile of rows."""
    address, _, *fields, rank = _TENSOR_MAP.unpack(tensor_map)
    sizes, byte_strides, box = fields[:rank][::-1], fields[5 : 4 + rank][::-1], fields[9:]
    tensor = descriptor.base
    steps = zip(sizes, byte_strides, tensor.stride(), strict=False)
    return (
        (address, tuple(sizes)) == (tensor.data_ptr(), tensor.shape)
        and all(n == 1 or step == stride * tensor.element_size() for n, step, stride in steps)
        and box[1] == descriptor.block_shape[2]
    )
