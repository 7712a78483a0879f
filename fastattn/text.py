"""Reads users' text files."""

import io
import os
import unicodedata
from pathlib import Path


def read_lines(path: str | os.PathLike[str]) -> list[str]:
    """The lines of a UTF-8 file, blank ones included, without their ends."""
    return decode_lines(Path(path).read_bytes(), os.fspath(path))


def decode_lines(data: bytes, name: str) -> list[str]:
    """As `read_lines`, for bytes that messages call `name`.

    Only LF, CRLF and CR end a line. `str.splitlines` also breaks at form feeds and at Unicode's
    separators, which would put the two sides of a parallel text out of step.
    """
    advice = "save it as UTF-8"
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name} is not UTF-8 text (see line {line}): {advice}") from error
    if "\0" in text:
        raise ValueError(f"{name} is not UTF-8 text (it holds NUL bytes, as UTF-16 does): {advice}")
    text = unicodedata.normalize("NFC", text)  # some systems save an accent apart from its letter
    return text.removesuffix("\n").split("\n") if text else []
