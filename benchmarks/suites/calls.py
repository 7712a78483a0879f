"""Each public interface beside its counterpart in torch, on a small and a large input."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fastattn
from benchmarks.contest import Contest, Shape, Texts, duel, operands
from fastattn.compat import flash_attn

torch_attention = F.scaled_dot_product_attention


def padding_mask(shape: Shape) -> Tensor:
    batch, _, _, keys, _ = shape
    lengths = torch.linspace(0.9 * keys, 0.5 * keys, batch).long()
    return torch.arange(keys) < lengths[:, None, None, None]


def forward(_: Texts) -> Iterator[Contest]:
    sdpa = fastattn.scaled_dot_product_attention
    for shape in ((1, 12, 1, 40, 64), (2, 6, 9, 23, 48), (4, 12, 384, 384, 64)):
        x, mask = operands(shape), padding_mask(shape)
        peer, masked_peer = partial(torch_attention, *x), partial(torch_attention, *x, mask)
        yield duel("`attention`", shape, "torch", peer, partial(fastattn.attention, *x))
        yield duel("`scaled_dot_product_attention`", shape, "torch", peer, partial(sdpa, *x))
        ours = partial(fastattn.attention, *x, mask=mask)
        yield duel("`attention`, padding mask", shape, "torch", masked_peer, ours)
        ours = partial(sdpa, *x, mask)
        yield duel(
            "`scaled_dot_product_attention`, padding mask", shape, "torch", masked_peer, ours
        )


def backward(_: Texts) -> Iterator[Contest]:
    def step(function: Any, x: list[Tensor], d_out: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(function(*x), x, d_out)

    for shape in ((1, 12, 12, 12, 32), (4, 12, 384, 384, 64)):
        x = operands(shape, trained=True)
        d_out = torch.randn_like(x[0])
        for function in (fastattn.attention, fastattn.scaled_dot_product_attention):
            peer, ours = (partial(step, f, x, d_out) for f in (torch_attention, function))
            yield duel(f"`{function.__name__}` with backward", shape, "torch", peer, ours, True)


def compiled(_: Texts) -> Iterator[Contest]:
    for shape in ((1, 12, 1, 40, 64), (1, 12, 64, 64, 64), (4, 12, 384, 384, 64)):
        x = operands(shape)
        peer = torch.compile(lambda q, k, v: torch_attention(q, k, v), dynamic=False)
        ours = torch.compile(lambda q, k, v: fastattn.attention(q, k, v), dynamic=False)
        yield duel(
            "`attention`, compiled", shape, "torch, compiled", partial(peer, *x), partial(ours, *x)
        )


def packed(_: Texts) -> Iterator[Contest]:
    """torch has no packed function for the CPU, so it gets the same sequences as a dense batch."""

    def transposed(function: Any, *x: Tensor) -> Tensor:
        return function(*(t.transpose(1, 2) for t in x)).transpose(1, 2)

    for shape in ((2, 12, 16, 16, 64), (4, 12, 384, 384, 64)):
        batch, _, length, _, _ = shape
        x = [t.transpose(1, 2).contiguous() for t in operands(shape)]
        edges = torch.arange(batch + 1) * length
        peer = partial(transposed, torch_attention, *x)
        tokens = [t.flatten(0, 1) for t in x]
        ours = partial(fastattn.varlen_attention, *tokens, edges, edges)
        yield duel("`varlen_attention`", shape, "torch", peer, ours)
        yield duel(
            "`flash_attn_func`", shape, "torch", peer, partial(flash_attn.flash_attn_func, *x)
        )


def decoding(_: Texts) -> Iterator[Contest]:
    """The peer writes the token into a buffer. Our caches also `truncate`, to repeat the step."""

    def into_buffer(q: Tensor, k: Tensor, v: Tensor, past: Tensor, keys: int) -> Tensor:
        past[0][:, :, keys : keys + 1] = k
        past[1][:, :, keys : keys + 1] = v
        return torch_attention(q, past[0][:, :, : keys + 1], past[1][:, :, : keys + 1])

    def step(cache: Any, q: Tensor, k: Tensor, v: Tensor, keys: int) -> Tensor:
        cache.append(k, v)
        out = cache.attend(q)
        cache.truncate(keys)
        return out

    # At 64 keys, each paged step also takes a page and gives it back.
    for shape in ((1, 12, 1, 64, 64), (1, 12, 1, 90, 64), (4, 12, 1, 2048, 64)):
        batch, heads, _, keys, width = shape
        new = operands((batch, heads, 1, 1, width))
        past: Any = [torch.randn(batch, heads, 2 * keys, width) for _ in "kv"]
        peer = partial(into_buffer, *new, past, keys)
        for kind in (fastattn.KVCache, fastattn.PagedKVCache):
            cache = kind(batch, heads, 2 * keys, width)
            cache.append(past[0][:, :, :keys], past[1][:, :, :keys])
            yield duel(
                f"`{kind.__name__}` step",
                shape,
                "a buffer, then torch",
                peer,
                partial(step, cache, *new, keys),
            )
        q, k, v, *caches = (t.transpose(1, 2).contiguous() for t in (*new, *past))
        lengths = torch.full((batch,), keys, dtype=torch.int32)
        ours = partial(flash_attn.flash_attn_with_kvcache, q, *caches, k, v, cache_seqlens=lengths)
        yield duel("`flash_attn_with_kvcache`", shape, "a buffer, then torch", peer, ours)


def latent(_: Texts) -> Iterator[Contest]:
    """128 heads on one key head, whose first 512 features are the values."""
    q, k = torch.randn(1, 128, 1, 576), torch.randn(1, 1, 4096, 576)
    cache = fastattn.KVCache(1, 1, 4096, 576, 512, latent=True)
    cache.append(k)

    def products() -> Tensor:
        return (q[0, :, 0] * 576**-0.5 @ k[0, 0].T).softmax(-1) @ k[0, 0, :, :512]

    yield duel(
        "latent decoding",
        (1, 128, 1, 4096, 576),
        "two matrix products",
        products,
        partial(cache.attend, q),
    )


def shared_prefix(_: Texts) -> Iterator[Contest]:
    """The peer attends to the prefix once for all sequences, by hand, with our own `attention`."""

    def by_hand(q: Tensor, prefix: list[Tensor], own: list[Tensor]) -> Tensor:
        first, first_lse = fastattn.attention(q.transpose(0, 2), *prefix, return_lse=True)
        rest, rest_lse = fastattn.attention(q, *own, return_lse=True)
        share = (first_lse.transpose(0, 2) - rest_lse).sigmoid()
        return rest.lerp(first.transpose(0, 2), share[..., None])

    for shape in ((16, 8, 1, 4096, 64), (4, 8, 1, 4096, 64)):
        batch, heads, _, keys, width = shape
        _, *prefix = operands((1, heads, 1, keys, width))
        q, *own = operands((batch, heads, 1, 20, width))
        cache = fastattn.PagedKVCache(1, heads, keys + 20, width)
        cache.append(prefix[0], prefix[1])
        cache.reorder([0] * batch)
        cache.append(own[0], own[1])
        peer = partial(by_hand, q, prefix, own)
        yield duel(
            "a shared prefix", shape, "our `attention`, by hand", peer, partial(cache.attend, q)
        )


def quantized(_: Texts) -> Iterator[Contest]:
    """The peer is our own fp32 cache, which holds the same rounded values."""
    for shape in ((1, 12, 1, 64, 64), (1, 32, 1, 8192, 128), (4, 12, 1, 8192, 64)):
        batch, heads, _, keys, width = shape
        q, *past = operands(shape)
        k, v = (torch.mul(*fastattn.cache.quantize(x)) for x in past)
        caches = [fastattn.KVCache(batch, heads, keys, width, quantize=x) for x in (None, "int8")]
        for cache in caches:
            cache.append(k, v)
        peer, ours = (partial(cache.attend, q) for cache in caches)
        yield duel("`attend` on an int8 cache", shape, "our fp32 cache", peer, ours)


def weights(_: Texts) -> Iterator[Contest]:
    for shape in ((1, 4, 16, 16, 32), (1, 12, 1, 2048, 64), (1, 8, 1024, 1024, 64)):
        q, k, _ = operands(shape)
        ours = partial(fastattn.attention_weights, q, k, scale=1.0)
        yield duel(
            "`attention_weights`",
            shape,
            "the naive formula",
            lambda q=q, k=k: (q @ k.mT).softmax(-1),
            ours,
        )


def output_attentions(_: Texts) -> Iterator[Contest]:
    """A BERT of two layers."""
    from transformers import BertConfig, BertModel

    def run(model: Any, tokens: Tensor) -> list[Tensor]:
        result = model(tokens, output_attentions=True)
        return [result.last_hidden_state, *result.attentions]

    for shape in ((1, 12, 16, 16, 32), (2, 12, 512, 512, 32), (1, 12, 512, 512, 64)):
        batch, heads, length, _, head_dim = shape
        config = BertConfig(
            vocab_size=100,
            hidden_size=heads * head_dim,
            intermediate_size=4 * heads * head_dim,
            num_attention_heads=heads,
            num_hidden_layers=2,
            attn_implementation="eager",
        )
        eager, tokens = BertModel(config).eval(), torch.randint(100, (batch, length))
        peer, ours = (
            partial(run, m, tokens) for m in (eager, fastattn.patch(copy.deepcopy(eager)))
        )
        yield duel("BERT with `output_attentions=True`", shape, "`eager`", peer, ours)


def derivatives(_: Texts) -> Iterator[Contest]:
    """torch's fused function has neither, so the peer is the naive formula."""

    def naive(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q * q.shape[3] ** -0.5 @ k.mT).softmax(-1) @ v

    def twice(function: Any, x: list[Tensor]) -> tuple[Tensor, ...]:
        first = torch.autograd.grad(function(*x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(torch.stack([g.square().sum() for g in first]).sum(), x)

    functions = naive, fastattn.attention
    for shape in (
        (1, 4, 32, 32, 32),
        (2, 8, 128, 128, 64),
        (1, 8, 512, 512, 64),
        (1, 2, 2048, 2048, 64),
    ):
        x = operands(shape, trained=True)
        peer, ours = (partial(twice, f, x) for f in functions)
        yield duel("double backward", shape, "the naive formula", peer, ours, True)
        points = tuple(operands(shape)), tuple(operands(shape))
        peer, ours = (partial(torch.func.jvp, f, *points) for f in functions)
        yield duel("`jvp`", shape, "the naive formula", peer, ours)


PARTS = (
    forward,
    backward,
    compiled,
    packed,
    decoding,
    latent,
    shared_prefix,
    quantized,
    weights,
    output_attentions,
    derivatives,
)
