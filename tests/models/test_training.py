import dataclasses
import itertools
import signal
import subprocess
import sys
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from fastattn.cli import main
from fastattn.models import TextModel, Transformer
from fastattn.models.io import checkpoint
from fastattn.models.training import loss, runs, settings
from fastattn.models.training.optimizers import Muon
from tests.models.toys import VERSION_1, made_up_text, same_weights, train_command

TEXT, VALIDATION = made_up_text(200), made_up_text(10, seed=1)
QUICK = {"preset": "tiny", "batch_tokens": 200, "dropout_epochs": 0}


def train(folder, interrupt_at=None, text=TEXT, **options):
    seen = []

    def report(status):
        seen.append(status)
        if status.position.step == interrupt_at:
            signal.raise_signal(signal.SIGINT)

    assert runs.train(text, VALIDATION, folder, report=report, **options) == (not interrupt_at)
    return seen


def load(folder):
    return Transformer.from_pretrained(folder)


def share_right(folder, **options):
    text = made_up_text(50, seed=2)
    outputs = TextModel.from_pretrained(folder, **options).generate(text.sources)
    return sum(a == b for a, b in zip(outputs, text.targets, strict=True)) / 50


@given(st.integers(1, 600), st.booleans(), st.sampled_from([0.0, 0.1]))
def test_the_chunked_loss_is_cross_entropy(rows, with_bias, smoothing):
    shapes = [(rows, 3), (11, 3), (11,)][: 2 + with_bias]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    labels, operands = torch.randint(11, (rows,)), [*inputs, None][:3]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loss, "_CPU_LOGITS", 1)
        found = loss.smoothed_loss(*operands, labels, smoothing)
    expected = functional.cross_entropy(
        functional.linear(*operands), labels, reduction="sum", label_smoothing=smoothing
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(3 * y, inputs) for y in (found, expected)))


@pytest.mark.parametrize("shape", [(8, 20), (20, 8)])
def test_muon_evens_out_the_gradients_singular_values(shape):
    u, _, vt = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix, idle = (torch.zeros(shape, requires_grad=True) for _ in range(2))
    matrix.grad, idle.grad = u * torch.logspace(-3, -4.5, 8) @ vt, torch.zeros(shape)
    optimizer = Muon([matrix, idle], weight_decay=0)
    optimizer.param_groups[0]["lr"] = 1
    optimizer.step()
    along = (u.T @ -matrix @ vt.T).diagonal()
    assert 0 < along.max() < 2 * along.min()
    assert along.norm().item() == pytest.approx(Muon.UPDATE_RMS * 160**0.5, rel=1e-4)
    assert not idle.any()


def test_a_tiny_model_learns_through_a_kill_as_an_unbroken_run_does(tmp_path):
    command = train_command(tmp_path, "--preset", "tiny", "--steps", 80, count=2000)
    child = subprocess.Popen([sys.executable, "-m", "fastattn", *command, "--save-seconds", "0.01"])
    folder = tmp_path / "run"

    def step():
        started = (folder / checkpoint.MANIFEST).exists()
        return checkpoint.read(folder).training["position"]["step"] if started else 0

    try:
        while child.poll() is None and step() < 5:
            time.sleep(0.05)
    finally:
        child.kill()
        child.wait()
    assert 5 <= step() < 80
    assert main([*command, "--resume"]) == 0
    assert main([*command, "--out", str(tmp_path / "unbroken")]) == 0
    assert same_weights(load(folder), load(tmp_path / "unbroken"))
    assert share_right(folder) >= 0.9


@pytest.mark.parametrize("options", [{"optimizer": "adamw"}, {"bf16": True, "dropout_epochs": 2}])
def test_ctrl_c_saves_and_the_resumed_run_is_the_unbroken_one(tmp_path, options):
    handler = signal.getsignal(signal.SIGINT)  # Not the default one in a shell's background job.
    unbroken = train(tmp_path / "a", epochs=2.5, **QUICK | options)
    first = train(tmp_path / "b", interrupt_at=2, epochs=2.5, **QUICK | options)
    rest = train(tmp_path / "b", resume=True)
    assert [s.loss for s in first + rest] == [s.loss for s in unbroken]
    assert same_weights(load(tmp_path / "a"), load(tmp_path / "b"))
    assert signal.getsignal(signal.SIGINT) is handler
    assert train(tmp_path / "b", resume=True) == []


def test_minutes_count_across_a_resume_and_set_the_schedule(tmp_path, monkeypatch):
    clock, step = itertools.count(), runs.Trainer.step
    rates, now = [], [0]

    def six_seconds(trainer):
        rates.append(trainer.learning_rate())
        now[0] = 6 * (next(clock) + 1)
        return step(trainer)

    monkeypatch.setattr(runs.Trainer, "step", six_seconds)
    monkeypatch.setattr(runs, "monotonic", lambda: now[0])
    options = QUICK | {"minutes": 1, "learning_rate": 0.008, "warmup": 0.2}
    train(tmp_path / "a", **options)
    assert rates == pytest.approx([0, 4e-3, 8e-3, 7e-3, 6e-3, 5e-3, 4e-3, 3e-3, 2e-3, 1e-3])
    train(tmp_path / "b", interrupt_at=4, **options)
    train(tmp_path / "b", resume=True)
    assert rates[10:] == rates[:10]
    assert same_weights(load(tmp_path / "a"), load(tmp_path / "b"))


def test_a_run_is_never_overwritten_or_resumed_as_another(tmp_path):
    with pytest.raises(FileNotFoundError, match="no run to resume"):
        train(tmp_path, resume=True)
    train(tmp_path, steps=1, **QUICK)
    before = {path: path.read_bytes() for path in tmp_path.glob("[!.]*")}
    with pytest.raises(FileExistsError, match="add --resume"):
        train(tmp_path, steps=1, **QUICK)
    with pytest.raises(ValueError, match="batch_tokens 200, and cannot resume with 50"):
        train(tmp_path, resume=True, batch_tokens=50)
    with pytest.raises(ValueError, match="not the text that"):
        train(tmp_path, resume=True, text=made_up_text(201))
    assert before == {path: path.read_bytes() for path in tmp_path.glob("[!.]*")}


def test_a_diverged_step_is_never_saved(tmp_path, monkeypatch):
    train(tmp_path, steps=2, **QUICK)
    before, smoothed = load(tmp_path), loss.smoothed_loss
    monkeypatch.setattr(loss, "smoothed_loss", lambda *args: smoothed(*args) * torch.nan)
    with pytest.raises(RuntimeError, match="diverged at step 3"):
        train(tmp_path, resume=True, steps=4)
    assert same_weights(load(tmp_path), before)


def test_fine_tuning_learns_new_tokens_and_keeps_its_prefix(tmp_path):
    text = TEXT._replace(targets=["Z!"] * 200)
    options = {"prefix": "dog ", "learning_rate": 0.03, "batch_tokens": 100}
    train(tmp_path, text=text, start_from=str(VERSION_1), steps=30, **options)
    tuned = TextModel.from_pretrained(tmp_path)
    assert tuned.generate(["red cat"]) == ["Z!"]
    assert tuned.model.generation_config.prefix == "dog "


@pytest.mark.hub
@pytest.mark.full
def test_a_published_model_can_be_fine_tuned(tmp_path):
    options = {"prefix": "translate English to German: ", "learning_rate": 1e-6}
    train(tmp_path, text=made_up_text(2), start_from="google-t5/t5-small", steps=1, **options)
    assert TextModel.from_pretrained(tmp_path).generate(["Good morning."]) == ["Guten Morgen."]


def test_presets_survive_being_stored():
    for name in settings.PRESETS:
        chosen = settings.for_new_run({"preset": name, "minutes": 15}, on_gpu=False)
        assert (chosen.minutes, chosen.epochs) == (15, None)
        assert settings.TrainingSettings(**dataclasses.asdict(chosen)) == chosen


@pytest.mark.parametrize("batch_tokens", [60, pytest.param(1, marks=pytest.mark.full)])
def test_torchrun_learns_what_one_process_does(tmp_path, batch_tokens):
    """With batches of one pair, the second process has nothing to learn from."""
    options = ["--preset", "tiny", "--steps", 4, "--dropout", 0, "--batch-tokens", batch_tokens]
    command = train_command(tmp_path, *options)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    local = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    subprocess.run([*torchrun, *local, "-m", "fastattn", *command], check=True, timeout=300)
    assert main([*command, "--out", str(tmp_path / "alone")]) == 0
    both, alone = (checkpoint.read(tmp_path / name) for name in ("run", "alone"))
    assert both.training["position"]["tokens"] == alone.training["position"]["tokens"]
    torch.testing.assert_close(
        both.training["validations"], alone.training["validations"], rtol=1e-4, atol=0
    )


@pytest.mark.gpu
@pytest.mark.parametrize("bf16", [False, True])
def test_training_and_generation_on_a_gpu(tmp_path, bf16):
    options = {"text": made_up_text(2000), "device": "cuda", "preset": "tiny", "bf16": bf16}
    train(tmp_path, interrupt_at=20, steps=100, **options)
    train(tmp_path, resume=True, **options)
    dtype = torch.bfloat16 if bf16 else torch.float32
    assert share_right(tmp_path, device="cuda", dtype=dtype) >= 0.9
    assert share_right(tmp_path, device="cpu") >= 0.9
    on_gpu = TextModel.from_pretrained(tmp_path, device="cuda", dtype=dtype)
    assert on_gpu.generate(["cat"], beams=1) == on_gpu.generate(["cat"], top_k=1) == ["miko"]


@pytest.mark.hub
@pytest.mark.full
def test_targets_that_the_vocabulary_cannot_hold_need_a_flag(tmp_path):
    options = {"text": made_up_text(2)._replace(targets=["a", "kůň"]), "steps": 1}
    with pytest.raises(ValueError, match=r"'ů' \(line 2\)"):
        train(tmp_path, start_from="google-t5/t5-small", **options)
    with pytest.warns(UserWarning, match="cannot hold"):
        train(tmp_path, start_from="google-t5/t5-small", allow_unknown_characters=True, **options)
