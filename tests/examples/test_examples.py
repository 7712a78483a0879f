"""Each program in examples/ runs on our kernels, and gives a sensible result."""

import re
import runpy
import sys
from pathlib import Path

import numpy
import pytest
import torch

import fastattn

ROOT = Path(__file__).resolve().parents[2]
FACTS = """\
The lighthouse on the northern cape was built in 1871, and its keeper was called Martha.

Bread needs flour, water, salt and yeast, and some bakers let the dough rise overnight in a cold
room, because a slow rise gives it more flavour and a better crust than a quick one does.

Cats sleep a lot.
"""

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="some would move to the GPU")


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments, converted=True):
        with monkeypatch.context() as patches, fastattn.report() as report:
            patches.setattr(sys, "argv", [name, *map(str, arguments)])
            if not converted:
                patches.setattr(fastattn, "patch", lambda model, **_: model)
            run.names = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
        assert ("cpu" in {call.backend for call in report.calls}) == converted
        return capsys.readouterr().out.splitlines()

    return run


@pytest.fixture
def facts(tmp_path):
    (tmp_path / "facts.txt").write_text(FACTS)
    return tmp_path / "facts.txt"


def test_every_example_has_a_test_and_is_listed():
    listing = (ROOT / "examples" / "README.md").read_text()
    for file in (ROOT / "examples").glob("*.py"):
        assert f"test_{file.stem}" in globals()
        assert f"({file.name})" in listing


@pytest.mark.hub
def test_rerank(run, facts):
    ours, stock = (run("rerank", "How is bread made?", facts, converted=x) for x in (True, False))
    assert "Bread needs" in ours[0]
    scores = [[float(line.split()[0]) for line in lines] for lines in (ours, stock)]
    assert scores[0] == pytest.approx(scores[1], abs=0.011)


@pytest.mark.hub
@pytest.mark.full
def test_chat(run, facts):
    questions = "What does bread need?", "When was the lighthouse built?"
    both = run("chat", facts, *questions, "--max-new-tokens", 20)
    alone = run("chat", facts, questions[1], "--max-new-tokens", 20, converted=False)
    assert both[1 - len(alone) :] == alone[1:]
    assert "1871" in " ".join(alone[1:])
    cached, total = map(int, re.findall(r"\d+", both[-len(alone)]))
    assert total - 20 < cached < total


def test_train_gpt(run, facts):
    lines = run("train_gpt", facts, "--steps", 12, "--length", 128)
    first, last = (float(line.split()[-1]) for line in lines[:2])
    assert last < first / 2
    model = run.names["model"]
    assert model.layers[0].by_distance.grad.any()
    one, other = model(torch.tensor([list(b"ab\n\ncd"), list(b"xy\n\ncd")]))
    torch.testing.assert_close(one[3:], other[3:])


@pytest.mark.hub
@pytest.mark.full
def test_diffusion(run, tmp_path):
    from PIL import Image

    run("diffusion", tmp_path / "ours.png", "--steps", 2)
    run("diffusion", tmp_path / "stock.png", "--steps", 2, converted=False)
    ours, stock = (numpy.array(Image.open(tmp_path / f"{x}.png"), int) for x in ("ours", "stock"))
    assert ours.std() > 1
    assert abs(ours - stock).max() <= 1


@pytest.mark.hub
@pytest.mark.full
def test_translate(run):
    assert run("translate", "The house is wonderful.") == ["Das Haus ist wunderbar."]


@pytest.mark.hub
@pytest.mark.full
def test_export(run, tmp_path):
    lines = run("export", tmp_path / "encoder.onnx")
    assert float(lines[-1].split()[-1]) < 1e-4
