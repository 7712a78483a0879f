"""Exports a converted text encoder to ONNX, and checks it in ONNX Runtime on another batch.

    python examples/export.py encoder.onnx

The file holds standard operators only, so whoever runs it needs neither fastattn nor torch.
"""

import argparse
import warnings

import onnxruntime
import torch
from transformers import AutoModel, AutoTokenizer

import fastattn

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("out", help="the ONNX file")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
args = parser.parse_args()
warnings.filterwarnings("ignore", ".*The axis name")  # the inputs share their axes, as they should

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = fastattn.patch(AutoModel.from_pretrained(args.model))


def encode(*sentences):
    return dict(tokenizer(list(sentences), padding=True, return_tensors="pt"))


example = encode("A short sentence.", "A sentence that is longer than the first.")
any_size = {name: {0: "batch", 1: "length"} for name in example}
torch.onnx.export(model, (), args.out, kwargs=example, dynamic_shapes=any_size, verbose=False)

batch = encode("Dogs play.", "Two dogs play in the snow behind the old house.", "It is snowing.")
session = onnxruntime.InferenceSession(args.out)
exported = torch.from_numpy(session.run(None, {name: x.numpy() for name, x in batch.items()})[0])
with torch.no_grad():
    difference = (exported - model(**batch).last_hidden_state)[batch["attention_mask"].bool()]
print(f"largest difference from fastattn: {difference.abs().max():.1e}")
