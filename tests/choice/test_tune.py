"""`fastattn tune`, with Triton's interpreter standing in for a card."""

from dataclasses import replace

import pytest
import torch

import fastattn
from fastattn.backends import cards, choice, triton, tuning
from fastattn.backends.tuning import MeasuredTiles, Tuning
from fastattn.bench import measure, tune
from fastattn.bench.results import Cell, Row
from fastattn.cli import bench, main
from fastattn.cli.tune import _INTERPRETER as CARD
from tests.choice.stand_ins import forget
from tests.targets.triton import activate

ARGUMENTS = ["tune", "--device", "cpu", "--head-dims", "64"]


@pytest.fixture(autouse=True)
def _little_work(monkeypatch):
    monkeypatch.setattr(tune, "_EFFORT", replace(tune._EFFORT, rounds=1))
    monkeypatch.setattr(tune, "SLOTS", [("decode", False)])
    monkeypatch.setattr(tune, "SLOTS_WITH_OPTIONS", [])
    with activate(interpreted=True):
        yield


@pytest.mark.full
def test_the_whole_command_in_its_workers(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tune, "SLOTS", [("backward", False)])
    tile_jobs = tune.tile_jobs
    monkeypatch.setattr(tune, "tile_jobs", lambda *args: tile_jobs(*args)[:4])
    assert main([*ARGUMENTS, "--json", str(tmp_path / "copy.json")]) == 0
    output = capsys.readouterr().out
    assert "Rejected" not in output
    assert str(tuning.path_for(CARD)) in output
    assert (tmp_path / "copy.json").read_bytes() == tuning.path_for(CARD).read_bytes()
    tuned = Tuning.load(tmp_path / "copy.json")
    assert len({timing.kind for timing in tuned.timings}) == 4 * 2 + 2
    assert all(set(timing.seconds) == {"torch", "triton"} for timing in tuned.timings)


def test_wrong_tiles_and_kernels_are_left_out_and_the_choice_follows_the_rest(monkeypatch, capsys):
    """Only one candidate is right, and no causal call is."""
    from fastattn.kernels import tiles

    slot, forward = tiles.Slot("interpreter", 2, 64, "decode"), triton.forward
    sound = tiles.candidates(slot)[1]

    def planted(problem, with_stats):
        result = forward(problem, with_stats)
        is_wrong = tiles.choose(slot) != sound if problem.max_q == 1 else problem.right == 0
        return result._replace(out=result.out + is_wrong)

    monkeypatch.setattr(triton, "forward", planted)
    monkeypatch.setattr(bench, "measured", lambda jobs, *_: map(measure.measure, jobs))
    other_width = MeasuredTiles("interpreter", 2, 128, "forward", False, 64, 64, 4, 2)
    Tuning(CARD, {}, [other_width], []).save(tuning.path_for(CARD))

    assert main(ARGUMENTS) == 1
    output = capsys.readouterr().out
    assert output.count("Rejected") == len(tiles.candidates(slot)) - 1
    assert "triton is left out for causal" in output
    forget()
    tuned = tuning.for_card(CARD)
    assert tuned.tiles == [other_width, (*slot, *sound)]
    causal = tuning.kind_of("causal", torch.bfloat16, 64, False, False)
    assert (tuned.ranking(causal), tuned.least_scores(causal)) == ([], float("inf"))

    monkeypatch.setattr(cards, "at", lambda device: CARD)
    monkeypatch.setattr(choice, "_MEANS_THE_CPU", ())
    q = torch.zeros(1, 1, 1, 64, dtype=torch.bfloat16)
    why = fastattn.explain(q, q, q).why
    assert "fastattn tune measured it" in why
    assert "{}x{} tiles".format(*sound) in why
    monkeypatch.setattr(triton, "forward", forward)
    q = torch.zeros(1, 1, 20, 64, dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match="fastattn tune found it wrong"):
        assert fastattn.explain(q, q, q, causal=True).backend == "reference"


@pytest.mark.parametrize(("done", "works"), [(0, []), (3, ["dense"]), (4, ["dense", "causal"])])
def test_a_run_that_is_cut_short_keeps_its_tiles_and_each_kind_that_it_finished(
    done, works, monkeypatch
):
    def measured(jobs, *_):
        is_timing = len(jobs[0].steps) > 1
        for n, job in enumerate(jobs):
            if is_timing and n == done:
                raise SystemExit
            cells = {"torch": Cell(samples=[1.0]), "triton": Cell(samples=[1 / (n + 1)])}
            yield [Row("", "", "", job.steps[0], cells, workload=job.workload)]

    monkeypatch.setattr(bench, "measured", measured)
    monkeypatch.setitem(tune.SIZES, "cpu", tune.Sizes([(2, 1, 20, 20)] * 2, [(2, 1, 1, 20)]))
    with pytest.raises(SystemExit):
        main(ARGUMENTS)
    stored = Tuning.load(tuning.path_for(CARD))
    assert len(stored.tiles) == 1
    assert [timing.kind.work for timing in stored.timings] == [w for w in works for _ in range(2)]


def test_the_tables_tiles_stay_unless_others_clearly_win():
    jobs = tune.tile_jobs(Tuning(CARD, {}, [], []), torch.device("cpu"), "bfloat16", 64)[:3]

    def best(*pairs):
        cells = [{"torch": Cell(samples=[a]), "triton": Cell(samples=[b])} for a, b in pairs]
        return tune.best_tiles(jobs, [Row("", "", "", "", each) for each in cells])

    assert best((1, 1), (1, 0.99), (1, 2)) == []
    assert best((1, 1), (1, 0.9), (2, 1.5)) == jobs[2].tuned.tiles


def test_it_says_so_when_there_is_no_gpu(capsys):
    assert main(["tune"]) == 1
    assert "sees 0 GPUs" in capsys.readouterr().err
