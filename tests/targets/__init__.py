"""The places where the conformance suite runs: a back end, on a device or under an emulator."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from fastattn.conformance import Limits


class Unavailable(Exception):
    """Something that the target needs is not installed or built. In CI this is a failure."""


class NoHardware(Exception):
    """This machine lacks the target's processor or card."""


@dataclass(frozen=True)
class Target:
    name: str
    backend: str
    # Sets the target up, or raises one of the above. It yields a function that counts the kernel
    # launches so far, taken where Python hands over to the kernels.
    activate: Callable[[], AbstractContextManager[Callable[[], int]]]
    limits: Limits
    device: str = "cpu"
    emulated: bool = False  # so slow that it takes only small inputs
    random_cases: int = 200
    # Without --full, one case in this many runs.
    sample: int = 2
