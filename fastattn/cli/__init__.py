"""The `fastattn` command. Each subcommand's parser sets `run`, which may return an exit status."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Iterator, Sequence

import fastattn
from fastattn import files
from fastattn.cli import bench, check, generate, info, plot, score, train, tune

# What a wrong argument, a bad file or a missing package raises. Anything else is a fault of ours.
_USER_ERRORS = (ValueError, OSError, ImportError, RuntimeError, MemoryError)
# The arguments that each command's help shows.
_EXAMPLES = {
    "info": [""],
    "bench": ["dense decode --dtype bf16", "--json results.json --plot growth.png"],
    "check": ["", "--device cuda:1 --backend cuda --full"],
    "tune": ["", "--device cuda:1 --dtype fp32 --head-dims 64"],
    "train": [
        "--source train.en --target train.de --out en-de --minutes 15",
        '--pairs articles.tsv --from google-t5/t5-small --prefix "summarize: " --out tuned',
    ],
    "generate": [
        'google-t5/t5-small "Two dogs play in the snow." --task translation_en_to_de',
        "google-t5/t5-small --task summarization --document --input article.txt",
        "facebook/bart-large-cnn --document --split --input report.txt",
        "en-de --input test.en --output guess.de",
    ],
    "score": ["guess.de test.de", "summaries.txt references.txt --metric rouge"],
    "plot": ['en-de "Two dogs play in the snow." --layers 2 --out attention.png'],
}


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
    for command in (info, bench, check, tune, train, generate, score, plot):
        command.add_parser(subparsers)
    for name, command_parser in subparsers.choices.items():
        command_parser.formatter_class = argparse.RawDescriptionHelpFormatter
        lines = (f"  fastattn {name} {example}".rstrip() for example in _EXAMPLES.get(name, [""]))
        command_parser.epilog = "\n".join(["examples:", *lines])
    return parser


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).split()) or type(error).__name__
