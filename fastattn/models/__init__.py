"""The encoder-decoder Transformer. Its files, text and training need the `models` extra."""

import sys

from fastattn.models.architecture import layers, stacks
from fastattn.models.architecture.stacks import Encoder
from fastattn.models.config import GenerationConfig, TransformerConfig
from fastattn.models.model import Transformer
from fastattn.models.text_model import TextModel

__all__ = ["Encoder", "GenerationConfig", "TextModel", "Transformer", "TransformerConfig"]

# A model saved whole by torch.save names the modules of its classes, and these have moved.
sys.modules[f"{__name__}.layers"] = layers
sys.modules[f"{__name__}.linear"] = sys.modules[f"{__name__}.architecture.linear"] = layers
sys.modules[f"{__name__}.stacks"] = stacks
