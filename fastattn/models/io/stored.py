"""A model as data: what every format is read into, and what ours is written from."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from fastattn.models.config import GenerationConfig, TransformerConfig


class Stored(NamedTuple):
    config: TransformerConfig
    generation: GenerationConfig
    weights: dict[str, Tensor]
    tasks: Mapping[str, GenerationConfig] = {}
    tokenizer: str | None = None  # in the JSON of the tokenizers library
    training: dict[str, Any] | None = None
    optimizer: dict[str, Tensor] | None = None
    origin: str = "the model"  # the file that it was read from, for messages
