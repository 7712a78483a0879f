"""Greedy search, sampling and beam search: from one step's logits to the next step's paths."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from fastattn.models.config import GenerationConfig
from fastattn.models.generation import tokens
from fastattn.models.generation.decoding import Path

_DEAD_END = "no token can follow: the model's logits are not finite, or the settings ban them all"


class Search(ABC):
    def __init__(self, settings: GenerationConfig, end_id: int, limits: list[int]) -> None:
        """`limits` gives each sentence's most new tokens."""
        self.settings, self.end_id, self.limits = settings, end_id, limits
        self.outputs: dict[int, list[int]] = {}  # of the sentences that are done

    @abstractmethod
    def advance(self, paths: list[Path], logits: Tensor) -> list[Path]: ...

    def _constrain(self, paths: list[Path], scores: Tensor) -> None:
        histories, limits = [p.history for p in paths], [self.limits[p.sentence] for p in paths]
        tokens.constrain(scores, histories, limits, self.settings, self.end_id)

    def _is_complete(self, path: Path) -> bool:
        return path.history[-1] == self.end_id or len(path.history) > self.limits[path.sentence]


class Greedy(Search):
    def advance(self, paths: list[Path], logits: Tensor) -> list[Path]:
        self._constrain(paths, logits)
        running = []
        for row, (token,) in enumerate(self._choose(paths, logits).tolist()):
            path = Path(paths[row].sentence, [*paths[row].history, token], row)
            if self._is_complete(path):
                self.outputs[path.sentence] = path.history[1:]
            else:
                running.append(path)
        return running

    def _choose(self, paths: list[Path], logits: Tensor) -> Tensor:
        highest, chosen = tokens.best(logits, 1)
        if not highest.isfinite().all():
            raise ValueError(_DEAD_END)
        return chosen


class Sampling(Greedy):
    def __init__(
        self, settings: GenerationConfig, end_id: int, limits: list[int], places: list[int]
    ) -> None:
        """A sentence's draws depend on the seed and on its place in the input, not on batching."""
        super().__init__(settings, end_id, limits)
        self._places = places

    def _choose(self, paths: list[Path], logits: Tensor) -> Tensor:
        super()._choose(paths, logits)  # refuses a dead end
        seeds = [[self.settings.seed or 0, self._places[p.sentence], len(p.history)] for p in paths]
        uniforms = [np.random.default_rng(seed).random() for seed in seeds]
        return tokens.sample(logits, uniforms, self.settings)


class BeamSearch(Search):
    """Scores and stops as transformers does, so that a checkpoint's settings mean the same."""

    def __init__(self, settings: GenerationConfig, end_id: int, limits: list[int]) -> None:
        super().__init__(settings, end_id, limits)
        self._finished: dict[int, list[Path]] = defaultdict(list)  # the best first

    def advance(self, paths: list[Path], logits: Tensor) -> list[Path]:
        scores = torch.log_softmax(logits, 1, out=logits)
        self._constrain(paths, scores)
        # One more than there are beams, since one of a path's tokens may be the end.
        gains, ids = (tensor.tolist() for tensor in tokens.best(scores, self.settings.beams + 1))
        candidates: dict[int, list[tuple[float, int, int]]] = defaultdict(list)
        for row, path in enumerate(paths):
            candidates[path.sentence] += [
                (path.score + gain, row, token)
                for gain, token in zip(gains[row], ids[row], strict=True)
                if math.isfinite(gain)
            ]
        running = []
        for sentence, found in candidates.items():
            beams = self._next_beams(sentence, found, paths)
            if not beams and not self._finished[sentence]:
                raise ValueError(_DEAD_END)
            if not beams:
                self.outputs[sentence] = self._finished.pop(sentence)[0].history[1:]
            running += beams
        return running

    def _next_beams(
        self, sentence: int, candidates: list[tuple[float, int, int]], paths: list[Path]
    ) -> list[Path]:
        """Empty when the sentence is done."""
        width, finished, running = self.settings.beams, self._finished[sentence], []
        for rank, (score, row, token) in enumerate(sorted(candidates, reverse=True)):
            path = Path(sentence, [*paths[row].history, token], row, score)
            if not self._is_complete(path):
                running.append(path)
                if len(running) == width:
                    break
            elif rank < width:
                finished.append(path)
        finished.sort(key=self._merit, reverse=True)
        del finished[width:]
        if len(finished) < width or not running:
            return running
        can_improve = self._merit(running[0]) > self._merit(finished[-1])
        return running if can_improve and not self.settings.early_stopping else []

    def _merit(self, path: Path) -> float:
        return path.score / (len(path.history) - 1) ** self.settings.length_penalty
