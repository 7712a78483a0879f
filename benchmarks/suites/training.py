"""Training steps with the models' own dropout. Gradients are compared first, with dropout off."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy
import torch
import transformers
from torch import Tensor

import fastattn
from benchmarks.contest import BERT, MINILM, MODEL_TOLERANCE, OURS, SMOLLM, STOCK, Contest, Texts
from benchmarks.suites.models import BF16_TOLERANCE, twins
from fastattn.bench.runner import Agreement

Loss = Callable[[Any, Any], Tensor]  # of a model on a batch


def contest(
    title: str,
    stock: Any,
    ours: Any,
    loss: Loss,
    splits: dict[str, list[Any]],
    tolerance: float = MODEL_TOLERANCE,
) -> Contest:
    """Each of the `splits` is a way to cut one batch into parts, whose gradients are summed."""
    models, agree = {STOCK: stock, OURS: ours}, Agreement(tolerance)

    def accumulate(model: Any, parts: list[Any]) -> None:
        model.zero_grad()
        for part in parts:
            loss(model, part).backward()

    def check(name: str, parts: list[Any]) -> None:
        accumulate(model := models[name].eval(), parts)
        gradients = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
        agree(name, torch.cat(gradients))

    def step(model: Any, parts: list[Any]) -> list[Any]:
        accumulate(model.train(), parts)
        return parts

    contenders = {
        name: {setting: partial(step, model, parts) for setting, parts in splits.items()}
        for name, model in models.items()
    }
    return Contest(title, contenders, check, with_gradients=True)


def classifiers(texts: Texts) -> Iterator[Contest]:
    """16 texts of 3 to 128 tokens, padded as one batch, or sorted by length and cut into parts."""

    def loss(model: Any, batch: Any) -> Tensor:
        return -model(**batch).logits.log_softmax(-1)[:, 0].sum()

    for name, label in ((BERT, "BERT"), (MINILM, "MiniLM")):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        found = texts.passages(tokenizer, [round(n) for n in numpy.linspace(1, 126, 16)])
        found.sort(key=lambda text: len(text.split()))
        splits = {
            f"batches of {size}": [
                tokenizer(found[i : i + size], padding=True, return_tensors="pt")
                for i in range(0, len(found), size)
            ]
            for size in (4, 16)
        }
        models = twins(transformers.AutoModelForSequenceClassification.from_pretrained(name))
        yield contest(f"{label}: gradients of 16 texts of 3 to 128 tokens", *models, loss, splits)


def bf16(texts: Texts) -> Iterator[Contest]:
    """A checkpoint as it loads, against the stock model in fp32, which is the faster one."""
    ours = fastattn.patch(transformers.AutoModelForCausalLM.from_pretrained(SMOLLM))
    stock = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    splits = {"": [texts.token_ids(transformers.AutoTokenizer.from_pretrained(SMOLLM), 256)]}
    title = "SmolLM2-135M in bf16: gradients of 256 tokens"
    yield contest(title, stock, ours, lambda m, x: m(x, labels=x).loss, splits, BF16_TOLERANCE)


def transformer(_: Texts) -> Iterator[Contest]:
    """One encoder and one decoder layer of width 512, since the ratio does not depend on depth."""
    stock, length = torch.nn.Transformer(512, 8, 1, 1, batch_first=True), 1024
    source, target, direction = torch.randn(3, 2, length, 512)
    future = torch.ones(length, length, dtype=torch.bool).triu(1)

    def loss(model: Any, rows: slice) -> Tensor:
        out = model(source[rows], target[rows], tgt_mask=future, tgt_is_causal=True)
        return (out * direction[rows]).sum()

    title = "`nn.Transformer`: gradients of 2 x 1024 tokens"
    yield contest(title, stock, fastattn.patch(copy.deepcopy(stock)), loss, {"": [slice(None)]})


PARTS = (classifiers, bf16, transformer)
