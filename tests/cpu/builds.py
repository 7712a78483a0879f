"""Builds of the CPU kernels that only tests use. Each is incremental, in its folder of build/."""

import fcntl
import functools
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from csrc.recipes import cpu as recipe
from csrc.recipes.compiling import CSRC, GNU_FLAGS, Unit, compile_units
from tests.targets import Unavailable

ROOT = CSRC.parent
NATIVE = Path(__file__).resolve().parent / "native"
VARIANTS = {variant.name: variant for variant in recipe.VARIANTS}


def tool(name):
    if shutil.which(name) is None:
        raise Unavailable(f"{name} is not installed")
    return name


@functools.cache
def simulated_avx512():
    """The extension with the AVX-512 kernels on SIMDe, which needs only AVX2."""
    command = [tool("g++"), *GNU_FLAGS, "-O1", "-Wno-psabi"]
    probe = b"#include <simde/simde-common.h>\n"
    if subprocess.run([*command, "-E", "-xc++", "-"], input=probe, capture_output=True).returncode:
        raise Unavailable("SIMDe is not installed (libsimde-dev)")
    flags = (*VARIANTS["avx2"].gnu_flags, "-include", str(NATIVE / "simulated_avx512.h"))
    flags += ("-DFASTATTN_DOT_PRODUCTS", "-DFASTATTN_DOT_INTRINSICS")
    variants = [VARIANTS[name]._replace(gnu_flags=flags) for name in ("avx512", "avx512_bf16")]
    units = [
        *recipe.kernel_units(variants, command),
        recipe.module_unit(variants, command),
        recipe.runtime_unit("runtime", command),
        Unit("processor", NATIVE / "simulated_processor.cpp", [*command, f"-I{CSRC}"]),
    ]
    return load(_link("simulated", units, [*command, "-shared"], "_cpu.so"))


def sanitized(names):
    """The path of an extension with these variants, under AddressSanitizer and UBSan."""
    checks = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    command = [
        tool("g++"),
        *GNU_FLAGS,
        "-O1",
        "-g1",
        "-DFASTATTN_DOT_PRODUCTS",
        *checks,
    ]
    variants = [VARIANTS[name] for name in names]
    units = [
        *recipe.kernel_units(variants, command),
        recipe.module_unit(variants, command),
        recipe.runtime_unit("runtime", command),
        recipe.runtime_unit("processor", command),
    ]
    return _link("sanitized", units, [*command, "-shared"], "_cpu.so")


def neon_server():
    command = [tool("aarch64-linux-gnu-g++"), *GNU_FLAGS, "-O2", "-DFASTATTN_DOT_PRODUCTS"]
    units = [
        *recipe.kernel_units([VARIANTS["neon"]], command),
        recipe.runtime_unit("runtime", command),
        recipe.runtime_unit("processor", command),
        Unit("replay", NATIVE / "replay.cpp", [*command, f"-I{CSRC}"]),
    ]
    return _link("neon", units, [*command, "-static"], "replay")


@functools.cache
def neon_relay():
    """The path of an extension that has no kernels, and passes its calls on."""
    command = [tool("g++"), *GNU_FLAGS, "-O0"]
    units = [
        recipe.module_unit([VARIANTS["neon"]], command),
        recipe.runtime_unit("runtime", command),
        Unit("relay", NATIVE / "relay.cpp", [*command, f"-I{CSRC}"]),
    ]
    return _link("relay", units, [*command, "-shared"], "_cpu.so")


@functools.cache
def load(path):
    spec = importlib.util.spec_from_file_location(f"{Path(path).parent.name}._cpu", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _link(name, units, command, file_name):
    directory = ROOT / "build" / sys.implementation.cache_tag / "tests" / f"cpu_{name}"
    directory.mkdir(parents=True, exist_ok=True)
    product = directory / file_name
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # against the other workers of pytest-xdist
        objects = compile_units(units, directory)
        newest = max(Path(path).stat().st_mtime for path in objects)
        if not product.exists() or product.stat().st_mtime < newest:
            subprocess.run([*command, *reversed(objects), "-o", product], check=True)
    return product
