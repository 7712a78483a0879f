"""The class that models pickled by release 0.2.0 name."""

from torch import nn

from fastattn.dropin.torch_layers import fused
from fastattn.host.subclasses import subclass

TransformerEncoderLayer = subclass(nn.TransformerEncoderLayer, (fused,))
