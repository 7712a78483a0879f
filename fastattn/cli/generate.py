"""`fastattn generate`."""

import argparse
import contextlib
import functools
import io
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from fastattn import files
from fastattn.cli import display, model_options, options
from fastattn.models import GenerationConfig, TextModel
from fastattn.models.generation.scheduler import BATCH_SIZE
from fastattn.models.text_model import max_characters
from fastattn.text import MAX_LINE, arriving_lines


class _Input(NamedTuple):
    name: str
    batches: Iterable[list[str]]
    lines: int | None  # unknown for a pipe or a terminal


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("generate", help="translate or summarise, line by line")
    add = parser.add_argument
    add("model", metavar="MODEL", help=model_options.MODEL_HELP)
    # With nargs="?", Python before 3.12 would not find a text that follows an option.
    text = add("text", type=options.text, metavar="[TEXT]", help="one input, in place of a file")
    text.required = False
    add("--input", type=Path, metavar="FILE", help="default: standard input")
    add("--output", type=Path, metavar="FILE", help="default: standard output")
    add("--document", action="store_true", help="the whole input is one text, not one a line")
    add(
        "--split",
        type=options.positive,
        nargs="?",
        default=False,
        metavar="TOKENS",
        help="cut the document between sentences, and write a line for each part",
    )
    form = parser.add_mutually_exclusive_group().add_argument
    form("--stream", action="store_true", help="write each token as it comes; no beam search")
    form("--n-best", type=options.positive, metavar="N", help="write N rows: line, score, text")
    add("--batch-size", type=options.positive, default=BATCH_SIZE, metavar="N", help="lines (32)")
    precision = parser.add_mutually_exclusive_group().add_argument
    precision("--bf16", action="store_true", help="compute in bfloat16")
    precision("--int8", action="store_true", help="round the weights to 8 bits; on the CPU")
    model_options.add_device(parser)
    model_options.add_generation(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if args.text is not None and args.input:
        raise ValueError("give either a TEXT or --input, not both")
    source = None if args.text is not None else args.input or Path("/dev/stdin")
    options.check_outputs([args.output], [source])
    with display.one_line_warnings(), contextlib.ExitStack() as stack:
        file = None if args.text is not None else _open_input(args, stack)
        model = _load(args)
        settings = _settings(args, model)
        name = "the text" if file is None else str(args.input or "standard input")
        if args.split is not False:  # None stands for the default size
            text = args.text if file is None else _joined(file, name, MAX_LINE, "divide the file")
            parts = model.split(text, args.split, **model_options.generation(args))
            found = _Input(f"{name} (split into parts)", [parts], len(parts))
        elif file is None:
            found = _Input(name, [[args.text]], 1)
        elif args.document:
            found = _Input(name, [[_document(file, name, model, settings.prefix)]], 1)
        else:
            found = _lines(file, name, model, settings)
        write = _open_output(args.output, stack)
        # A bar would garble the answers if they went to the terminal too.
        bar = display.progress(
            hidden=found.lines is None or (not args.output and sys.stdout.isatty())
        )
        advance = functools.partial(bar.advance, bar.add_task("lines", total=found.lines))
        with bar:
            for piece in _answers(args, model, found, advance):
                write(piece.encode())


def _load(args: argparse.Namespace) -> TextModel:
    return TextModel.from_pretrained(
        args.model,
        device="cpu" if args.int8 and not args.device else model_options.device(args),
        dtype=torch.bfloat16 if args.bf16 else torch.float32,
        int8=args.int8,
    )


def _settings(args: argparse.Namespace, model: TextModel) -> GenerationConfig:
    """Refuses a wrong option before a pipe or a terminal has given any text."""
    given = model_options.generation(args)
    if args.n_best:
        return model.model.n_best_settings(args.n_best, **given)
    if args.stream:
        return model.model.stream_settings(**given)
    return model.model.generation_settings(**given)


def _answers(
    args: argparse.Namespace, model: TextModel, found: _Input, advance: Callable[[int], object]
) -> Iterator[str]:
    """The output in pieces, each as soon as it is known."""
    given = model_options.generation(args) | {"name": found.name}
    batched: dict[str, Any] = given | {"batch_size": args.batch_size, "progress": advance}
    first = 1
    for lines in found.batches:
        if args.stream:
            for number, line in enumerate(lines, first):
                yield from model.stream(line, first_line=number, **given)
                yield "\n"
                advance(1)
        elif args.n_best:
            ranked = model.n_best(lines, args.n_best, first_line=first, **batched)
            yield "".join(
                f"{number}\t{each.score:.4f}\t{each.output}\n"
                for number, outputs in enumerate(ranked, first)
                for each in outputs
            )
        else:
            yield "".join(f"{out}\n" for out in model.generate(lines, first_line=first, **batched))
        first += len(lines)


def _lines(
    file: io.BufferedIOBase, name: str, model: TextModel, settings: GenerationConfig
) -> _Input:
    batches = functools.partial(arriving_lines, file, name, max_characters(model.model.config))
    if not file.seekable() or file.isatty():
        return _Input(name, batches(), None)
    # A file can be read twice, so its bad lines are found before any work is done.
    start, count = file.tell(), 0
    for lines in batches():
        model.encode(lines, name, settings.prefix, first_line=count + 1)
        count += len(lines)
    file.seek(start)
    return _Input(name, batches(), count)


def _document(file: io.BufferedIOBase, name: str, model: TextModel, prefix: str) -> str:
    config = model.model.config
    advice = f"the model takes {config.max_length} tokens, so add --split"
    text = _joined(file, name, max_characters(config), advice)
    (ids,) = model.vocabulary.encode([prefix + text])
    if len(ids) > config.max_length:
        raise ValueError(f"{name} has {len(ids)} tokens: {advice}")
    return text


def _joined(file: io.BufferedIOBase, name: str, most_characters: int, advice: str) -> str:
    """The file's lines, joined by spaces. A longer text is refused with `advice`."""
    text = ""
    for lines in arriving_lines(file, name):
        text = " ".join(filter(None, [text, *map(str.strip, lines)]))
        if len(text) > most_characters:
            raise ValueError(f"{name} has over {most_characters} characters: {advice}")
    return text


def _open_input(args: argparse.Namespace, stack: contextlib.ExitStack) -> io.BufferedIOBase:
    if not args.input and sys.stdin is None:
        raise ValueError("standard input is closed: give a TEXT or --input")
    file = stack.enter_context(args.input.open("rb")) if args.input else sys.stdin.buffer
    # With `>> FILE`, each answer would be read as a new line, without end.
    with contextlib.suppress(io.UnsupportedOperation):
        read, written = os.fstat(file.fileno()), os.fstat(sys.stdout.fileno())
        if not args.output and stat.S_ISREG(read.st_mode) and os.path.samestat(read, written):
            raise ValueError("standard output is the input file: write to another")
    return cast(io.BufferedIOBase, file)


def _open_output(path: Path | None, stack: contextlib.ExitStack) -> Callable[[bytes], None]:
    if path:
        return stack.enter_context(files.whole_file(path))
    stdout = sys.stdout.buffer  # now, since a progress bar puts its own in the place of sys.stdout

    def write(content: bytes) -> None:
        with files.naming("standard output"):
            stdout.write(content)
            stdout.flush()

    return write
