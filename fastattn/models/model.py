"""The public model: the network, with generation and files."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastattn.core import checks
from fastattn.models.architecture.layers import refuse_to_save
from fastattn.models.architecture.network import EncoderDecoder
from fastattn.models.config import MAX_BEAMS, GenerationConfig, TransformerConfig, check_choice
from fastattn.models.generation import scheduler
from fastattn.models.generation.search import Scored
from fastattn.models.io.stored import Stored


class Transformer(EncoderDecoder):
    """An encoder-decoder that generates, saves itself, and loads pretrained weights.

    The modules that handle files are imported on use, since they need the `models` extra.
    """

    # Named settings that the checkpoint stores, such as T5's "summarization". The class holds the
    # default, since a model pickled by the first release has none of its own.
    tasks: Mapping[str, GenerationConfig] = {}

    def __init__(self, config: TransformerConfig | None = None) -> None:
        super().__init__(config)
        self.generation_config = GenerationConfig()

    def generate(
        self,
        sources: Sequence[Sequence[int]],
        *,
        batch_size: int = scheduler.BATCH_SIZE,
        progress: Callable[[int], object] | None = None,
        **options: Any,
    ) -> list[list[int]]:
        """The tokens that follow the start token, up to and with the end token, for each source.

        `sources` are lists of ids without padding. `options` are fields of `GenerationConfig`,
        and override `self.generation_config`, or the settings of a `task`. `progress` is told how
        many sources have just finished.
        """
        found = scheduler.generate(
            self,
            sources,
            self.generation_settings(**options),
            batch_size=batch_size,
            progress=progress,
            places=range(len(sources)),
        )
        return [outputs[0].output for outputs in found]

    def n_best(
        self,
        sources: Sequence[Sequence[int]],
        n: int,
        *,
        batch_size: int = scheduler.BATCH_SIZE,
        progress: Callable[[int], object] | None = None,
        **options: Any,
    ) -> list[list[Scored[list[int]]]]:
        """Each source's `n` best outputs by beam search, with their scores, the best first."""
        found = scheduler.generate(
            self,
            sources,
            self.n_best_settings(n, **options),
            batch_size=batch_size,
            progress=progress,
            places=range(len(sources)),
            scored=True,
        )
        return [outputs[:n] for outputs in found]

    def stream(self, source: Sequence[int], **options: Any) -> Iterator[int]:
        """One source's tokens, each as soon as greedy search or sampling has chosen it."""
        return scheduler.stream(self, source, self.stream_settings(**options), place=0)

    def generation_settings(self, task: str | None = None, **options: Any) -> GenerationConfig:
        """The settings that `generate` would use. A task's own prefix chooses that task."""
        if task is None and isinstance(prefix := options.get("prefix"), str) and prefix.strip():
            named = (name for name, t in self.tasks.items() if t.prefix.strip() == prefix.strip())
            task = next(named, None)
        if task is None:
            return self.generation_config.updated(**options)
        if not self.tasks:
            raise ValueError(f"this model stores no tasks, so it has none called {task!r}")
        check_choice("task", task, self.tasks)
        return self.tasks[task].updated(**options)

    def n_best_settings(self, n: int, **options: Any) -> GenerationConfig:
        """The settings that `n_best` would use: the stored beams, or `n` if that is more."""
        checks.integer("the number of best outputs", n, 1, MAX_BEAMS)
        beams = max(n, self.generation_settings(**options).beams)
        if options.get("sample") or options.keys() & {"temperature", "top_k", "top_p"}:
            raise ValueError("the best outputs come from beam search, which does not sample")
        if options.get("beams", n) < n:
            raise ValueError(f"the {n} best outputs need at least {n} beams")
        # A single beam that stops at its first end token is greedy search.
        greedy: dict[str, Any] = {"early_stopping": True} if beams == 1 else {}
        options |= greedy | {"beams": beams}
        return self.generation_settings(**options)

    def stream_settings(self, **options: Any) -> GenerationConfig:
        """The settings that `stream` would use: a stored beam search gives way to greedy search."""
        settings = self.generation_settings(**options)
        if options.get("beams", 1) > 1:
            raise ValueError("beam search cannot stream, since a later step may change any token")
        return settings.updated(beams=1) if settings.beams > 1 else settings

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a checkpoint. `TextModel.save` writes one with a vocabulary."""
        from fastattn.models.io import checkpoint

        checkpoint.save(folder, self.to_stored(), overwrite)

    def to_stored(self) -> Stored:
        if self.int8_output is not None:
            refuse_to_save()
        weights: dict[str, Tensor] = dict(self.named_parameters())
        return Stored(
            config=self.config, generation=self.generation_config, tasks=self.tasks, weights=weights
        )

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        int8: bool = False,
    ) -> "Transformer":
        """Load one of our checkpoints, or T5, Flan-T5 or BART, from a folder or by hub name.

        `int8` rounds the linear layers to 8 bits, for faster inference on a CPU.
        """
        from fastattn.models.io import pretrained

        return cls.from_stored(pretrained.read(name), device, dtype, int8)

    @classmethod
    def from_stored(
        cls, stored: Stored, device: torch.device | str, dtype: torch.dtype, int8: bool = False
    ) -> "Transformer":
        can_round = torch.device(device).type == "cpu" and dtype == torch.float32
        if checks.flag("int8", int8) and not can_round:
            raise ValueError(f"8-bit weights need the CPU and float32, not {device} and {dtype}")
        _check_sizes(stored)
        with torch.device("meta"):
            model = cls(stored.config)
        model.generation_config, model.tasks = stored.generation, stored.tasks
        _check_shapes(dict(model.named_parameters()), stored.weights, stored.origin)
        # Copies, since the stored tensors are views of a file that may be replaced.
        weights = {name: t.to(device, dtype, copy=True) for name, t in stored.weights.items()}
        model.load_state_dict(weights, strict=False, assign=True)
        del weights  # so that each is freed as soon as it is rounded
        if int8:
            model.round_to_int8()
        return model.eval()


def _check_sizes(stored: Stored) -> None:
    """Refuses sizes that cannot fit the weights, before the cost of building such a model."""
    config, largest = stored.config, max((t.numel() for t in stored.weights.values()), default=0)
    bounds = dict.fromkeys(["encoder_layers", "decoder_layers"], len(stored.weights))
    bounds |= dict.fromkeys(["vocab_size", "width", "heads", "feed_forward"], largest)
    for name, bound in bounds.items():
        if getattr(config, name) > bound:
            raise ValueError(
                f"{stored.origin} does not fit its weights: {name} is {getattr(config, name)}"
            )


def _check_shapes(expected: Mapping[str, Tensor], found: Mapping[str, Tensor], origin: str) -> None:
    for name in [*expected, *found]:
        wanted, held = (
            tuple(side[name].shape) if name in side else "absent" for side in (expected, found)
        )
        if wanted != held:
            raise ValueError(
                f"{origin} does not fit its weights: {name} is {held}, but should be {wanted}"
            )
