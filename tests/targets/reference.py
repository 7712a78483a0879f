import contextlib
from unittest import mock

import torch

from fastattn.backends import reference
from fastattn.conformance import Limits
from fastattn.reference import blocks
from tests.targets import Target


@contextlib.contextmanager
def activate():
    with (
        mock.patch.multiple(blocks, ELEMENTS_PER_THREAD=2**16, FEWEST_ROWS=50),
        mock.patch.object(reference, "forward", wraps=reference.forward) as forward,
    ):
        yield lambda: forward.call_count


LIMITS = Limits((torch.float32, torch.bfloat16, torch.float16, torch.float64), length=257)
TARGETS = [Target("reference", "reference", activate, LIMITS, random_cases=60, sample=4)]
