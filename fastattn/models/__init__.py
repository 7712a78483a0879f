"""The encoder-decoder Transformer. Its files, text and training need the `models` extra."""

from fastattn.models.architecture.config import GenerationConfig, TransformerConfig
from fastattn.models.architecture.model import Transformer
from fastattn.models.architecture.stacks import Encoder
from fastattn.models.text_model import TextModel

__all__ = ["Encoder", "GenerationConfig", "TextModel", "Transformer", "TransformerConfig"]
