"""Ranks the paragraphs of a text file by how well they answer a question.

    python examples/rerank.py "Which GPUs are supported?" README.md

Paragraphs differ in length, so much of each batch is padding, which `unpad=True` removes.
"""

import argparse
import textwrap
from pathlib import Path

from sentence_transformers import CrossEncoder

import fastattn

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("question")
parser.add_argument("file", type=Path, help="paragraphs, with a blank line between them")
parser.add_argument("--model", default="cross-encoder/ms-marco-MiniLM-L6-v2")
args = parser.parse_args()

paragraphs = [text for text in args.file.read_text("utf-8-sig").split("\n\n") if text.strip()]
model = CrossEncoder(args.model)
fastattn.patch(model, unpad=True)

for hit in model.rank(args.question, paragraphs, top_k=3, return_documents=True):
    print(f"{hit['score']:6.2f}  {textwrap.shorten(hit['text'], 90)}")
