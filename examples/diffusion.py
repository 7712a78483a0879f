"""Converts a diffusers pipeline, draws a picture with it, and shows which kernels ran.

    python examples/diffusion.py picture.png

The default model draws 32x32 pixels, so that it runs on any CPU. For a text-to-image model, give
`--model` and `--prompt`.
"""

import argparse

import torch
from diffusers import DiffusionPipeline

import fastattn

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("out", help="the picture's file")
parser.add_argument("--model", default="google/ddpm-cifar10-32")
parser.add_argument("--prompt")
parser.add_argument("--steps", type=int, default=50)
args = parser.parse_args()

pipeline = fastattn.patch(DiffusionPipeline.from_pretrained(args.model))

options = {"prompt": args.prompt} if args.prompt else {}
with fastattn.report() as report:
    drawn = pipeline(num_inference_steps=args.steps, generator=torch.manual_seed(0), **options)
drawn.images[0].save(args.out)
print(report)
