"""Parallel text: reading it, and dealing it into batches."""

import hashlib
import json
import os
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastattn.core.problem import ceil_div
from fastattn.models.architecture.packing import Packed, pack
from fastattn.models.text_model import TextModel
from fastattn.text import read_lines


class ParallelText(NamedTuple):
    source_name: str
    target_name: str
    sources: list[str]
    targets: list[str]

    def fingerprint(self) -> str:
        """The same for the same lines, however they were saved."""
        return hashlib.sha256(json.dumps([self.sources, self.targets]).encode()).hexdigest()


def read_parallel(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> ParallelText:
    """Blank lines after the last text of both files do not count."""
    sources, targets = read_lines(source), read_lines(target)
    count = max(_through_last_text(sources), _through_last_text(targets))
    if min(len(sources), len(targets)) < count:
        raise ValueError(
            f"{source} has {len(sources)} lines, but {target} has {len(targets)}: "
            "they must pair up line by line"
        )
    if count == 0:
        raise ValueError(f"{source} and {target} are empty")
    return ParallelText(os.fspath(source), os.fspath(target), sources[:count], targets[:count])


def _through_last_text(lines: list[str]) -> int:
    return next((count for count in range(len(lines), 0, -1) if lines[count - 1].strip()), 0)


class Batch(NamedTuple):
    source: Packed
    target: Packed  # what the decoder reads: the start token, then all labels but the last
    labels: Tensor


class Pairs:
    """A parallel text as token ids."""

    def __init__(self, text: ParallelText, model: TextModel) -> None:
        prefix = model.model.generation_config.prefix
        sources = model.encode(text.sources, text.source_name, prefix)
        targets = model.encode(text.targets, text.target_name)
        whole = [i for i in sources if i in targets]
        names = f"{text.source_name} and {text.target_name}"
        if not whole:
            raise ValueError(f"{names} have no line with text on both sides")
        if halves := sources.keys() ^ targets.keys():
            warnings.warn(
                f"left out {len(halves)} pairs of {names} that are blank on one side, "
                f"the first at line {min(halves) + 1}",
                stacklevel=2,
            )
        self.sources = [np.array(sources[i], np.int32) for i in whole]
        self.targets = [
            np.array([model.model.config.start_id, *targets[i]], np.int32) for i in whole
        ]
        self.label_counts = np.array([len(targets[i]) for i in whole])
        self._sizes = np.maximum(self.label_counts, [len(sources[i]) for i in whole])

    def __len__(self) -> int:
        return len(self.sources)

    def shuffled_batches(self, tokens: int, seed: Sequence[int]) -> list[np.ndarray]:
        """Each pair once, shuffled, in batches of about `tokens` that are all of a size.

        Batches have no padding, so there is nothing to gain by grouping like lengths.
        """
        order = np.random.default_rng(seed).permutation(len(self))
        ends = self._sizes[order].cumsum()
        count = ceil_div(ends[-1], tokens)
        cuts = ends.searchsorted(np.arange(1, count) * ends[-1] / count, side="right")
        return [batch for batch in np.split(order, cuts) if len(batch)]

    def batch(self, indices: np.ndarray, device: torch.device) -> Batch:
        targets = [self.targets[i] for i in indices]
        labels = np.concatenate([target[1:] for target in targets], dtype=np.int64)
        return Batch(
            pack([self.sources[i] for i in indices], device),
            pack([target[:-1] for target in targets], device),
            torch.from_numpy(labels).to(device),
        )
