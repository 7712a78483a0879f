"""Stand-ins for a GPU."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fastattn.backends import cards, cuda, isolation, selfcheck, triton, tuning, verdicts
from fastattn.backends.cards import Card
from fastattn.core.arguments import build_problem
from tests.targets.triton import INTERPRETED, require_triton

INTERPRETER = Card("Stand-in", "sm_90")


def forget():
    """What a new process would not know."""
    verdicts._refusals.clear()
    verdicts._postponed.clear()
    verdicts._warned.clear()
    for card in list(tuning._in_use):
        tuning.use(card, None)
    tuning._in_use.clear()


def _forget_the_machine():
    for module in (cards, triton, cuda):
        for value in vars(module).values():
            getattr(value, "cache_clear", lambda: None)()


@contextlib.contextmanager
def pretended(architecture, installed=("triton", "cuda")):
    """A card with fake tensors on it. The back ends say what they take, and every check passes."""
    require_triton()
    if not INTERPRETED:
        pytest.skip("a real GPU is in the way")
    is_amd = architecture.startswith("gfx")
    major, minor = (9, 4) if is_amd else divmod(int(architecture[3:]), 10)
    card = SimpleNamespace(name="Pretend", major=major, minor=minor, gcnArchName=architecture)

    def built_for(device):
        if (major, minor) < (7, 5):
            raise RuntimeError("no kernel image is available")
        return min(10 * major + minor, 90)

    def find_fault(backend, variant):
        q = torch.empty(1, 1, 1, variant.head_dim, device=variant.device, dtype=variant.dtype)
        v = q.new_empty(1, 1, 1, variant.value_dim)
        problem = build_problem(q, q, v)
        if reason := selfcheck.backends.load(backend).unsupported(problem):
            raise selfcheck.Declined(reason)

    absent = {"triton": "Triton is not installed", "cuda": "it was not built"}
    absent = {name: why for name, why in absent.items() if name not in installed}
    if is_amd:
        absent["cuda"] = "it is built, but torch sees no NVIDIA GPU"
    _forget_the_machine()
    with (
        FakeTensorMode(),
        mock.patch.multiple(
            torch.cuda,
            get_device_properties=lambda device: card,
            get_device_capability=lambda device: (major, minor),
            is_current_stream_capturing=lambda: False,
        ),
        mock.patch.object(cards, "at", _with_a_gpu(cards.at)),
        mock.patch.object(torch.version, "hip", "7.0" if is_amd else None),
        mock.patch.object(triton, "unavailable", return_value=absent.get("triton")),
        mock.patch.object(cuda, "unavailable", return_value=absent.get("cuda")),
        mock.patch.object(cuda, "_architecture", built_for),
        mock.patch.object(selfcheck, "find_fault", find_fault),
        mock.patch.object(verdicts, "_wait_for"),
        mock.patch.object(isolation, "in_new_thread", lambda function, *args, **_: function(*args)),
    ):
        yield
    _forget_the_machine()


def _with_a_gpu(function):
    """Fake tensors would try to use a GPU that torch said it had."""

    def wrapped(device):
        with mock.patch.object(torch.cuda, "is_available", return_value=True):
            return function(device)

    return wrapped
