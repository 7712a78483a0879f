"""The options that `train`, `generate` and `plot` share."""

import argparse
import dataclasses
from typing import Any

import torch

from fastattn.cli import options
from fastattn.models import GenerationConfig

MODEL_HELP = "a checkpoint's folder, or a T5, Flan-T5 or BART model by folder or hub name"


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def device(args: argparse.Namespace) -> torch.device:
    return options.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))


def add_generation(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("generation (defaults: the model's own)").add_argument
    add("--task", metavar="NAME", help="a stored prefix and search, such as T5's summarization")
    add("--prefix", type=options.text, metavar="TEXT", help="put before each line")
    add("--beams", type=options.positive, metavar="N", help="1 is greedy search")
    add("--max-new-tokens", type=options.positive, metavar="N", help="the longest output")
    add("--min-new-tokens", type=int, metavar="N", help="the shortest output")
    add("--length-penalty", type=float, metavar="X", help="higher favours longer beams")
    add("--repetition-penalty", type=float, metavar="X", help="above 1, tokens recur less")
    add("--no-repeat-ngram", type=int, metavar="N", help="no N tokens in a row appear twice")
    add("--sample", action="store_true", default=None, help="draw tokens; the next three imply it")
    add("--temperature", type=float, metavar="X", help="divides the logits")
    add("--top-k", type=int, metavar="N", help="draw from the N likeliest tokens")
    add("--top-p", type=float, metavar="X", help="draw from the likeliest that add up to X")
    add("--seed", type=int, metavar="N", help="makes sampling repeat")


def generation(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `generate` that the command line gives."""
    return given(args, GenerationConfig) | {"task": args.task}


def given(args: argparse.Namespace, kind: Any) -> dict[str, Any]:
    """The options on the command line that are fields of the dataclass `kind`."""
    values = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(kind)}
    return {name: value for name, value in values.items() if value is not None}
