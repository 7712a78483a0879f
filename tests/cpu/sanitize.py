"""Runs the CPU kernels' tests under AddressSanitizer and UBSan.

Usage: python -m tests.cpu.sanitize [more arguments for pytest]
"""

import os
import subprocess
import sys

from fastattn.backends import cpu
from tests.cpu import builds
from tests.targets.cpu import BUILD_VARIABLE


def main():
    sets = cpu.instruction_sets()
    names = [name for name in builds.VARIANTS if name.split("_")[0] in sets]
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        # ASan must find the C++ runtime loaded, or it cannot follow an exception.
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        **os.environ,
        BUILD_VARIABLE: str(builds.sanitized(names)),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python leaves its own memory to the operating system
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    wanted = [
        *(f"cpu-{name}" for name in sets),
        "test_precision",
        "test_linear",
        "test_heads",
        "test_fused",
        "test_speculation",
    ]
    chosen = f"({' or '.join(wanted)}) and not simulated and not qemu"
    # A report ends the process, so pytest must not hold back what goes to standard error.
    folders = [
        "tests/conformance",
        "tests/cpu",
        "tests/flex",
        "tests/layers",
        "tests/hf/test_fused.py",
        "tests/hf/test_speculation.py",
    ]
    pytest = ["-m", "pytest", "--capture=sys", *folders, "-k", chosen]
    command = [sys.executable, *pytest, *sys.argv[1:]]
    return subprocess.run(command, env=environment, cwd=builds.ROOT, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
