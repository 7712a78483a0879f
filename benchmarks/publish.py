"""Measures the suites, and rewrites the benchmark pages and the README's chart from their samples.

Each suite has a file in its machine's folder of docs/benchmarks/, which is replaced only when the
suite succeeds. So a run on another processor or card adds a page.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import page
from benchmarks.contest import Texts
from benchmarks.suites import SUITES
from fastattn.bench.results import BenchReport

ROOT = Path(__file__).resolve().parent.parent


def measure(suite: str, data: Path | None) -> BenchReport | None:
    """In a new process, so that no suite runs on what another has left behind."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "report.json")
        options = ["--json", file, *(["--data", data.resolve()] if data else [])]
        status = subprocess.call([sys.executable, "-m", "benchmarks", suite, *options], cwd=ROOT)
        return None if status else BenchReport.load(file)


def keep(report: BenchReport, folder: Path, suite: str) -> None:
    folder /= page.folder_of(report)
    folder.mkdir(parents=True, exist_ok=True)
    report.save(folder / f"{suite}.json")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", help=f"of {', '.join(SUITES)}; default: all but gpu")
    add("--data", type=Path, metavar="FOLDER", help=f"Multi30K's {', '.join(Texts.FILES)}")
    add("--render", action="store_true", help="measure nothing; only rewrite the pages")
    add("--gpu-json", type=Path, metavar="FILE", help="take the GPU suite from there, and render")
    add("--page", type=Path, default=ROOT / "docs" / "benchmarks.md")
    args = parser.parse_args(argv)
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(sorted(unknown))}")
    suites = args.suites or [suite for suite in SUITES if suite != "gpu"]
    if args.render or args.gpu_json:
        suites = []
    if missing := Texts(args.data).missing(suites):
        parser.error(missing)

    folder, failed = args.page.with_suffix(""), []
    if args.gpu_json:
        try:
            report = BenchReport.load(args.gpu_json)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        if report.device != "cuda":
            parser.error(f"{args.gpu_json} was not measured on a GPU")
        keep(report, folder, "gpu")
    for suite in suites:
        if report := measure(suite, args.data):
            keep(report, folder, suite)
        else:
            failed.append(suite)
    page.write(args.page, folder)
    if failed:
        print(f"these failed, and keep their old figures: {' '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
