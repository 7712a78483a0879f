"""Parallel text: reading it, holding some out, and cutting it into batches."""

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
from fastattn.text import read_lines, read_table

_MOST_HELD_OUT, _SHARE_HELD_OUT = 1000, 0.05


class ParallelText(NamedTuple):
    source_name: str
    target_name: str
    sources: list[str]
    targets: list[str]

    def fingerprint(self) -> str:
        """A hash of the lines, which does not depend on how they were saved."""
        return hashlib.sha256(json.dumps([self.sources, self.targets]).encode()).hexdigest()


def read_parallel(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> ParallelText:
    """Reads two files that pair up line by line, less the blank lines at their end."""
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


def read_tab_separated(path: str | os.PathLike[str]) -> ParallelText:
    """Reads a file in which each line holds a source, a tab and a target. There is no header."""
    sources, targets = [], []
    for number, cells in enumerate(read_table(path), 1):
        source, target, *more = [*cells, "", ""]
        if "".join(cells).strip() and (len(cells) == 1 or "".join(more).strip()):
            raise ValueError(
                f"line {number} of {path} has {len(cells)} column{'s' * (len(cells) > 1)}: "
                "each line needs a source, one tab and a target"
            )
        sources.append(source)
        targets.append(target)
    count = max(_through_last_text(sources), _through_last_text(targets))
    if count == 0:
        raise ValueError(f"{path} is empty")
    return ParallelText(f"{path} (sources)", f"{path} (targets)", sources[:count], targets[:count])


def hold_out(text: ParallelText) -> tuple[ParallelText, ParallelText]:
    """Splits the text for training and validation. Blank lines keep the numbering of both.

    The choice depends on the text alone, so a resumed run makes the same. All copies of a source
    go to the same part, so that validation measures text that training never saw.
    """
    pairs = [(s.strip(), t.strip()) for s, t in zip(text.sources, text.targets, strict=True)]
    distinct = {source for source, target in pairs if source and target}
    if len(distinct) < 2:
        raise ValueError(f"{text.source_name} has too few distinct lines to hold any out")
    count = min(_MOST_HELD_OUT, max(1, int(_SHARE_HELD_OUT * len(distinct))))
    held = set(sorted(distinct, key=lambda s: hashlib.sha256(s.encode()).digest())[:count])

    def part(is_held: bool) -> ParallelText:
        kept = [pair if (pair[0] in held) == is_held else ("", "") for pair in pairs]
        return text._replace(sources=[s for s, _ in kept], targets=[t for _, t in kept])

    return part(False), part(True)


def _through_last_text(lines: list[str]) -> int:
    return next((count for count in range(len(lines), 0, -1) if lines[count - 1].strip()), 0)


class Batch(NamedTuple):
    source: Packed
    target: Packed  # what the decoder reads: the start token, then all labels but the last
    labels: Tensor


class Pairs:
    """A parallel text as token ids."""

    def __init__(self, text: ParallelText, model: TextModel, allow_unknown: bool = True) -> None:
        """Encodes the text. Without `allow_unknown`, an unknown target character is an error."""
        prefix = model.model.generation_config.prefix
        sources = model.encode(text.sources, text.source_name, prefix)
        targets = model.encode(text.targets, text.target_name)
        if message := model.unknown_characters(text.sources, sources, text.source_name, prefix):
            warnings.warn(message, stacklevel=2)
        if message := model.unknown_characters(text.targets, targets, text.target_name):
            if not allow_unknown:
                raise ValueError(
                    f"{message}. The model could never write them: choose another, or pass "
                    "--allow-unknown-characters"
                )
            warnings.warn(message, stacklevel=2)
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
        """Each pair once, shuffled, in batches of about `tokens` each.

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
