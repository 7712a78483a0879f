"""The package as users get it: built with no torch at hand, and used outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from site import getsitepackages

import pytest
import torch

import fastattn
from tests.targets import Unavailable

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = ROOT / "tests" / "installed"
USE = """
import importlib.util, sys, torch, fastattn
assert fastattn.__file__.startswith(sys.argv[1]), fastattn.__file__
assert importlib.util.find_spec("fastattn.kernels").origin.startswith(sys.argv[1])
q = torch.randn(1, 2, 70, 16)
torch.testing.assert_close(fastattn.attention(q, q, q), torch.softmax(q @ q.mT / 4, -1) @ q)
assert fastattn.explain(q, q, q).backend == "cpu"
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it is a check for Linux")


def run(*command, cwd, **variables):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python(*arguments, cwd, **variables):
    return run(sys.executable, *arguments, cwd=cwd, **variables)


class Installation:
    def __init__(self, source, folder):
        self.folder, self.site = folder, folder / "site"
        pip = ["-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", self.site, source]
        python(*pip, cwd=folder, FASTATTN_BUILD_CUDA="0")

    def python(self, *arguments, **variables):
        """Runs with no compiler on the PATH. -S keeps an editable install from filling a gap."""
        path = [self.site, *getsitepackages(), Path(torch.__file__).parent.parent]
        variables |= {"PYTHONPATH": os.pathsep.join(map(str, path)), "PATH": str(self.folder)}
        return python("-S", *arguments, cwd=self.folder, **variables)

    def check(self):
        self.python("-c", USE, self.site)
        info = self.python(self.site / "bin" / "fastattn", "info")
        assert "FASTATTN_BUILD_CUDA" in info
        assert fastattn.__version__ in info


@pytest.fixture(scope="module")
def repository():
    if not (ROOT / ".git").exists():
        raise Unavailable("this is not a git checkout")
    return ROOT


def test_importing_loads_no_heavy_package(tmp_path):
    loaded = python("-c", "import sys, fastattn; print(*sys.modules)", cwd=tmp_path).split()
    assert not {"triton", "transformers", "torch._dynamo"} & set(loaded)


@on_linux
def test_the_kernels_run_on_torch_s_threads():
    python(SCRIPTS / "threads.py", cwd=ROOT, OMP_WAIT_POLICY="passive")


@on_linux
@pytest.mark.full
@pytest.mark.hub
def test_the_wheel(repository, tmp_path):
    """One test, since each worker that took a part of it would build the wheel anew."""
    clone = tmp_path / "clone"
    run("git", "clone", "-q", repository, clone, cwd=tmp_path)
    run("make", "wheel", f"VENV={sys.prefix}", f"--old-file={sys.prefix}/installed", cwd=clone)
    (wheel,) = (clone / "dist").glob("*.whl")
    wheel = Path(shutil.move(wheel, tmp_path))
    shutil.rmtree(clone)

    audit = json.loads(python("-m", "auditwheel", "show", "--json", wheel, cwd=tmp_path))
    assert audit["overall_tag"].startswith("manylinux_")
    assert audit["overall_tag"] in wheel.name
    assert not audit["external_libs"]
    if shutil.which("micromamba"):
        assert int(audit["overall_tag"].split("_")[2]) <= 28

    installed = Installation(wheel, tmp_path)
    libraries = sorted(installed.site.rglob("*.so*"))
    assert [path.name.split(".")[0] for path in libraries] == ["_cpu", "_plans"]
    for library in libraries:
        dynamic = run("readelf", "--dynamic", library, cwd=tmp_path)
        assert not [word for word in ("omp.so", "torch", "RPATH", "RUNPATH") if word in dynamic]
    installed.check()
    installed.python(shutil.copy(SCRIPTS / "main_job.py", tmp_path))
    installed.python(shutil.copy(SCRIPTS / "threads.py", tmp_path), OMP_WAIT_POLICY="passive")


@pytest.mark.full
def test_a_git_url(repository, tmp_path):
    Installation(f"git+{repository.as_uri()}", tmp_path).check()
