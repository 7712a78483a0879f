"""`fastattn train`, `generate`, `score` and `plot`."""

import argparse
import contextlib
import dataclasses
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from fastattn import files
from fastattn.cli import display, options
from fastattn.models import GenerationConfig, TextModel, plotting, scoring
from fastattn.models.generation.scheduler import BATCH_SIZE
from fastattn.models.training import data, settings
from fastattn.text import decode_lines, read_lines

if TYPE_CHECKING:
    from fastattn.models.training.runs import Status

_MODEL_HELP = "a checkpoint's folder, or a T5, Flan-T5 or BART model by folder or hub name"
_DEVICE_HELP = "cpu, cuda or cuda:N (default: a GPU if there is one)"
_INTERRUPTED = 130


def add_parsers(subparsers: Any) -> None:
    _add_train(subparsers.add_parser("train", help="train or fine-tune an encoder-decoder"))
    _add_generate(subparsers.add_parser("generate", help="translate or summarise, line by line"))
    _add_score(subparsers.add_parser("score", help="score generated lines against references"))
    _add_plot(subparsers.add_parser("plot", help="draw a model's attention as heat maps"))


def _add_train(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for name in ("--source", "--target", "--valid-source", "--valid-target"):
        add(name, type=Path, required=True, metavar="FILE", help="UTF-8, one example a line")
    add("--out", type=Path, required=True, metavar="DIR", help="the checkpoint's folder")
    add("--resume", action="store_true", help="continue the run in --out")
    add("--preset", choices=settings.PRESETS, help="default: small on a CPU, medium on a GPU")
    add("--from", dest="start_from", metavar="MODEL", help=f"fine-tune {_MODEL_HELP}")
    add("--prefix", metavar="TEXT", help="put before each source, here and when generating")
    add("--device", help=_DEVICE_HELP)
    add("--bf16", action="store_true", default=None, help="compute in bfloat16")
    add("--save-seconds", type=options.seconds, metavar="S", help="between checkpoints (120)")

    add = parser.add_argument_group("limits (the first to be reached ends the run)").add_argument
    add("--minutes", type=float, metavar="M")
    add("--epochs", type=float, metavar="E", help="default: 30, or 3 when fine-tuning")
    add("--steps", type=options.positive, metavar="N")

    add = parser.add_argument_group("overrides of the preset").add_argument
    add("--vocab-size", type=options.positive, metavar="N")
    add("--batch-tokens", type=options.positive, metavar="N", help="over all processes")
    add("--optimizer", choices=settings.OPTIMIZERS)
    add("--learning-rate", type=float, metavar="X", help="its peak")
    add("--warmup", type=float, metavar="X", help="as a share of the run")
    for name in ("--weight-decay", "--label-smoothing", "--dropout"):
        add(name, type=float, metavar="X")
    add("--dropout-epochs", type=float, metavar="E", help="over which dropout grows from 0")
    add("--seed", type=int, metavar="N")
    parser.set_defaults(run=train)


def _add_generate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL_HELP)
    add("--input", type=Path, metavar="FILE", help="default: standard input")
    add("--output", type=Path, metavar="FILE", help="default: standard output")
    add("--batch-size", type=options.positive, default=BATCH_SIZE, metavar="N", help="lines")
    add("--bf16", action="store_true", help="compute in bfloat16")
    _add_search(parser)
    parser.set_defaults(run=generate)


def _add_search(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help=_DEVICE_HELP)
    add = parser.add_argument_group("generation (defaults: the model's own)").add_argument
    add("--prefix", metavar="TEXT", help="put before each line")
    add("--beams", type=options.positive, metavar="N", help="1 is greedy search")
    add("--max-new-tokens", type=options.positive, metavar="N")
    add("--min-new-tokens", type=int, metavar="N")
    add("--length-penalty", type=float, metavar="X", help="higher favours longer beams")
    add("--no-repeat-ngram", type=int, metavar="N", help="no N tokens in a row appear twice")
    add("--sample", action="store_true", default=None, help="the next three imply it")
    add("--temperature", type=float, metavar="X")
    add("--top-k", type=int, metavar="N")
    add("--top-p", type=float, metavar="X")
    add("--seed", type=int, metavar="N", help="makes sampling repeat")


def _add_score(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("hypotheses", type=Path, metavar="HYPOTHESES")
    parser.add_argument("references", type=Path, metavar="REFERENCES")
    parser.add_argument("--metric", choices=scoring.METRICS, default="bleu")
    parser.set_defaults(run=score)


def _add_plot(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL_HELP)
    add("text", metavar="TEXT")
    add("--out", type=Path, required=True, metavar="FILE", help=".png, .svg or .pdf")
    add("--attention", choices=plotting.KINDS, default="cross", help="default: cross")
    for name in ("--layers", "--heads"):
        add(name, type=options.positive, nargs="+", metavar="N", help="from 1 (default: all)")
    _add_search(parser)
    parser.set_defaults(run=plot)


def train(args: argparse.Namespace) -> int:
    from fastattn.models.training import runs

    text = data.read_parallel(args.source, args.target)
    validation = data.read_parallel(args.valid_source, args.valid_target)
    with _one_line_warnings(), contextlib.closing(_TrainingDisplay()) as shown:
        finished = runs.train(
            text,
            validation,
            args.out,
            resume=args.resume,
            device=_device(args),
            save_seconds=args.save_seconds or runs.SAVE_SECONDS,
            report=shown.update,
            **_given(args, settings.TrainingSettings),
        )
    if os.environ.get("RANK", "0") == "0":
        ending = "the run is finished" if finished else "add --resume to continue"
        print(f"saved in {args.out}: {ending}", file=sys.stderr)
    return 0 if finished else _INTERRUPTED


def generate(args: argparse.Namespace) -> None:
    options.check_outputs([args.output], [args.input or Path("/dev/stdin")])
    name = str(args.input or "standard input")
    lines = read_lines(args.input) if args.input else decode_lines(sys.stdin.buffer.read(), name)
    with _one_line_warnings():
        dtype = torch.bfloat16 if args.bf16 else torch.float32
        model = TextModel.from_pretrained(args.model, device=_device(args), dtype=dtype)
        with display.progress() as progress:
            task = progress.add_task("lines", total=len(lines))
            outputs = model.generate(
                lines,
                name=name,
                batch_size=args.batch_size,
                progress=lambda count: progress.advance(task, count),
                **_given(args, GenerationConfig),
            )
    content = "".join(f"{line}\n" for line in outputs).encode()
    if args.output:
        files.write_whole(args.output, content)
    else:
        sys.stdout.buffer.write(content)


def score(args: argparse.Namespace) -> None:
    text = data.read_parallel(args.hypotheses, args.references)
    values, method = scoring.score(text.sources, text.targets, args.metric)
    print(*(f"{name} {value:.2f}" for name, value in values.items()), f"({method})", sep="  ")


def plot(args: argparse.Namespace) -> None:
    if args.out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--out must end in .png, .svg or .pdf, not {args.out}")
    options.check_outputs([args.out])
    with _one_line_warnings():
        model = TextModel.from_pretrained(args.model, device=_device(args))
        search = _given(args, GenerationConfig)
        maps = plotting.attention_maps(model, args.text, args.attention, **search)
        files.save_figure(plotting.draw(maps, args.layers, args.heads), args.out)


class _TrainingDisplay:
    """A bar on a terminal, and a line for each validation everywhere."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
            refresh_per_second=1,
        )
        self._task = self._bar.add_task("", total=1)

    def update(self, status: "Status") -> None:
        at = status.position
        line = f"epoch {status.epochs:.2f}  step {at.step}  loss {status.loss:.3f}"
        self._bar.start()
        self._bar.update(self._task, description=line, completed=status.progress)
        if status.validation_loss is not None:
            self._console.print(
                f"{line}  validation loss {status.validation_loss:.3f}  "
                f"{at.seconds / 60:.1f} min  {at.tokens / at.seconds:.0f} target tokens/s"
            )

    def close(self) -> None:
        self._bar.stop()


def _given(args: argparse.Namespace, kind: Any) -> dict[str, Any]:
    """The options on the command line that are fields of the dataclass `kind`."""
    values = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(kind)}
    return {name: value for name, value in values.items() if value is not None}


def _device(args: argparse.Namespace) -> torch.device:
    return options.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))


@contextlib.contextmanager
def _one_line_warnings() -> Iterator[None]:
    def show(message: Warning | str, *where: Any, **more: Any) -> None:
        print(f"fastattn: warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
