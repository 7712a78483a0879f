"""Builds the native extensions. They include no torch header, so the build needs no torch."""

import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent / "csrc"))
from recipes import cpu, cuda, plans

RECIPES = {"fastattn._plans": plans, "fastattn._cpu": cpu, "fastattn._cuda": cuda}


class BuildWithNinja(build_ext):
    """Each recipe compiles its objects and adds them to its extension, which setuptools links."""

    def build_extension(self, extension: Extension) -> None:
        # Not build_temp, which pip makes anew, so that a later build compiles only what changed.
        directory = Path("build", sys.implementation.cache_tag, extension.name).resolve()
        package = Path(self.get_ext_fullpath(extension.name)).parent
        package.mkdir(parents=True, exist_ok=True)
        if RECIPES[extension.name].prepare(extension, self.compiler, directory, package):
            extension.depends = list(extension.extra_objects)
            super().build_extension(extension)
        else:
            extension.optional = True

    def copy_extensions_to_source(self) -> None:
        super().copy_extensions_to_source()
        note = Path(self.build_lib, "fastattn", cuda.NOTE)
        if note.exists():
            for stale in Path("fastattn").glob("_cuda.*"):
                stale.unlink()
            self.copy_file(str(note), "fastattn")
        else:
            Path("fastattn", cuda.NOTE).unlink(missing_ok=True)


setup(
    # transformers imports any package named `kernels`, so that folder itself must not be one.
    packages=[*find_packages(include=["fastattn*"]), "fastattn.kernels"],
    package_dir={"fastattn.kernels": "kernels/triton"},
    package_data={"fastattn": ["py.typed", "backends/tuned/*.json"]},
    ext_modules=[Extension(name, [], language="c++") for name in RECIPES],
    cmdclass={"build_ext": BuildWithNinja},
)
