import contextlib
import functools
import importlib.util
import os
from dataclasses import replace
from unittest import mock

import torch
from packaging.version import Version

from fastattn.conformance import Limits
from tests.targets import NoHardware, Target, Unavailable

# Triton reads this as it is imported, so one process has the interpreter or the compiler, never
# both. `make test-compiled` asks for the compiler.
INTERPRETED = os.environ.get("TRITON_INTERPRET") != "0" and not torch.cuda.is_available()
if INTERPRETED:
    os.environ["TRITON_INTERPRET"] = "1"


def require_triton():
    if importlib.util.find_spec("triton") is None:
        raise Unavailable("Triton is not installed")


@contextlib.contextmanager
def activate(interpreted):
    if not (INTERPRETED if interpreted else torch.cuda.is_available()):
        raise NoHardware("the compiler takes the interpreter's place" if interpreted else "no GPU")
    require_triton()
    if interpreted and Version(importlib.import_module("triton").__version__) < Version("3.8"):
        raise NoHardware("the interpreter of a Triton before 3.8 cannot run the kernels")
    from fastattn.kernels import devices

    owner, name = (devices.Interpreter, "launch") if interpreted else (devices.Device, "run")
    original, count = getattr(owner, name), 0

    # A mock would keep every argument alive, and spoil tests of memory.
    def counted(*args):
        nonlocal count
        count += 1
        with less_bookkeeping() if interpreted else contextlib.nullcontext():
            return original(*args)

    with mock.patch.object(owner, name, counted):
        yield lambda: count


@contextlib.contextmanager
def less_bookkeeping():
    """Most of the interpreter's time goes on work with no effect.

    It patches its language anew at each call of a helper, builds a table at each cast, and
    prepares overflow checks that it never makes.
    """
    from triton.runtime import interpreter

    original, scopes = interpreter._patch_lang, {}

    def patch_lang(function):
        is_triton = function.__module__.startswith("triton.")
        key = function.__module__ if is_triton else "ours"
        if key not in scopes:
            scopes[key] = original(function)
            return scopes[key]
        return interpreter._LangPatchScope()

    def cached_dtype(dtype):
        name = str(dtype)
        if name not in dtypes:
            dtypes[name] = numpy_dtype(dtype)
        return dtypes[name]

    builder, numpy_dtype, dtypes = interpreter.interpreter_builder, interpreter._get_np_dtype, {}
    with (
        mock.patch.object(interpreter, "_patch_lang", patch_lang),
        mock.patch.object(interpreter, "_get_np_dtype", cached_dtype),
        mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
    ):
        yield


TARGETS = [
    Target(
        "triton-interpreter",
        "triton",
        functools.partial(activate, True),
        Limits(length=640, heads=4),
        emulated=True,
        random_cases=30,
        sample=6,
    ),
    Target("triton-gpu", "triton", functools.partial(activate, False), Limits(), device="cuda"),
]
