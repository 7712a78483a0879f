"""The names that a mask or score function may use and still have its trace cached.

csrc/plans/closures.h describes a function by its code and by the tensors, constants and functions
in its closure and globals. One that reaches any other object, whose state could change unseen, is
traced at every call.
"""

import math
from types import CodeType

import torch
import torch.nn.functional as F

# The attributes and builtins that hold no state of their own. A recorder sees those of tensors.
STATELESS_NAMES = frozenset(
    [name for name in (*dir(torch.Tensor), *dir(math)) if not name.startswith("_")]
    + [name for name, value in vars(torch).items() if isinstance(value, torch.dtype)]
    + ["nn", "functional", "gelu", "silu", "softplus", "logsigmoid", "elu", "leaky_relu"]
    + ["range", "zip", "enumerate", "len", "ones_like", "zeros_like", "full_like"]
)
_MODULES = (torch, math, F)
# The modules and functions that enter a signature by their identity.
STATELESS = (
    *_MODULES,
    *(x for module in _MODULES for name, x in vars(module).items() if name in STATELESS_NAMES),
)


def names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that this code names, with those of its nested functions."""
    inner = [name for x in code.co_consts if isinstance(x, CodeType) for name in names_in(x)]
    return *code.co_names, *inner
