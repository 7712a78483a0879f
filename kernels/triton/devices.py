"""Compiles and launches kernels.

Triton's own launcher compiles again whenever an integer becomes 1 or a multiple of 16, and takes
long over this many arguments. Here the signature is stated: no number ever selects a variant.
"""

import functools
from typing import Any

import numpy
import torch
from torch import Tensor

import triton
from fastattn.kernels.primitives import INTERPRETED
from fastattn.kernels.structs import Operands, Variant, View
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import JITFunction, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

_TENSORS = Operands._fields.index("batch")


class Device:
    """A target to compile for. The last parameter of each kernel is its `Variant`."""

    def __init__(self, target: GPUTarget, shared_memory: int, processors: int, cache: int) -> None:
        self.target = target
        self.shared_memory = shared_memory
        self.processors = processors
        self.cache = cache
        self.ptx = target.backend == "cuda"
        self.name = f"sm_{target.arch}" if self.ptx else str(target.arch)
        self.has_descriptors = self.ptx and target.arch >= 90
        self.kernels: dict[tuple[Any, ...], CompiledKernel] = {}

    def launch(self, kernel: JITFunction, programs: int, variant: Variant, *args: Any) -> None:
        """With no programs the kernel is only compiled."""
        key = (kernel.fn, variant, *map(_kind, args))
        compiled = self.kernels.get(key)
        if compiled is None:
            compiled = self.kernels[key] = self.compile(kernel, variant, args)
        if programs:
            self.run(compiled, programs, (*args, variant))

    def compile(self, kernel: JITFunction, variant: Variant, args: Any) -> CompiledKernel:
        """With as many of the variant's pipeline stages as shared memory holds."""
        constants: dict[tuple[int, ...], Any] = {(len(args),): variant}
        attributes: dict[tuple[int, ...], Any] = {}
        types = [_type(arg, (n,), constants, attributes) for n, arg in enumerate(args)]
        signature = dict(zip(kernel.arg_names, [*types, "constexpr"], strict=True))
        source = ASTSource(kernel, signature, constants, attributes)
        for stages in range(variant.stages, 0, -1):
            # Fusion would round a score differently from one kernel to the next.
            options = {"num_warps": variant.warps, "num_stages": stages, "enable_fp_fusion": False}
            compiled = triton.compile(source, self.target, options)
            if compiled.metadata.shared <= self.shared_memory:
                return compiled
        raise triton.OutOfResources(compiled.metadata.shared, self.shared_memory, "shared memory")

    def run(self, compiled: CompiledKernel, programs: int, args: tuple[Any, ...]) -> None:
        compiled[programs, 1, 1](*args)


class Interpreter(Device):
    """Takes an H100's paths, but has so few processors that short calls split too."""

    def __init__(self) -> None:
        super().__init__(GPUTarget("cuda", 90, 32), 0, processors=4, cache=2**18)
        self.name, self.ptx = "interpreter", False

    def launch(self, kernel: JITFunction, programs: int, variant: Variant, *args: Any) -> None:
        with numpy.errstate(all="ignore"):
            kernel[(programs,)](*args, variant)


@functools.cache
def device_at(index: int) -> Device:
    if INTERPRETED:
        return Interpreter()
    driver, card = triton.runtime.driver.active, torch.cuda.get_device_properties(index)
    with torch.cuda.device(index):
        target = driver.get_current_target()
    shared_memory = driver.utils.get_device_properties(index)["max_shared_mem"]
    return Device(target, shared_memory, card.multi_processor_count, card.L2_cache_size)


def _kind(arg: Any) -> Any:
    """What can change an argument's type while the variant stays."""
    if type(arg) is Operands:
        return tuple(map(type, arg[:_TENSORS]))
    return arg.data.dtype if type(arg) is View else type(arg)


def _type(arg: Any, path: tuple[int, ...], constants: dict, attributes: dict) -> Any:
    if arg is None:
        constants[path] = None
        return "constexpr"
    if isinstance(arg, View):
        # It counts only where offsets are known multiples too, and those tensors are aligned.
        attributes[(*path, 0)] = [["tt.divisibility", 16]]
        return View(mangle_type(arg.data), "i64", "i64", "i64", "i64")
    if isinstance(arg, Operands):
        return Operands(*(_type(x, (*path, n), constants, attributes) for n, x in enumerate(arg)))
    if isinstance(arg, (Tensor, TensorDescriptor)):
        return mangle_type(arg)
    return "fp32" if isinstance(arg, float) else "i32"
