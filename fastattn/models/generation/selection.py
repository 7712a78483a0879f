"""From one step's logits to the next tokens: penalties and bans, top-k, and sampling."""

import math
from collections.abc import Iterable, Sequence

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
    """Penalise, ban and force tokens in place, in the order that transformers does.

    Each row's history begins with the start token.
    """
    produced = list(enumerate(len(history) - 1 for history in histories))
    if settings.repetition_penalty != 1:
        seen = _indices(scores, [set(history) for history in histories])
        old, penalty = scores[seen], settings.repetition_penalty
        scores[seen] = torch.where(old < 0, old * penalty, old / penalty)
    if settings.no_repeat_ngram:
        repeats = [_would_repeat(history, settings.no_repeat_ngram) for history in histories]
        scores[_indices(scores, repeats)] = -math.inf
    if too_short := [row for row, count in produced if count < settings.min_new_tokens]:
        scores[too_short, end_id] = -math.inf
    if settings.first_id is not None:
        _force(scores, [row for row, count in produced if count == 0], settings.first_id)
    if settings.force_end or settings.last_id is not None:
        last_id = end_id if settings.last_id is None else settings.last_id
        _force(scores, [row for row, count in produced if count + 1 == limits[row]], last_id)


def best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` along rows. On a CPU that is not vectorised, so a scan of maxima narrows it first."""
    if count == 1 and scores.is_cpu and scores.dtype is torch.float32 and not scores.requires_grad:
        places = torch.from_numpy(scores.numpy().argmax(1, keepdims=True))
        return scores.gather(1, places), places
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
    probabilities = (logits / settings.temperature).softmax(1)
    totals = probabilities.cumsum(1)
    if settings.top_p < 1:
        probabilities[:, 1:].masked_fill_(totals[:, :-1] >= settings.top_p, 0)
        totals = probabilities.cumsum(1)
    # Above zero and at most the sum, so that a token with no chance is never the first to reach it.
    points = totals.new_tensor([1 - uniform for uniform in uniforms])[:, None] * totals[:, -1:]
    places = torch.searchsorted(totals, points).clamp_(max=totals.shape[1] - 1)
    return places if tokens is None else tokens.gather(1, places)


def _indices(scores: Tensor, tokens: Sequence[Iterable[int]]) -> tuple[Tensor, ...]:
    """The rows and columns of each row's tokens. The start token may have no column."""
    columns = scores.shape[1]
    pairs = [(row, token) for row, ids in enumerate(tokens) for token in ids if token < columns]
    return torch.tensor(pairs, dtype=torch.int64, device=scores.device).view(-1, 2).unbind(1)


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
