"""Compiles source files in parallel and incrementally, with ninja."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

import ninja
import pybind11

CSRC = Path(__file__).resolve().parent.parent
# The kernels say where a multiply and an add fuse: a fused `score * scale - max` misses 0.
GNU_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=off", "-fPIC", "-fvisibility=hidden", "-pthread")
MSVC_FLAGS = (
    *("/nologo", "/std:c++17", "/O2", "/fp:precise", "/EHsc", "/MD", "/bigobj"),
    # Without these, MSVC reads templates and lambdas by its own older rules.
    *("/permissive-", "/Zc:lambda"),
)


class Unit(NamedTuple):
    name: str  # of the object file
    source: Path
    command: list[str]  # the compiler and its flags


def host_command(compiler: Any) -> list[str]:
    """setuptools' C++ compiler with our flags."""
    if compiler.compiler_type != "msvc":
        # Python's own flags ask for debug tables, which double the time, and for wrapping integers,
        # which keep loops from being simplified.
        return [*compiler.compiler_cxx, "-g0", "-fno-wrapv", *GNU_FLAGS]
    if not compiler.initialized:
        compiler.initialize()
    headers = [f"-I{path}" for path in compiler.include_dirs + type(compiler).include_dirs]
    return [compiler.cc, *MSVC_FLAGS, *headers]


def include_flags() -> list[str]:
    return [f"-I{path}" for path in (CSRC, pybind11.get_include(), sysconfig.get_path("include"))]


def compile_units(units: list[Unit], directory: Path) -> list[str]:
    """Compiles the units, at most MAX_JOBS at a time, and gives the object files. Raises
    CalledProcessError if a compiler fails."""
    directory.mkdir(parents=True, exist_ok=True)
    rules = [_rule(unit) for unit in units]
    (directory / "build.ninja").write_text("\n".join(rules), encoding="utf-8")
    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
    subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", directory, "-j", jobs], check=True)
    return [str(directory / f"{unit.name}.o") for unit in units]


def _rule(unit: Unit) -> str:
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    command = join(unit.command).replace("$", "$$")
    if Path(unit.command[0]).stem == "cl":
        rule = f"command = {command} /showIncludes /c $in /Fo$out\n  deps = msvc"
    else:
        rule = f"command = {command} -MD -MF $out.d -c $in -o $out\n  depfile = $out.d"
    source = str(unit.source).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
    return f"rule {unit.name}\n  {rule}\nbuild {unit.name}.o: {unit.name} {source}\n"
