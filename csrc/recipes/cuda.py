"""Builds fastattn._cuda where nvcc can, and otherwise leaves a note that says why not."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from setuptools import Extension

from .compiling import CSRC, Unit, compile_units, include_flags

SWITCH = "FASTATTN_BUILD_CUDA"
NOTE = "_cuda_absent.txt"  # fastattn/backends/cuda.py reads it
OLDEST = 75
DEFAULT_HOME = Path("/usr/local/cuda")
# The names that TORCH_CUDA_ARCH_LIST allows in place of numbers.
FAMILIES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}


class CannotBuild(Exception):
    """The extension cannot be built. The message finishes "it was not built, because ..."."""


class Architecture(NamedTuple):
    number: int  # 86 for sm_86
    with_ptx: bool = False

    def flag(self) -> str:
        targets = f"sm_{self.number}" + (f",compute_{self.number}" if self.with_ptx else "")
        return f"-gencode=arch=compute_{self.number},code=[{targets}]"


def prepare(extension: Extension, compiler: Any, directory: Path, package: Path) -> bool:
    switch = os.environ.get(SWITCH, "")
    if switch not in ("", "0", "1"):
        raise ValueError(f"{SWITCH} must be 0 or 1, not {switch!r}")
    (package / NOTE).unlink(missing_ok=True)
    try:
        if switch == "0":
            raise CannotBuild(
                f"{SWITCH} was 0, as for a wheel. An install from source can build it"
            )
        _build(extension, directory)
    except CannotBuild as reason:
        if switch == "1":
            raise RuntimeError(f"{SWITCH} is 1, but {reason}") from reason
        print(f"fastattn: leaving out the cuda back end, because {reason}")
        for stale in package.glob("_cuda.*"):
            stale.unlink()
        (package / NOTE).write_text(str(reason), encoding="utf-8")
        return False
    return True


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    for folder in (home and Path(home, "bin"), None, DEFAULT_HOME / "bin"):
        if found := shutil.which("nvcc", path=folder or None):
            return found
    raise CannotBuild(f"nvcc was not found in CUDA_HOME, on the PATH or in {DEFAULT_HOME}")


def architectures() -> list[Architecture]:
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST") or _local_cards() or "8.0+PTX"
    entries = re.sub("[A-Z][a-z]+", lambda name: FAMILIES.get(name[0], name[0]), listed)
    with_ptx: dict[int, bool] = {}
    for entry in entries.replace(";", " ").split():
        parts = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
        if parts is None:
            raise CannotBuild(f"{entry!r} in TORCH_CUDA_ARCH_LIST is not like 8.6 or 9.0+PTX")
        number = int(parts[1] + parts[2])
        with_ptx[number] = with_ptx.get(number, False) or bool(parts[3])
    usable = [Architecture(*item) for item in sorted(with_ptx.items()) if item[0] >= OLDEST]
    if not usable:
        raise CannotBuild(f"the kernels need compute capability 7.5 or more, not {listed}")
    return usable


def nvcc_command(nvcc: str) -> list[str]:
    host_flags = "/EHsc,/MD" if os.name == "nt" else "-fPIC,-fvisibility=hidden"
    return [nvcc, "-std=c++20", "-O3", f"-Xcompiler={host_flags}", *include_flags()]


def units(nvcc: str, targets: list[Architecture]) -> list[Unit]:
    folder = CSRC / "cuda"
    command = [*nvcc_command(nvcc), *(target.flag() for target in targets)]
    kernels = [Unit(source.stem, source, command) for source in sorted(folder.glob("kernels/*.cu"))]
    return [*kernels, Unit("bindings", folder / "bindings.cpp", command)]


def _build(extension: Extension, directory: Path) -> None:
    nvcc, targets = find_nvcc(), architectures()
    try:
        runtime = _static_runtime(nvcc)
        objects = compile_units(units(nvcc, targets), directory)
    except (subprocess.CalledProcessError, OSError) as error:
        names = ", ".join(f"sm_{target.number}" for target in targets)
        raise CannotBuild(
            f"{nvcc} could not compile it for {names} (pip install -v shows the errors)"
        ) from error
    extension.extra_objects = [*objects, str(runtime)]
    if os.name != "nt":
        extension.libraries = ["dl", "rt", "pthread"]
        # torch has a CUDA runtime of its own, and neither may bind to the other's symbols.
        extension.extra_link_args = ["-Wl,--exclude-libs,ALL"]


def _static_runtime(nvcc: str) -> Path:
    """Finds the static CUDA runtime by asking nvcc, which on the PATH may be a wrapper."""
    settings = _output([nvcc, "--dryrun", "-c", "any.cu"])
    folders = [Path(path) for path in re.findall(r'(?:-L|/LIBPATH:)([^"\n]+)', settings)]
    for top in re.findall(r"^#\$ TOP=(.+)$", settings, re.MULTILINE):
        folders += [Path(top, "lib64"), Path(top, "lib")]
    name = "cudart_static.lib" if os.name == "nt" else "libcudart_static.a"
    for folder in folders:
        if (folder / name).is_file():
            return folder / name
    raise CannotBuild(f"the toolkit of {nvcc} has no {name}")


def _local_cards() -> str:
    try:
        listing = _output(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"])
    except (subprocess.CalledProcessError, OSError):
        return ""
    return " ".join(re.findall(r"^\d+\.\d$", listing, re.MULTILINE))


def _output(command: list[str]) -> str:
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
