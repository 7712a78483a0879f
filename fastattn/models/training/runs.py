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

from fastattn.core import checks
from fastattn.models.io import checkpoint
from fastattn.models.text_model import TextModel
from fastattn.models.training import preparation, processes, settings
from fastattn.models.training.data import Pairs, ParallelText, hold_out
from fastattn.models.training.steps import Position, Trainer
from fastattn.models.training.tensorboard import Log

SAVE_SECONDS = 120.0


class Status(NamedTuple):
    progress: float  # from 0 to 1
    epochs: float
    position: Position
    loss: float  # of the last step, with label smoothing
    learning_rate: float
    validation_loss: float | None  # present when it has just been measured


def train(
    text: ParallelText,
    validation: ParallelText | None,
    folder: str | os.PathLike[str],
    *,
    resume: bool = False,
    device: torch.device | str = "cpu",
    save_seconds: float = SAVE_SECONDS,
    allow_unknown_characters: bool = False,
    tensorboard: str | os.PathLike[str] | None = None,
    report: Callable[[Status], object] = lambda status: None,
    announce: Callable[[str], object] = lambda message: None,
    **options: Any,
) -> bool:
    """Train into `folder`. `options` are fields of `TrainingSettings`.

    Without `validation`, some pairs of `text` are held out. `report` gets each step's status, and
    `announce` what happens before the first. Ctrl-C or SIGTERM saves and stops. Returns whether
    the run reached its end. Only the first process reports and saves.
    """
    folder = Path(folder)
    if resume and not (folder / checkpoint.MANIFEST).exists():
        raise FileNotFoundError(f"{folder} holds no run to resume: no {checkpoint.MANIFEST}")
    with processes.process_group(torch.device(device)) as group, contextlib.ExitStack() as stack:
        log = None
        if group.rank == 0:
            if tensorboard:
                log = stack.enter_context(contextlib.closing(Log(Path(tensorboard))))
            stack.enter_context(checkpoint.locked(folder))
        run = Run(folder, text, validation, group, announce if group.rank == 0 else lambda _: None)
        if resume:
            run.resume(options)
        else:
            run.start(options, allow_unknown_characters)

        def log_and_report(status: Status) -> None:
            if log is not None:
                curves = {"loss/training": status.loss, "loss/validation": status.validation_loss}
                log.add(status.position.step, curves | {"learning_rate": status.learning_rate})
            report(status)

        with _stop_requests() as stop:
            if not resume:
                run.save()
            return run.proceed(save_seconds, stop, log_and_report)


class Run:
    model: TextModel
    trainer: Trainer

    def __init__(
        self,
        folder: Path,
        text: ParallelText,
        validation: ParallelText | None,
        group: processes.Processes,
        announce: Callable[[str], object],
    ) -> None:
        self._folder, self._group, self._announce = folder, group, announce
        self._text, self._validation = text, validation
        self._fingerprint = text.fingerprint()
        self._holds_out = validation is None
        self._validations: list[dict[str, float]] = []

    def start(self, options: dict[str, Any], allow_unknown_characters: bool) -> None:
        checkpoint.check_unused(self._folder, "add --resume to continue, or choose another --out")
        chosen = settings.for_new_run(options, self._group.device.type == "cuda")
        text, validation = self._split()
        source = chosen.start_from
        self._announce(f"loading {source}" if source else "learning the vocabulary")
        self.model = preparation.initial_model(text, chosen, self._group)
        self._prepare(text, validation, chosen, Position(), allow_unknown_characters)

    def resume(self, options: dict[str, Any]) -> None:
        stored = checkpoint.read(self._folder, with_optimizer=True)
        if stored.training is None or stored.optimizer is None:
            raise ValueError(f"{stored.origin} holds no training state: use --from to fine-tune it")
        with checkpoint.naming_errors(stored.origin):
            chosen = settings.TrainingSettings(**stored.training["settings"])
            position = Position(**stored.training["position"])
            self._validations = [dict(entry) for entry in stored.training["validations"]]
            self._holds_out = checks.flag("holds_out", stored.training.get("holds_out", False))
            same_text = stored.training["text_sha256"] == self._fingerprint
        if not same_text:
            raise ValueError(
                f"{self._text.source_name} and {self._text.target_name} are not the text that "
                f"{self._folder} was trained on: use --from to fine-tune it on other text"
            )
        chosen = settings.for_resumed_run(chosen, options)
        text, validation = self._split()
        self._announce(f"resuming after step {position.step}")
        self.model = TextModel.from_stored(stored, self._group.device, torch.float32)
        self._prepare(text, validation, chosen, position, allow_unknown=True)
        with checkpoint.naming_errors(stored.origin):
            self.trainer.restore(stored.optimizer)

    def proceed(
        self, save_seconds: float, stop: threading.Event, report: Callable[[Status], object]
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
                validation_loss = trainer.validate(self._validation_pairs)
                self._validations.append({"step": position.step, "loss": validation_loss})
            if stopping or validation_loss is not None:
                self.save()
                last_saved = self._group.sum(monotonic() - origin if first else 0)[0]
            if first:
                report(
                    Status(
                        progress=trainer.progress(),
                        epochs=trainer.epochs(),
                        position=dataclasses.replace(position),
                        loss=loss,
                        learning_rate=trainer.last_learning_rate,
                        validation_loss=validation_loss,
                    )
                )
            if stopping:
                return finished
        return True

    def save(self) -> None:
        if self._group.rank == 0:
            training = {
                "settings": dataclasses.asdict(self.trainer.settings),
                "position": dataclasses.asdict(self.trainer.position),
                "validations": self._validations,
                "holds_out": self._holds_out,
                "text_sha256": self._fingerprint,
            }
            optimizer = self.trainer.optimizers.state()
            stored = self.model.to_stored()._replace(training=training, optimizer=optimizer)
            checkpoint.write(self._folder, stored)

    def _split(self) -> tuple[ParallelText, ParallelText]:
        """The text to train on, and the text to validate on."""
        if self._holds_out:
            rest, held = hold_out(self._text)
            return rest, self._validation or held
        if self._validation is None:
            raise ValueError(f"the run in {self._folder} had validation files: give them again")
        return self._text, self._validation

    def _prepare(
        self,
        text: ParallelText,
        validation: ParallelText,
        chosen: settings.TrainingSettings,
        position: Position,
        allow_unknown: bool,
    ) -> None:
        pairs, model = Pairs(text, self.model, allow_unknown), self.model.model
        self._validation_pairs = Pairs(validation, self.model)
        self.trainer = Trainer(model, pairs, chosen, self._group, position)
        held_out = " that are held out" if self._validation is None else ""
        self._announce(
            f"training {sum(p.numel() for p in model.parameters()):,} parameters on "
            f"{len(pairs):,} pairs, and validating on {len(self._validation_pairs):,}{held_out}"
        )


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turns SIGINT and SIGTERM into an event, so that a run stops only between steps."""
    stop = threading.Event()
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, lambda *_: stop.set())
                stack.callback(signal.signal, number, previous)
        yield stop
