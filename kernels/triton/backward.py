"""Launches the backward pass.

By default one kernel holds keys and takes five matrix products a tile, adding to dQ with atomics.
In deterministic mode a second kernel holds queries and gives dQ. That computes the scores twice,
for seven products, but every sum has one owner, so gradients repeat bit for bit.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastattn.core import buffers
from fastattn.core.problem import Gradients, Problem, Result, Wanted, ceil_div
from fastattn.kernels import bias_gradients
from fastattn.kernels.backward_keys import keys_kernel
from fastattn.kernels.backward_queries import queries_kernel
from fastattn.kernels.call import KernelLaunch, planes_view, rows_view, view
from fastattn.kernels.query_sums import new_query_sums, round_kernel
from fastattn.kernels.scan import Scan, bits_by_key, scan
from fastattn.kernels.softmax_gradient import SAVED_WIDTH, padded_queries, prepare_kernel
from fastattn.kernels.structs import CELL, TableSums, TileLists, Tiles, View
from fastattn.kernels.table_gradients import with_table_gradient
from fastattn.kernels.tile_lists import list_tiles

# Wider rows, and fp32, leave room for so few keys in a program that atomics would dominate.
_WIDEST_WITH_ATOMICS = 128


class _BackwardInputs(NamedTuple):
    """The inputs that the main backward kernels share."""

    call: KernelLaunch
    scanned: Scan
    d_out: View
    saved: View
    negligible: Tensor | None

    def lists(self, shape: Tiles, holds_keys: bool) -> TileLists | None:
        if not self.scanned.needs_lists:
            return None
        return list_tiles(self.call, self.scanned, shape, holds_keys, self.negligible)


def backward(
    problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None, wanted: Wanted
) -> Gradients:
    p, call = problem, KernelLaunch(problem)
    prepared, d_sinks = _prepare(call, result, d_out, d_lse, wanted.sinks and p.sinks is not None)

    # A bias that is broadcast along keys or queries takes sums that the two main kernels make.
    bias = p.bias if wanted.bias else None
    row_sums = column_sums = None
    if bias is not None and bias.shape[3] == 1:
        row_sums = _zeros(p, p.batch, p.heads, p.max_q, 1)
    elif bias is not None and bias.shape[2] == 1:
        column_sums = _zeros(p, p.batch, p.heads, p.max_k, 2)
    wants_table = wanted.relative_bias and p.relative_bias is not None
    wants_floats = wanted.score_floats and call.plan.reads_floats
    runs_keys = wanted.k or wanted.v or column_sums is not None or wants_table or wants_floats
    with_atomics = wanted.q and runs_keys and row_sums is None and _may_use_atomics(p)

    d_q = d_k = d_v = d_bias = d_relative_bias = d_floats = None
    if wanted.score_floats and p.score_floats is not None and not wants_floats:
        d_floats = torch.zeros_like(p.score_floats)
    if (wanted.q and not with_atomics) or row_sums is not None:
        d_q = _hold_queries(prepared, row_sums)
    if runs_keys:
        query_sums = view(new_query_sums(p)) if with_atomics else None
        run = functools.partial(_hold_keys, prepared, query_sums, column_sums, wants_table)
        if wants_floats:
            (d_k, d_v, far_sums), d_floats = with_table_gradient(p, run)
        else:
            d_k, d_v, far_sums = run(None)
        if query_sums is not None:
            d_q = buffers.new_like(p, p.q)
            shape = call.tiles("backward")
            programs = p.batch * p.heads * ceil_div(p.max_q, shape.streamed)
            call.launch(round_kernel, programs, shape, query_sums, view(d_q))
            del query_sums  # the gradient of a bias can reuse its memory
        if far_sums is not None:
            d_relative_bias = bias_gradients.relative_bias(
                call, far_sums, prepared.scanned, prepared.d_out, prepared.saved
            )
    if bias is not None:
        sums = row_sums if column_sums is None else column_sums.mT
        if sums is None:
            d_bias = bias_gradients.dense_bias(
                call, bias, prepared.scanned, prepared.d_out, prepared.saved
            )
        else:
            d_bias = sums.sum_to_size(bias.shape).to(bias.dtype).contiguous()
    return Gradients(
        d_q if wanted.q else None, d_k, d_v, d_bias, d_relative_bias, d_sinks, d_floats
    )


def _may_use_atomics(p: Problem) -> bool:
    is_narrow = max(p.q.shape[3], p.v.shape[3]) <= _WIDEST_WITH_ATOMICS and p.q.element_size() == 2
    return is_narrow and not p.deterministic


def _prepare(
    call: KernelLaunch, result: Result, d_out: Tensor, d_lse: Tensor | None, wants_sinks: bool
) -> tuple[_BackwardInputs, Tensor | None]:
    """Launches `prepare_kernel`. Gives the main kernels' inputs, and the sinks' gradient."""
    assert result.stats is not None
    p, scanned, rows = call.problem, scan(call, result.tiles), call.plan.copy_rows
    # A descriptor cannot repeat rows, as the gradient of a sum does.
    d_out_rows = rows_view(d_out.contiguous() if 0 in d_out.stride() else d_out)
    saved, tiles = view(_zeros(p, *padded_queries(p), SAVED_WIDTH.value)), ceil_div(p.max_q, rows)
    sink_sums = _zeros(p, p.batch, p.heads, tiles, 1) if wants_sinks else None
    negligible = None
    if scanned.bounds is not None:
        negligible = scanned.bounds.new_full((p.batch, ceil_div(p.max_q, CELL.value)), math.inf)
    call.launch(
        prepare_kernel,
        p.batch * p.heads * tiles,
        Tiles(rows, 1, 4, 1),
        rows_view(result.out),
        planes_view(result.stats),
        d_out_rows,
        None if d_lse is None else view(d_lse.to(torch.float32)[..., None]),
        saved,
        _optional_view(sink_sums),
        scanned.bounds,
        negligible,
    )
    d_sinks = None if sink_sums is None else sink_sums.sum((0, 2, 3))
    return _BackwardInputs(call, scanned, d_out_rows, saved, negligible), d_sinks


def _hold_queries(prepared: _BackwardInputs, row_sums: Tensor | None) -> Tensor:
    call = prepared.call
    p, operands, shape = call.problem, call.operands, call.tiles("queries")
    d_q = buffers.new_like(p, p.q)
    call.launch(
        queries_kernel,
        p.batch * p.heads * ceil_div(p.max_q, shape.held),
        shape,
        *call.key_descriptors(shape.streamed),
        prepared.lists(shape, holds_keys=False),
        prepared.scanned.bits,
        prepared.d_out,
        prepared.saved,
        view(d_q),
        _optional_view(row_sums),
        call.section(p.heads, p.max_k, operands.group),
    )
    return d_q


def _hold_keys(
    prepared: _BackwardInputs,
    query_sums: View | None,
    column_sums: Tensor | None,
    wants_table: bool,
    table_sums: TableSums | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Launches the keys kernel, for dK, dV and the relative bias's gradient past its radius."""
    call, bits = prepared.call, prepared.scanned.bits
    p, operands = call.problem, call.operands
    shape = call.tiles("keys" if query_sums is None else "backward")
    tiles = ceil_div(p.max_k, shape.held)
    d_k, d_v = buffers.new_like(p, p.k), buffers.new_like(p, p.v)
    far_sums = _zeros(p, p.batch, p.heads, 2 * tiles, 2) if wants_table else None
    # The fp32 sums of dQ take as much of the cache as q and dO do.
    streamed = p.max_q * operands.group * (1 if query_sums is None else 2)
    call.launch(
        keys_kernel,
        p.batch * p.kv_heads * tiles,
        shape,
        *call.query_descriptors(prepared.d_out, shape.streamed),
        prepared.lists(shape, holds_keys=True),
        # A key mask hides held rows whole, which takes no bits.
        None if bits is None or call.plan.has_key_mask else bits_by_key(call, bits),
        prepared.d_out,
        prepared.saved,
        query_sums,
        view(d_k),
        view(d_v),
        _optional_view(column_sums),
        _optional_view(far_sums),
        table_sums,
        call.section(p.kv_heads, streamed),
    )
    return d_k, d_v, far_sums


def _zeros(problem: Problem, *shape: int) -> Tensor:
    return problem.q.new_zeros(shape, dtype=torch.float32)


def _optional_view(tensor: Tensor | None) -> View | None:
    return None if tensor is None else view(tensor)
