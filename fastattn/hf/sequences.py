"""Which tokens of a transformers call belong together. It does not import transformers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from fastattn.core.arguments import Packing


class SequenceIds(NamedTuple):
    """The sequence number of each token. A query sees only the keys that have its number."""

    of_queries: Tensor  # (B,L)
    of_keys: Tensor  # (B,S)
    packing: Packing | None  # None where the packed kernels cannot take the call


@dataclass(eq=False)
class Unpadded:
    """What `unpad=True` passes down to attention as `fastattn_unpadded`."""

    sequences: SequenceIds
    reached: set[Any] = field(default_factory=set)  # the modules that kept these sequences apart
