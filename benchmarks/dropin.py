"""Times the ways in on the CPU: a patched nn.Transformer, a packed batch and paged decoding.

    python benchmarks/dropin.py [training] [eval] [packed] [paged]

Each ratio is the baseline's time over the candidate's, as the median of interleaved pairs.
"""

import argparse
import copy
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fastattn
from fastattn.bench import machine, tables, timing
from fastattn.bench.results import Cell, Report, Row
from fastattn.cli.options import positive

CPU = torch.device("cpu")
LENGTH, WIDTH, HEADS, HEAD_DIM = 1024, 512, 8, 64


class Contest(NamedTuple):
    title: str
    baseline: Callable[[], object]
    candidate: Callable[[], object]
    work: float = 1.0  # the candidate's work over the baseline's
    with_gradients: bool = False


def stock_and_patched(training: bool) -> list[Callable[[], Tensor]]:
    """One encoder and one decoder layer, since the ratio does not depend on the depth."""
    stock = torch.nn.Transformer(WIDTH, HEADS, 1, 1, dropout=0.1, batch_first=True)
    source, target = torch.randn(2, 2, LENGTH, WIDTH)
    padding = torch.arange(LENGTH) >= torch.tensor([[LENGTH], [LENGTH // 2]])
    masks: dict[str, Any] = {f"{n}_key_padding_mask": padding for n in ("src", "tgt", "memory")}
    masks["tgt_mask"] = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)

    def runner(model: torch.nn.Module) -> Callable[[], Tensor]:
        optimizer = torch.optim.AdamW(model.parameters())

        def run() -> Tensor:
            with torch.set_grad_enabled(training):
                out = model.train(training)(source, target, **masks)
            if training:
                out.square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            return out.detach()

        return run

    return [runner(stock), runner(fastattn.patch(copy.deepcopy(stock)))]


def training() -> Iterator[Contest]:
    stock, patched = stock_and_patched(training=True)
    title = "nn.Transformer, a training step: patched against stock"
    yield Contest(title, stock, patched, with_gradients=True)


def evaluation() -> Iterator[Contest]:
    stock, patched = stock_and_patched(training=False)
    torch.testing.assert_close(patched(), stock())
    yield Contest("nn.Transformer in eval: patched against stock", stock, patched)


def packed() -> Iterator[Contest]:
    """The baseline is a dense batch of the length that the average score's sequence has."""
    lengths = torch.randint(64, 1025, (16,))
    edges = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    scores, tokens = int(lengths.square().sum()), int(lengths.sum())
    typical = round(scores / tokens / 64) * 64
    batch = round(tokens / typical)
    dense = [torch.randn(batch, typical, HEADS, HEAD_DIM).transpose(1, 2) for _ in range(3)]
    flat = [torch.randn(tokens, HEADS, HEAD_DIM) for _ in range(3)]

    def runner(function: Any, inputs: list[Tensor], *rest: Tensor) -> Callable[[], object]:
        def run() -> object:
            out = function(*inputs, *rest)
            return torch.autograd.grad(out, inputs, out) if out.requires_grad else out

        return run

    for passes in ("forward", "forward+backward"):
        for tensor in (*dense, *flat):
            tensor.requires_grad_(passes != "forward")
        yield Contest(
            f"{passes}, per score: packed against dense",
            runner(fastattn.attention, dense),
            runner(fastattn.varlen_attention, flat, edges, edges),
            scores / (batch * typical**2),
            with_gradients=passes != "forward",
        )


def paged() -> Iterator[Contest]:
    batch, heads, kv_heads, keys, head_dim = 4, 32, 8, 8192, 128
    q, past = (
        torch.randn(batch, heads, 1, head_dim),
        torch.randn(2, batch, kv_heads, keys, head_dim),
    )
    contiguous = fastattn.KVCache(batch, kv_heads, keys, head_dim)
    contiguous.append(past[0], past[1])
    for page_size in (16, 64, 256):
        cache = fastattn.PagedKVCache(batch, kv_heads, keys, head_dim, page_size=page_size)
        # A page at a time, so that the sequences' pages alternate in the pool as in real use.
        for k, v in past.split(page_size, 3):
            cache.append(k, v)
        torch.testing.assert_close(cache.attend(q), contiguous.attend(q))
        yield Contest(
            f"decode over {keys} keys: pages of {page_size} against contiguous",
            lambda: contiguous.attend(q),
            lambda cache=cache: cache.attend(q),  # type: ignore[misc]
        )


CONTESTS = {"training": training, "eval": evaluation, "packed": packed, "paged": paged}


def measure(contest: Contest, rounds: int, group: str) -> Row:
    """Our times are for as much work as the baseline does."""
    functions = {"baseline": contest.baseline, "fastattn": contest.candidate}
    memory = {name: machine.with_peak_memory(f, CPU)[1] for name, f in functions.items()}
    effort = timing.Effort(rounds * 3, seconds=1.5 * rounds)
    samples = timing.interleave(functions, dict.fromkeys(functions, 1.0), CPU, effort)
    samples["fastattn"] = [seconds / contest.work for seconds in samples["fastattn"]]
    cells = {name: Cell(samples=samples[name], memory=memory[name]) for name in functions}
    return Row(contest.title, "", "float32", group, cells)


def line(row: Row) -> str:
    cells = row.cells.values()
    times = "".join(f"{1000 * cell.seconds:12.1f}" for cell in cells)
    peaks = "".join("       ?" if c.memory is None else f"{c.memory / 1e6:8.0f}" for c in cells)
    return f"{row.name:60}{times}{row.ratio('baseline', 'fastattn'):8.2f}{peaks}"


def run_contests(
    parser: argparse.ArgumentParser,
    contests: dict[str, Callable[..., Iterator[Contest]]],
    arguments: Callable[[argparse.Namespace], tuple[Any, ...]] = lambda _: (),
    rounds: int = 5,
) -> None:
    """Times the contests that the command line names. Each is made from `arguments`."""
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"of {', '.join(contests)}")
    add("--rounds", type=positive, default=rounds, help="more give steadier figures")
    add("--threads", type=positive)
    add("--json", type=Path, metavar="FILE", help="keep every sample there")
    args = parser.parse_args()
    if not set(args.names) <= set(contests):
        parser.error(f"choose among {', '.join(contests)}")
    warnings.filterwarnings("ignore", ".*nested tensors is in prototype")
    torch.manual_seed(0)
    with machine.threads(args.threads):
        report = Report("cpu", machine.environment(CPU))
        print(tables.summary(report))
        print(f"{'fp32':60}{'baseline ms':>12}{'ours ms':>12}{'ratio':>8}{'peak MB, each':>16}")
        for name in args.names or contests:
            for contest in contests[name](*arguments(args)):
                with torch.set_grad_enabled(contest.with_gradients):
                    report.rows.append(measure(contest, args.rounds, name))
                print(line(report.rows[-1]), flush=True)
    if args.json:
        report.save(args.json)


if __name__ == "__main__":
    run_contests(argparse.ArgumentParser(description=__doc__.splitlines()[0]), CONTESTS)
