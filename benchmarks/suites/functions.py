"""Mask and score functions, beside FlexAttention and torch's other ways to the same result."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex

import fastattn
from benchmarks.contest import Contest, Texts, duel, operands

HEADS, WIDTH, LENGTH = 8, 64, 2048
Function = Callable[..., Tensor]


def compiled() -> Function:
    torch.compiler.reset()
    return torch.compile(torch_flex.flex_attention, dynamic=False, fullgraph=True)


def neighbourhood(side: int) -> Function:
    return lambda b, h, i, j: (
        ((i // side - j // side).abs() <= 3) & ((i % side - j % side).abs() <= 3)
    )


def mask_functions(length: int) -> dict[str, Function]:
    documents = torch.randint(12, (length,)).sort().values
    return {
        "causal": lambda b, h, i, j: i >= j,
        "prefix": lambda b, h, i, j: (i >= j) | (j < length // 4),
        "documents, causal": lambda b, h, i, j: (documents[i] == documents[j]) & (i >= j),
        "dilated window": lambda b, h, i, j: ((i - j).abs() <= 256) & ((i - j) % 4 == 0),
        "7x7 neighbourhood": neighbourhood(round(length**0.5)),
    }


def score_functions(length: int, trained: bool = False) -> dict[str, tuple[Function, list[Tensor]]]:
    """Each with the tensors that it may train."""
    gains, by_hops, by_distance = (
        (torch.rand(HEADS, *shape) + 0.5).requires_grad_(trained) for shape in ((), (16,), (257,))
    )
    hops = torch.randint(16, (length, length), dtype=torch.int32)
    return {
        "ALiBi": (lambda x, b, h, i, j: x - torch.exp2(-(h + 1.0)) * (i - j).abs(), []),
        "softcap": (lambda x, b, h, i, j: 20 * torch.tanh(x / 20), []),
        "a temperature for each head": (lambda x, b, h, i, j: x * gains[h], [gains]),
        "a table by distance": (
            lambda x, b, h, i, j: x + by_distance[h, (j - i).clamp(-128, 128) + 128],
            [by_distance],
        ),
        "a table by graph distance": (lambda x, b, h, i, j: x + by_hops[h, hops[i, j]], [by_hops]),
    }


def masks(_: Texts) -> Iterator[Contest]:
    shape = (1, HEADS, LENGTH, LENGTH, WIDTH)
    x = operands(shape)
    for name, function in mask_functions(LENGTH).items():
        mask = fastattn.create_block_mask(function, None, None, LENGTH, LENGTH, "cpu")
        peer, ours = (
            partial(f, *x, block_mask=mask) for f in (compiled(), fastattn.flex_attention)
        )
        yield duel(name, shape, "compiled FlexAttention", peer, ours)


def scores(_: Texts) -> Iterator[Contest]:
    shape = (1, HEADS, LENGTH, LENGTH, WIDTH)
    x = operands(shape)
    for name, (function, _) in score_functions(LENGTH).items():
        peer, ours = (partial(f, *x, function) for f in (compiled(), fastattn.flex_attention))
        yield duel(name, shape, "compiled FlexAttention", peer, ours)


def training(_: Texts) -> Iterator[Contest]:
    shape = (1, HEADS, LENGTH, LENGTH, WIDTH)
    x, d_out = operands(shape, trained=True), torch.randn(1, HEADS, LENGTH, WIDTH)
    h, i, j = (
        torch.arange(HEADS)[:, None, None],
        torch.arange(LENGTH)[:, None],
        torch.arange(LENGTH),
    )

    def step(attend: Callable[[], Tensor], tables: list[Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(attend(), x + tables, d_out)

    def with_dense_bias(function: Function) -> Tensor:
        return F.scaled_dot_product_attention(*x, function(0, 0, h, i, j)[None])

    for name, (function, tables) in score_functions(LENGTH, trained=True).items():
        if "table" in name:  # the others add no bias
            peer = partial(step, partial(with_dense_bias, function), tables)
            ours = partial(step, partial(fastattn.flex_attention, *x, function), tables)
            yield duel(f"training {name}", shape, "the dense bias on torch", peer, ours, True)


def formula(_: Texts) -> Iterator[Contest]:
    shape = (1, HEADS, LENGTH, LENGTH, WIDTH)
    x, d_out = operands(shape, trained=True), torch.randn(1, HEADS, LENGTH, WIDTH)
    ropes = [torch.randn(1, heads, LENGTH, WIDTH, requires_grad=True) for heads in (HEADS, 1)]

    def step(attend: Function, function: Function, tables: list[Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(attend(*x, function), x + tables, d_out)

    def naive(q: Tensor, k: Tensor, v: Tensor, function: Function) -> Tensor:
        return function(q @ k.mT * WIDTH**-0.5).softmax(-1) @ v

    def latent(x: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return x + 0.125 * torch.dot(ropes[0][b, h, i], ropes[1][b, h // HEADS, j])

    rows: dict[str, tuple[Function, Function | None, list[Tensor]]] = {
        "GELU": (lambda x, *_: F.gelu(x), None, []),
        "log(GELU + 1)": (lambda x, *_: torch.log(F.gelu(x) + 1), None, []),
        "a latent-attention term": (latent, lambda x: x + 0.125 * (ropes[0] @ ropes[1].mT), ropes),
        "arctan, which is not fused": (lambda x, *_: x.atan(), None, []),
    }
    for name, (function, on_all_scores, tables) in rows.items():
        peer = partial(step, naive, on_all_scores or function, tables)
        ours = partial(step, fastattn.flex_attention, function, tables)
        yield duel(f"training with {name}", shape, "the naive formula", peer, ours, True)


def top_k(_: Texts) -> Iterator[Contest]:
    shape, blocks, chosen = (1, HEADS, LENGTH, LENGTH, WIDTH), 64, 4
    (q, k, v), size = operands(shape), LENGTH // blocks
    picks = torch.rand(1, HEADS, blocks, blocks).topk(chosen).indices

    def gathered() -> Tensor:
        heads = torch.arange(HEADS)[:, None, None]
        keys, values = (x[0].unflatten(1, (blocks, size))[heads, picks[0]] for x in (k, v))
        queries = q[0].unflatten(1, (blocks, size))
        return F.scaled_dot_product_attention(queries, keys.flatten(2, 3), values.flatten(2, 3))

    def listed() -> Tensor:
        counts = torch.full(picks.shape[:3], chosen)
        mask = torch_flex.BlockMask.from_kv_blocks(
            counts,
            picks.clone(),
            BLOCK_SIZE=size,
            seq_lengths=(LENGTH, LENGTH),
            compute_q_blocks=False,
        )
        return fastattn.flex_attention(q, k, v, block_mask=mask)

    yield duel(
        "top 4 of 64 blocks, mask building counted", shape, "gather, then torch", gathered, listed
    )


def building(_: Texts) -> Iterator[Contest]:
    def build(module: object) -> Tensor:
        create = module.create_block_mask
        return create(neighbourhood(128), None, None, 128**2, 128**2, "cpu").to_dense().float()

    yield duel(
        "`create_block_mask`, 7x7 on 128x128",
        (1, 1, 128**2, 128**2, 0),
        "torch's",
        partial(build, torch_flex),
        partial(build, fastattn),
    )


def small(_: Texts) -> Iterator[Contest]:
    for queries, keys in ((128, 128), (1, 1024)):
        shape = (1, HEADS, queries, keys, WIDTH)
        function, x = score_functions(keys)["ALiBi"][0], operands(shape)
        mask = fastattn.create_block_mask(
            lambda b, h, i, j, offset=keys - queries: i + offset >= j, 1, 1, queries, keys, "cpu"
        )
        peer, ours = (partial(f, *x, function, mask) for f in (compiled(), fastattn.flex_attention))
        yield duel("causal, ALiBi", shape, "compiled FlexAttention", peer, ours)


def overhead(_: Texts) -> Iterator[Contest]:
    shape, keys, slopes = (1, HEADS, 1, 128, WIDTH), 128, torch.rand(HEADS)
    attend = partial(fastattn.attention, *operands(shape))
    mask = fastattn.create_block_mask(lambda b, h, i, j: j % 8 > 0, 1, 1, 1, keys, "cpu")
    dense = partial(attend, mask=(torch.arange(keys) % 8 > 0).view(1, 1, 1, keys))
    yield duel("a `BlockMask`", shape, "our dense mask", dense, partial(attend, mask=mask))
    ours = partial(attend, score_mod=lambda x, b, h, i, j: x - slopes[h] * (i - j).abs())
    yield duel(
        "ALiBi as a function",
        shape,
        "our `alibi_slopes`",
        partial(attend, alibi_slopes=slopes),
        ours,
    )


PARTS = (masks, scores, training, formula, top_k, building, small, overhead)
