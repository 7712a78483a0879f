"""The naive O(n²) formula in differentiable tensor operations. In fp64 it is the specification."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn.core.dropout import keep_scale
from fastattn.core.mods import cells, evaluation, program, recipes, replay, tables
from fastattn.core.mods.evaluation import Evaluation, Points
from fastattn.core.mods.steps import Trace
from fastattn.core.problem import UNBOUNDED, Problem, first_positions, is_recipe
from fastattn.reference.dropout import keep_mask

ALL_ROWS = slice(0, None)


class Softmax(NamedTuple):
    weights: Tensor
    row_max: Tensor
    log_sum: Tensor


def attend(problem: Problem, dtype: torch.dtype, rows: slice = ALL_ROWS) -> tuple[Tensor, Tensor]:
    """The output and stats of some queries of a dense problem, with every step in `dtype`."""
    weights, row_max, log_sum = softmax(problem, scores(problem, dtype, rows))
    v = without_padded_keys(problem, problem.v.to(dtype))
    out = grouped_product(drop(problem, weights, rows), v)
    return without_padded_rows(problem, out, rows), torch.stack([row_max, log_sum])


def scores(problem: Problem, dtype: torch.dtype, rows: slice = ALL_ROWS) -> Tensor:
    """The (B,H,rows,S) logits, -inf where a key is hidden."""
    p = problem
    q = without_padded_rows(p, p.q[:, :, rows].to(dtype), rows)
    products = grouped_product(q, without_padded_keys(p, p.k.to(dtype)).mT) * p.scale
    if p.score_program is None:
        return logits(p, soft_cap(p, products), rows)
    return checked_logits(
        p, *score_function(p, products, points(p, rows), first_positions(p)), rows
    )


def score_function(
    p: Problem, products: Tensor, at: Points, first: Tensor | int, traced: Trace | None = None
) -> tuple[Tensor, list[Tensor]]:
    """Applies the score function. Also gives the scores at which it met each fault. `traced` may
    supply `trace_of(p)`."""
    assert p.score_program is not None
    if not is_recipe(p.score_program):
        found = run_program(p, program.forward_part(p.score_program), at, first, score=products)
        return found.outputs["result"].expand_as(products), found.faults
    if not products.numel():
        return products, []
    position = at.query + _by_batch(first)
    result, *faults = replay.run(
        traced or trace_of(p), products, at.batch, at.head, position, at.key
    )
    return result.to(products.dtype), faults


def checked_logits(
    p: Problem, scored: Tensor, faults: list[Tensor], rows: slice = ALL_ROWS
) -> Tensor:
    """As `logits`, but raises if the score function met a fault at a visible score."""
    result = logits(p, scored, rows)
    met = [fault for fault in faults if evaluation.is_met(fault)]
    evaluation.refuse_faults("score_mod", met, lambda: result != -math.inf)
    return result


def trace_of(p: Problem) -> Trace:
    """Rebuilds the trace of a score function that has no program."""
    assert p.score_program is not None
    return tables.to_trace(recipes.parse(p.score_program), _tables_of(p))


def run_program(
    p: Problem, part: program.Program, at: Points, first: Tensor | int, **inputs: Tensor
) -> Evaluation:
    if program.uses(part, "offset"):
        inputs["offset"] = (
            _by_batch(first) if torch.is_tensor(first) else at.key.new_full((), first)
        )
    return Evaluation(part, _tables_of(p), at, inputs["score"].dtype, **inputs)


def refuse_own_gradient(p: Problem, what: str) -> None:
    """Raises for a score function's custom gradient, which `what` would miss."""
    text = p.score_program
    if text is not None and ("own_gradient" in text or "with_slope" in text):
        raise NotImplementedError(f"{what} cannot follow a score_mod that sets its own gradient")


def _tables_of(p: Problem) -> program.Tables:
    return program.Tables(p.score_constants, p.score_floats, p.score_integers)


def points(p: Problem, rows: slice = ALL_ROWS) -> Points:
    b, h = (torch.arange(n, device=p.q.device) for n in (p.batch, p.heads))
    return Points(_by_batch(b), h[:, None, None], _query_numbers(p, rows), _key_numbers(p))


def soft_cap(p: Problem, products: Tensor) -> Tensor:
    if not p.softcap:
        return products
    ratio = products / p.softcap
    # Where tanh is the identity, the gradient need not pass through a cap that could overflow it.
    is_linear = ratio.abs() < torch.finfo(products.dtype).eps
    return torch.where(is_linear, products, p.softcap * torch.tanh(ratio))


def logits(p: Problem, capped: Tensor, rows: slice = ALL_ROWS) -> Tensor:
    """Adds the three biases to the capped scores, and hides the keys that are not visible."""
    s, dtype = capped, capped.dtype
    has_position_bias = p.alibi_slopes is not None or p.relative_bias is not None
    if has_position_bias or p.left < UNBOUNDED or p.right < UNBOUNDED:
        distance = distances(p, rows)
    if p.bias is not None:
        s = s + _rows_of(p.bias, rows).to(dtype)
    if p.alibi_slopes is not None:
        s = s - (p.alibi_slopes[:, :, None, None] * distance.abs()).to(dtype)
    if p.relative_bias is not None:
        s = s + look_up(p.relative_bias, distance).to(dtype)

    conditions = []
    if p.left < UNBOUNDED:
        conditions.append(distance >= -p.left)
    if p.right < UNBOUNDED:
        conditions.append(distance <= p.right)
    if p.q_lengths is not None:
        conditions.append(_query_numbers(p, rows) < _by_batch(p.q_lengths))
    if p.kv_lengths is not None:
        conditions.append(_key_numbers(p) < _by_batch(p.kv_lengths))
    if p.mask is not None:
        conditions.append(_rows_of(p.mask, rows))
    if p.mask_cells is not None and p.mask_bits is not None:
        conditions.append(cells.look_up(cells.Cells(p.mask_cells, p.mask_bits), points(p, rows)))
    if not conditions:
        return s
    return torch.where(functools.reduce(torch.logical_and, conditions), s, -math.inf)


def softmax(problem: Problem, logits: Tensor) -> Softmax:
    """Softmax with the sinks in its denominator, and zeros on a row with nothing visible."""
    keys = logits.shape[-1]
    logits = with_sink_column(problem, logits)
    row_max = logits.detach().amax(-1, keepdim=True)
    empty = row_max == -math.inf
    logits = torch.where(empty, 0, logits)
    weights = torch.where(empty, 0, torch.softmax(logits, -1))
    log_sum = torch.logsumexp(logits - torch.where(empty, 0, row_max), -1, keepdim=True)
    return Softmax(weights[..., :keys], row_max[..., 0], torch.where(empty, 0, log_sum)[..., 0])


def with_sink_column(problem: Problem, logits: Tensor) -> Tensor:
    """The logits with any sinks as one more column. There is always at least one column."""
    if problem.sinks is not None:
        sinks = problem.sinks.to(logits.dtype)[:, None, None]
        return torch.cat([logits, sinks.expand(*logits.shape[:3], 1)], -1)
    if logits.shape[-1] == 0:
        return torch.nn.functional.pad(logits, (0, 1), value=-math.inf)
    return logits


def drop(problem: Problem, weights: Tensor, rows: slice = ALL_ROWS) -> Tensor:
    if problem.seed is None:
        return weights
    return weights * survivors(problem, points(problem, rows)) * keep_scale(problem.dropout_p)


def survivors(p: Problem, at: Points) -> Tensor:
    """The weights that dropout keeps."""
    assert p.seed is not None
    i, j = at.query + p.dropout_q_origin, at.key + p.dropout_k_origin
    return keep_mask(p.seed, p.dropout_p, at.batch, at.head, i, j)


def distances(p: Problem, rows: slice = ALL_ROWS) -> Tensor:
    """How far each key lies after each query's position, as (B or 1,1,rows,S)."""
    offset = _by_batch(first_positions(p))
    return _key_numbers(p) - (_query_numbers(p, rows)[None, None] + offset)


def table_columns(table: Tensor, distance: Tensor) -> Tensor:
    radius = table.shape[1] // 2
    return distance.clamp(-radius, radius) + radius


def look_up(table: Tensor, distance: Tensor) -> Tensor:
    """The bias that a (H,2R+1) table gives to each score."""
    return table[:, table_columns(table, distance)[:, 0]].transpose(0, 1)


def grouped_product(by_head: Tensor, by_kv_head: Tensor) -> Tensor:
    """The product of each query head's matrix with its key head's, which is not repeated."""
    batch, heads, rows, inner = by_head.shape
    kv_heads = by_kv_head.shape[1]
    if heads == kv_heads:
        return by_head @ by_kv_head
    stacked = by_head.reshape(batch, kv_heads, heads // max(kv_heads, 1) * rows, inner)
    return (stacked @ by_kv_head).reshape(batch, heads, rows, by_kv_head.shape[3])


def without_padded_rows(p: Problem, tensor: Tensor, rows: slice = ALL_ROWS) -> Tensor:
    if p.q_lengths is None:
        return tensor
    return torch.where(_query_numbers(p, rows) < _by_batch(p.q_lengths), tensor, 0)


def without_padded_keys(p: Problem, tensor: Tensor) -> Tensor:
    # A weight of zero is not enough: padding may hold NaN.
    if p.kv_lengths is not None:
        tensor = torch.where(_key_numbers(p)[:, None] < _by_batch(p.kv_lengths), tensor, 0)
    if p.mask is not None and p.has_key_mask:
        tensor = torch.where(p.mask.mT, tensor, 0)
    return tensor


def _query_numbers(p: Problem, rows: slice) -> Tensor:
    return torch.arange(p.max_q, device=p.q.device)[rows, None]


def _key_numbers(p: Problem) -> Tensor:
    return torch.arange(p.max_k, device=p.q.device)


def _by_batch(values: Any) -> Any:
    return values[:, None, None, None] if isinstance(values, Tensor) else values


def _rows_of(tensor: Tensor, rows: slice) -> Tensor:
    return tensor if tensor.shape[2] == 1 else tensor[:, :, rows]
