import contextlib
import functools
from unittest import mock

import torch

from fastattn.backends import cpu
from fastattn.conformance import Limits
from tests.targets import NoHardware, Target, Unavailable


@contextlib.contextmanager
def activate(name):
    if reason := cpu.unavailable():
        raise Unavailable(reason)
    if name not in cpu.instruction_sets():
        raise NoHardware(f"this processor has no {name}")
    extension = cpu._extension()
    with (
        cpu.limit_instruction_set(name),
        mock.patch.object(extension, "forward", wraps=extension.forward) as forward,
    ):
        yield lambda: sum(call.args[0] == name for call in forward.call_args_list)


WITH_FP64 = Limits((torch.float32, torch.bfloat16, torch.float16, torch.float64))
TARGETS = [
    Target(f"cpu-{name}", "cpu", functools.partial(activate, name), limits)
    for name, limits in [
        ("avx512", Limits()),
        ("avx2", Limits()),
        ("neon", Limits()),
        ("portable", WITH_FP64),
    ]
]
