"""Answers questions about a long document, which the model reads only once.

    python examples/chat.py docs/concepts.md "What is a tile?" "What is skipped?"

The document's keys and values stay in a cache. Each answer is cropped off it again.
"""

import argparse
import inspect
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastattn

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("document", type=Path)
parser.add_argument("questions", nargs="+")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--int8", action="store_true", help="keep the cache in 8 bits")
parser.add_argument("--max-new-tokens", type=int, default=60)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = fastattn.patch(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32))
cache = fastattn.hf.Cache(model.config, quantize="int8" if args.int8 else None)
# Older releases of transformers, such as 5.17, know only the second name.
keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
document = args.document.read_text("utf-8-sig")

cached = []
for question in args.questions:
    messages = [{"role": "user", "content": f"{document}\n\nQuestion: {question}"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    if len(prompt) + args.max_new_tokens > model.config.max_position_embeddings:
        parser.error(f"the document and question have {len(prompt)} tokens, too many for the model")

    # Keep what this prompt shares with the last one. `generate` reads only the rest.
    shared = 0
    while shared < min(len(cached), len(prompt) - 1) and cached[shared] == prompt[shared]:
        shared += 1
    if cached:
        cache.crop(shared - cache.get_seq_length())
    ids = torch.tensor([prompt])
    cached = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=args.max_new_tokens,
        **{keyword: cache},
    )[0].tolist()
    print(f"> {question} ({shared} of {len(prompt)} tokens were cached)")
    print(tokenizer.decode(cached[len(prompt) :], skip_special_tokens=True))
