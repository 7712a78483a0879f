"""The package as users get it: built with no torch at hand, and used outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path
from site import getsitepackages

import pytest

from tests.targets import Unavailable

ROOT = Path(__file__).resolve().parent.parent
USE = """
import importlib.util, sys, torch, fastattn
assert fastattn.__file__.startswith(sys.argv[1]), fastattn.__file__
assert importlib.util.find_spec("fastattn.kernels").origin.startswith(sys.argv[1])
q = torch.randn(1, 2, 70, 16)
torch.testing.assert_close(fastattn.attention(q, q, q), torch.softmax(q @ q.mT / 4, -1) @ q)
assert fastattn.explain(q, q, q).backend == "cpu"
"""


def python(*arguments, cwd, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install_and_use(source, folder):
    site = folder / "site"
    pip = ["-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", site, source]
    python(*pip, cwd=folder, FASTATTN_BUILD_CUDA="0")
    # -S keeps an editable install from supplying whatever this one lacks.
    path = os.pathsep.join([str(site), *getsitepackages()])
    python("-S", "-c", USE, site, cwd=folder, PYTHONPATH=path)
    info = python("-S", site / "bin" / "fastattn", "info", cwd=folder, PYTHONPATH=path)
    assert "FASTATTN_BUILD_CUDA" in info


@pytest.fixture
def repository():
    if not (ROOT / ".git").exists():
        raise Unavailable("this is not a git checkout")
    return ROOT


def test_importing_loads_no_heavy_package(tmp_path):
    loaded = python("-c", "import sys, fastattn; print(*sys.modules)", cwd=tmp_path).split()
    assert not {"triton", "transformers", "torch._dynamo"} & set(loaded)


@pytest.mark.full
def test_a_wheel_built_from_the_sdist(repository, tmp_path):
    subprocess.run(["git", "clone", "-q", repository, tmp_path / "clone"], check=True)
    python("-m", "build", "-o", tmp_path / "dist", cwd=tmp_path / "clone", FASTATTN_BUILD_CUDA="0")
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    install_and_use(wheel, tmp_path)


@pytest.mark.full
def test_a_git_url(repository, tmp_path):
    install_and_use(f"git+{repository.as_uri()}", tmp_path)
