"""The `fastattn` command. Each subcommand's parser sets `run`, which may return an exit status."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Iterator, Sequence

import fastattn
from fastattn import files
from fastattn.cli import bench, check, info, model_commands

# What a wrong argument, a bad file or a missing package raises. Anything else is a fault of ours.
_USER_ERRORS = (ValueError, OSError, ImportError, RuntimeError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with _checked_stdout():
            return args.run(args) or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader left, as `head` does
        return 141
    except _USER_ERRORS as error:
        if args.traceback:
            raise
        print(f"fastattn: {_one_line(error)}", file=sys.stderr)
        return 1


@contextlib.contextmanager
def _checked_stdout() -> Iterator[None]:
    """Raises if anything that the block prints is not written in full."""
    stdout = sys.stdout
    if isinstance(getattr(stdout, "buffer", None), io.RawIOBase):
        # Under PYTHONUNBUFFERED, Python drops the rest of a short write in silence.
        buffered = io.BufferedWriter(io.FileIO(stdout.fileno(), "w", closefd=False))
        stdout = io.TextIOWrapper(buffered, stdout.encoding, stdout.errors, line_buffering=True)
    try:
        with contextlib.redirect_stdout(stdout):
            yield
    finally:
        try:
            with files.naming("standard output"):
                stdout.flush()
        except OSError:
            # Python would fail again when it flushes at exit.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stdout.fileno())
            raise


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fastattn", description=fastattn.__doc__)
    parser.add_argument("--version", action="version", version=fastattn.__version__)
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (info, bench, check):
        command.add_parser(subparsers)
    model_commands.add_parsers(subparsers)
    return parser


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).split()) or type(error).__name__
