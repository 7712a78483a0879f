"""Builds the kernels for the tests. All is kept under build/, and redone only on a change."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import filelock

from csrc.recipes import cuda as recipe
from csrc.recipes.compiling import CSRC, Unit, compile_units, include_flags
from tests.targets import Unavailable

BUILD = CSRC.parent / "build" / f"cuda-tests-{sys.implementation.cache_tag}"
EMULATOR = Path(__file__).resolve().parent / "emulator"
PROGRAMS = EMULATOR.with_name("programs")
KERNEL_SOURCES = sorted((CSRC / "cuda").glob("kernels/*.cu"))


def host_compiler():
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    if compiler is None or sys.platform != "linux":
        raise Unavailable("the CUDA emulator needs Linux and g++ 12 or newer")
    return compiler


def nvcc():
    try:
        return recipe.find_nvcc()
    except recipe.CannotBuild as reason:
        raise Unavailable(str(reason)) from reason


def package_folder(name):
    spec = importlib.util.find_spec(name)
    if spec is None:
        raise Unavailable(f"{name} is not installed")
    return Path(spec.origin).parent


def lock():
    """pytest-xdist's workers share the folder."""
    BUILD.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(BUILD / "lock")


def link(objects, output, *flags):
    newest = max(Path(path).stat().st_mtime for path in objects)
    if not output.exists() or output.stat().st_mtime < newest:
        subprocess.run([host_compiler(), *objects, *flags, "-o", output], check=True)
    return output


def emulator_command(architecture):
    return [
        host_compiler(),
        *("-std=c++20", "-xc++", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
        # A fortified longjmp refuses to change stacks.
        *("-U_FORTIFY_SOURCE", "-ffp-contract=off", f"-DEMULATED_ARCHITECTURE={architecture}"),
        # This folder comes first, so that its hardware.cuh stands in for the real one.
        *(f"-I{EMULATOR}", *include_flags()),
    ]


def machine_objects(architecture):
    command = [*emulator_command(architecture), "-O3"]
    units = [Unit(source.stem, source, command) for source in sorted(EMULATOR.glob("*.cpp"))]
    return compile_units(units, BUILD / f"machine{architecture}")


@functools.cache
def emulated_extension(architecture):
    """fastattn._cuda, from the same source, with the emulator in place of a GPU."""
    folder, command = BUILD / f"emulated{architecture}", emulator_command(architecture)
    kernels = [Unit(source.stem, source, [*command, "-O1"]) for source in KERNEL_SOURCES]
    bindings = Unit("bindings", CSRC / "cuda" / "bindings.cpp", [*emulator_command(80), "-O0"])
    with lock():
        objects = [
            *compile_units(kernels, folder),
            *compile_units([bindings], BUILD / "bindings"),
            *machine_objects(architecture),
        ]
        path = link(objects, folder / f"_cuda{sysconfig.get_config_var('EXT_SUFFIX')}", "-shared")
    spec = importlib.util.spec_from_file_location(f"emulated{architecture}._cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def host_program(name, command, *objects):
    """The executable of a file in programs/."""
    unit = Unit(name, PROGRAMS / f"{name}.cpp", command)
    return link([*compile_units([unit], BUILD / name), *objects], BUILD / name / name)
