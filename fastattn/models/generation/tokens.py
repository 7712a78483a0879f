"""From one step's logits to the next tokens: what is banned, what is best, and sampling."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastattn.models.config import GenerationConfig

_BLOCK = 128


def constrain(
    scores: Tensor,
    histories: Sequence[list[int]],
    limits: Sequence[int],
    settings: GenerationConfig,
    end_id: int,
) -> None:
    """Ban and force tokens in place. Each row's history begins with the start token."""
    produced = list(enumerate(len(history) - 1 for history in histories))
    if settings.no_repeat_ngram:
        banned = [
            (row, token)
            for row, history in enumerate(histories)
            for token in _would_repeat(history, settings.no_repeat_ngram)
            if token < scores.shape[1]
        ]
        if banned:
            scores[[row for row, _ in banned], [token for _, token in banned]] = -math.inf
    if too_short := [row for row, count in produced if count < settings.min_new_tokens]:
        scores[too_short, end_id] = -math.inf
    if settings.first_id is not None:
        _force(scores, [row for row, count in produced if count == 0], settings.first_id)
    if settings.force_end:
        _force(scores, [row for row, count in produced if count + 1 == limits[row]], end_id)


def best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` along rows. On a CPU that is not vectorised, so a scan of maxima narrows it first."""
    rows, columns = scores.shape
    blocks = columns // _BLOCK
    if not scores.is_cpu or blocks < 8 * count:
        return scores.topk(min(count, columns))
    maxima = scores[:, : blocks * _BLOCK].unflatten(1, (blocks, _BLOCK)).amax(2)
    starts = maxima.topk(count).indices * _BLOCK
    in_blocks = (starts[:, :, None] + torch.arange(_BLOCK, device="cpu")).flatten(1)
    in_tail = torch.arange(blocks * _BLOCK, columns, device="cpu").expand(rows, -1)
    candidates = torch.cat([in_blocks, in_tail], 1)
    values, places = scores.gather(1, candidates).topk(count)
    return values, candidates.gather(1, places)


def sample(logits: Tensor, uniforms: list[float], settings: GenerationConfig) -> Tensor:
    """A (rows, 1) token for each row, chosen by that row's number from [0, 1)."""
    tokens = None
    if settings.top_k or settings.top_p < 1:
        logits, tokens = best(logits, settings.top_k or logits.shape[1])
    chances = (logits / settings.temperature).softmax(1)
    totals = chances.cumsum(1)
    if settings.top_p < 1:
        chances[:, 1:].masked_fill_(totals[:, :-1] >= settings.top_p, 0)
        totals = chances.cumsum(1)
    # Above zero and at most the sum, so that a token with no chance is never the first to reach it.
    points = totals.new_tensor([1 - uniform for uniform in uniforms])[:, None] * totals[:, -1:]
    places = torch.searchsorted(totals, points).clamp_(max=totals.shape[1] - 1)
    return places if tokens is None else tokens.gather(1, places)


def _would_repeat(history: list[int], size: int) -> list[int]:
    context = history[len(history) - size + 1 :]
    return [
        history[start + size - 1]
        for start in range(len(history) - size + 1)
        if history[start : start + size - 1] == context
    ]


def _force(scores: Tensor, rows: list[int], token: int) -> None:
    if rows:
        scores[rows] = -math.inf
        scores[rows, token] = 0
