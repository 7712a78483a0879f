"""The naive O(n²) formula in differentiable tensor operations. In fp64 it is the specification."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastattn.core.dropout import keep_scale
from fastattn.core.problem import UNBOUNDED, Problem
from fastattn.reference.dropout import keep_mask

ALL_ROWS = slice(0, None)


class Softmax(NamedTuple):
    weights: Tensor
    row_max: Tensor
    log_sum: Tensor


def attend(problem: Problem, dtype: torch.dtype, rows: slice = ALL_ROWS) -> tuple[Tensor, Tensor]:
    """The output and stats of some queries of a dense problem, with every step in `dtype`."""
    weights, row_max, log_sum = softmax(problem, scores(problem, dtype, rows))
    return weigh_values(problem, weights, rows), torch.stack([row_max, log_sum])


def scores(problem: Problem, dtype: torch.dtype, rows: slice = ALL_ROWS) -> Tensor:
    """The (B,H,rows,S) logits, -inf where a key is hidden."""
    p = problem
    _, h, i, j = _indices(p, rows)
    q = _without_padded_rows(p, p.q[:, :, rows].to(dtype), rows)
    s = _grouped_product(q, _without_padded_keys(p, p.k.to(dtype)).mT) * p.scale
    if p.softcap:
        s = p.softcap * torch.tanh(s / p.softcap)
    if p.bias is not None:
        s = s + _rows_of(p.bias, rows).to(dtype)
    distance = j - (i + _offset(p))
    if p.alibi_slopes is not None:
        s = s - (p.alibi_slopes[:, :, None, None] * distance.abs()).to(dtype)
    if p.relative_bias is not None:
        radius = p.relative_bias.shape[1] // 2
        s = s + p.relative_bias[h, distance.clamp(-radius, radius) + radius].to(dtype)

    visible = distance >= -p.left if p.left < UNBOUNDED else j >= 0
    if p.right < UNBOUNDED:
        visible = visible & (distance <= p.right)
    if p.q_lengths is not None:
        visible = visible & (i < _by_batch(p.q_lengths))
    if p.kv_lengths is not None:
        visible = visible & (j < _by_batch(p.kv_lengths))
    if p.mask is not None:
        visible = visible & _rows_of(p.mask, rows)
    return torch.where(visible, s, -math.inf)


def softmax(problem: Problem, logits: Tensor) -> Softmax:
    """Softmax with the sinks in its denominator, and zeros on a row with nothing visible."""
    keys = logits.shape[-1]
    if problem.sinks is not None:
        sinks = problem.sinks.to(logits.dtype)[:, None, None]
        logits = torch.cat([logits, sinks.expand(*logits.shape[:3], 1)], -1)
    elif keys == 0:
        logits = torch.nn.functional.pad(logits, (0, 1), value=-math.inf)
    row_max = logits.detach().amax(-1, keepdim=True)
    empty = row_max == -math.inf
    logits = torch.where(empty, 0, logits)
    weights = torch.where(empty, 0, torch.softmax(logits, -1))
    log_sum = torch.logsumexp(logits - torch.where(empty, 0, row_max), -1, keepdim=True)
    return Softmax(weights[..., :keys], row_max[..., 0], torch.where(empty, 0, log_sum)[..., 0])


def drop(problem: Problem, weights: Tensor, rows: slice = ALL_ROWS) -> Tensor:
    p = problem
    if p.seed is None:
        return weights
    b, h, i, j = _indices(p, rows)
    i, j = i + p.dropout_q_origin, j + p.dropout_k_origin
    keep = keep_mask(p.seed, p.dropout_p, b, h, i, j)
    return weights * keep * keep_scale(p.dropout_p)


def weigh_values(problem: Problem, weights: Tensor, rows: slice = ALL_ROWS) -> Tensor:
    """Dropout, then the product with V."""
    v = _without_padded_keys(problem, problem.v.to(weights.dtype))
    return _without_padded_rows(problem, _grouped_product(drop(problem, weights, rows), v), rows)


def _grouped_product(by_head: Tensor, by_kv_head: Tensor) -> Tensor:
    batch, heads, rows, inner = by_head.shape
    kv_heads = by_kv_head.shape[1]
    stacked = by_head.reshape(batch, kv_heads, heads // max(kv_heads, 1) * rows, inner)
    return (stacked @ by_kv_head).reshape(batch, heads, rows, by_kv_head.shape[3])


def _without_padded_rows(p: Problem, tensor: Tensor, rows: slice) -> Tensor:
    if p.q_lengths is None:
        return tensor
    return torch.where(_indices(p, rows)[2] < _by_batch(p.q_lengths), tensor, 0)


def _without_padded_keys(p: Problem, tensor: Tensor) -> Tensor:
    # A weight of zero is not enough: padding may hold NaN.
    if p.kv_lengths is not None:
        j = torch.arange(p.max_k, device=tensor.device)[:, None]
        tensor = torch.where(j < _by_batch(p.kv_lengths), tensor, 0)
    if p.mask is not None and p.has_key_mask:
        tensor = torch.where(p.mask.mT, tensor, 0)
    return tensor


def _indices(p: Problem, rows: slice) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    b, h, i, j = (torch.arange(n, device=p.q.device) for n in (p.batch, p.heads, p.max_q, p.max_k))
    return _by_batch(b), h[:, None, None], i[rows, None], j


def _offset(p: Problem) -> Tensor | int:
    if p.q_offsets is not None:
        return _by_batch(p.q_offsets)
    if p.q_offset is not None:
        return p.q_offset
    keys = p.max_k if p.kv_lengths is None else _by_batch(p.kv_lengths)
    return keys - (p.max_q if p.q_lengths is None else _by_batch(p.q_lengths))


def _by_batch(values: Tensor) -> Tensor:
    return values[:, None, None, None]


def _rows_of(tensor: Tensor, rows: slice) -> Tensor:
    return tensor if tensor.shape[2] == 1 else tensor[:, :, rows]
