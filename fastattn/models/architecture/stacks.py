"""The encoder and the decoder: embeddings, positions and layers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastattn.functional import varlen_attention
from fastattn.models.architecture.layers import Dropout, Layer, new_norm
from fastattn.models.architecture.packing import Packed, pack_padded, unpack
from fastattn.models.architecture.positions import relative_buckets, sinusoids
from fastattn.models.config import TransformerConfig

Kernel = Callable[..., Any]  # called as `varlen_attention` is


def random_table(rows: int, columns: int, std: float) -> nn.Parameter:
    table = torch.empty(rows, columns)
    # Loading builds on the meta device, where a first `normal_` costs seconds of imports.
    return nn.Parameter(table if table.is_meta else table.normal_(0, std))


def new_embedding(config: TransformerConfig) -> nn.Embedding:
    table = random_table(config.vocab_size, config.width, config.width**-0.5)
    return nn.Embedding.from_pretrained(table, freeze=False)


class Stack(nn.Module):
    causal: bool

    def __init__(self, config: TransformerConfig, embedding: nn.Embedding | None = None) -> None:
        super().__init__()
        self.config = config
        self.embedding = new_embedding(config) if embedding is None else embedding
        kinds = config.positions.split("+")
        self.sinusoidal = "sinusoidal" in kinds
        self.learned_positions = self.relative_positions = None
        if "learned" in kinds:
            std = 0.5 if config.scale_embeddings else 0.5 * config.width**-0.5
            self.learned_positions = random_table(config.max_length, config.width, std)
        if "relative" in kinds:
            self.relative_positions = random_table(config.relative_buckets, config.heads, 0.5)
        self.embedding_norm = new_norm(config) if config.embedding_norm else nn.Identity()
        self.dropout = Dropout(config.dropout)
        depth = config.decoder_layers if self.causal else config.encoder_layers
        self.layers = nn.ModuleList(Layer(config, self.causal) for _ in range(depth))
        self.final_norm = new_norm(config) if config.norm_first else nn.Identity()

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        x = self.embedding(ids)
        if self.config.scale_embeddings:
            x = x * self.config.width**0.5
        if self.sinusoidal:
            x = x + sinusoids(positions, self.config.width).to(x.dtype)
        if self.learned_positions is not None:
            x = x + nn.functional.embedding(positions, self.learned_positions)
        return self.dropout(self.embedding_norm(x))

    def attention_options(self) -> dict[str, Any]:
        """The options that all of this stack's attentions share."""
        dropout_p = self.config.attention_dropout if self.training else 0.0
        return {"scale": self.config.attention_scale, "dropout_p": dropout_p}

    def self_attention_options(self) -> dict[str, Any]:
        options = {**self.attention_options(), "causal": self.causal}
        if self.relative_positions is not None:
            c, table = self.config, self.relative_positions
            buckets = relative_buckets(
                c.relative_buckets, c.relative_max_distance, self.causal, c.max_length
            )
            by_distance = nn.functional.embedding(buckets.to(table.device), table)
            options["relative_bias"] = by_distance.T.contiguous()
        return options

    def each_layer(self) -> Iterator[Layer]:
        return cast(Iterator[Layer], iter(self.layers))


class Encoder(Stack):
    """The encoder of a `Transformer`. `Encoder(config)` builds one by itself."""

    causal = False

    def forward(self, source: Tensor, mask: Tensor | None = None) -> Tensor:
        """Encodes (B,S) ids as (B,S,width), with zeros at padding, where `mask` is zero."""
        return unpack(self.packed(pack_padded("source", source, mask, self.config)), source, mask)

    def packed(self, source: Packed, kernel: Kernel = varlen_attention) -> Tensor:
        attend = _between(source, source, kernel, self.self_attention_options())
        x = self.embed(source.ids, source.positions)
        for layer in self.layers:
            x = layer(x, attend)
        return self.final_norm(x)


class Decoder(Stack):
    causal = True

    def packed(
        self, target: Packed, source: Packed, memory: Tensor, kernel: Kernel = varlen_attention
    ) -> Tensor:
        attend_self = _between(target, target, kernel, self.self_attention_options())
        attend_source = _between(target, source, kernel, self.attention_options())
        x = self.embed(target.ids, target.positions)
        for layer in self.each_layer():
            k, v = layer.cross_attention.keys_and_values(memory).chunk(2, 1)
            x = layer(x, attend_self, functools.partial(attend_source, k=k, v=v))
        return self.finish(x)

    def finish(self, x: Tensor) -> Tensor:
        """Turns the last layer's output into the output layer's input."""
        x = self.final_norm(x)
        return x * self.config.width**-0.5 if self.config.scale_output else x


def _between(queries: Packed, keys: Packed, kernel: Kernel, options: dict[str, Any]) -> Kernel:
    sides = queries.packing._replace(
        cu_seqlens_k=keys.packing.cu_seqlens_k, max_seqlen_k=keys.packing.max_seqlen_k
    )
    return functools.partial(kernel, **sides._asdict(), **options)
