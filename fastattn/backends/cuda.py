"""The CUDA C++ kernels of csrc/cuda: fp16 and bf16 on tensor cores, with nothing to compile."""

import functools
import importlib
import importlib.util
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastattn import _torch
from fastattn.core import buffers
from fastattn.core.mods import cells
from fastattn.core.problem import Gradients, KernelDescription, Problem, Result, Wanted, ceil_div
from fastattn.core.variants import FEW_QUERIES

DEVICE_TYPE = "cuda"
MAX_HEAD_DIM = 256
# A split of the keys must be worth the merge, which reads the splits one after another.
MIN_SPLIT_KEYS = 256
MAX_SPLITS = 64

_EXTENSION = "fastattn._cuda"
_WHY_NOT_BUILT = Path(__file__).parent.with_name("_cuda_absent.txt")  # by csrc/recipes/cuda.py
_CHUNK = 8  # elements in the 16 bytes that the kernels move at a time

Queue = tuple[int, int, int]  # device, architecture, stream


@functools.cache
def extension() -> Any:
    return importlib.import_module(_EXTENSION)


def current_stream(device: int) -> int:
    return _torch.current_raw_stream(device)


@functools.cache
def unavailable() -> str | None:
    if importlib.util.find_spec(_EXTENSION) is None:
        if _WHY_NOT_BUILT.exists():
            return f"it was not built, because {_WHY_NOT_BUILT.read_text(encoding='utf-8')}"
        return "it was not built: install fastattn with pip, where nvcc can be found"
    try:
        extension()
    except ImportError as error:
        return f"its extension does not load: {error}"
    if torch.version.cuda is None or not torch.cuda.is_available():
        return "it is built, but torch sees no NVIDIA GPU"
    return None


def unsupported(problem: Problem) -> str | None:
    q = problem.q
    if reason := unavailable():
        return reason
    if q.device.type != DEVICE_TYPE:
        return f"it needs tensors on a GPU, not on {q.device}"
    if max(q.shape[3], problem.v.shape[3]) > MAX_HEAD_DIM:
        return f"it takes head dims to {MAX_HEAD_DIM}, not {q.shape[3]} and {problem.v.shape[3]}"
    if problem.score_program is not None:
        return "it runs no score function"
    if problem.is_quantized:
        return "it does not read int8 keys"
    return _refusal(q.get_device(), q.dtype)


def describe(problem: Problem) -> KernelDescription:
    p, queue, kernels = _readable_inputs(problem), _queue(problem), extension()
    if p.max_q <= FEW_QUERIES:
        kernel, rows, keys = "decode", FEW_QUERIES, kernels.DECODE_TILE
        block_mask, detail = _scan(queue, _as_decode_skips(p)), f"the keys in {_splits(p)} splits"
    else:
        kernel, rows, keys = kernels.forward_tiles(queue, p)
        block_mask, detail = _scan(queue, p), f"{rows}x{keys} tiles"
    counts = p.q.new_empty((p.batch * p.heads * ceil_div(p.max_q, rows), 2), dtype=torch.int32)
    kernels.count_tiles(queue, p, block_mask, rows, keys, counts)
    computed, total = counts.sum(0).tolist()
    return KernelDescription(
        kernel, 1 - computed / total if total else 0.0, f"{detail}, built for sm_{queue[1]}"
    )


def forward(problem: Problem, with_stats: bool) -> Result:
    p, queue, block_mask = _readable_inputs(problem), _queue(problem), None
    out = buffers.new_like(problem, problem.q, p.v.shape[3])
    stats = buffers.new_stats(problem) if with_stats else None
    if p.max_q <= FEW_QUERIES:
        _decode(queue, p, out, stats)
    else:
        block_mask = _scan(queue, p)
        extension().forward(queue, p, block_mask, out, stats)
    return Result(_unpadded(problem, out, problem.q, problem.v.shape[3]), stats, block_mask)


def backward(
    problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None, wanted: Wanted
) -> Gradients:
    assert result.stats is not None
    p = _readable_inputs(problem)
    d_qkv = [
        buffers.new_like(problem, source, padded.shape[3]) if is_wanted else None
        for source, padded, is_wanted in zip(problem[:3], p[:3], wanted[:3], strict=True)
    ]
    d_bias = _zero_sums(p, p.bias) if wanted.bias and p.bias is not None else None
    d_relative = None
    if wanted.relative_bias and p.relative_bias is not None:
        d_relative = _zero_sums(p, p.relative_bias[None, :, None, :])

    terms = _launch_backward(p, result, _readable(d_out), d_lse, *d_qkv, d_bias, d_relative)

    d_q, d_k, d_v = (
        None if gradient is None else _unpadded(problem, gradient, source, source.shape[3])
        for gradient, source in zip(d_qkv, problem[:3], strict=True)
    )
    if d_bias is not None and p.bias is not None:
        d_bias = d_bias.sum_to_size(p.bias.shape).to(p.bias.dtype)
    if d_relative is not None:
        d_relative = d_relative.sum((0, 2))
    d_sinks = None
    if wanted.sinks and p.sinks is not None:
        d_sinks = buffers.sink_gradient(result.stats, p.sinks, terms[..., 2])
    return Gradients(d_q, d_k, d_v, d_bias, d_relative, d_sinks)


def _decode(queue: Queue, p: Problem, out: Tensor, stats: Tensor | None) -> None:
    splits, partials = _splits(p), None
    if splits > 1:
        batch, heads, rows, width = out.shape
        partials = out.new_empty(batch * heads * rows * splits * (width + 4), dtype=torch.float32)
    extension().decode(queue, p, out, stats, splits, partials)


def _as_decode_skips(p: Problem) -> Problem:
    """The problem whose tiles are those that the decode kernel computes. It skips by a block mask
    only, and for a group of heads at once."""
    shown = p.mask_cells
    if shown is not None and shown.shape[1] > 1:
        is_seen = (shown != cells.EMPTY).unflatten(1, (p.kv_heads, -1)).any(2)
        shown = torch.where(is_seen, cells.FULL, cells.EMPTY).int()
        shown = shown.repeat_interleave(p.heads // p.kv_heads, 1)
    return p._replace(mask=None, bias=None, mask_cells=shown)


def _splits(p: Problem) -> int:
    """Into how many parts decode splits the keys: as many as run in one wave of blocks."""
    most = min(p.max_k, p.left + p.right + p.max_q) // MIN_SPLIT_KEYS
    if most <= 1:
        return 1
    (_, heads, _, head_dim), (_, kv_heads, _, value_dim) = p.q.shape, p.v.shape
    row_tiles = ceil_div(p.max_q * (heads // kv_heads), extension().DECODE_TILE)
    capacity = _decode_capacity(p.q.get_device(), max(head_dim, value_dim))
    return max(1, min(capacity // (p.batch * kv_heads * row_tiles), most, MAX_SPLITS))


def _launch_backward(
    p: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None, *gradients: Tensor | None
) -> Tensor:
    """Fills `gradients`, and gives the RowTerms of csrc/cuda/scores/softmax.cuh for each query."""
    assert result.stats is not None
    queue, kernels = _queue(p), extension()
    d_q, d_k, d_v, d_bias, d_relative = gradients
    for_keys = d_k is not None or d_v is not None
    for_tables = d_bias is not None or d_relative is not None
    out, stats = _readable(result.out), result.stats.contiguous()
    terms, d_q_sums = stats.new_empty((*p.q.shape[:3], 4)), None
    # Where it can, the key kernel also sums the gradient of q, in an order that varies. The tables'
    # gradients need the query kernel, which then gives that of q as well.
    if d_q is not None and for_keys and not for_tables and not p.deterministic:
        size = kernels.query_sums_size(queue, p)
        d_q_sums = stats.new_empty(size) if size else None

    kernels.row_terms(queue, p, out, d_out, d_lse, stats, terms, d_q_sums)
    block_mask = _scan(queue, p) if result.tiles is None else result.tiles
    if for_keys:
        kernels.key_gradients(queue, p, block_mask, d_out, terms, d_k, d_v, d_q_sums)
    if d_q_sums is not None:
        kernels.round_query_sums(queue, p, d_q_sums, d_q)
    elif d_q is not None or for_tables:
        kernels.query_gradients(queue, p, block_mask, d_out, terms, d_q, d_bias, d_relative)
    return terms


def _zero_sums(p: Problem, table: Tensor) -> Tensor:
    """Allocates the zeros in which the kernel sums the gradient of a table of rank 4."""
    if table.shape == (p.batch, p.heads, p.max_q, p.max_k) and table.dtype != torch.float32:
        return table.new_zeros(table.shape)
    shape = tuple(table.shape)
    # In deterministic mode one block does all the work that shares an entry. A copy for each head
    # keeps more blocks busy, and is small when the table is a single row or column.
    if 1 in shape[2:] and not p.is_packed and p.deterministic:
        shape = (p.batch, p.heads, *shape[2:])
    return table.new_zeros(shape, dtype=torch.float32)


def _scan(queue: Queue, p: Problem) -> Tensor | None:
    """Scans the masks and bias into the tile summary of csrc/cuda/launch/block_mask.h."""
    if p.mask is None and p.mask_cells is None and p.bias is None:
        return None
    kernels = extension()
    block_mask = p.q.new_empty(kernels.scan_bytes(p), dtype=torch.uint8)
    kernels.scan(queue, p, block_mask)
    return block_mask


def _is_readable(tensor: Tensor) -> bool:
    """Whether the kernels can read it in place: its rows are whole aligned 16-byte chunks."""
    batch_stride, head_stride, row_stride, last_stride = tensor.stride()
    strides = batch_stride | head_stride | row_stride | tensor.shape[3]
    return last_stride == 1 and strides % _CHUNK == 0 and tensor.data_ptr() % 16 == 0


def _readable(tensor: Tensor) -> Tensor:
    """The tensor if the kernels can read it, or else a copy that is padded with zeros."""
    if _is_readable(tensor):
        return tensor
    width = tensor.shape[3]
    padding = -width % _CHUNK
    make = tensor.new_zeros if padding else tensor.new_empty
    copy = make((*tensor.shape[:3], width + padding))
    copy[..., :width] = tensor.detach()
    return copy


def _readable_inputs(p: Problem) -> Problem:
    if p.page_table is not None and not (_is_readable(p.k) and _is_readable(p.v)):
        p = buffers.with_listed_pages(p)
    q, k, v = _readable(p.q), _readable(p.k), _readable(p.v)
    return p if q is p.q and k is p.k and v is p.v else p._replace(q=q, k=k, v=v)


def _unpadded(problem: Problem, result: Tensor, like: Tensor, width: int) -> Tensor:
    if result.shape[3] == width:
        return result
    return buffers.new_like(problem, like, width).copy_(result[..., :width])


def _queue(p: Problem) -> Queue:
    device = p.q.get_device()
    return device, _architecture(device), current_stream(device)


@functools.cache
def _refusal(device: int, dtype: torch.dtype) -> str | None:
    if dtype not in (torch.float16, torch.bfloat16):
        return f"it takes float16 and bfloat16, not {dtype}"
    try:
        architecture = _architecture(device)
    except RuntimeError as error:
        return f"{error} (check the driver, and that TORCH_CUDA_ARCH_LIST covered this card)"
    if dtype == torch.bfloat16 and architecture < 80:
        return "bfloat16 needs a card and a build for sm_80 or newer"
    return None


@functools.cache
def _architecture(device: int) -> int:
    return extension().architecture(device)


@functools.cache
def _decode_capacity(device: int, head_dim: int) -> int:
    return extension().decode_capacity(device, head_dim)
