from pathlib import Path
from typing import Any

from setuptools import Extension


def prepare(extension: Extension, compiler: Any, directory: Path, package: Path) -> bool:
    return False
