"""The C++ kernels of csrc/cpu, on the best instruction set that the processor has."""

import contextlib
import functools
import importlib
import os
import struct
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, get_num_threads

from fastattn.core import buffers
from fastattn.core.mods import program
from fastattn.core.problem import (
    PRECISIONS,
    Gradients,
    KernelDescription,
    Problem,
    Result,
    Wanted,
    replaced,
)

INSTRUCTION_SETS = ("avx512", "avx2", "neon", "portable")  # best first
# A bias that the batch shares may have its gradient summed in several copies, up to this many
# elements in all. One as small as a vision model's has too few tiles to deal among threads.
_SHARED_BIAS_ELEMENTS = 2**18
# Likewise for the tensors that a score function captures. Each copy is one thread's at a time.
_SCORE_GRADIENT_ELEMENTS = 2**22

_limit: str | None = None


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this processor and this build can run, best first."""
    return _extension().instruction_sets()


def instruction_set() -> str:
    """The best instruction set that `limit_instruction_set` or FASTATTN_CPU_ISA allows."""
    return _best_up_to(_limit)


@contextlib.contextmanager
def limit_instruction_set(name: str) -> Iterator[None]:
    """Use nothing better than `name`, in every thread, until the block ends."""
    global _limit
    _check_name("the instruction set", name)
    before, _limit = _limit, name
    try:
        yield
    finally:
        _limit = before


def fma_peak(threads: int) -> float:
    """Measures the peak fp32 GFLOP/s of multiply-adds, on the instruction set in use."""
    if not 1 <= threads <= 4096:
        raise ValueError(f"threads must be from 1 to 4096, not {threads}")
    return max(_extension().fma_rate(instruction_set(), threads) for _ in range(8))


def unavailable() -> str | None:
    try:
        _extension()
    except ImportError as error:
        return str(error)
    return None


def unsupported(problem: Problem) -> str | None:
    if not problem.q.is_cpu:
        return f"it needs tensors on the CPU, not on {problem.q.device}"
    return unavailable()


def describe(problem: Problem) -> KernelDescription:
    # Whether a finite bias hides a tile depends on the rows' largest scores.
    stats = None if problem.bias is None else forward(problem, with_stats=True).stats
    call = for_kernels(problem), None, stats, None, False, get_num_threads()
    kernel, skipped, decodes, precision = _extension().describe(instruction_set(), *call)
    queries, keys = _extension().TILE
    detail = f"few queries, {keys} keys at a time" if decodes else f"{queries}x{keys} tiles"
    return KernelDescription(kernel, skipped, detail, PRECISIONS[precision])


def forward(problem: Problem, with_stats: bool) -> Result:
    problem = for_kernels(problem)
    out = buffers.new_output(problem)
    stats, tiles = (buffers.new_stats(problem), _new_tiles(problem)) if with_stats else (None, None)
    _extension().forward(_best_up_to(_limit), problem, out, stats, tiles, False, get_num_threads())
    return tuple.__new__(Result, (out, stats, tiles))  # half a microsecond less than Result(...)


def forward_into(out: Tensor, problem: Problem) -> None:
    """A dense forward pass into `out`. Tensors may lack leading axes, and k and v broadcast."""
    problem = for_kernels(problem)
    _extension().forward(_best_up_to(_limit), problem, out, None, None, False, get_num_threads())


def weights(problem: Problem, with_output: bool, averaged: bool) -> tuple[Tensor | None, Tensor]:
    """A dense problem's output if asked, and its probabilities or their mean over the heads."""
    p = _with_encoded_program(problem)
    out = buffers.new_output(p) if with_output else None
    found = p.q.new_empty((p.batch, 1 if averaged else p.heads, p.max_q, p.max_k))
    _extension().weights(_best_up_to(_limit), p, out, None, None, False, get_num_threads(), found)
    return out, found


def backward(
    problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None, wanted: Wanted
) -> Gradients:
    p, (out, stats, tiles) = for_kernels(problem, wanted.score_floats), result
    assert stats is not None
    scanned = tiles is not None and (tiles.dtype, tiles.shape) == (torch.uint8, (_scan_bytes(p),))
    if not scanned:
        tiles = None
    if d_out.dtype is not p.q.dtype:
        d_out = d_out.to(p.q.dtype)
    d_lse = None if d_lse is None else d_lse.to(p.score_dtype)
    d_q = buffers.new_like(p, p.q) if wanted.q else None
    d_k = buffers.new_like(p, p.k) if wanted.k else None
    d_v = buffers.new_like(p, p.v) if wanted.v else None
    d_bias = _new_bias_sums(p, p.bias) if wanted.bias and p.bias is not None else None
    d_table = d_sinks = delta = None
    if wanted.relative_bias and p.relative_bias is not None:
        d_table = p.relative_bias.new_empty(p.relative_bias.shape)
    if wanted.sinks and p.sinks is not None:
        delta = stats.new_zeros(stats.shape[1:])
    d_floats = None
    if wanted.score_floats and p.score_floats is not None:
        size, threads = len(p.score_floats), get_num_threads()
        copies = min(max(_SCORE_GRADIENT_ELEMENTS // size, min(threads, 4)), 4 * threads)
        d_floats = p.score_floats.new_zeros((copies, size), dtype=torch.float64)

    call = p, out, stats, tiles, scanned, get_num_threads()
    gradients = d_out, d_lse, d_q, d_k, d_v, d_bias, d_table, delta, d_floats
    _extension().backward(_best_up_to(_limit), *call, *gradients)

    if d_bias is not None and p.bias is not None:
        d_bias = _bias_gradient(p, p.bias, d_bias)
    if delta is not None and p.sinks is not None:
        delta = delta if d_lse is None else delta - d_lse
        d_sinks = buffers.sink_gradient(stats, p.sinks, delta)
    if d_floats is not None:
        d_floats = d_floats.sum(0).to(p.score_dtype)
    return Gradients(d_q, d_k, d_v, d_bias, d_table, d_sinks, d_floats)


def append(*arguments: object) -> int:
    """The native part of `cache.writing.append`. It gives -1 for success."""
    return _extension().append(*arguments, get_num_threads())


def linear(x: Tensor, projection: Any, residual: Tensor | None = None) -> Tensor:
    """Runs a `layers.Projection` on the last axis of x. All the tensors must be ordinary."""
    return _extension().linear(_best_up_to(_limit), get_num_threads(), x, projection, residual)


def run_layer(x: Tensor, layer: Any, attentions: tuple[Any, ...]) -> Tensor:
    """Runs a whole `layers.Layer`, given a planned attention for each block but the last."""
    return run_layers(x, [(layer, attentions)])[0]


def run_layers(x: Tensor, steps: list[tuple[Any, tuple[Any, ...]]]) -> list[Tensor]:
    """Runs layers in a row and gives each output. A step is the rest of `run_layer`'s arguments."""
    return _extension().run_layers(_best_up_to(_limit), get_num_threads(), x, steps)


def move_heads(qkv: tuple[Tensor, ...], rotary: Any, norms: Any, destination: Any) -> None:
    """The native part of `layers.prepare_heads`."""
    threads = get_num_threads()
    _extension().move_heads(_best_up_to(_limit), threads, qkv, rotary, norms, destination)


def flash_step(problem: Problem, k: Tensor, v: Tensor, starts: Tensor) -> Tensor | None:
    """Appends k and v at `starts`, then attends. Every tensor, q and the output too, is (B,L,H,D).

    It gives None, with nothing written, if a sequence has no room.
    """
    out = buffers.new_output(problem)
    call = for_kernels(problem), out, None, None, False, get_num_threads()
    had_room = _extension().flash_step(_best_up_to(_limit), *call, *problem[1:3], k, v, starts)
    return out if had_room else None


@functools.cache
def _extension() -> ModuleType:
    try:
        return importlib.import_module("fastattn._cpu")
    except ImportError as error:
        raise ImportError(
            f"its compiled extension did not load ({error}). "
            "Build it with `pip install .` in the checkout, or `pip install -e .` to work there"
        ) from error


@functools.cache
def _best_up_to(limit: str | None) -> str:
    if limit is None:
        limit = os.environ.get("FASTATTN_CPU_ISA") or INSTRUCTION_SETS[0]
        _check_name("FASTATTN_CPU_ISA", limit)
    allowed = INSTRUCTION_SETS[INSTRUCTION_SETS.index(limit) :]
    return next(name for name in instruction_sets() if name in allowed)


def _check_name(what: str, name: str) -> None:
    if name not in INSTRUCTION_SETS:
        raise ValueError(f"{what} must be one of {', '.join(INSTRUCTION_SETS)}, not {name!r}")


def _with_encoded_program(p: Problem, with_tables: bool = False) -> Problem:
    if p.score_program is None:
        return p
    return replaced(p, score_program=_encoded(p.score_program, with_tables))


@functools.lru_cache(256)
def _encoded(text: str, with_tables: bool) -> Tensor:
    """Encodes the forward part, then the backward one, as csrc/cpu/program.h reads them."""
    rows = []
    for part in (program.forward_part(text), program.backward_part(text, with_tables)):
        decisive, tiles = program.decisive(part), program.tile_numbers(part)
        for place, (op, operands, number, kind, varies) in enumerate(part):
            if op == "float":
                (number,) = struct.unpack("q", struct.pack("d", number))
            kind = part[operands[-1]].type if operands else kind
            code = _extension().OPERATIONS.index(op), {"i": 1, "d": 2}.get(kind, 0), varies, number
            rows.append((*code, place in decisive, tiles[place], *(*operands, *[0] * 6)[:6]))
    return torch.tensor(rows, dtype=torch.int64, device="cpu")


def for_kernels(p: Problem, with_tables: bool = False) -> Problem:
    """Encodes the score program, and resolves a precision of None from torch's setting. A call too
    short to gain skips that look-up."""
    if p.score_program is not None:
        p = _with_encoded_program(p, with_tables)
    if p.precision is not None or p.max_q < 4 or p.max_k <= 64:
        return p
    # This holds the CPU's part of `torch.set_float32_matmul_precision`.
    settings: Any = torch.backends.mkldnn
    is_high = p.q.dtype is torch.float32 and settings.matmul.fp32_precision in ("tf32", "bf16")
    return p._replace(precision="high") if is_high else p


def _scan_bytes(problem: Problem) -> int:
    return _extension().scan_bytes(problem)


def _new_tiles(problem: Problem) -> Tensor | None:
    if problem.mask is None and problem.bias is None and problem.mask_cells is None:
        return None
    return problem.q.new_empty(_scan_bytes(problem), dtype=torch.uint8)


def _new_bias_sums(p: Problem, bias: Tensor) -> Tensor:
    """Zeros for the kernels to add to. `_bias_gradient` takes them to the bias's own shape."""
    batch, heads, rows, columns = bias.shape
    if columns == 1:
        return bias.new_zeros((*p.q.shape[:3], 1), dtype=p.score_dtype)
    if rows == 1:
        # Four copies a thread keep the threads level, if they take no more room than q and k.
        heads = p.heads
        copies = min(4 * get_num_threads(), (p.q.numel() + p.k.numel()) // (heads * columns))
    else:
        copies = min(get_num_threads(), _SHARED_BIAS_ELEMENTS // bias.numel())
    shape = (max(batch, min(p.batch, copies)), heads, rows, columns)
    # An element with a single term can take it in the bias's own dtype.
    is_direct = bias.shape == (p.batch, p.heads, p.max_q, p.max_k) and p.q.dtype != torch.float64
    return bias.new_zeros(shape, dtype=bias.dtype if is_direct else p.score_dtype)


def _bias_gradient(p: Problem, bias: Tensor, sums: Tensor) -> Tensor:
    batch, _, rows, columns = bias.shape
    if columns == 1 and p.cu_seqlens_q is not None:
        # There is a sum for each packed token, which goes to its sequence and its position there.
        tokens = torch.arange(sums.shape[2], device="cpu")
        sequence = torch.bucketize(tokens, p.cu_seqlens_q[1:-1], right=True)
        slots = sequence % batch * rows + (tokens - p.cu_seqlens_q[sequence]) % rows
        sums = sums[0].sum_to_size(bias.shape[1], len(tokens), 1)
        sums = sums.new_zeros(len(sums), batch * rows, 1).index_add_(1, slots, sums)
        sums = sums.unflatten(1, (batch, rows)).transpose(0, 1).contiguous()
    return sums.sum_to_size(bias.shape).to(bias.dtype)
