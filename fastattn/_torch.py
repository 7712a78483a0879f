"""Every private name of torch that fastattn uses, with the feature that needs it."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from fastattn._private import PrivateNames

Function = TypeVar("Function", bound=Callable[..., Any])

NAMES = PrivateNames()
_find = NAMES.find

# GPU back ends

current_raw_stream = _find("torch._C:_cuda_getCurrentRawStream", "the cuda back end")

# Converted models


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would load the compiler at import."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


# Unpadding

_HOOK_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_global_hooks = [_find(f"torch.nn.modules.module:_global_{k}", "unpad=True") for k in _HOOK_KINDS]
_hooks_of = operator.attrgetter(*(f"_{kind}" for kind in _HOOK_KINDS))


def module_hooks(module: object = None) -> list[object]:
    """The forward and backward hooks of a module, or with none, those set for all modules."""
    tables = _global_hooks if module is None else _hooks_of(module)
    return [hook for table in tables for hook in table.values()] if any(tables) else []


# Modules

# The formula

count_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", "reading sequences' lengths")

# The encoder-decoder

foreach_add_ = _find("torch:_foreach_add_", "the Muon optimiser")
foreach_lerp = _find("torch:_foreach_lerp", "the Muon optimiser")
foreach_lerp_ = _find("torch:_foreach_lerp_", "the Muon optimiser")
foreach_mul_ = _find("torch:_foreach_mul_", "the Muon optimiser")
onednn_linear = _find("torch:ops.mkldnn._linear_pointwise.default", "generation")
onednn_pack_weight = _find("torch:ops.mkldnn._reorder_linear_weight", "generation")

# The call path
