"""Reads users' text files."""

import os
from pathlib import Path


def read_lines(path: str | os.PathLike[str]) -> list[str]:
    """The lines of a UTF-8 file, blank ones included, without their ends.

    Only LF, CRLF and CR end a line. `str.splitlines` also breaks at form feeds and at Unicode's
    separators, which would put the two sides of a parallel text out of step.
    """
    advice = "save it as UTF-8"
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}): {advice}") from error
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it holds NUL bytes, as UTF-16 does): {advice}")
    return text.removesuffix("\n").split("\n") if text else []
