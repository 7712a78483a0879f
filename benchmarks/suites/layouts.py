"""What the layouts cost: a packed batch and a paged cache, against our own dense calls."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import fastattn
from benchmarks.contest import Contest, Texts, duel

HEADS, HEAD_DIM = 8, 64


def packed(_: Texts) -> Iterator[Contest]:
    """16 sequences of 64 to 1,024 tokens. The peer makes a dense call for each."""
    lengths = torch.randint(64, 1025, (16,))
    edges, tokens = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), int(lengths.sum())
    x = [torch.randn(tokens, HEADS, HEAD_DIM, requires_grad=True) for _ in "qkv"]
    # Leaves of their own, so that the peer pays for no splitting or joining.
    apart = [[part.requires_grad_() for part in t.detach().split(lengths.tolist())] for t in x]

    def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return fastattn.attention(*(t.transpose(0, 1)[None] for t in (q, k, v)))[0].transpose(0, 1)

    def results(out: Tensor, inputs: list[Tensor]) -> Tensor:
        return torch.autograd.grad(out, inputs, out)[1] if out.requires_grad else out

    def one_by_one() -> list[Tensor]:
        return [results(dense(*inputs), list(inputs)) for inputs in zip(*apart, strict=True)]

    def together() -> list[Tensor]:
        return results(fastattn.varlen_attention(*x, edges, edges), x).split(lengths.tolist())

    shape = (16, HEADS, 1024, 1024, HEAD_DIM)
    for title, with_gradients in (
        ("a packed batch", False),
        ("a packed batch with backward", True),
    ):
        yield duel(title, shape, "our call for each sequence", one_by_one, together, with_gradients)


def paged(_: Texts) -> Iterator[Contest]:
    shape = batch, heads, _, keys, head_dim = 4, 32, 1, 8192, 128
    q, past = torch.randn(batch, heads, 1, head_dim), torch.randn(2, batch, 8, keys, head_dim)
    contiguous = fastattn.KVCache(batch, 8, keys, head_dim)
    contiguous.append(*past)
    for page_size in (16, 64, 256):
        cache = fastattn.PagedKVCache(batch, 8, keys, head_dim, page_size=page_size)
        # A page at a time, so that the sequences' pages alternate in the pool as in real use.
        for k, v in past.split(page_size, 3):
            cache.append(k, v)
        peer, ours = (partial(each.attend, q) for each in (contiguous, cache))
        yield duel(f"decoding on pages of {page_size}", shape, "our `KVCache`", peer, ours)


PARTS = (packed, paged)
