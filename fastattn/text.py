"""Reads users' text files.

They are UTF-8, and only LF, CRLF and CR end a line. `str.splitlines` also breaks at form feeds and
at Unicode's separators, which would put the two sides of a parallel text out of step.
"""

import codecs
import io
import os
import unicodedata
from collections.abc import Iterator

MAX_LINE = 2**24  # characters
_BYTES_AT_ONCE = 2**18
_ADVICE = "save it as UTF-8"


def read_lines(path: str | os.PathLike[str]) -> list[str]:
    """The lines of a file, blank ones included, without their ends."""
    with open(path, "rb") as file:
        return [line for lines in arriving_lines(file, os.fspath(path)) for line in lines]


def arriving_lines(
    file: io.BufferedIOBase, name: str, max_line: int = MAX_LINE
) -> Iterator[list[str]]:
    """Yields the lines that each read completes, without waiting for a pipe to give more.

    Messages call the file `name`. A line of over `max_line` characters is an error.
    """
    # A byte that is not UTF-8 becomes a surrogate, so that we can name its line.
    utf8 = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape")
    decoder = io.IncrementalNewlineDecoder(utf8, translate=True)
    count, rest, ended = 0, "", False
    while not ended:
        data = file.read1(_BYTES_AT_ONCE)
        ended = not data
        *lines, rest = (rest + decoder.decode(data, final=ended)).split("\n")
        for number, line in enumerate([*lines, rest], count + 1):
            if "\0" in line or not is_unicode(line):
                cause = ", which holds NUL bytes as UTF-16 does" * ("\0" in line)
                raise ValueError(f"{name} is not UTF-8 text (see line {number}{cause}): {_ADVICE}")
            if len(line) > max_line:
                raise ValueError(f"line {number} of {name} is too long: over {max_line} characters")
        lines += [rest] if ended and rest else []
        count += len(lines)
        if lines:
            # Some systems save an accent apart from its letter.
            yield [unicodedata.normalize("NFC", line) for line in lines]


def is_unicode(text: str) -> bool:
    """False if it holds a surrogate, which is what Python makes of a byte it cannot decode."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
