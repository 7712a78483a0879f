"""Compiles and launches kernels.

Triton's own launcher compiles again whenever an integer becomes 1 or a multiple of 16, and takes
long over this many arguments. Here the signature is stated: no number ever selects code.
"""

import functools
from typing import Any

import numpy
import torch
from torch import Tensor

import triton
from fastattn.kernels.primitives import INTERPRETED
from fastattn.kernels.structs import Bits, Config, ScoreTable, TableSums, TileLists, View
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import JITFunction, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

# Some drivers build faulty tensor descriptors for Blackwell, and Triton mends them from 3.8 on
# (triton-lang/triton#10442).
_HAS_BLACKWELL_DESCRIPTORS = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 8)
_RUNTIME = triton.knobs.runtime
_STRIDED = (View, Bits, TileLists)  # a tensor, then four 64-bit integers
_OF_ANY_DTYPE = frozenset((View, TableSums))


class Device:
    """A target to compile for. The last parameter of each kernel is its `Config`."""

    def __init__(
        self, target: GPUTarget, shared_memory: int, processors: int, cache: int, index: int = 0
    ) -> None:
        self.index = index
        self.target = target
        self.shared_memory = shared_memory
        self.processors = processors
        self.cache = cache
        self.ptx = target.backend == "cuda"
        self.name = f"sm_{target.arch}" if self.ptx else str(target.arch)
        self.has_descriptors = self.ptx and (
            90 <= target.arch < 100 or (target.arch >= 100 and _HAS_BLACKWELL_DESCRIPTORS)
        )
        self.has_wgmma = self.name == "sm_90"
        self.has_vector_atomics = self.ptx and target.arch >= 90
        self.kernels: dict[tuple[Any, ...], CompiledKernel] = {}

    def launch(self, kernel: JITFunction, programs: int, config: Config, *args: Any) -> None:
        """Launches a kernel, compiling it first if need be. With no programs it only compiles."""
        # The config fixes the operands' types, but not those of the other arguments.
        types = [x.data.dtype if type(x) in _OF_ANY_DTYPE else type(x) for x in args]
        key = (kernel.fn, config, *types)
        compiled = self.kernels.get(key)
        if compiled is None:
            compiled = self.kernels[key] = self.compile(kernel, config, args)
        if programs:
            self.run(compiled, programs, (*args, config))

    def compile(self, kernel: JITFunction, config: Config, args: Any) -> CompiledKernel:
        """Compiles a kernel with as many of its pipeline stages as shared memory holds."""
        source = source_of(kernel, config, args)
        # Where it has to spill and is given no limit, ptxas may fall back to 32 registers.
        limits = {"maxnreg": 255} if self.ptx and kernel.__name__ == "keys_kernel" else {}
        for stages in range(config.stages, 0, -1):
            # Fusion would round a score differently from one kernel to the next.
            options = {"num_warps": config.warps, "num_stages": stages, "enable_fp_fusion": False}
            compiled = triton.compile(source, self.target, options | limits)
            if compiled.metadata.shared <= self.shared_memory:
                return compiled
        raise triton.OutOfResources(compiled.metadata.shared, self.shared_memory, "shared memory")

    def run(self, compiled: CompiledKernel, programs: int, args: tuple[Any, ...]) -> None:
        # A hook is a chain of callbacks, unless a profiler has put a function in its place.
        enter, leave = _RUNTIME.launch_enter_hook, _RUNTIME.launch_exit_hook
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            compiled[programs, 1, 1](*args)
            return
        launcher = compiled.run  # the first use loads the kernel, and sets `function`
        stream = triton.runtime.driver.active.get_current_stream(self.index)
        handles = stream, compiled.function, compiled.packed_metadata
        launcher(programs, 1, 1, *handles, None, None, None, *args)


class Interpreter(Device):
    """Triton's interpreter as a device. It takes an H100's paths, with so few processors that short
    calls split too."""

    def __init__(self) -> None:
        super().__init__(GPUTarget("cuda", 90, 32), 0, processors=4, cache=2**18)
        self.name, self.ptx = "interpreter", False

    def launch(self, kernel: JITFunction, programs: int, config: Config, *args: Any) -> None:
        with numpy.errstate(all="ignore"):
            kernel[(programs,)](*args, config)


@functools.cache
def device_at(index: int) -> Device:
    if INTERPRETED:
        return Interpreter()
    driver, card = triton.runtime.driver.active, torch.cuda.get_device_properties(index)
    with torch.cuda.device(index):
        target = driver.get_current_target()
    shared_memory = driver.utils.get_device_properties(index)["max_shared_mem"]
    return Device(target, shared_memory, card.multi_processor_count, card.L2_cache_size, index)


def source_of(kernel: JITFunction, config: Config, args: Any) -> ASTSource:
    constants: dict[tuple[int, ...], Any] = {(len(args),): config}
    attributes: dict[tuple[int, ...], Any] = {}
    types = [_type(arg, (n,), constants, attributes) for n, arg in enumerate(args)]
    signature = dict(zip(kernel.arg_names, [*types, "constexpr"], strict=True))
    return ASTSource(kernel, signature, constants, attributes)


def _type(arg: Any, path: tuple[int, ...], constants: dict, attributes: dict) -> Any:
    if arg is None:
        constants[path] = None
        return "constexpr"
    if isinstance(arg, _STRIDED):
        # It counts only where offsets are known multiples too, and those tensors are aligned.
        attributes[(*path, 0)] = [["tt.divisibility", 16]]
        return type(arg)(mangle_type(arg.data), "i64", "i64", "i64", "i64")
    if isinstance(arg, ScoreTable):
        return ScoreTable(mangle_type(arg.data), "i64")
    if isinstance(arg, tuple):
        fields = (_type(x, (*path, n), constants, attributes) for n, x in enumerate(arg))
        return type(arg)(*fields)
    if isinstance(arg, (Tensor, TensorDescriptor)):
        return mangle_type(arg)
    return "fp32" if isinstance(arg, float) else "i32"
