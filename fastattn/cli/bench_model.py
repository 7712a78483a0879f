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
_STEPS = ("query", "inference", "decoding", "training")
_EFFORT = Effort(seconds=4.0)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a whole transformers model").add_argument
    add("--model", metavar="NAME", help="a name on the Hugging Face hub, or a folder")
    add("--text", type=Path, metavar="FILE", help="UTF-8; each line is a sequence")
    add("--length", type=options.positive, metavar="N", help="join lines to N tokens a sequence")
    add("--batch", type=options.positive, metavar="N", help="default: 32 lines, 8 images, else 1")
    add("--steps", nargs="+", choices=_STEPS, help="default: all that apply")


def measured(
    args: argparse.Namespace,
    device: torch.device,
    dtypes: list[str],
    backend: str | None,
    progress: Any,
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
    effort = Effort(args.rounds or _EFFORT.rounds, args.seconds or _EFFORT.seconds)
    task, with_onnx = progress.add_task(args.model, total=None), args.peers is None
    for dtype in [getattr(torch, name) for name in dtypes]:
        subject = model_steps.load(args.model, lines, args.length, args.batch, device, dtype)
        applies = {
            "query": subject.query().shape != subject.shape,
            "decoding": not subject.why_not_decode(),
            "training": not args.forward,
        }
        steps = args.steps or [step for step in _STEPS if applies.get(step, True)]
        if "decoding" in steps and (reason := subject.why_not_decode()):
            raise ValueError(reason)
        progress.update(task, total=len(dtypes) * len(steps))
        for step in steps:
            yield [models.measure_step(args.model, subject, step, backend, effort, with_onnx)]
            progress.advance(task)
