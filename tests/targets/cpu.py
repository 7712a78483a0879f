import contextlib
import functools
import os
from unittest import mock

import torch

from fastattn.backends import cpu
from fastattn.conformance import Limits
from tests.targets import NoHardware, Target, Unavailable

# The path of an extension to test in place of the installed one.
BUILD_VARIABLE = "FASTATTN_TEST_CPU_BUILD"


class _Counting:
    def __init__(self, extension, name):
        self.extension, self.name, self.launches = extension, name, 0

    def __getattr__(self, attribute):
        return getattr(self.extension, attribute)

    def forward(self, name, *call):
        self.launches += name == self.name
        self.extension.forward(name, *call)

    def weights(self, name, *call):
        self.launches += name == self.name
        self.extension.weights(name, *call)

    def linear(self, name, *call):
        self.launches += name == self.name
        return self.extension.linear(name, *call)

    def run_layers(self, name, *call):
        self.launches += name == self.name
        return self.extension.run_layers(name, *call)

    def move_heads(self, name, *call):
        self.launches += name == self.name
        self.extension.move_heads(name, *call)


@contextlib.contextmanager
def using(extension, name):
    if name not in extension.instruction_sets():
        raise NoHardware(f"this processor has no {name}")
    counting = _Counting(extension, name)
    with (
        mock.patch.object(cpu, "_extension", return_value=counting),
        mock.patch.object(cpu, "_best_up_to", cpu._best_up_to.__wrapped__),
        cpu.limit_instruction_set(name),
    ):
        yield lambda: counting.launches


def installed():
    if reason := cpu.unavailable():
        raise Unavailable(reason)
    return cpu._extension()


# The builds are imported late, since they need the build tools.
def on_this_processor(name):
    if path := os.environ.get(BUILD_VARIABLE):
        from tests.cpu import builds

        return using(builds.load(path), name)
    return using(installed(), name)


def simulated_avx512():
    from tests.cpu import builds

    if "avx2" not in installed().instruction_sets():
        raise NoHardware("simulating AVX-512 needs AVX2")
    return using(builds.simulated_avx512(), "avx512")


def neon_on_qemu():
    from tests.cpu import neon

    return using(neon.Extension(), "neon")


WITH_FP64 = Limits((torch.float32, torch.bfloat16, torch.float16, torch.float64))


def _native(name, limits, sample):
    activate = functools.partial(on_this_processor, name)
    return Target(f"cpu-{name}", "cpu", activate, limits, sample=sample)


NATIVE = [
    _native("avx512", Limits(), sample=3),
    _native("avx2", WITH_FP64, sample=3),
    _native("neon", Limits(), sample=3),
    _native("portable", WITH_FP64, sample=8),
]
TARGETS = [
    *NATIVE,
    Target(
        "cpu-avx512-simulated",
        "cpu",
        simulated_avx512,
        Limits(length=257, heads=4),
        emulated=True,
        random_cases=100,
        sample=20,
    ),
    Target(
        "cpu-neon-qemu",
        "cpu",
        neon_on_qemu,
        Limits(length=129, heads=2),
        emulated=True,
        random_cases=30,
        sample=20,
    ),
]
