"""Writes files so that each appears whole or not at all."""

import contextlib
import errno
import io
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# Matches the temporary files of `whole_file`. Only a process that was killed leaves one behind.
PARTIAL_FILES = ".*.partial"
# These name an open descriptor, which may lead to a file that the shell is appending to.
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


def write_whole(path: str | os.PathLike[str], content: bytes) -> None:
    with whole_file(path) as write:
        write(content)


def save_figure(figure: Any, path: Path) -> None:
    """Write a matplotlib figure, in the format that the suffix of `path` names."""
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower())
    write_whole(path, picture.getvalue())


@contextlib.contextmanager
def whole_file(path: str | os.PathLike[str]) -> Iterator[Callable[[bytes], None]]:
    """Gives a function that writes the next bytes of a new `path`.

    `path` stays as it was until the block ends without an error. Then it is replaced in one
    rename, and survives a power cut. A link is followed, and permissions are kept. A device or a
    pipe cannot be replaced, so it is written directly. Every OSError of the writing names `path`.
    """
    path = Path(path)
    if str(path).startswith(_DESCRIPTORS) or (path.exists() and not path.is_file()):
        with _writer(path, "ab", path) as write:
            yield write
        return
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.partial")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    try:
        with _writer(partial, "xb", path) as write:
            # Before any content, which may be private. Some file systems have no permissions.
            with contextlib.suppress(OSError):
                shutil.copymode(target, partial)
            yield write
        with naming(path):
            partial.replace(target)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    _sync_folder(target.parent)


@contextlib.contextmanager
def naming(name: str | os.PathLike[str]) -> Iterator[None]:
    """Puts the file's `name` into an OSError, which after a failed write has none."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(name)) from error


@contextlib.contextmanager
def _writer(path: Path, mode: str, name: Path) -> Iterator[Callable[[bytes], None]]:
    def write(content: bytes) -> None:
        with naming(name):
            file.write(content)  # a buffered file raises where a raw one would write a part
            file.flush()

    with naming(name):
        file = path.open(mode)
    try:
        yield write
        if path.is_file():
            with naming(name):
                os.fsync(file.fileno())
    finally:
        # Closing would only repeat the error of a write that has already failed.
        with contextlib.suppress(OSError):
            file.close()


def _sync_folder(folder: Path) -> None:
    """Makes a rename durable. Windows and some network file systems cannot sync a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
