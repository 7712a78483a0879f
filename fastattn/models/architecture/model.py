"""The encoder-decoder Transformer."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fastattn.functional import varlen_attention
from fastattn.models.architecture.config import GenerationConfig, TransformerConfig
from fastattn.models.architecture.linear import linear
from fastattn.models.architecture.packing import Packed, pack_padded, unpack
from fastattn.models.architecture.stacks import Decoder, Encoder, Kernel, random_table
from fastattn.models.generation import scheduler

if TYPE_CHECKING:
    from fastattn.models.io.checkpoint import Stored


class Transformer(nn.Module):
    """All three attentions run on packed tokens, so padding costs nothing and no mask is built.

    The names of the parameters are part of the checkpoint format.
    """

    def __init__(self, config: TransformerConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or TransformerConfig()
        self.generation_config = GenerationConfig()
        self.encoder = Encoder(config)
        self.decoder = Decoder(config, self.encoder.embedding)
        self.output_weight = None
        if not config.tie_embeddings:
            self.output_weight = random_table(config.vocab_size, config.width, config.width**-0.5)
        self.output_bias = None
        if config.output_bias:
            self.output_bias = nn.Parameter(torch.zeros(config.vocab_size))

    @property
    def device(self) -> torch.device:
        return self.encoder.embedding.weight.device

    def forward(
        self,
        source: Tensor,
        target: Tensor,
        source_mask: Tensor | None = None,
        target_mask: Tensor | None = None,
    ) -> Tensor:
        """The (B,L,vocabulary) logits of the token after each one of `target`.

        `source` is (B,S) ids. `target` is (B,L), and begins with `config.start_id`. The masks
        are nonzero at tokens, and padding may lie anywhere. Its logits are zeros.
        """
        sources = pack_padded("source", source, source_mask, self.config)
        targets = pack_padded("target", target, target_mask, self.config)
        if len(source) != len(target):
            raise ValueError(f"source has {len(source)} sequences, but target has {len(target)}")
        return unpack(self.logits(self.packed(sources, targets)), target, target_mask)

    def packed(self, source: Packed, target: Packed, kernel: Kernel = varlen_attention) -> Tensor:
        """The output layer's input for each token of `target`."""
        return self.decoder.packed(target, source, self.encoder.packed(source, kernel), kernel)

    def output_layer(self) -> tuple[Tensor, Tensor | None]:
        weight = self.encoder.embedding.weight if self.output_weight is None else self.output_weight
        rows = self.config.logits
        return weight[:rows], None if self.output_bias is None else self.output_bias[:rows]

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, *self.output_layer())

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

        checkpoint.save(folder, self, None, overwrite)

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
        cls, stored: "Stored", device: torch.device | str, dtype: torch.dtype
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
