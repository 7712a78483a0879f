"""The public model: the network, with generation and files."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastattn.models.architecture.network import EncoderDecoder
from fastattn.models.config import GenerationConfig, TransformerConfig
from fastattn.models.generation import scheduler
from fastattn.models.io.stored import Stored


class Transformer(EncoderDecoder):
    """An encoder-decoder that generates, saves itself, and loads pretrained weights.

    The modules that handle files are imported on use, since they need the `models` extra.
    """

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
        and override `self.generation_config`. `progress` is told how many have just finished.
        """
        settings = self.generation_config.updated(**options)
        return scheduler.generate(self, sources, settings, batch_size, progress)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a checkpoint. `TextModel.save` writes one with a vocabulary."""
        from fastattn.models.io import checkpoint

        checkpoint.save(folder, self.to_stored(), overwrite)

    def to_stored(self) -> Stored:
        weights: dict[str, Tensor] = dict(self.named_parameters())
        return Stored(config=self.config, generation=self.generation_config, weights=weights)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> "Transformer":
        """Load one of our checkpoints, or T5, Flan-T5 or BART, from a folder or by hub name."""
        from fastattn.models.io import pretrained

        return cls.from_stored(pretrained.read(name), device, dtype)

    @classmethod
    def from_stored(
        cls, stored: Stored, device: torch.device | str, dtype: torch.dtype
    ) -> "Transformer":
        with torch.device("meta"):
            model = cls(stored.config)
        model.generation_config = stored.generation
        _check_shapes(dict(model.named_parameters()), stored.weights, stored.origin)
        # Copies, since the stored tensors are views of a file that may be replaced.
        weights = {name: t.to(device, dtype, copy=True) for name, t in stored.weights.items()}
        model.load_state_dict(weights, strict=False, assign=True)
        return model.eval()


def _check_shapes(expected: Mapping[str, Tensor], found: Mapping[str, Tensor], origin: str) -> None:
    for name in [*expected, *found]:
        wanted, held = (
            tuple(side[name].shape) if name in side else "absent" for side in (expected, found)
        )
        if wanted != held:
            raise ValueError(
                f"{origin} does not fit its weights: {name} is {held}, but should be {wanted}"
            )
