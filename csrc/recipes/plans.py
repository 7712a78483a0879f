"""The extension that looks up cached plans, which every back end uses."""

from pathlib import Path
from typing import Any

from setuptools import Extension

from .compiling import CSRC, Unit, compile_units, host_command, include_flags


def prepare(extension: Extension, compiler: Any, directory: Path, package: Path) -> bool:
    command = [*host_command(compiler), *include_flags()]
    extension.extra_objects += compile_units(
        [Unit("module", CSRC / "plans" / "module.cpp", command)], directory
    )
    return True
