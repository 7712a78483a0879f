import contextlib
import functools
import importlib.metadata
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.targets import Unavailable
from tests.targets.triton import require_triton

ROOT = Path(__file__).parents[2]


class Compiled(NamedTuple):
    kernels: dict  # the reports of `ahead_of_time.describe`, by name
    launched: list  # the names of the kernels whose launch the stand-in driver checked


@pytest.fixture(scope="module")
def compile_calls():
    """`ahead_of_time.take`, in a process with the installed Triton or with another `release`."""
    require_triton()
    installed = importlib.metadata.version("triton")
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(release):
            environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
            if release:
                folder = ROOT / "build" / f"triton-{release}"
                if not folder.exists():
                    raise Unavailable(f"make {folder.relative_to(ROOT)} installs Triton {release}")
                environment["PYTHONPATH"] = str(folder)
            command = [sys.executable, "-m", "tests.triton.ahead_of_time"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            child = stack.enter_context(
                subprocess.Popen(command, cwd=ROOT, env=environment, **pipes)
            )
            assert pickle.load(child.stdout).startswith(release)
            return child

        def ask(arch, *problems, release="", **options):
            child = start("" if installed.startswith(release) else release)
            pickle.dump({"arch": arch, "problems": problems, **options}, child.stdin)
            child.stdin.flush()
            answer = pickle.load(child.stdout)
            assert not isinstance(answer, str), answer
            return [Compiled(*each) for each in answer]

        yield ask
