from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastattn
from fastattn.autograd import function
from fastattn.backends import cpu
from fastattn.conformance import Case, CaseInputs, Limits, make_call, random_case, verify
from fastattn.core.arguments import Packing
from tests.cpu.helpers import each_fast_set, kernel_threads

pytestmark = [each_fast_set, pytest.mark.usefixtures("launches")]

# Batch, heads, key heads, queries and keys. With two or three threads, each is divided differently.
SHAPES = {
    "rounds": (1, 1, 1, 600, 900),
    "rounds-over-a-group": (1, 4, 1, 150, 900),
    "keys-only": (1, 2, 1, 5, 900),
    "queries-only": (1, 2, 1, 400, 50),
    "uneven-batch": (3, 1, 1, 200, 300),
}
FEATURES = [
    (("causal", "on"), ("relative_bias", "near"), ("sinks", "on"), ("dropout_p", "on")),
    (("layout", "packed"), ("q_lengths", "on"), ("mask", "keys")),
    *((("bias", kind),) for kind in ("shared", "heads", "keys", "queries", "min")),
]


def case_of(shape, features, dtype):
    return Case(dtype, *SHAPES[shape], 16, 24 if dtype == torch.float16 else 16, features)


def results(call):
    problem = call.problem()
    out = function.run(problem)
    trained = [t for t in problem[:6] if t is not None and t.requires_grad]
    return out, *torch.autograd.grad(out, trained, call.d_out)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("features", FEATURES, ids=lambda features: "=".join(features[0]))
def test_each_division_is_right_and_repeats(shape, features):
    turn = FEATURES.index(features) + list(SHAPES).index(shape)
    call = make_call(case_of(shape, features, (torch.float32, torch.float16)[turn % 2]))
    with kernel_threads(3 if turn % 3 == 0 else 2):
        verify(call, "cpu")
        runs = []
        for _ in range(3):
            torch.manual_seed(0)
            runs.append(results(call))
    assert all(all(map(torch.equal, runs[0], run)) for run in runs[1:])


@pytest.mark.parametrize(
    "seed", [s if s < 8 else pytest.param(s, marks=pytest.mark.full) for s in range(120)]
)
def test_any_number_of_threads(seed):
    with kernel_threads((2, 3, 5, 16)[seed % 4]):
        verify(make_call(random_case(Limits(head_dim=96, heads=4), 1000 + seed)), "cpu")


@pytest.mark.parametrize(
    "layout", [(), (("layout", "paged"),), (("strides", "blhd"),)], ids=["dense", "paged", "blhd"]
)
def test_a_decoding_step_splits_its_keys(layout):
    features = (("frozen", "all"), ("mask", "keys"), ("sinks", "on"), *layout)
    with kernel_threads(8):
        verify(make_call(Case(torch.float32, 1, 24, 12, 2, 1500, 16, 16, features)), "cpu")


def test_python_threads_do_not_disturb_each_other():
    calls = [make_call(case_of(shape, (("mask", "blocks"),), torch.float32)) for shape in SHAPES]
    with kernel_threads(2):
        alone = [results(call) for call in calls]
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(results, calls * 4))
    for found, expected in zip(together, alone * 4, strict=True):
        assert all(map(torch.equal, found, expected))


def test_the_jobs_of_an_uneven_batch_do_not_grow_with_the_threads():
    def jobs(threads):
        edges = torch.tensor([0, 4000] + [2] * 5000).cumsum(0)
        x = torch.ones(14000, 1, 8, requires_grad=True)
        before = cpu._extension().jobs_run()
        with kernel_threads(threads):
            fastattn.varlen_attention(x, x, x, edges, edges, causal=True).sum().backward()
        return cpu._extension().jobs_run() - before

    assert jobs(64) < 2 * jobs(1)


@pytest.mark.parametrize(
    ("dtype", "name", "shape"),
    [
        (torch.float16, "relative_bias", (2, 9)),
        (torch.float32, "bias", (1, 1, 1, 700)),
        (torch.float32, "bias", (1, 2, 700, 1)),
        (torch.float32, "bias", (6, 1, 1, 1)),
    ],
)
def test_an_uneven_batch_runs_in_passes(dtype, name, shape):
    edges = torch.tensor([0, 2, 700, 0, 150, 1, 40]).cumsum(0)
    q, k, v = (torch.randn(1, h, 893, 16, dtype=dtype, requires_grad=True) for h in (2, 1, 1))
    options = {name: torch.randn(shape, requires_grad=True), "causal": True}
    with kernel_threads(64):
        verify(CaseInputs(q, k, v, options, Packing(edges, edges), use_lse=True), "cpu")
