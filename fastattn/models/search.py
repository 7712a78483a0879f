"""Greedy search, sampling and beam search over one batch. A finished sentence leaves the batch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastattn.models import tokens
from fastattn.models.config import GenerationConfig, TransformerConfig
from fastattn.models.decoding import Decoding

_DEAD_END = "no token can follow: the model's logits are not finite, or the settings ban them all"


class Beam(NamedTuple):
    score: float
    history: list[int]  # begins with the start token
    parent: int  # the row whose cached keys it continues


def single_path(
    decoding: Decoding,
    limits: list[int],
    settings: GenerationConfig,
    config: TransformerConfig,
    generators: Sequence[np.random.Generator],
) -> list[list[int]]:
    """Greedy search, or sampling with a generator for each sentence."""
    histories = [[config.start_id] for _ in limits]
    while sentences := decoding.sentences:
        running = [histories[s] for s in sentences]
        logits = decoding.step([history[-1] for history in running])
        tokens.constrain(logits, running, [limits[s] for s in sentences], settings, config.end_id)
        highest, chosen = tokens.best(logits, 1)
        if not highest.isfinite().all():
            raise ValueError(_DEAD_END)
        if settings.sample:
            chosen = tokens.sample(logits, [generators[s].random() for s in sentences], settings)
        unfinished = []
        for row, (token,) in enumerate(chosen.tolist()):
            running[row].append(token)
            if token != config.end_id and len(running[row]) <= limits[sentences[row]]:
                unfinished.append(row)
        decoding.keep(unfinished)
    return [history[1:] for history in histories]


def beam_search(
    decoding: Decoding, limits: list[int], settings: GenerationConfig, config: TransformerConfig
) -> list[list[int]]:
    """Scores and stops as transformers does, so that a checkpoint's settings mean the same."""
    beams = [Beam(0.0, [config.start_id], row) for row in range(len(limits))]
    finished: list[list[Beam]] = [[] for _ in limits]
    while sentences := decoding.sentences:
        histories = [beam.history for beam in beams]
        scores = decoding.step([history[-1] for history in histories]).log_softmax(1)
        tokens.constrain(scores, histories, [limits[s] for s in sentences], settings, config.end_id)
        # One more than there are beams, since one of a row's tokens may be the end.
        gains, ids = (tensor.tolist() for tensor in tokens.best(scores, settings.beams + 1))
        candidates: dict[int, list[tuple[float, int, int]]] = {s: [] for s in sentences}
        for row, beam in enumerate(beams):
            candidates[sentences[row]] += [
                (beam.score + gain, row, token)
                for gain, token in zip(gains[row], ids[row], strict=True)
                if math.isfinite(gain)
            ]
        beams = []
        for s, found in candidates.items():
            beams += _advance(found, histories, finished[s], limits[s], settings, config.end_id)
        decoding.keep([beam.parent for beam in beams])
    if not all(finished):
        raise ValueError(_DEAD_END)
    return [ranked[0].history[1:] for ranked in finished]


def _advance(
    candidates: list[tuple[float, int, int]],
    histories: list[list[int]],
    finished: list[Beam],
    limit: int,
    settings: GenerationConfig,
    end_id: int,
) -> list[Beam]:
    """One sentence's next beams, or none when it is done. Updates its best `finished` ones."""
    length = len(histories[0])
    divisor = length**settings.length_penalty
    running: list[Beam] = []
    for rank, (score, row, token) in enumerate(sorted(candidates, reverse=True)):
        if token != end_id and length < limit:
            running.append(Beam(score, [*histories[row], token], row))
            if len(running) == settings.beams:
                break
        elif rank < settings.beams:
            finished.append(Beam(score / divisor, [*histories[row], token], row))
    finished.sort(key=lambda beam: -beam.score)
    del finished[settings.beams :]
    if len(finished) < settings.beams or not running:
        return running
    can_improve = running[0].score / divisor > finished[-1].score
    return running if can_improve and not settings.early_stopping else []
