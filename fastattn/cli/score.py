"""`fastattn score`."""

import argparse
from pathlib import Path
from typing import Any

from fastattn.cli import display
from fastattn.models import scoring
from fastattn.models.training import data


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("score", help="score generated lines against references")
    add = parser.add_argument
    add("hypotheses", type=Path, metavar="HYPOTHESES", help="the generated text, one line each")
    add("references", type=Path, metavar="REFERENCES", help="the right text, line for line")
    add("--metric", choices=scoring.METRICS, default="bleu", help="default: bleu")
    add("--tokenize", choices=scoring.TOKENIZERS, help="BLEU's (default: that of the script)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    text = data.read_parallel(args.hypotheses, args.references)
    with display.one_line_warnings():
        values, method = scoring.score(text.sources, text.targets, args.metric, args.tokenize)
    print(*(f"{name} {value:.2f}" for name, value in values.items()), f"({method})", sep="  ")
