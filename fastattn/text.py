"""Reads users' text files.

They are UTF-8, and only LF, CRLF and CR end a line. `str.splitlines` also breaks at form feeds and
at Unicode's separators, which would put the two sides of a parallel text out of step.
"""

import codecs
import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator

MAX_LINE = 2**24  # characters
_BYTES_AT_ONCE = 2**18
_NUMBER = re.compile(r"[-+]?[\d.,]+")
_ADVICE = "save it as UTF-8"


def read_lines(path: str | os.PathLike[str]) -> list[str]:
    """The lines of a file, blank ones included, without their ends."""
    with open(path, "rb") as file:
        return [line for lines in arriving_lines(file, os.fspath(path)) for line in lines]


def read_table(path: str | os.PathLike[str]) -> list[list[str]]:
    """The tab-separated cells of each line.

    Quotation marks are text, unless a spreadsheet could have written every line and had a reason
    to quote as it did.
    """
    lines = read_lines(path)
    plain = [line.split("\t") for line in lines]
    if not any('"' in line for line in lines):
        return plain
    reader = csv.reader((f"{line}\n" for line in lines), "excel-tab", strict=True)
    rows, first_line, broken = [], 0, None
    try:
        for cells in reader:
            written = "\n".join(lines[first_line : reader.line_num])
            if not _is_written_as(cells, written):
                return plain
            broken = broken or (first_line + 1 if reader.line_num > first_line + 1 else None)
            rows.append(cells or [""])
            first_line = reader.line_num
    except csv.Error:
        return plain
    if broken:
        raise ValueError(
            f"line {broken} of {path} opens a quotation that only a later line closes, as a "
            "spreadsheet's cell with a line break does: keep each cell on one line"
        )
    return rows if _has_a_reason_to_quote(plain, rows) else plain


def _is_written_as(cells: list[str], text: str) -> bool:
    """Whether `text` has no quotation mark outside a quoted cell, as from a spreadsheet."""
    outside = text.split('"')[::2]
    doubled = sum(not between for between in outside[1:-1])
    return text.count('"') % 2 == 0 and doubled == sum(cell.count('"') for cell in cells)


def _has_a_reason_to_quote(plain: list[list[str]], rows: list[list[str]]) -> bool:
    """Whether a spreadsheet would quote so: where needed, all text, or all with a comma."""
    if any('"' in cell or "\t" in cell for cells in rows for cell in cells):
        return True
    cells = [cell for cells in plain for cell in cells if cell]
    is_all_text = all('"' in cell or _NUMBER.fullmatch(cell) for cell in cells)
    return is_all_text or all(('"' in cell) == ("," in cell) for cell in cells)


def arriving_lines(
    file: io.BufferedIOBase, name: str, max_line: int = MAX_LINE
) -> Iterator[list[str]]:
    """Yields the lines that each read completes, without waiting for a pipe to give more.

    Messages call the file `name`. A line of over `max_line` characters is an error.
    """
    # A byte that is not UTF-8 becomes a surrogate, so that we can name its line.
    utf8 = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    decoder = io.IncrementalNewlineDecoder(utf8, translate=True)
    count, rest, ended = 0, "", False
    while not ended:
        data = file.read1(_BYTES_AT_ONCE)
        ended = not data
        # Files that were joined keep their byte-order marks, even inside a line.
        text = decoder.decode(data, final=ended).replace("\ufeff", "")
        *lines, rest = (rest + text).split("\n")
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
    """Whether the text has no surrogate, which Python makes of a byte it cannot decode."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
