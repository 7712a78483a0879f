"""Times patched models beside ONNX Runtime and llama.cpp, and measures what 8-bit weights cost.

    python -m benchmarks.engines TEXT [embedding] [decoding] [quality]

It needs `pip install onnx onnxruntime gguf llama-cpp-python`. Each side has a process of its own,
and the best of its settings. A ratio is the median over the turns of the engine's time over ours.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.engines import decoding, embedding, quality
from benchmarks.processes import in_own_process
from fastattn.bench import machine
from fastattn.bench.measure import distance
from fastattn.cli.options import positive
from fastattn.text import read_lines

_SETTLING_SECONDS = 0.1  # an engine's threads spin for a while after a call
Side = Callable[..., tuple[float, Any]]  # gives its seconds and its result


def compare(work: Any, engine: Side, ours: Side, turns: int) -> None:
    def run(side: Side, setting: Any) -> tuple[float, Any]:
        time.sleep(_SETTLING_SECONDS)
        return side(work, setting)

    chosen, results = [], []
    for side, settings in ((engine, work.engine_settings), (ours, work.our_settings)):
        results.append(torch.as_tensor(run(side, settings[0])[1]))
        seconds = {x: run(side, x)[0] if len(settings) > 1 else 0 for x in settings}
        chosen.append(min(settings, key=seconds.__getitem__))
    if not (away := distance(*results)) <= work.tolerance:
        raise SystemExit(f"{work.title}: the results are {away:.2g} of their norm apart")
    pairs = [(run(engine, chosen[0])[0], run(ours, chosen[1])[0]) for _ in range(turns)]
    theirs, own = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
    ratios = sorted(a / b for a, b in pairs)
    print(
        f"{work.title:46}{theirs:10.2f}{own:10.2f}{statistics.median(ratios):7.2f}"
        f"  {ratios[0]:.2f}-{ratios[-1]:.2f}  {chosen}",
        flush=True,
    )


def main() -> None:
    parser, contests = (
        argparse.ArgumentParser(description=__doc__),
        {"embedding": embedding, "decoding": decoding},
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("names", nargs="*", help="default: all three")
    parser.add_argument("--turns", type=positive, default=7)
    args = parser.parse_args()
    if not {*contests, "quality"}.issuperset(names := args.names or [*contests, "quality"]):
        parser.error("choose among embedding, decoding and quality")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    lines = list(read_lines(args.text))
    print(machine.environment(torch.device("cpu")))
    for name in names:
        if name == "quality":
            quality.report(lines)
            continue
        print(f"\n{name:46}{'engine ms':>10}{'ours ms':>10}{'ratio':>7}  range      settings")
        makers = (partial(side, lines) for side in (contests[name].Engine, contests[name].Ours))
        with in_own_process(next(makers)) as engine, in_own_process(next(makers)) as ours:
            for work in contests[name].WORK:
                compare(work, engine, ours, args.turns)


if __name__ == "__main__":
    main()
