"""Short work under each switch, where the cost of reaching our kernels shows most."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import fastattn
from benchmarks.contest import (
    MODEL_TOLERANCE,
    OURS,
    SMOLLM,
    STOCK,
    Contest,
    Texts,
    operands,
    quiet_transformers,
)
from benchmarks.suites.decoding import generate
from fastattn.bench.runner import Agreement
from fastattn.bench.sides import remote
from fastattn.bench.timing import Function

Work = tuple[Any, Function]  # a model, and a run of it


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


def switched(_: Texts) -> Iterator[Contest]:
    """Each side has its own process, since a switch changes torch's dispatcher for all of one."""
    for title, work, switch in (
        ("SmolLM2-135M: 6 tokens under `override_sdpa`", _generation, "override_sdpa"),
        ("SmolLM2-135M: 6 tokens under `enable`", _generation, "enable"),
        ("a hand-written GPT on 8 tokens, with `patch`", _handwritten, "patch"),
        ("one call of 1,12,1,40,64 under `enable`", _one_call, "enable"),
    ):
        stock, ours = remote(STOCK, _prepare, work, None), remote(OURS, _prepare, work, switch)
        yield Contest(title, {STOCK: stock, OURS: ours}, Agreement(MODEL_TOLERANCE))


def _prepare(work: Callable[[], Work], switch: str | None) -> Function:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model, run = work()
    if switch is None:
        return run
    fastattn.disable()
    if switch == "enable":
        fastattn.enable()
    elif switch == "patch":
        fastattn.patch(model)
    else:
        run = partial(_overridden, run)
    with fastattn.report() as report:
        run()
    assert {call.backend for call in report.calls} == {"cpu"}, report
    return run


def _overridden(run: Function) -> Any:
    with fastattn.override_sdpa():
        return run()


def _generation() -> Work:
    quiet_transformers()
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    return model, lambda: generate(model, torch.arange(100, 110)[None], 6)


def _handwritten() -> Work:
    model, x = nn.Sequential(*(Block() for _ in range(6))), torch.randn(1, 8, 384)
    return model, lambda: model(x)


def _one_call() -> Work:
    q, k, v = operands((1, 12, 1, 40, 64))
    return None, lambda: F.scaled_dot_product_attention(q, k, v)


PARTS = (switched,)
