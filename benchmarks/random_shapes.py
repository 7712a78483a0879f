"""Times fastattn beside torch on random CPU workloads, and lists those where torch is faster.

    python benchmarks/random_shapes.py [--count 1000] [--seed 0]

It looks for slow spots between the rows of `fastattn bench --sweep`.
"""

import argparse
import random
import statistics
from collections.abc import Iterator
from itertools import islice

import torch

from fastattn.bench import measure, timing
from fastattn.bench.contenders import BASELINE
from fastattn.bench.results import Row
from fastattn.bench.workloads import Workload
from fastattn.cli.options import positive

LENGTHS = (1, 1, 2, 3, 4, 7, 9, 12, 16, 17, 33, 49, 65, 77, 128, 197, 300, 512, 1000, 4096, 16384)
HEAD_DIMS = (32, 40, 64, 64, 64, 80, 96, 128, 128, 256)
# Rows are grouped by the microseconds that torch takes, from each of these up to the next.
BANDS = (0, 100, 300, 1000)


def workloads(rng: random.Random) -> Iterator[Workload]:
    while True:
        batch, heads = rng.choice((1, 1, 1, 2, 8, 32, 256)), rng.choice((1, 2, 4, 8, 12, 16, 32))
        queries, dim = rng.choice(LENGTHS), rng.choice(HEAD_DIMS)
        keys = rng.choice((queries, rng.choice(LENGTHS), rng.choice(LENGTHS)))
        if batch * heads * max(queries, 16) * max(keys, 16) * dim > 1e8:
            continue
        kind = rng.choice(("plain", "plain", "plain", "causal", "padding", "random", "bias"))
        yield Workload(
            kind,
            batch,
            heads,
            queries,
            queries if kind == "causal" else keys,
            dim,
            group=rng.choice((1, 1, 1, 4)) if heads % 4 == 0 else 1,
            causal=kind == "causal",
            mask=kind if kind in ("padding", "random") else None,
            bias="dense" if kind == "bias" else None,
            token_major=rng.random() < 0.4,
            dtype=rng.choice(("float32", "float32", "float32", "bfloat16", "float16")),
            threads=rng.choice((None, None, None, 1)),
        )


def microseconds(row: Row) -> float:
    return 1e6 * row.cells[BASELINE].seconds


def ratio(row: Row) -> float:
    return row.cells[BASELINE].seconds / row.cells["cpu"].seconds


def describe(row: Row) -> str:
    w = row.workload
    assert w is not None
    extras = ["token-major"] * w.token_major + ["one thread"] * (w.threads == 1)
    return ", ".join([f"{row.shape} {w.name}", row.dtype, row.step, *extras])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=positive, default=1000, help="default %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default %(default)s")
    args = parser.parse_args()
    rng, rows = random.Random(args.seed), []
    for workload in islice(workloads(rng), args.count):
        step = rng.choice((measure.FORWARD, measure.TRAINING))
        job = measure.Job(workload, ["cpu"], torch.device("cpu"), timing.Effort(3, 0.1), [step])
        (row,) = measure.measure(job)
        if len(row.timed) == 2:
            rows.append(row)
        else:
            print(f"not timed: {describe(row)}: {[cell.note for cell in row.cells.values()]}")

    for row in sorted(rows, key=ratio):
        if ratio(row) < 1 and microseconds(row) >= BANDS[1]:
            print(f"{ratio(row):5.2f} of torch's {microseconds(row):6.0f} us: {describe(row)}")
    print(f"\n{'':18}{'torch, us':>10}{'rows':>7}{'lost':>7}{'median':>8}{'worst':>7}")
    for step in (measure.FORWARD, measure.TRAINING):
        for low, high in zip(BANDS, (*BANDS[1:], float("inf")), strict=True):
            found = [ratio(r) for r in rows if r.step == step and low <= microseconds(r) < high]
            if found:
                counts = f"{len(found):7}{sum(each < 1 for each in found):7}"
                ratios = f"{statistics.median(found):8.2f}{min(found):7.2f}"
                print(f"{step:18}{f'from {low}':>10}{counts}{ratios}")


if __name__ == "__main__":
    main()
