"""Times short generation under each switch, where the cost of reaching torch's function shows most.

    python benchmarks/switches.py [--model NAME] [--rounds N]

Each ratio is the stock time over ours, as the median of interleaved pairs. The stock runs have
fastattn's kernel out of the dispatcher.
"""

import argparse
import contextlib
import copy
import statistics
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import fastattn
from fastattn.bench.timing import seconds_a_call
from fastattn.cli.options import positive

CPU = torch.device("cpu")


class Block(nn.Module):
    """A layer of a small hand-written GPT."""

    def __init__(self, width: int = 384, heads: int = 6) -> None:
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        wide = 4 * width
        self.mlp = nn.Sequential(nn.Linear(width, wide), nn.GELU(), nn.Linear(wide, width))

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*qkv, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    fastattn.enable()
    yield
    fastattn.disable()


def ratio(
    stock: Callable[[], Tensor], ours: Callable[[], Tensor], switch: Any, calls: int, rounds: int
) -> float:
    expected, ratios = stock(), []
    with switch(), fastattn.report() as report:
        torch.testing.assert_close(ours(), expected, rtol=1e-4, atol=1e-4)
    assert {call.backend for call in report.calls} == {"cpu"}, report
    for _ in range(rounds):
        assert threading.active_count() == 1, "another thread keeps our kernel in the dispatcher"
        fastattn.disable()
        theirs = seconds_a_call(stock, CPU, calls)
        with switch():
            ratios.append(theirs / seconds_a_call(ours, CPU, calls))
    return statistics.median(ratios)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=positive, default=21)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    ids, gpt = torch.arange(100, 110)[None], nn.Sequential(*(Block() for _ in range(6)))
    patched, x = fastattn.patch(copy.deepcopy(gpt)), torch.randn(1, 8, 384)
    q, k = torch.randn(1, 12, 1, 64), torch.randn(1, 12, 40, 64)

    def generate() -> Tensor:
        options = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)

    def call() -> Tensor:
        return F.scaled_dot_product_attention(q, k, k)

    rows = {
        "generation, `override_sdpa`": (generate, generate, fastattn.override_sdpa, 1),
        "generation, `enable`": (generate, generate, enabled, 1),
        "hand-written GPT, `patch`": (
            lambda: gpt(x),
            lambda: patched(x),
            contextlib.nullcontext,
            8,
        ),
        "one call of 1,12,1,40,64, `enable`": (call, call, enabled, 500),
    }
    for title, row in rows.items():
        print(f"| {title} | {ratio(*row, args.rounds):.2f} |", flush=True)


if __name__ == "__main__":
    main()
