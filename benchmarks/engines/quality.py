"""What `weights="int8"` does to results, on real text."""

import math

import torch
import transformers

import fastattn
from benchmarks.whole_models import EMBEDDER, GPT2, MPNET, SMOLLM


@torch.inference_mode()
def report(lines: list[str]) -> None:
    for name in (EMBEDDER, MPNET):
        batch = transformers.AutoTokenizer.from_pretrained(name)(
            lines[:100], padding=True, return_tensors="pt"
        )
        with torch.inference_mode(False):
            model = transformers.AutoModel.from_pretrained(name)
        exact, rounded = (fastattn.patch(model, weights=w)(**batch)[0] for w in (None, "int8"))
        cosines = torch.cosine_similarity(exact, rounded, -1)[batch["attention_mask"].bool()]
        print(f"{name}: of {len(cosines)} tokens, the least cosine is {cosines.min():.4f}")
    for name in (SMOLLM, GPT2):
        ids = transformers.AutoTokenizer.from_pretrained(name)(
            " ".join(lines[:300]), verbose=False
        ).input_ids
        rows = torch.tensor(ids[:2048]).view(4, 1, 512)
        with torch.inference_mode(False):
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for weights in (None, "int8"):
            fastattn.patch(model, weights=weights)
            loss = sum(model(row, labels=row).loss for row in rows) / len(rows)
            print(f"{name}, weights={weights}: perplexity {math.exp(loss):.3f}")
