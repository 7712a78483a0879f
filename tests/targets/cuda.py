import contextlib
import functools

import torch

from fastattn.backends import cuda
from fastattn.conformance import Limits
from tests.cuda.emulation import counting, emulate
from tests.targets import NoHardware, Target, Unavailable


@contextlib.contextmanager
def emulated(architecture):
    with emulate(architecture) as emulator:
        yield lambda: len(emulator.launched)


@contextlib.contextmanager
def on_gpu():
    if not torch.cuda.is_available():
        raise NoHardware("there is no GPU")
    if reason := cuda.unavailable():
        raise Unavailable(reason)
    with counting(cuda.extension()) as kernels:
        yield lambda: len(kernels.launched)


BOTH, FP16 = (torch.bfloat16, torch.float16), (torch.float16,)
_IS_TURING = torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0)

TARGETS = [
    Target(
        name,
        "cuda",
        functools.partial(emulated, architecture),
        Limits(dtypes, cuda.MAX_HEAD_DIM, length=640, heads=4),
        emulated=True,
        random_cases=random_cases,
        sample=sample,
    )
    for name, architecture, dtypes, random_cases, sample in [
        ("cuda-emulated", 80, BOTH, 100, 5),
        ("cuda-emulated-sm75", 75, FP16, 30, 12),
    ]
]
TARGETS.append(
    Target(
        "cuda-gpu", "cuda", on_gpu, Limits(FP16 if _IS_TURING else BOTH, cuda.MAX_HEAD_DIM), "cuda"
    )
)
