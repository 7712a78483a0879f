"""A training run in its folder: starting, resuming, saving and stopping."""

import contextlib
import dataclasses
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import torch

from fastattn.models.io import checkpoint
from fastattn.models.text_model import TextModel
from fastattn.models.training import preparation, processes, settings
from fastattn.models.training.data import Pairs, ParallelText
from fastattn.models.training.steps import Position, Trainer

SAVE_SECONDS = 120.0


class Status(NamedTuple):
    progress: float  # from 0 to 1
    epochs: float
    position: Position
    loss: float  # of the last step, with label smoothing
    validation_loss: float | None  # present when it has just been measured


def train(
    text: ParallelText,
    validation: ParallelText,
    folder: str | os.PathLike[str],
    *,
    resume: bool = False,
    device: torch.device | str = "cpu",
    save_seconds: float = SAVE_SECONDS,
    report: Callable[[Status], object] = lambda status: None,
    **options: Any,
) -> bool:
    """Train into `folder`. `options` are fields of `TrainingSettings`.

    Ctrl-C or SIGTERM saves and stops. Returns whether the run reached its end. Only the first
    process reports and saves.
    """
    folder = Path(folder)
    if resume and not (folder / checkpoint.MANIFEST).exists():
        raise FileNotFoundError(f"{folder} holds no run to resume: no {checkpoint.MANIFEST}")
    with processes.process_group(torch.device(device)) as group, contextlib.ExitStack() as stack:
        if group.rank == 0:
            stack.enter_context(checkpoint.locked(folder))
        run = Run(folder, text, group)
        if resume:
            run.resume(options)
        else:
            run.start(options)
        pairs = Pairs(validation, run.model)
        with _stop_requests() as stop:
            if not resume:
                run.save()
            return run.proceed(pairs, save_seconds, stop, report)


class Run:
    model: TextModel
    trainer: Trainer

    def __init__(self, folder: Path, text: ParallelText, group: processes.Processes) -> None:
        self._folder, self._text, self._group = folder, text, group
        self._fingerprint = text.fingerprint()
        self._validations: list[dict[str, float]] = []

    def start(self, options: dict[str, Any]) -> None:
        checkpoint.check_unused(self._folder, "add --resume to continue, or choose another --out")
        chosen = settings.for_new_run(options, self._group.device.type == "cuda")
        self.model = preparation.initial_model(self._text, chosen, self._group)
        self._make_trainer(chosen, Position())

    def resume(self, options: dict[str, Any]) -> None:
        stored = checkpoint.read(self._folder, with_optimizer=True)
        if stored.training is None or stored.optimizer is None:
            raise ValueError(f"{stored.origin} holds no training state: use --from to fine-tune it")
        with checkpoint.naming_errors(stored.origin):
            chosen = settings.TrainingSettings(**stored.training["settings"])
            position = Position(**stored.training["position"])
            self._validations = stored.training["validations"]
            same_text = stored.training["text_sha256"] == self._fingerprint
        if not same_text:
            raise ValueError(
                f"{self._text.source_name} and {self._text.target_name} are not the text that "
                f"{self._folder} was trained on: use --from to fine-tune it on other text"
            )
        self.model = TextModel.from_stored(stored, self._group.device, torch.float32)
        self._make_trainer(settings.for_resumed_run(chosen, options), position)
        self.trainer.optimizers.load(stored.optimizer)

    def proceed(
        self,
        validation: Pairs,
        save_seconds: float,
        stop: threading.Event,
        report: Callable[[Status], object],
    ) -> bool:
        trainer, position, first = self.trainer, self.trainer.position, self._group.rank == 0
        origin, last_saved = monotonic() - position.seconds, position.seconds
        while trainer.progress() < 1:
            part = trainer.step()
            # All go by the first process's clock, and stop together.
            clock = monotonic() - origin if first else 0
            loss, position.seconds, stopping = self._group.sum(part, clock, stop.is_set())
            finished, validation_loss = trainer.progress() == 1, None
            if finished or (not stopping and position.seconds - last_saved >= save_seconds):
                validation_loss = trainer.validate(validation)
                self._validations.append({"step": position.step, "loss": validation_loss})
            if stopping or validation_loss is not None:
                self.save()
                last_saved = self._group.sum(monotonic() - origin if first else 0)[0]
            if first:
                now = dataclasses.replace(position)
                report(Status(trainer.progress(), trainer.epochs(), now, loss, validation_loss))
            if stopping:
                return finished
        return True

    def save(self) -> None:
        if self._group.rank == 0:
            training = {
                "settings": dataclasses.asdict(self.trainer.settings),
                "position": dataclasses.asdict(self.trainer.position),
                "validations": self._validations,
                "text_sha256": self._fingerprint,
            }
            optimizer = self.trainer.optimizers.state()
            stored = self.model.to_stored()._replace(training=training, optimizer=optimizer)
            checkpoint.write(self._folder, stored)

    def _make_trainer(self, chosen: settings.TrainingSettings, position: Position) -> None:
        pairs = Pairs(self._text, self.model)
        self.trainer = Trainer(self.model.model, pairs, chosen, self._group, position)


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Signals only set the event, so that a run stops between steps, when its state is whole."""
    stop = threading.Event()
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, lambda *_: stop.set())
                stack.callback(signal.signal, number, previous)
        yield stop
