"""The encoder-decoder Transformer. Its files, text and training need the `models` extra."""

from fastattn.models.config import GenerationConfig, TransformerConfig
from fastattn.models.model import Transformer
from fastattn.models.stacks import Encoder
from fastattn.models.text_model import TextModel

__all__ = ["Encoder", "GenerationConfig", "TextModel", "Transformer", "TransformerConfig"]
