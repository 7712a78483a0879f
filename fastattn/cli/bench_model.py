"""`fastattn bench --model`."""

import argparse
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fastattn.bench.results import Row
from fastattn.bench.timing import Effort
from fastattn.cli import options
from fastattn.text import read_lines

OPTIONS = ("text", "length", "batch", "steps")
_STEPS = ("inference", "training", "decoding")
_EFFORT = Effort(rounds=5, seconds=4.0)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a whole transformers model").add_argument
    add("--model", metavar="NAME", help="a name on the Hugging Face hub, or a folder")
    add("--text", type=Path, metavar="FILE", help="UTF-8; each line is a sequence")
    add("--length", type=options.positive, metavar="N", help="join lines to N tokens a sequence")
    add("--batch", type=options.positive, metavar="N", help="default: 32 lines, or 1 if joined")
    add("--steps", nargs="+", choices=_STEPS, help="default: inference and training")


def measured(
    args: argparse.Namespace, device: torch.device, dtypes: list[str], backend: str, progress: Any
) -> Iterator[list[Row]]:
    lines = None
    if args.text is not None:
        lines = [" ".join(line.split()) for line in read_lines(args.text) if line.strip()]
    if lines == []:
        raise ValueError(f"{args.text} holds no text")
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("--model needs transformers: pip install transformers")
    import transformers

    from fastattn.bench import model_steps, models

    transformers.logging.set_verbosity_error()  # the heads that a task does not load are no news
    transformers.logging.disable_progress_bar()
    steps = args.steps or ["inference", *([] if args.forward else ["training"])]
    effort = Effort(args.rounds or _EFFORT.rounds, args.seconds or _EFFORT.seconds)
    task = progress.add_task(args.model, total=len(dtypes) * len(steps))
    for dtype in [getattr(torch, name) for name in dtypes]:
        subject = model_steps.load(args.model, lines, args.length, args.batch, device, dtype)
        if "decoding" in steps:
            subject.require_room_to_decode()
        for step in steps:
            yield [models.measure_step(args.model, subject, step, backend, effort)]
            progress.advance(task)
