"""`fastattn train`."""

import argparse
import contextlib
import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from fastattn.cli import display, model_options, options
from fastattn.models.training import data, settings

if TYPE_CHECKING:
    from fastattn.models.training.runs import Status

_INTERRUPTED = 130
_SECONDS_BETWEEN_LINES = 10


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("train", help="train or fine-tune an encoder-decoder")
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="the checkpoint's folder")
    add("--resume", action="store_true", help="continue the run in --out")
    add("--preset", choices=settings.PRESETS, help="default: small on a CPU, medium on a GPU")
    add("--from", dest="start_from", metavar="MODEL", help=f"fine-tune {model_options.MODEL_HELP}")
    add("--prefix", type=options.text, metavar="TEXT", help="put before each source, from now on")
    add(
        "--allow-unknown-characters",
        action="store_true",
        help="train even if the targets hold characters that the model can never write",
    )
    model_options.add_device(parser)
    add("--bf16", action="store_true", default=None, help="compute in bfloat16")
    add("--save-seconds", type=options.seconds, metavar="S", help="between checkpoints (120)")
    add("--tensorboard", type=Path, metavar="DIR", help="log the losses and learning rate there")

    for title, start in (("training text", "--"), ("validation (default: held out)", "--valid-")):
        add = parser.add_argument_group(title).add_argument
        add(f"{start}source", type=Path, metavar="FILE", help="the inputs, one a line, in UTF-8")
        add(f"{start}target", type=Path, metavar="FILE", help="their outputs, line for line")
        add(f"{start}pairs", type=Path, metavar="FILE", help="or both in one file, parted by a tab")

    add = parser.add_argument_group("limits (the first to be reached ends the run)").add_argument
    add("--minutes", type=float, metavar="M", help="of training, validation and saving")
    add("--epochs", type=float, metavar="E", help="default: 30, or 3 when fine-tuning")
    add("--steps", type=options.positive, metavar="N", help="of the optimiser")

    add = parser.add_argument_group("overrides of the preset").add_argument
    add("--vocab-size", type=options.positive, metavar="N", help="subwords to learn")
    add("--batch-tokens", type=options.positive, metavar="N", help="over all processes")
    add("--optimizer", choices=settings.OPTIMIZERS, help="muon leaves the embeddings to adamw")
    add("--learning-rate", type=float, metavar="X", help="its peak")
    add("--warmup", type=float, metavar="X", help="as a share of the run")
    add("--weight-decay", type=float, metavar="X", help="of the matrices, times the learning rate")
    add("--label-smoothing", type=float, metavar="X", help="the share spread over all tokens")
    add("--dropout", type=float, metavar="X", help="on the embeddings and each sublayer's output")
    add("--dropout-epochs", type=float, metavar="E", help="over which dropout grows from 0")
    add("--seed", type=int, metavar="N", help="of the first weights, the order and dropout")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from fastattn.models.training import runs

    with display.one_line_warnings(), contextlib.closing(_Display()) as shown:
        text = _read("--", args.source, args.target, args.pairs)
        if text is None:
            raise ValueError("give the training text: --source and --target, or --pairs")
        finished = runs.train(
            text,
            _read("--valid-", args.valid_source, args.valid_target, args.valid_pairs),
            args.out,
            resume=args.resume,
            device=model_options.device(args),
            save_seconds=args.save_seconds or runs.SAVE_SECONDS,
            allow_unknown_characters=args.allow_unknown_characters,
            tensorboard=args.tensorboard,
            report=shown.update,
            announce=shown.announce,
            **model_options.given(args, settings.TrainingSettings),
        )
    if os.environ.get("RANK", "0") == "0":
        ending = "the run is finished" if finished else "add --resume to continue"
        print(f"saved in {args.out}: {ending}", file=sys.stderr)
    return 0 if finished else _INTERRUPTED


def _read(
    start: str, source: Path | None, target: Path | None, pairs: Path | None
) -> data.ParallelText | None:
    if source and target and not pairs:
        return data.read_parallel(source, target)
    if source or target:
        raise ValueError(f"give both {start}source and {start}target, or else {start}pairs")
    return data.read_tab_separated(pairs) if pairs else None


class _Display:
    """Shows progress as a bar on a terminal, or else as lines. Each validation gets a line."""

    def __init__(self) -> None:
        self._console = Console(
            stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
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
        self._last_line = -math.inf  # in seconds of the run

    def announce(self, message: str) -> None:
        self._console.print(message)

    def update(self, status: "Status") -> None:
        at = status.position
        line = f"epoch {status.epochs:.2f}  step {at.step}  loss {status.loss:.3f}"
        self._bar.start()
        self._bar.update(self._task, description=line, completed=status.progress)
        if status.validation_loss is not None:
            line += f"  validation loss {status.validation_loss:.3f}"
        elif self._console.is_terminal or at.seconds - self._last_line < _SECONDS_BETWEEN_LINES:
            return
        self._last_line = at.seconds
        self._console.print(
            f"{status.progress:4.0%}  {line}  "
            f"{at.seconds / 60:.1f} min  {at.tokens / at.seconds:.0f} target tokens/s"
        )

    def close(self) -> None:
        self._bar.stop()
