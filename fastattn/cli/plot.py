"""`fastattn plot`."""

import argparse
from pathlib import Path
from typing import Any

from fastattn import files
from fastattn.cli import display, model_options, options
from fastattn.models import TextModel, plotting


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("plot", help="draw a model's attention as heat maps")
    add = parser.add_argument
    add("model", metavar="MODEL", help=model_options.MODEL_HELP)
    add("text", type=options.text, metavar="TEXT", help="the model's input")
    add("--out", type=Path, required=True, metavar="FILE", help=".png, .svg or .pdf")
    add("--attention", choices=plotting.KINDS, default="cross", help="default: cross")
    for name in ("--layers", "--heads"):
        add(name, type=options.positive, nargs="+", metavar="N", help="from 1 (default: all)")
    model_options.add_device(parser)
    model_options.add_generation(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if args.out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--out must end in .png, .svg or .pdf, not {args.out}")
    options.check_outputs([args.out])
    with display.one_line_warnings():
        model = TextModel.from_pretrained(args.model, device=model_options.device(args))
        search = model_options.generation(args)
        maps = plotting.attention_maps(model, args.text, args.attention, **search)
        files.save_figure(plotting.draw(maps, args.layers, args.heads), args.out)
