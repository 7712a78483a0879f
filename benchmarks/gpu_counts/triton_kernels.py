"""Compiles the Triton kernels for a card that need not be here, and judges their main loops."""

import contextlib
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from benchmarks.gpu_counts.loops import Counts, Loop, main_loops
from benchmarks.gpu_counts.sass import Kernel, read_kernels
from benchmarks.gpu_counts.wgmma import miscompiles
from fastattn.backends import triton as backend
from fastattn.core.problem import Problem, Wanted
from fastattn.kernels import devices
from fastattn.kernels.structs import Config

SHARED_KILOBYTES = {80: 163, 86: 99, 90: 227, 100: 227, 120: 99, "gfx942": 64}
TILED_KERNELS = ("forward_kernel", "keys_kernel", "queries_kernel", "decode_kernel")
SKIPPED = object()  # in place of a kernel that was not asked for


@dataclass
class Built:
    compiled: CompiledKernel
    config: Config
    adds_to_dq: bool  # `keys_kernel`, in the five-product backward

    @functools.cached_property
    def machine_code(self) -> Kernel:
        (kernel,) = read_kernels(self.compiled.asm["cubin"])
        return kernel

    @functools.cached_property
    def loops(self) -> list[Loop]:
        """For full tiles, then partial ones, then any suppressed ones. Decode has only partial."""
        return main_loops(self.machine_code)

    def counts(self) -> list[Counts]:
        return [loop.counts(self.scores_per_warp) for loop in self.loops]

    @property
    def scores_per_warp(self) -> float:
        return self.config.held * self.config.streamed / self.config.warps

    @property
    def needed_products(self) -> int:
        """For 1,024 scores, a product over 16 columns of a head takes 8 of m16n8k16."""
        over_keys, over_values = {
            "keys_kernel": (3 if self.adds_to_dq else 2, 2),
            "queries_kernel": (2, 1),
        }.get(self.compiled.name, (1, 1))
        return (over_keys * self.config.head_dim + over_values * self.config.value_dim) // 2

    def waste(self) -> list[str]:
        """What a 16-bit kernel for mma.sync or wgmma does in a main loop that it should not."""
        loops, found = self.loops, []
        if len(loops) < (1 if self.compiled.name == "decode_kernel" else 2):
            found.append(f"only {len(loops)} loops use tensor cores")
        for n, loop in enumerate(loops):
            products = loop.counts(self.scores_per_warp).products
            if products != self.needed_products:
                found.append(f"loop {n} has {products:g} products, not {self.needed_products}")
            if loop.spills:
                found.append(f"loop {n} spills, with {loop.spills} loads and stores")
            # The two streamed tensors each take at least one, and no tile is loaded otherwise.
            waits = any(i.mnemonic.startswith("LDG.E.128") for i in loop.body)
            if loop.asynchronous_copies < 2 or waits:
                found.append(f"loop {n} has lost an asynchronous copy")
        return found

    def miscompiles(self) -> list[str]:
        return miscompiles(self.machine_code)


class Compiler(devices.Device):
    """Compiles what is launched, or `only` the kernels with these names, and runs nothing."""

    def __init__(self, arch: int | str, only: Collection[str] | None = None) -> None:
        target = (
            GPUTarget("cuda", arch, 32) if isinstance(arch, int) else GPUTarget("hip", arch, 64)
        )
        super().__init__(target, SHARED_KILOBYTES[arch] * 1024, processors=132, cache=50 * 2**20)
        self.only = only
        self.built: list[Built] = []

    def compile(self, kernel: JITFunction, config: Config, args: Any) -> Any:
        if self.only is not None and kernel.__name__ not in self.only:
            return SKIPPED
        compiled = super().compile(kernel, config, args)
        adds_to_dq = dict(zip(kernel.arg_names, args, strict=False)).get("query_sums") is not None
        self.built.append(Built(compiled, config, adds_to_dq))
        return compiled

    def run(self, compiled: CompiledKernel, programs: int, args: tuple[Any, ...]) -> None:
        pass

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Within it, the back end sends its calls on CPU tensors here."""

        def device_at(index: int) -> devices.Device:  # a mock's time would spoil the timings
            return self

        with mock.patch.object(devices, "device_at", device_at):
            yield

    def take(self, problem: Problem, with_backward: bool = True) -> list[Built]:
        """What the problem's passes newly compile."""
        known = len(self.built)
        with self.in_use():
            result = backend.forward(problem, with_stats=True)
            if with_backward:
                backend.backward(
                    problem, result, result.out, None, Wanted(*[True] * len(Wanted._fields))
                )
        return self.built[known:]
