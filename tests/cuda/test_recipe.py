"""When pip builds the extension, for which cards, and what it says when it does not."""

from unittest import mock

import pytest
from setuptools import Extension

from csrc.recipes import cuda as recipe
from csrc.recipes.cuda import Architecture
from fastattn.backends import cuda


@pytest.fixture(autouse=True)
def tools(tmp_path, monkeypatch):
    """Writes scripts into the only folder that is searched for programs."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("TORCH_CUDA_ARCH_LIST", "CUDA_HOME", "CUDA_PATH", recipe.SWITCH):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(recipe, "DEFAULT_HOME", tmp_path / "nowhere")

    def write(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)

    return write


@pytest.fixture
def prepare(tmp_path):
    extension = Extension("fastattn._cuda", [])
    return lambda: recipe.prepare(extension, None, tmp_path / "objects", tmp_path) and extension


@pytest.fixture
def toolkit(tools, tmp_path):
    """Installs an nvcc that knows its toolkit, and runs `script` in place of compiling."""
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libcudart_static.a").touch()
    settings = f"[ \"$1\" = --dryrun ] && echo '#$ TOP={tmp_path}' && exit 0"
    return lambda script: tools("nvcc", f"{settings}\n{script}")


def reported_reason(package):
    with (
        mock.patch.object(cuda, "_EXTENSION", "fastattn._never_built"),
        mock.patch.object(cuda, "_WHY_NOT_BUILT", package / cuda._WHY_NOT_BUILT.name),
    ):
        return cuda.unavailable.__wrapped__()


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("8.6", [(86, False)]),
        ("9.0a;7.5 12.0+PTX", [(75, False), (90, False), (120, True)]),
        ("6.1;7.0;8.0+PTX;8.0", [(80, True)]),
        ("Turing;Ampere", [(75, True), (80, False), (86, True)]),
    ],
)
def test_the_listed_architectures_come_first(monkeypatch, tools, listed, expected):
    tools("nvidia-smi", "echo 8.9")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert recipe.architectures() == expected


def test_then_the_local_cards(tools):
    tools("nvidia-smi", "echo 8.9; echo 7.5; echo 8.9")
    assert recipe.architectures() == [Architecture(75), Architecture(89)]


@pytest.mark.parametrize("script", [None, "echo 'no driver'; exit 9"])
def test_then_sm_80_with_ptx(tools, script):
    if script:
        tools("nvidia-smi", script)
    flags = [architecture.flag() for architecture in recipe.architectures()]
    assert flags == ["-gencode=arch=compute_80,code=[sm_80,compute_80]"]


@pytest.mark.parametrize(
    ("script", "environment", "reason"),
    [
        (None, {}, "nvcc was not found"),
        ("exit 1", {}, "could not compile it for sm_80"),
        ("exit 0", {recipe.SWITCH: "0"}, f"{recipe.SWITCH} was 0"),
        ("exit 0", {"TORCH_CUDA_ARCH_LIST": "7.0"}, "7.5 or more, not 7.0"),
        ("exit 0", {"TORCH_CUDA_ARCH_LIST": "sm_80"}, "'sm_80' in TORCH_CUDA_ARCH_LIST"),
    ],
)
def test_the_rest_installs_and_the_back_end_says_why_it_is_absent(
    monkeypatch, tmp_path, toolkit, prepare, script, environment, reason
):
    if script:
        toolkit(script)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    stale = tmp_path / "_cuda.cpython-311-x86_64-linux-gnu.so"
    stale.touch()
    assert prepare() is False
    assert reason in reported_reason(tmp_path)
    assert not stale.exists()


def test_forced_on_it_fails_the_install(monkeypatch, prepare):
    monkeypatch.setenv(recipe.SWITCH, "1")
    with pytest.raises(RuntimeError, match="is 1, but nvcc was not found"):
        prepare()


def test_the_switch_takes_only_0_or_1(monkeypatch, prepare):
    monkeypatch.setenv(recipe.SWITCH, "off")
    with pytest.raises(ValueError, match="must be 0 or 1, not 'off'"):
        prepare()


def test_a_build_links_the_static_runtime_and_drops_an_old_note(tmp_path, toolkit, prepare):
    assert prepare() is False
    toolkit("exit 0")
    assert prepare().extra_objects[-1] == str(tmp_path / "lib" / "libcudart_static.a")
    assert not (tmp_path / recipe.NOTE).exists()
