from dataclasses import replace
from unittest import mock

import pytest
import torch

import fastattn
from fastattn.bench import contenders, machine, measure, sides, tables, timing, workloads
from fastattn.bench.inputs import make_inputs
from fastattn.bench.results import BenchReport, Cell, Row
from fastattn.bench.workloads import Workload

CPU = torch.device("cpu")
SMALL = Workload("small", 2, 2, 48, 48, 16)


def run(workload, names):
    return measure.measure(measure.Job(workload, names, CPU, timing.Effort(rounds=2)))


@pytest.fixture(scope="module", autouse=True)
def _peers_processes():
    with sides.ending_processes():
        yield


@pytest.mark.parametrize("table", ["CPU", "GPU", "SWEEP"])
def test_every_workload_runs_and_agrees(table, cpu):
    for workload in getattr(workloads, table):
        small = replace(workload.capped(40), heads=2 * workload.group)
        with mock.patch.object(cpu, "forward", wraps=cpu.forward) as forward:
            rows = run(small, ["cpu", "naive"])
        assert forward.called
        assert [row.step for row in rows] == ["forward", "forward+backward"][: 1 + small.backward]
        for row in rows:
            assert row.timed == ["torch", "cpu", "naive"], (row.name, row.cells)
            assert row.chosen == "cpu"


@pytest.mark.parametrize(
    ("workload", "spoil"),
    [
        (replace(SMALL, mask="padding"), {"mask": None}),
        (replace(SMALL, causal=True), {"q_offset": 1}),
        (replace(SMALL, dropout=0.1), {"dropout_p": 0.0}),
        (replace(SMALL, dropout=0.1), {"dropout_p": 0.3}),
        (replace(SMALL, dtype="bfloat16"), {"kv_lengths": [47, 47]}),
    ],
)
def test_a_wrong_result_is_not_timed(workload, spoil, monkeypatch):
    attention = fastattn.attention
    monkeypatch.setattr(fastattn, "attention", lambda *qkv, **kw: attention(*qkv, **kw | spoil))
    for row in run(workload, ["cpu"]):
        assert (row.cells["cpu"].status, row.timed) == ("disagrees", ["torch"])


def test_a_wrong_gradient_is_not_timed(cpu, monkeypatch):
    backward = cpu.backward

    def spoilt(*arguments):
        gradients = backward(*arguments)
        return gradients._replace(k=gradients.k * torch.nan)

    monkeypatch.setattr(cpu, "backward", spoilt)
    forward, training = run(SMALL, ["cpu"])
    assert "cpu" in forward.timed
    assert "gradient of k" in training.cells["cpu"].note


def test_each_way_of_not_running_shows_as_such(cpu, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda device: 1000)
    monkeypatch.setattr(cpu, "forward", mock.Mock(side_effect=RuntimeError("broken\nkernel")))
    with mock.patch.dict("sys.modules", {"zentorch": None, "fastattn.bench.peers.zentorch": None}):
        row = run(SMALL, ["cpu", "naive", "cudnn", "zentorch", "reference"])[0]
    statuses = [cell.status for cell in row.cells.values()]
    assert statuses == ["ok", "failed", "unable", "unable", "absent", "ok"]
    (table,) = tables.tables(BenchReport("cpu", {}, rows=[row]))
    shown = dict(zip(table.header, table.lines[0], strict=True))
    words = [shown[f"{name} ms"] for name in ("fastattn", "naive", "zentorch")]
    assert words == ["FAILED", "n/a", "absent"]
    assert "cpu: RuntimeError: broken kernel (small)" in table.notes


@pytest.mark.parametrize(
    ("peer", "changes"),
    [
        ("onnx", {"mask": "padding"}),
        ("onnx-gqa", {"causal": True}),
        ("onnx-gqa", {"queries": 1}),
        ("openvino", {"mask": "window"}),
        ("openvino", {"causal": True}),
        ("openvino-int8", {"queries": 1, "keys": 4096}),
    ],
)
def test_the_optional_peers_agree(peer, changes):
    (row,) = run(replace(SMALL, heads=4, group=2, backward=False, **changes), [peer])
    cell = row.cells[peer]
    if cell.status == "absent":
        pytest.skip(cell.note)
    assert peer in row.timed, cell
    assert peer.split("-")[0] in sides._processes
    assert peer != "openvino-int8" or cell.error > 1e-3  # so its cache really has 8 bits


def test_two_peers_share_their_librarys_process():
    pytest.importorskip("onnxruntime")
    (row,) = run(replace(SMALL, mask="padding", backward=False), ["onnx", "onnx-gqa"])
    assert [row.cells[name].status for name in ("onnx", "onnx-gqa")] == ["ok", "unable"]


def test_the_reference_judges_where_torch_does_not_fit(monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda device: 1000)
    assert run(replace(SMALL, value_dim=8), ["cpu"])[1].timed == ["cpu"]


@pytest.mark.parametrize("mask", [None, "padding", "window", "documents", "prefix", "random"])
def test_flops_count_the_visible_scores(mask):
    x = make_inputs(replace(SMALL, mask=mask, causal=mask is None, value_dim=8), CPU, False)
    visible = fastattn.attention_weights(x.q, x.k, **x.options).count_nonzero().item()
    assert x.flops() == pytest.approx(2 * visible * (16 + 8))


def test_the_share_of_the_limit_that_binds():
    report = BenchReport("cpu", {"threads": "2"}, peak_flops=100e9, bandwidth=10e9)
    row = Row("row", "", "float32", "forward", {"cpu": Cell(samples=[1.0])}, flops=40e9)
    assert report.share_of_limit(row, "cpu") == (0.4, "peak")
    assert report.share_of_limit(replace(row, traffic=6 * 10**9), "cpu") == (0.6, "bandwidth")
    one_thread = replace(row, workload=replace(SMALL, threads=1))
    assert report.share_of_limit(one_thread, "cpu") == (0.8, "peak")


def test_peak_memory_sees_what_was_freed_again():
    _, peak = machine.with_peak_memory(lambda: torch.ones(10**7).sum(), CPU)
    if peak is None:
        pytest.skip("this system does not tell")
    assert 36e6 < peak < 50e6


def test_rows_are_picked_by_name_first_words_or_glob():
    def picked(*patterns):
        return [workload.name for workload in workloads.pick(workloads.GPU, patterns)]

    assert picked("dense-512", "window-8192-d64") == [
        "dense-512-d64",
        "dense-512-d128",
        "window-8192-d64",
    ]
    assert picked("rel*-d128") == ["relative-2048-d128"]
    with pytest.raises(ValueError, match="no workload matches 'den'"):
        picked("den")


@pytest.mark.parametrize("mask", ["padding", "window", "documents"])
def test_flex_gets_the_block_mask_that_torch_would_build(mask):
    from torch.nn.attention.flex_attention import create_block_mask

    from fastattn.bench.peers import flex

    x = make_inputs(replace(SMALL, queries=512, keys=512, mask=mask), CPU, False)
    ours = flex._block_mask(x)()
    theirs = create_block_mask(ours.mask_mod, len(x.mask), None, 512, 512, "cpu")
    for name in [f"{kind}_{part}" for kind in flex._LISTS for part in ("num_blocks", "indices")]:
        assert torch.equal(getattr(ours, name), getattr(theirs, name)), name


@pytest.mark.full
@pytest.mark.parametrize("peer", contenders.OPTIONAL)
def test_an_optional_peer_agrees_wherever_it_runs(peer):
    table = workloads.pick(workloads.CPU, ["padded"] if peer == "flex" else [])
    cells = [row.cells[peer] for w in table for row in run(w.capped(128), [peer])]
    if cells[0].status == "absent":
        pytest.skip(cells[0].note)
    assert {cell.status for cell in cells} == {"ok", "unable"}, cells
