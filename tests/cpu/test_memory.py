"""Each of these needs a process of its own, to measure or limit its memory."""

import subprocess
import sys
import textwrap

import pytest

from tests.targets.cpu import installed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

PRELUDE = """
import pathlib, re, resource, torch, fastattn
from fastattn.core.arguments import build_problem
from fastattn.backends import cpu
from fastattn.core.problem import Wanted

def megabytes(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(field + r":\\s*(\\d+)", status)[1]) / 1024
"""


def run(code):
    installed()
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


# What is allocated does not depend on the window, which only saves time.
@pytest.mark.parametrize("window", [(100, 100), pytest.param(None, marks=pytest.mark.full)])
def test_a_long_training_step_adds_under_64_megabytes(window):
    added = run(f"""
        torch.set_num_threads({8 if window else 2})
        def step(length):
            q, k, v = (torch.ones(1, 2, length, 64, requires_grad=True) for _ in range(3))
            d_out = torch.ones_like(q)
            before = megabytes("VmRSS")
            out = fastattn.attention(q, k, v, dropout_p=0.1, window={window})
            torch.autograd.grad(out, (q, k, v), d_out)
            return megabytes("VmHWM") - before - 4 * q.nbytes / 2**20
        step(1)
        print(step(32768))
    """)
    assert float(added) < 64


def test_running_out_of_memory_is_an_exception():
    """The limit leaves room for the 16-bit gradient, and none for its sums in fp32."""
    printed = run("""
        torch.set_num_threads(1)
        q = torch.ones(1, 1, 1, 512).half()
        k = q.expand(1, 1, 2**18, 512)
        problem = build_problem(q, k, k, window=(9, 0))
        result = cpu.forward(problem, with_stats=True)
        limit = int((megabytes("VmSize") + 400) * 2**20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        try:
            cpu.backward(problem, result, q, None, Wanted(False, True, False, False, False, False))
        except MemoryError:
            print(cpu.forward(problem, with_stats=False).out.mean().item())
    """)
    assert float(printed) == 1


def test_memory_follows_the_tokens_of_an_uneven_batch_at_64_threads():
    """Sums as long as the longest sequence for each one would take gigabytes."""
    added = run("""
        torch.set_num_threads(64)
        def step(longest, short):
            edges = torch.tensor([0, longest] + [2] * short).cumsum(0)
            x = torch.ones(int(edges[-1]), 2, 16)
            for shape in (1, 1, 1, longest), (1, 1, longest, 1), (short + 1, 1, 1, 1):
                bias = torch.zeros(shape, requires_grad=True)
                out = fastattn.varlen_attention(x, x, x, edges, edges, bias=bias, window=(64, 0))
                out.sum().backward()
            # One query over many keys, which are split.
            keys = edges + (edges > 0) * 25 * longest
            queries = edges - (edges > 0) * (longest - 1)
            k = x[:1].expand(int(keys[-1]), 2, 16)
            fastattn.varlen_attention(x[longest - 1 :], k, k, queries, keys)
        step(300, 100)
        before = megabytes("VmRSS")
        step(8000, 20_000)
        print(megabytes("VmHWM") - before)
    """)
    assert float(added) < 100
