"""Times each public interface beside its counterpart in torch, on a small and a large input.

    python benchmarks/calls.py [--rounds N] [row ...]

Each ratio is the peer's time over ours, as the median of interleaved pairs, after checking that
their results agree.
"""

import argparse
import copy
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fastattn
from fastattn.bench import machine, timing
from fastattn.bench.results import Cell, Report, Row
from fastattn.cli.options import positive
from fastattn.compat import flash_attn

CPU = torch.device("cpu")
Shape = tuple[int, int, int, int, int]  # B, H, L, S, D
torch_attention = F.scaled_dot_product_attention


class Contest(NamedTuple):
    title: str
    shape: Shape
    peer: Callable[[], Any]
    ours: Callable[[], Any]
    with_gradients: bool = False


def operands(shape: Shape, trained: bool = False) -> list[Tensor]:
    batch, heads, queries, keys, width = shape
    rows = (queries, keys, keys)
    return [torch.randn(batch, heads, n, width, requires_grad=trained) for n in rows]


def padding_mask(shape: Shape) -> Tensor:
    batch, _, _, keys, _ = shape
    lengths = torch.linspace(0.9 * keys, 0.5 * keys, batch).long()
    return torch.arange(keys) < lengths[:, None, None, None]


def forward() -> Iterator[Contest]:
    sdpa = fastattn.scaled_dot_product_attention
    for shape in ((1, 12, 1, 40, 64), (2, 6, 9, 23, 48), (4, 12, 384, 384, 64)):
        x, mask = operands(shape), padding_mask(shape)
        peer, masked_peer = partial(torch_attention, *x), partial(torch_attention, *x, mask)
        yield Contest("`attention`", shape, peer, partial(fastattn.attention, *x))
        yield Contest("`scaled_dot_product_attention`", shape, peer, partial(sdpa, *x))
        ours = partial(fastattn.attention, *x, mask=mask)
        yield Contest("`attention`, padding mask", shape, masked_peer, ours)
        ours = partial(sdpa, *x, mask)
        yield Contest("`scaled_dot_product_attention`, padding mask", shape, masked_peer, ours)


def backward() -> Iterator[Contest]:
    def step(function: Any, x: list[Tensor], d_out: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(function(*x), x, d_out)

    for shape in ((1, 12, 12, 12, 32), (4, 12, 384, 384, 64)):
        x = operands(shape, trained=True)
        d_out = torch.randn_like(x[0])
        for function in (fastattn.attention, fastattn.scaled_dot_product_attention):
            peer, ours = (partial(step, f, x, d_out) for f in (torch_attention, function))
            yield Contest(f"`{function.__name__}` with backward", shape, peer, ours, True)


def compiled() -> Iterator[Contest]:
    for shape in ((1, 12, 1, 40, 64), (1, 12, 64, 64, 64), (4, 12, 384, 384, 64)):
        x = operands(shape)
        peer = torch.compile(lambda q, k, v: torch_attention(q, k, v), dynamic=False)
        ours = torch.compile(lambda q, k, v: fastattn.attention(q, k, v), dynamic=False)
        yield Contest("`attention`, compiled", shape, partial(peer, *x), partial(ours, *x))


def packed() -> Iterator[Contest]:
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
        yield Contest("`varlen_attention`", shape, peer, ours)
        yield Contest("`flash_attn_func`", shape, peer, partial(flash_attn.flash_attn_func, *x))


def decoding() -> Iterator[Contest]:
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
            yield Contest(f"`{kind.__name__}` step", shape, peer, partial(step, cache, *new, keys))
        q, k, v, *caches = (t.transpose(1, 2).contiguous() for t in (*new, *past))
        lengths = torch.full((batch,), keys, dtype=torch.int32)
        ours = partial(flash_attn.flash_attn_with_kvcache, q, *caches, k, v, cache_seqlens=lengths)
        yield Contest("`flash_attn_with_kvcache`", shape, peer, ours)


def latent() -> Iterator[Contest]:
    """128 heads on one key head, whose first 512 features are the values. The peer is torch's."""
    q, k = torch.randn(1, 128, 1, 576), torch.randn(1, 1, 4096, 576)
    cache = fastattn.KVCache(1, 1, 4096, 576, 512, latent=True)
    cache.append(k)

    def products() -> Tensor:
        return (q[0, :, 0] * 576**-0.5 @ k[0, 0].T).softmax(-1) @ k[0, 0, :, :512]

    yield Contest("latent decoding", (1, 128, 1, 4096, 576), products, partial(cache.attend, q))


def shared_prefix() -> Iterator[Contest]:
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
        yield Contest("a shared prefix", shape, peer, partial(cache.attend, q))


def quantized() -> Iterator[Contest]:
    """The peer is our own fp32 cache, which holds the same rounded values."""
    for shape in ((1, 12, 1, 64, 64), (1, 32, 1, 8192, 128), (4, 12, 1, 8192, 64)):
        batch, heads, _, keys, width = shape
        q, *past = operands(shape)
        k, v = (torch.mul(*fastattn.cache.quantize(x)) for x in past)
        caches = [fastattn.KVCache(batch, heads, keys, width, quantize=x) for x in (None, "int8")]
        for cache in caches:
            cache.append(k, v)
        peer, ours = (partial(cache.attend, q) for cache in caches)
        yield Contest("`attend` on an int8 cache", shape, peer, ours)


def weights() -> Iterator[Contest]:
    for shape in ((1, 4, 16, 16, 32), (1, 12, 1, 2048, 64), (1, 8, 1024, 1024, 64)):
        q, k, _ = operands(shape)
        ours = partial(fastattn.attention_weights, q, k, scale=1.0)
        yield Contest("`attention_weights`", shape, lambda q=q, k=k: (q @ k.mT).softmax(-1), ours)


def modules() -> Iterator[Contest]:
    """The peer is the stock module, in eval."""

    def contest(title: str, shape: Shape, stock: torch.nn.Module, inputs: int) -> Contest:
        x = [torch.randn(shape[0], shape[2], shape[1] * shape[4])] * inputs
        patched = fastattn.patch(copy.deepcopy(stock.eval()))
        return Contest(title, shape, partial(stock, *x), partial(patched, *x))

    for shape in (
        (1, 4, 16, 16, 16),
        (1, 8, 16, 16, 64),
        (1, 8, 512, 512, 32),
        (2, 8, 512, 512, 64),
    ):
        heads, width = shape[1], shape[1] * shape[4]
        attention = torch.nn.MultiheadAttention(width, heads, batch_first=True)
        yield contest("`MultiheadAttention` with its weights", shape, attention, 3)
        layer = torch.nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True)
        yield contest("a patched encoder", shape, torch.nn.TransformerEncoder(layer, 2), 1)


def output_attentions() -> Iterator[Contest]:
    """A BERT of two layers. The peer is transformers' `eager`."""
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
        yield Contest("BERT with `output_attentions=True`", shape, peer, ours)


def derivatives() -> Iterator[Contest]:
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
        yield Contest("double backward", shape, peer, ours, True)
        points = tuple(operands(shape)), tuple(operands(shape))
        peer, ours = (partial(torch.func.jvp, f, *points) for f in functions)
        yield Contest("`jvp`", shape, peer, ours)


ROWS = {
    rows.__name__: rows
    for rows in (
        forward,
        backward,
        compiled,
        packed,
        decoding,
        latent,
        shared_prefix,
        quantized,
        weights,
        modules,
        output_attentions,
        derivatives,
    )
}


def flattened(result: Any) -> Tensor:
    parts = [result] if isinstance(result, Tensor) else [x for x in result if x is not None]
    return torch.cat([part.flatten() for part in parts])


def measure(contest: Contest, rounds: int, group: str, report: Report) -> str:
    functions = {"peer": contest.peer, "ours": contest.ours}
    with torch.set_grad_enabled(contest.with_gradients):
        expected, found = flattened(contest.peer()), flattened(contest.ours())
        torch.testing.assert_close(
            found, expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item()
        )
        estimates = {name: timing.seconds_a_call(f, CPU) for name, f in functions.items()}
        samples = timing.interleave(functions, estimates, CPU, timing.Effort(rounds, seconds=60))
    ratio = statistics.median(a / b for a, b in zip(*samples.values(), strict=True))
    peer, ours = (1e6 * statistics.median(times) for times in samples.values())
    shape = ", ".join(map(str, contest.shape))
    cells = {"peer": Cell(samples=samples["peer"]), "fastattn": Cell(samples=samples["ours"])}
    report.rows.append(Row(contest.title, shape, "float32", group, cells))
    return f"| {contest.title} | {shape} | {peer:,.1f} | {ours:,.1f} | {ratio:.2f} |"


def run_rows(
    parser: argparse.ArgumentParser,
    rows: dict[str, Callable[..., Iterator[Contest]]],
    arguments: Callable[[argparse.Namespace], tuple[Any, ...]] = lambda _: (),
    rounds: int = 15,
) -> None:
    """Prints a table of the rows that the command line names. Each is made from `arguments`."""
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(rows)}; by default all")
    parser.add_argument("--rounds", type=positive, default=rounds)
    parser.add_argument("--json", type=Path, metavar="FILE", help="keep every sample there")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(rows):
        parser.error(f"there are no rows named {', '.join(sorted(unknown))}")
    print("| work | B, H, L, S, D | peer, µs | ours, µs | ratio |")
    print("| --- | --- | --: | --: | --: |")
    report = Report("cpu", machine.environment(CPU))
    for name in args.rows or rows:
        for contest in rows[name](*arguments(args)):
            print(measure(contest, args.rounds, name, report), flush=True)
    if args.json:
        report.save(args.json)


def main() -> None:
    run_rows(argparse.ArgumentParser(description=__doc__), ROWS)


if __name__ == "__main__":
    main()
