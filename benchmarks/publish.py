"""Measures the benchmark page's runs and rewrites its pages and the README's chart from JSON.

Each run has a file in its machine's folder of docs/benchmarks/, replaced only when it succeeds.
So a run on another processor or card adds a page.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import page
from fastattn import cli
from fastattn.bench.results import Report

ROOT = Path(__file__).resolve().parent.parent
_TEXT = "--text docs/attention.md"

# The arguments of `fastattn bench` for each run.
_BENCH_RUNS = {
    "cpu-fp32": "--dtype fp32 --seconds 1.5 --peers all --plot length.png",
    "cpu-bf16": "--dtype bf16 --seconds 1.5 --peers zentorch",
    "cpu-flex": "padded window --dtype fp32 --forward --peers flex",
    "sweep": "--sweep --seconds 0.3",
    "model-bert": f"--model google-bert/bert-base-uncased {_TEXT} --length 512 --steps training",
    "model-gpt2": (
        f"--model openai-community/gpt2 {_TEXT} --length 1024 --steps inference"
        " --rounds 11 --seconds 20"  # the gain is small beside the noise of a few rounds
    ),
    "model-t5": f"--model google-t5/t5-small {_TEXT} --length 512 --steps training",
    "model-whisper": "--model openai/whisper-tiny --steps inference --seconds 2",
    "model-smollm": (
        f"--model HuggingFaceTB/SmolLM2-135M-Instruct {_TEXT} --length 4096"
        " --steps inference decoding"
    ),
    "gpu": "--device cuda",
}
_BENCH = "fastattn bench"
# The command of each run.
RUNS = {
    **{
        f"job-{job}": f"python -m benchmarks.whole_models {job}"
        for job in ("rerank", "embed", "finetune", "decode", "small")
    },
    **{script: f"python -m benchmarks.{script}" for script in ("flex", "calls", "dropin")},
    **{name: f"{_BENCH} {arguments}" for name, arguments in _BENCH_RUNS.items()},
}


def measure(name: str, folder: Path, extra: Sequence[str]) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        arguments = [*shlex.split(RUNS[name]), *extra, "--json", f"{scratch}/run.json"]
        for index, argument in enumerate(arguments):
            if argument.startswith("docs/"):
                arguments[index] = str(ROOT / argument)
            elif argument.endswith(".png"):  # the page draws its own pictures, from the JSON
                arguments[index] = f"{scratch}/{argument}"
        if RUNS[name].startswith(_BENCH):
            status = cli.main(arguments[1:])
        else:
            status = subprocess.call([sys.executable, *arguments[1:]], cwd=ROOT)
        if status != 0:
            return False
        report = Report.load(Path(scratch, "run.json"))
    report.arguments = f"{RUNS[name]} {shlex.join(extra)}".strip()
    _keep(report, folder, name)
    return True


def _keep(report: Report, folder: Path, name: str) -> None:
    folder /= page.folder_of(report)
    folder.mkdir(exist_ok=True)
    report.save(folder / f"{name}.json")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("runs", nargs="*", help=f"of {', '.join(RUNS)}, or job, cpu or model; default: all but gpu")
    add("--render", action="store_true", help="measure nothing; only rewrite the pages")
    add("--gpu-json", type=Path, metavar="FILE", help="take the GPU run from there, and render")
    add("--extra", default="", help="more arguments for each run, as --extra='--seconds 5'")
    add("--page", type=Path, default=ROOT / "docs" / "benchmarks.md")
    args = parser.parse_args(argv)
    groups = {run: {run, run.split("-")[0]} for run in RUNS}
    if unknown := set(args.runs).difference(*groups.values()):
        parser.error(f"no run is called {', '.join(sorted(unknown))}")
    names = [run for run in RUNS if groups[run] & set(args.runs)]
    if not (args.runs or args.render or args.gpu_json):
        names = [run for run in RUNS if run != "gpu"]

    folder = args.page.with_suffix("")
    folder.mkdir(parents=True, exist_ok=True)
    if args.gpu_json:
        try:
            report = Report.load(args.gpu_json)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        if report.device != "cuda":
            parser.error(f"{args.gpu_json} was not measured on a GPU")
        _keep(report, folder, "gpu")
    failed = []
    for name in [] if args.render else names:
        began = time.monotonic()
        failed += [] if measure(name, folder, shlex.split(args.extra)) else [name]
        print(f"\n== {name} took {time.monotonic() - began:.0f} s\n", flush=True)
    page.write(args.page, folder, RUNS)
    if failed:
        print(f"these runs failed, and keep their old figures: {' '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
