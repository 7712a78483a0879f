"""FlexAttention, compiled for each shape."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from fastattn.bench.contenders import Attend
from fastattn.bench.inputs import RELATIVE_RADIUS, Inputs
from fastattn.bench.runner import Unable
from fastattn.core.problem import ceil_div

_BLOCK = 128
_LISTS = ("kv", "full_kv", "q", "full_q")


def prepare(x: Inputs) -> Attend:
    w = x.workload
    if w.dropout:
        raise Unable("it has no dropout")
    if x.q.is_cpu and x.d_out is not None:
        raise Unable("it has no backward pass on a CPU")
    if not x.q.is_cpu and x.d_out is None and w.backward:
        x = x.requiring_grad()  # so that one compilation serves both rows
    block_mask, score_mod = _block_mask(x), _score_mod(x)
    compiled = _compiled(flex_attention)

    def attend() -> Tensor:
        return compiled(x.q, x.k, x.v, score_mod, block_mask(), enable_gqa=w.group > 1)

    settings: Any = torch.compiler.config
    with settings.patch(recompile_limit=256):
        attend()
    return attend


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, fullgraph=True)


def _score_mod(x: Inputs) -> Callable[..., Tensor] | None:
    table = x.table if x.bias is None else x.bias[0]
    if table is None:
        return None

    def dense(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score + table[h, i, j]

    def relative(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score + table[h, torch.clamp(j - i + RELATIVE_RADIUS, 0, 2 * RELATIVE_RADIUS)]

    return relative if x.bias is None else dense


def _block_mask(x: Inputs) -> Callable[[], BlockMask | None]:
    """On a GPU a given mask is turned into blocks at every call. Otherwise that is done once."""
    w, mask = x.workload, x.mask
    if w.causal:
        mask = x.q.new_ones(1, 1, w.queries, w.keys, dtype=torch.bool).tril()
    if mask is None:
        return lambda: None
    mask_mod = _causal if w.causal else _reader(mask)

    def build(lister: Callable[..., list[tuple[Tensor, Tensor]]]) -> BlockMask:
        fields: dict[str, Any] = {}
        for name, (counts, indices) in zip(_LISTS, lister(mask, w.queries), strict=True):
            fields[f"{name}_num_blocks"], fields[f"{name}_indices"] = counts, indices
        return BlockMask(
            seq_lengths=(w.queries, w.keys),
            BLOCK_SIZE=(_BLOCK, _BLOCK),
            mask_mod=mask_mod,
            **fields,
        )

    if w.causal or x.q.is_cpu:
        built = build(block_lists)
        return lambda: built
    return functools.partial(build, _compiled(block_lists))


def block_lists(mask: Tensor, queries: int) -> list[tuple[Tensor, Tensor]]:
    """What `create_block_mask` finds, in less work: a mask of keys alone is never expanded."""
    rows = 1 if mask.shape[2] == 1 else _BLOCK
    mask = F.pad(mask, (0, -mask.shape[3] % _BLOCK, 0, -mask.shape[2] % rows))
    tiles = mask.unflatten(3, (-1, _BLOCK)).unflatten(2, (-1, rows))
    visible = tiles.sum((3, 5), dtype=torch.int32).expand(-1, -1, ceil_div(queries, _BLOCK), -1)
    full = visible == rows * _BLOCK
    partial = (visible > 0) & ~full
    return [_listed(blocks) for blocks in (partial, full, partial.mT, full.mT)]


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    blocks = blocks.to(torch.int32)
    order = blocks.argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1).to(torch.int32).contiguous(), order.to(torch.int32).contiguous()


def _causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def _reader(mask: Tensor) -> Callable[..., Tensor]:
    if mask.shape[2] == 1:
        keys = mask[:, 0, 0]
        return lambda b, h, i, j: keys[b, j]
    if mask.shape[0] == 1:
        shared = mask[0, 0]
        return lambda b, h, i, j: shared[i, j]
    each = mask[:, 0]
    return lambda b, h, i, j: each[b, i, j]
