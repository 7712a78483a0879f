"""Training steps and validation.

A step's batch, dropout and learning rate depend on nothing but the settings and the `Position`.
So no generator's state is saved, and a resumed run continues as an unbroken one would.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fastattn.core import checks
from fastattn.models.architecture.layers import Dropout
from fastattn.models.generation.scheduler import evaluating
from fastattn.models.model import Transformer
from fastattn.models.training import loss
from fastattn.models.training.data import Batch, Pairs
from fastattn.models.training.optimizers import Optimizers
from fastattn.models.training.processes import Processes
from fastattn.models.training.settings import TrainingSettings

_MAX_GRADIENT_NORM = 1.0
_SHUFFLING, _DROPOUT = 1, 2  # keep the streams of one seed apart


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    epoch: int = 0
    batch: int = 0  # within the epoch
    tokens: int = 0  # of the targets
    seconds: float = 0.0

    def __post_init__(self) -> None:
        for name in ("step", "epoch", "batch", "tokens"):
            checks.integer(name, getattr(self, name), 0, 2**63)
        checks.number("seconds", self.seconds, 0, 1e10)


class Trainer:
    def __init__(
        self,
        model: Transformer,
        pairs: Pairs,
        settings: TrainingSettings,
        processes: Processes,
        position: Position,
    ) -> None:
        self.model, self.settings, self.position = model.train(), settings, position
        self.optimizers = Optimizers(model, settings)
        self.last_learning_rate = 0.0
        self._pairs, self._processes = pairs, processes
        self._batches = self._epoch_batches()
        self._dropouts = {m: m.p for m in model.modules() if isinstance(m, Dropout)}
        self._objective: nn.Module = _Objective(model, settings.label_smoothing)
        if processes.size > 1:
            self._objective = nn.parallel.DistributedDataParallel(self._objective)

    def restore(self, optimizer_state: dict[str, Tensor]) -> None:
        """Take up a stored run, or raise if its state does not fit the text or the settings."""
        checks.integer("the position's batch", self.position.batch, 0, len(self._batches) - 1)
        self.optimizers.load(optimizer_state)

    def epochs(self, steps_ahead: float = 0) -> float:
        return self.position.epoch + (self.position.batch + steps_ahead) / len(self._batches)

    def progress(self, steps_ahead: float = 0) -> float:
        """The share of the run that is done."""
        s = self.settings
        spent = [
            (self.position.seconds / 60, s.minutes),
            (self.position.step + steps_ahead, s.steps),
            (self.epochs(steps_ahead), s.epochs),
        ]
        return min(1.0, max(used / limit for used, limit in spent if limit is not None))

    def step(self) -> float:
        """Learn from the next batch. Returns this process's part of the mean loss."""
        (rank, size, device), position = self._processes, self.position
        whole = self._batches[position.batch]
        tokens = int(self._pairs.label_counts[whole].sum())
        # A process left without a pair must still join in: it takes one that counts for nothing.
        mine, share = (whole[rank::size], 1 / tokens) if rank < len(whole) else (whole[:1], 0.0)
        self._set_dropout()
        with self._autocast():
            part = self._objective(self._pairs.batch(mine, device)) * share
        (part * size).backward()  # the processes' gradients are averaged
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), _MAX_GRADIENT_NORM)
        if not math.isfinite(norm):
            raise RuntimeError(
                f"training diverged at step {position.step + 1}, and the last checkpoint was "
                "kept: try a lower learning rate"
            )
        self.last_learning_rate = self.learning_rate()
        self.optimizers.step(self.last_learning_rate)

        position.step, position.batch = position.step + 1, position.batch + 1
        position.tokens += tokens
        if position.batch == len(self._batches):
            position.epoch, position.batch = position.epoch + 1, 0
            self._batches = self._epoch_batches()
        return part.item()

    def learning_rate(self) -> float:
        """The current rate: a linear warm-up, then a linear decay to zero at the end of the run."""
        done, warmup = self.progress(steps_ahead=0.5), self.settings.warmup
        return self.settings.learning_rate * min(done / warmup, (1 - done) / (1 - warmup))

    def validate(self, pairs: Pairs) -> float:
        """The mean cross-entropy of the tokens that the model can produce, in nats."""
        rank, size, device = self._processes
        total, tokens = 0.0, 0
        with evaluating(self.model), self._autocast():
            weight, bias = self.model.output_layer()
            for indices in pairs.shuffled_batches(self.settings.batch_tokens, [0])[rank::size]:
                source, target, labels = pairs.batch(indices, device)
                known = labels < len(weight)
                hidden = self.model.packed(source, target)[known]
                total += loss.validation_loss(hidden, weight, bias, labels[known]).item()
                tokens += len(hidden)
        total, all_tokens = self._processes.sum(total, tokens)
        return total / all_tokens

    def _epoch_batches(self) -> list[np.ndarray]:
        seed = [self.settings.seed, _SHUFFLING, self.position.epoch]
        return self._pairs.shuffled_batches(self.settings.batch_tokens, seed)

    def _set_dropout(self) -> None:
        entropy = [self.settings.seed, _DROPOUT, self.position.step, self._processes.rank]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0]))
        ramp = self.settings.dropout_epochs
        strength = min(1.0, self.epochs() / ramp) if ramp else 1.0
        for module, full in self._dropouts.items():
            module.p = full * strength

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, torch.bfloat16, self.settings.bf16)


class _Objective(nn.Module):
    """The loss as a module's output, which is what DistributedDataParallel must wrap."""

    def __init__(self, model: Transformer, smoothing: float) -> None:
        super().__init__()
        self.model, self.smoothing = model, smoothing

    def forward(self, batch: Batch) -> Tensor:
        hidden = self.model.packed(batch.source, batch.target)
        weight, bias = self.model.output_layer()
        return loss.smoothed_loss(hidden, weight, bias, batch.labels, self.smoothing)
