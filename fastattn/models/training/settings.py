"""What decides the course of a training run, and the presets."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastattn.core import checks
from fastattn.models.config import TransformerConfig, check_choice, check_flags

OPTIMIZERS = ("adamw", "muon")
LIMITS = ("minutes", "steps", "epochs")


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """The settings of a run. Checkpoints store them, so the rules for the fields of
    `TransformerConfig` hold here too.

    The defaults are for fine-tuning.
    """

    preset: str | None = None
    start_from: str | None = None
    vocab_size: int | None = None  # of a vocabulary to learn
    prefix: str | None = None  # None: the model's own

    # The run ends at the first of these, and the learning rate reaches zero there.
    minutes: float | None = None
    steps: int | None = None
    epochs: float | None = 3

    batch_tokens: int = 2000  # over all processes; a pair counts as its longer side
    optimizer: str = "adamw"
    learning_rate: float = 1e-4
    warmup: float = 0.05  # the share of the run over which the rate rises
    weight_decay: float = 0.01
    label_smoothing: float = 0.1
    dropout: float | None = None  # None: the model's own
    # Dropout grows from nothing over so many epochs: while little data has been seen twice, it
    # only slows learning. This lets one preset serve both a short run and a long one.
    dropout_epochs: float = 0
    bf16: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        check_flags(self)
        check_choice("optimizer", self.optimizer, OPTIMIZERS)
        if all(getattr(self, name) is None for name in LIMITS):
            raise ValueError("a run needs a limit: minutes, steps or epochs")
        for name in LIMITS:
            if getattr(self, name) is not None:
                checks.number(name, getattr(self, name), 1e-6)
        if self.vocab_size is not None:
            checks.integer("vocab_size (each byte is a token)", self.vocab_size, 258, 2**20)
        checks.integer("batch_tokens", self.batch_tokens, 1, 2**62)
        checks.integer("seed", self.seed, 0, 2**63 - 1)
        checks.number("learning_rate", self.learning_rate, 1e-12, 1)
        checks.number("warmup", self.warmup, 1e-6, 0.99)
        checks.number("weight_decay", self.weight_decay, 0, 10)
        checks.number("label_smoothing", self.label_smoothing, 0, 0.99)
        checks.number("dropout", self.dropout or 0, 0, 0.99)
        checks.number("dropout_epochs", self.dropout_epochs, 0)

    def updated(self, **options: Any) -> "TrainingSettings":
        """A copy with `options` in force. Any limit among them replaces all three."""
        limits: dict[str, Any] = dict.fromkeys(LIMITS) if options.keys() & set(LIMITS) else {}
        return dataclasses.replace(self, **(limits | options))


class Preset(NamedTuple):
    config: TransformerConfig
    training: TrainingSettings


_QUICK_TRAINING = TrainingSettings(epochs=30, optimizer="muon", weight_decay=0.1, dropout_epochs=16)
_PAPER_TRAINING = TrainingSettings(vocab_size=37000, epochs=30, batch_tokens=25000, warmup=0.1)


def _quick(width: int, layers: tuple[int, int], **training: Any) -> Preset:
    """A preset whose model and optimiser learn much from few steps."""
    config = TransformerConfig(
        encoder_layers=layers[0],
        decoder_layers=layers[1],
        width=width,
        heads=4,
        feed_forward=2 * width,
        activation="silu",
        gated=True,
        bias=False,
        norm_first=True,
        positions="sinusoidal+relative",
        relative_buckets=16,
        relative_max_distance=32,
        dropout=0.25,
    )
    return Preset(config, _QUICK_TRAINING.updated(**training))


PRESETS = {
    "tiny": _quick(32, (1, 1), vocab_size=1000, batch_tokens=500, learning_rate=2e-2, dropout=0.1),
    "small": _quick(128, (3, 2), vocab_size=6000, batch_tokens=1500, learning_rate=8e-3),
    "medium": _quick(256, (6, 6), vocab_size=16000, batch_tokens=4000, learning_rate=4e-3),
    "base": Preset(TransformerConfig(), _PAPER_TRAINING.updated(learning_rate=7e-4)),
    "big": Preset(
        TransformerConfig(width=1024, heads=16, feed_forward=4096, dropout=0.3),
        _PAPER_TRAINING.updated(learning_rate=5e-4),
    ),
}


def for_new_run(options: dict[str, Any], on_gpu: bool) -> TrainingSettings:
    """The settings of a new run."""
    if "start_from" in options:
        if options.keys() & {"preset", "vocab_size"}:
            raise ValueError("--from keeps that model's size: leave out --preset and --vocab-size")
        return TrainingSettings().updated(**options)
    options = {"preset": "medium" if on_gpu else "small", **options}
    check_choice("preset", options["preset"], PRESETS)
    return PRESETS[options["preset"]].training.updated(**options)


def for_resumed_run(stored: TrainingSettings, options: dict[str, Any]) -> TrainingSettings:
    """The settings of a resumed run, where only the limits may change."""
    for name, value in options.items():
        if name not in LIMITS and value != getattr(stored, name):
            raise ValueError(
                f"this run has {name} {getattr(stored, name)!r}, and cannot resume with {value!r}: "
                "leave the option out, or start a new run --from this one"
            )
    return stored.updated(**options)
