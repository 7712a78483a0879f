"""The CPU extension: one copy of the kernels for each instruction set of the target processor."""

import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from setuptools import Extension

from .compiling import CSRC, Unit, compile_units, host_command, include_flags

SOURCES = CSRC / "cpu"


class CpuVariant(NamedTuple):
    """One compilation of the kernels."""

    name: str
    defines: tuple[str, ...] = ()
    gnu_flags: tuple[str, ...] = ()
    msvc_flags: tuple[str, ...] = ()
    # A use of its instructions. It is built only where the compiler takes this.
    probe: str = ""
    # Whether it has integer products. Those that need a dot product instruction are probed apart.
    integers: bool = False


_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl")
_X86 = """
#if !defined(__x86_64__) && !defined(_M_X64)
#error
#endif
"""
_INTRINSICS = _X86 + "#include <immintrin.h>\n"
VARIANTS = (
    CpuVariant(
        "avx512_bf16",
        ("FASTATTN_AVX512", "FASTATTN_PAIRS"),
        (*_AVX512, "-mavx512bf16"),
        ("/arch:AVX512",),
        _INTRINSICS + "__m512 f(__m512 x, __m512bh y) { return _mm512_dpbf16_ps(x, y, y); }",
    ),
    CpuVariant(
        "avx512",
        ("FASTATTN_AVX512",),
        _AVX512,
        ("/arch:AVX512",),
        _INTRINSICS + "__m512 f(__m512 x) { return _mm512_scalef_ps(x, x); }",
        integers=True,
    ),
    CpuVariant("avx2", ("FASTATTN_AVX2",), _AVX2, ("/arch:AVX2",), _X86, integers=True),
    CpuVariant("avx2_fp64", ("FASTATTN_AVX2", "FASTATTN_FP64"), _AVX2, ("/arch:AVX2",), _X86),
    CpuVariant(
        "neon",
        ("FASTATTN_NEON",),
        probe="#include <arm_neon.h>\nfloat32x4_t f(float32x4_t x) { return vzip1q_f32(x, x); }",
        integers=True,
    ),
    CpuVariant("portable"),
    CpuVariant("portable_fp64", ("FASTATTN_FP64",)),
)
_DOT_PROBE = """
#include "cpu/vectors/integers.h"
using namespace fastattn::cpu::FASTATTN_UNIT;
void f(float* x) { store(x, dot_bytes(load(x), load(x), load(x))); }
"""


def prepare(extension: Extension, compiler: Any, directory: Path, package: Path) -> bool:
    directory.mkdir(parents=True, exist_ok=True)
    command = host_command(compiler)
    if compiler.compiler_type != "msvc":
        extension.extra_link_args.append("-pthread")
    variants = [
        variant
        for variant in VARIANTS
        if not variant.probe
        or _builds([*command, *_flags(variant, command), "-c"], variant.probe, directory)
    ]
    units = kernel_units([with_dot_products(v, command, directory) for v in variants], command)
    units.append(module_unit(variants, command))
    units += [runtime_unit(name, command) for name in ("processor", "runtime")]
    # Where objects share an inline function the linker keeps the first: the baseline's.
    extension.extra_objects += reversed(compile_units(units, directory))
    return True


def with_dot_products(variant: CpuVariant, command: list[str], directory: Path) -> CpuVariant:
    """The variant with its integer dot products, if the compiler and its assembler know them."""
    if not variant.integers:
        return variant
    defines = (*variant.defines, "FASTATTN_DOT_PRODUCTS")
    if Path(command[0]).stem == "cl":  # it has no inline assembly
        defines += ("FASTATTN_DOT_INTRINSICS",)
    wider = variant._replace(defines=defines)
    builds = _builds([*kernel_unit(wider, command).command, "-c"], _DOT_PROBE, directory)
    return wider if builds else variant


def kernel_unit(variant: CpuVariant, command: list[str]) -> Unit:
    defines = [f"-D{name}" for name in (f"FASTATTN_UNIT={variant.name}", *variant.defines)]
    defines += ["-DFASTATTN_INTEGERS"] * variant.integers
    flags = [*_flags(variant, command), *defines, f"-I{CSRC}"]
    return Unit(variant.name, SOURCES / "kernels.cpp", [*command, *flags])


def kernel_units(variants: list[CpuVariant], command: list[str]) -> list[Unit]:
    """Attention for each variant, and fused layers for each that is not for one dtype alone."""
    units = []
    for variant in variants:
        units.append(unit := kernel_unit(variant, command))
        if not {"FASTATTN_FP64", "FASTATTN_PAIRS"}.intersection(variant.defines):
            units.append(Unit(f"{unit.name}_layers", SOURCES / "layers.cpp", unit.command))
    return units


def module_unit(variants: list[CpuVariant], command: list[str]) -> Unit:
    defines = [f"-DFASTATTN_HAS_{variant.name.upper()}" for variant in variants]
    return Unit("module", SOURCES / "module.cpp", [*command, *defines, *include_flags()])


def runtime_unit(name: str, command: list[str]) -> Unit:
    return Unit(name, SOURCES / "runtime" / f"{name}.cpp", [*command, f"-I{CSRC}"])


def _flags(variant: CpuVariant, command: list[str]) -> tuple[str, ...]:
    return variant.msvc_flags if Path(command[0]).stem == "cl" else variant.gnu_flags


def _builds(command: list[str], code: str, directory: Path) -> bool:
    (directory / "probe.cpp").write_text(code + "\n", encoding="utf-8")
    done = subprocess.run([*command, "probe.cpp"], cwd=directory, capture_output=True, check=False)
    return done.returncode == 0
