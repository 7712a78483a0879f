"""What a suite yields, and the inputs that suites share."""

import itertools
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from benchmarks.suites import READING_TEXT
from fastattn.bench.runner import Agreement, Check, Contender
from fastattn.bench.timing import ENOUGH_ROUNDS, Effort
from fastattn.text import read_lines

OURS, STOCK = "fastattn", "stock"
EFFORT = Effort(seconds=10.0, least_rounds=ENOUGH_ROUNDS)
# By relative norm. Rounding grows through a model's layers.
CALL_TOLERANCE, MODEL_TOLERANCE = 1e-4, 1e-3

BERT = "google-bert/bert-base-uncased"
GPT2 = "distilbert/distilgpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
WHISPER = "openai/whisper-tiny"

Shape = tuple[int, int, int, int, int]  # B, H, L, S, D


@dataclass
class Contest:
    """Several ways to one result. The others are checked against the first."""

    title: str
    contenders: Mapping[str, Contender]
    check: Check = field(default_factory=lambda: Agreement(CALL_TOLERANCE))
    shape: Shape | tuple[()] = ()
    with_gradients: bool = False


def duel(
    title: str,
    shape: Shape,
    peer: str,
    theirs: Contender,
    ours: Contender,
    with_gradients: bool = False,
) -> Contest:
    """A call of ours against one peer."""
    return Contest(title, {peer: theirs, OURS: ours}, shape=shape, with_gradients=with_gradients)


class Figure(NamedTuple):
    title: str
    value: str


@dataclass(frozen=True)
class Texts:
    """Multi30K's English and German lines, as the files of a folder."""

    FILES = ("val.en", "test_2016.en", "test_2016.de")
    folder: Path | None

    def missing(self, suites: Iterable[str]) -> str | None:
        """What these suites would lack, as a message."""
        readers = [suite for suite in suites if suite in READING_TEXT]
        if readers and not (self.folder and all((self.folder / f).is_file() for f in self.FILES)):
            return f"{readers[0]} needs --data, a folder with Multi30K's {', '.join(self.FILES)}"
        return None

    def lines(self, name: str = "val.en") -> list[str]:
        assert self.folder is not None
        return list(read_lines(self.folder / name))

    def token_ids(self, tokenizer: Any, count: int) -> Tensor:
        """The first tokens of the text, as one row."""
        text = " ".join(self.lines())
        return tokenizer(text, truncation=True, max_length=count, return_tensors="pt").input_ids

    def passages(self, tokenizer: Any, lengths: list[int]) -> list[str]:
        """Consecutive pieces of the text with these counts of tokens, in a random order."""
        tokens = tokenizer.tokenize(" ".join(self.lines()), verbose=False)
        # Whole words only, since a piece that began inside a word would be split differently.
        supply = itertools.cycle(filter(str.isalpha, tokens))
        pieces = [" ".join(itertools.islice(supply, length)) for length in lengths]
        return random.Random(0).sample(pieces, len(pieces))

    def search_results(self, tokenizer: Any, count: int) -> list[str]:
        """Passages of 5 to 364 tokens with their two markers, spread evenly on a log scale."""
        return self.passages(tokenizer, [round(n) - 8 for n in numpy.geomspace(11, 370, count)])


def operands(shape: Shape, trained: bool = False) -> list[Tensor]:
    batch, heads, queries, keys, width = shape
    rows = (queries, keys, keys)
    return [torch.randn(batch, heads, n, width, requires_grad=trained) for n in rows]


def quiet_transformers() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
