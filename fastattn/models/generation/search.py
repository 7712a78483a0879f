"""Greedy search, sampling and beam search: from one step's logits to the next hypotheses."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from fastattn.models.config import GenerationConfig
from fastattn.models.generation import selection
from fastattn.models.generation.prefix_tree import Hypothesis

_NO_TOKEN = "no token can follow: the model's logits are not finite, or the settings ban them all"
T = TypeVar("T")


@dataclass(frozen=True)
class Scored(Generic[T]):
    output: T  # token ids, or text
    score: float  # the log-probability over length ** length_penalty


class Search(ABC):
    def __init__(self, settings: GenerationConfig, end_id: int, limits: list[int]) -> None:
        """`limits` gives each sentence's most new tokens."""
        self.settings, self.end_id, self.limits = settings, end_id, limits
        self.outputs: dict[int, list[Scored[list[int]]]] = {}  # of the sentences that are done

    @abstractmethod
    def advance(self, running: list[Hypothesis], logits: Tensor) -> list[Hypothesis]: ...

    def _constrain(self, running: list[Hypothesis], scores: Tensor) -> None:
        histories, limits = [h.history for h in running], [self.limits[h.sentence] for h in running]
        selection.constrain(scores, histories, limits, self.settings, self.end_id)

    def _is_complete(self, hypothesis: Hypothesis) -> bool:
        history = hypothesis.history
        return history[-1] == self.end_id or len(history) > self.limits[hypothesis.sentence]


class Greedy(Search):
    def advance(self, running: list[Hypothesis], logits: Tensor) -> list[Hypothesis]:
        self._constrain(running, logits)
        unfinished = []
        for row, (token,) in enumerate(self._choose(running, logits).tolist()):
            longer = Hypothesis(running[row].sentence, [*running[row].history, token], parent=row)
            if self._is_complete(longer):
                self.outputs[longer.sentence] = [Scored(longer.history[1:], math.nan)]
            else:
                unfinished.append(longer)
        return unfinished

    def _choose(self, running: list[Hypothesis], logits: Tensor) -> Tensor:
        highest, chosen = selection.best(logits, 1)
        if not all(math.isfinite(logit) for (logit,) in highest.tolist()):
            raise ValueError(_NO_TOKEN)
        return chosen


class Sampling(Greedy):
    def __init__(
        self, settings: GenerationConfig, end_id: int, limits: list[int], places: list[int]
    ) -> None:
        """A sentence's draws depend on the seed and on its place in the input, not on batching."""
        super().__init__(settings, end_id, limits)
        self._places = places

    def _choose(self, running: list[Hypothesis], logits: Tensor) -> Tensor:
        super()._choose(running, logits)  # raises if no token can follow
        seed = self.settings.seed or 0
        seeds = [[seed, self._places[h.sentence], len(h.history)] for h in running]
        uniforms = [np.random.default_rng(entropy).random() for entropy in seeds]
        return selection.sample(logits, uniforms, self.settings)


class BeamSearch(Search):
    """Beam search that scores and stops as transformers does, for a checkpoint's settings."""

    def __init__(self, settings: GenerationConfig, end_id: int, limits: list[int]) -> None:
        super().__init__(settings, end_id, limits)
        self._finished: dict[int, list[Hypothesis]] = defaultdict(list)  # the best first

    def advance(self, running: list[Hypothesis], logits: Tensor) -> list[Hypothesis]:
        scores = torch.log_softmax(logits, 1, out=logits)
        self._constrain(running, scores)
        if self.settings.renormalize_logits:
            torch.log_softmax(scores, 1, out=scores)
        # One more than there are beams, since one of a hypothesis's tokens may be the end.
        gains, ids = (tensor.tolist() for tensor in selection.best(scores, self.settings.beams + 1))
        candidates: dict[int, list[tuple[float, int, int]]] = defaultdict(list)
        for row, hypothesis in enumerate(running):
            candidates[hypothesis.sentence] += [
                (hypothesis.log_probability + gain, row, token)
                for gain, token in zip(gains[row], ids[row], strict=True)
                if math.isfinite(gain)
            ]
        unfinished = []
        for sentence, found in candidates.items():
            beams = self._next_beams(sentence, found, running)
            if not beams and not self._finished[sentence]:
                raise ValueError(_NO_TOKEN)
            if not beams:
                finished = self._finished.pop(sentence)
                self.outputs[sentence] = [Scored(h.history[1:], self._score(h)) for h in finished]
            unfinished += beams
        return unfinished

    def _next_beams(
        self, sentence: int, candidates: list[tuple[float, int, int]], running: list[Hypothesis]
    ) -> list[Hypothesis]:
        """The best candidates that are not complete. Empty when the sentence is done."""
        width, finished, beams = self.settings.beams, self._finished[sentence], []
        for rank, (log_probability, row, token) in enumerate(sorted(candidates, reverse=True)):
            longer = Hypothesis(sentence, [*running[row].history, token], row, log_probability)
            if not self._is_complete(longer):
                beams.append(longer)
                if len(beams) == width:
                    break
            elif rank < width:
                finished.append(longer)
        finished.sort(key=self._score, reverse=True)
        del finished[width:]
        if len(finished) < width or not beams:
            return beams
        can_improve = self._score(beams[0]) > self._score(finished[-1])
        return beams if can_improve and not self.settings.early_stopping else []

    def _score(self, hypothesis: Hypothesis) -> float:
        length = len(hypothesis.history) - 1
        return hypothesis.log_probability / length**self.settings.length_penalty
