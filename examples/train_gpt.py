"""Trains a small byte-level GPT with a mask function and a learned score function.

    python examples/train_gpt.py docs/*.md

Each row packs several paragraphs, and the mask keeps them apart. The model has no position
embedding: a learned table adds a bias for each distance instead.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import fastattn

WIDTH, HEADS, LAYERS, REACH = 128, 4, 2, 32


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        # Each head starts with its own preference for near keys.
        slopes = 0.5 ** torch.arange(HEADS)[:, None]
        self.by_distance = nn.Parameter(-slopes * torch.arange(REACH + 1))

    def forward(self, x, mask):
        def add_distance_bias(score, b, h, i, j):
            return score + self.by_distance[h, (i - j).clamp(0, REACH)]

        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = fastattn.flex_attention(q, k, v, add_distance_bias, mask)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens):
        is_newline = tokens == ord("\n")
        is_blank_line = is_newline & nn.functional.pad(is_newline, (1, -1))
        paragraph = is_blank_line.cumsum(1)

        def earlier_in_paragraph(b, h, i, j):
            return (j <= i) & (paragraph[b, i] == paragraph[b, j])

        batch, length = tokens.shape
        mask = fastattn.create_block_mask(
            earlier_in_paragraph, batch, None, length, length, tokens.device
        )
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("files", nargs="+", type=Path)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--length", type=int, default=1024, help="bytes in a row")
args = parser.parse_args()

text = "\n\n".join(file.read_text("utf-8-sig") for file in args.files).encode()
if len(text) <= args.length:
    parser.error(f"the files must hold more than {args.length} bytes")
rows = torch.tensor(list(text)).unfold(0, args.length + 1, 1)

torch.manual_seed(0)
model = GPT()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in range(1, args.steps + 1):
    batch = rows[torch.randint(len(rows), (2,))]
    loss = nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step in (1, args.steps) or step % 50 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

tokens = torch.tensor([list(b"The ")])
with torch.no_grad():
    for _ in range(80):
        weights = (model(tokens)[:, -1] / 0.7).softmax(-1)
        tokens = torch.cat([tokens, torch.multinomial(weights, 1)], 1)
print(ascii(bytes(tokens[0].tolist()).decode(errors="replace")))
