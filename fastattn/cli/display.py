"""Tables, progress and warnings on the terminal. No text that passes through is read as markup."""

import contextlib
import sys
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table as RichTable

from fastattn.bench.tables import Table

_COLUMNS = 100


def progress(hidden: bool = False) -> Progress:
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=hidden or not console.is_terminal,
        refresh_per_second=1,  # drawing shares the cores with what is being timed
    )


def show(table: Table) -> None:
    drawn = RichTable(box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for index, name in enumerate(table.header):
        # A figure is never cut to fit the terminal. The headings give way instead.
        width = max(map(len, [*name.split(), *(line[index] for line in table.lines)]))
        drawn.add_column(name, justify="right" if index else "left", width=width + bool(index))
    for line in table.lines:
        drawn.add_row(*line)
    print(f"\n{textwrap.fill(table.title, _COLUMNS, subsequent_indent='    ')}")
    Console(file=sys.stdout, width=1000, markup=False, emoji=False, highlight=False).print(drawn)
    for note in table.notes:
        print(wrapped(f"  {note}"))


def wrapped(text: str) -> str:
    """Wraps text at spaces alone, so that a path can be copied whole."""
    return textwrap.fill(
        text, _COLUMNS, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )


@contextlib.contextmanager
def one_line_warnings() -> Iterator[None]:
    def show(message: Warning | str, *where: Any, **more: Any) -> None:
        print(f"fastattn: warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
