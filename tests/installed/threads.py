"""Checks, on Linux, that the CPU kernels do their work on the threads that torch has started."""

import os
import time
from pathlib import Path

import torch


def seconds_by_thread():
    fields = {t.name: (t / "stat").read_text().rpartition(")")[2].split() for t in TASKS.iterdir()}
    return {t: (int(f[11]) + int(f[12])) / os.sysconf("SC_CLK_TCK") for t, f in fields.items()}


def openmp_runtimes():
    mapped = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    return {path for path in mapped if path.name.startswith(("libgomp", "libomp", "libiomp"))}


TASKS = Path("/proc/self/task")
assert os.environ["OMP_WAIT_POLICY"] == "passive"  # or an idle thread would spin, and look busy
torch.set_num_threads(2)
q = torch.randn(1, 8, 1024, 64).tanh()
torchs_threads, torchs_runtimes = set(seconds_by_thread()), openmp_runtimes()

import fastattn  # noqa: E402

fastattn.attention(q, q, q, backend="cpu")
before, start = seconds_by_thread(), time.process_time()
while (total := time.process_time() - start) < 0.6:
    fastattn.attention(q, q, q, backend="cpu")
after = seconds_by_thread()

second, first = sorted(after[thread] - before[thread] for thread in torchs_threads)[-2:]
assert second > 0.1 * total, (first, second, total)
assert first + second > 0.85 * total, (first, second, total)
assert openmp_runtimes() == torchs_runtimes
