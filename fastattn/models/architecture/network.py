"""The encoder, the decoder and the output layer, joined."""

import torch
from torch import Tensor, nn

from fastattn.functional import varlen_attention
from fastattn.layers import product
from fastattn.layers.description import Weight
from fastattn.models.architecture.layers import Int8Linear, rounded
from fastattn.models.architecture.packing import Packed, pack_padded, unpack
from fastattn.models.architecture.stacks import Decoder, Encoder, Kernel, random_table
from fastattn.models.config import TransformerConfig


class EncoderDecoder(nn.Module):
    """The network. It runs on packed tokens, so padding costs nothing and no mask is built.

    The names of the parameters are part of the checkpoint format.
    """

    int8_output: Weight | None = None  # the output layer, once `round_to_int8` has run

    def __init__(self, config: TransformerConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or TransformerConfig()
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
        rows = self.config.logits
        bias = None if self.output_bias is None else self.output_bias[:rows]
        return self._output_table()[:rows], bias

    def logits(self, hidden: Tensor) -> Tensor:
        if self.int8_output is not None:
            return product.with_int8(hidden, self.int8_output)
        return product.linear(hidden, *self.output_layer())

    def round_to_int8(self) -> None:
        """Replace the weights of every linear layer, for good. The embedding stays in fp32."""
        for module in list(self.modules()):
            for name, child in module.named_children():
                if isinstance(child, nn.Linear):
                    setattr(module, name, Int8Linear(child.weight, child.bias))
        self.requires_grad_(False)
        self.int8_output = rounded(*self.output_layer())
        self.output_weight = None

    def _output_table(self) -> Tensor:
        return self.encoder.embedding.weight if self.output_weight is None else self.output_weight
