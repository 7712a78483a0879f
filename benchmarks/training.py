"""Times training steps on the CPU beside a stock `nn.Transformer`.

    python benchmarks/training.py train.en train.de

The stock model has 4+4 layers of width 128, norm first and dropout 0.1, and its batches hold lines
of like length, so that little is padding. Ours runs once with that shape and optimiser, and once
as the small preset. A step includes building its batch, the loss, clipping and the optimiser.
"""

import argparse
import dataclasses
import itertools
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fastattn.cli.options import positive
from fastattn.models import Transformer, TransformerConfig
from fastattn.models.architecture import positions
from fastattn.models.training import preparation, settings
from fastattn.models.training.data import Pairs, read_parallel
from fastattn.models.training.processes import Processes
from fastattn.models.training.steps import Position, Trainer

Step = Callable[[], int]  # gives the number of target tokens
ALONE = Processes(0, 1, torch.device("cpu"))
WIDTH, HEADS, LAYERS, FEED_FORWARD, BATCH_TOKENS = 128, 4, 4, 256, 2000
PADDING = -100


class Stock(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, WIDTH)
        nn.init.normal_(self.embedding.weight, std=WIDTH**-0.5)
        self.dropout = nn.Dropout(0.1)
        self.layers = nn.Transformer(
            WIDTH, HEADS, LAYERS, LAYERS, FEED_FORWARD, 0.1, batch_first=True, norm_first=True
        )

    def embed(self, ids: Tensor) -> Tensor:
        waves = positions.sinusoids(torch.arange(ids.shape[1]), WIDTH)
        return self.dropout(self.embedding(ids.clamp(min=0)) * WIDTH**0.5 + waves)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        hidden = self.layers(
            self.embed(source),
            self.embed(target),
            tgt_mask=self.layers.generate_square_subsequent_mask(target.shape[1]),
            tgt_is_causal=True,
            src_key_padding_mask=source == PADDING,
            memory_key_padding_mask=source == PADDING,
        )
        return hidden @ self.embedding.weight.T


def stock_step(pairs: Pairs, vocab_size: int) -> Step:
    model = Stock(vocab_size)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.98), fused=True)
    sizes = np.maximum(pairs.label_counts, [len(source) for source in pairs.sources])
    order = np.lexsort([pairs.label_counts, sizes])
    ends = sizes[order].cumsum()
    batches = np.split(order, ends.searchsorted(range(BATCH_TOKENS, ends[-1], BATCH_TOKENS)))
    turns = itertools.cycle(np.random.default_rng(0).permutation(len(batches)))

    def step() -> int:
        indices = batches[next(turns)]
        source, target = (
            nn.utils.rnn.pad_sequence(
                [torch.tensor(side[i]).long() for i in indices], True, PADDING
            )
            for side in (pairs.sources, pairs.targets)
        )
        logits, labels = model(source, target[:, :-1]).flatten(0, 1), target[:, 1:].flatten()
        nn.functional.cross_entropy(logits, labels, label_smoothing=0.1).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return int(pairs.label_counts[indices].sum())

    return step


def our_step(model: Transformer, pairs: Pairs, chosen: settings.TrainingSettings) -> Step:
    trainer = Trainer(
        model, pairs, dataclasses.replace(chosen, dropout_epochs=0), ALONE, Position()
    )

    def step() -> int:
        before = trainer.position.tokens
        trainer.step()
        return trainer.position.tokens - before

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--rounds", type=positive, default=20, help="timed steps of each model")
    args = parser.parse_args()

    warnings.filterwarnings("ignore", "enable_nested_tensor")  # concerns inference alone
    text = read_parallel(args.source, args.target)
    preset = settings.for_new_run({"preset": "small"}, on_gpu=False)
    small = preparation.initial_model(text, preset, ALONE)
    pairs, vocab_size = Pairs(text, small), len(small.vocabulary)
    same_shape = TransformerConfig(
        vocab_size=vocab_size,
        encoder_layers=LAYERS,
        decoder_layers=LAYERS,
        width=WIDTH,
        heads=HEADS,
        feed_forward=FEED_FORWARD,
        norm_first=True,
        attention_dropout=0.1,
        activation_dropout=0.1,
    )
    as_stock = settings.TrainingSettings(batch_tokens=BATCH_TOKENS, learning_rate=1e-3)
    steps = {
        "nn.Transformer": stock_step(pairs, vocab_size),
        "fastattn, same shape": our_step(Transformer(same_shape), pairs, as_stock),
        "fastattn, small preset": our_step(small.model, pairs, preset),
    }
    rates: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + args.rounds):
        for name, step in steps.items():
            start = time.perf_counter()
            rates[name].append(step() / (time.perf_counter() - start))
    medians = {name: statistics.median(found[1:]) for name, found in rates.items()}
    print(f"target tokens a second, fp32, {torch.get_num_threads()} threads")
    for name, rate in medians.items():
        print(f"{name:24}{rate:8.0f}{rate / medians['nn.Transformer']:7.2f}x")


if __name__ == "__main__":
    main()
