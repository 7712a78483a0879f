"""Every private name of torch that fastattn uses, with the feature that needs it."""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from fastattn._private import Missing, PrivateNames

Function = TypeVar("Function", bound=Callable[..., Any])

NAMES = PrivateNames()
_find = NAMES.find

# GPU back ends

current_raw_stream = _find("torch._C:_cuda_getCurrentRawStream", "the cuda back end")
fused_sdp_choice = _find("torch:_fused_sdp_choice", "scaled_dot_product_attention on a GPU")

# Converted models

_SWITCH = "patch, enable and override_sdpa"
torch_sdpa = _find("torch._C._nn:scaled_dot_product_attention", _SWITCH)
current_graph_task = _find("torch._C:_current_graph_task_id", _SWITCH)
function_modes = _find("torch.overrides:_get_current_function_mode_stack", _SWITCH)
CheckpointFrame = _find("torch.utils.checkpoint:_CheckpointFrame", _SWITCH)
destroy_library = _find("torch.library:Library._destroy", _SWITCH)
tracing_context = _find("torch._guards:TracingContext.try_get", _SWITCH)
_KeySet = _find("torch._C:DispatchKeySet", _SWITCH)
_Key = _find("torch._C:DispatchKey", _SWITCH)
_no_dispatch = _find("torch._C:_disabled_torch_dispatch_impl", _SWITCH)
JAGGED_OPERATORS = "torch.nested._internal.ops"  # imported when the switch is first used
record_function = _find("torch._C._profiler:_RecordFunctionFast", "the profiler's events")


def no_dispatch_keys() -> Any:
    return _KeySet(_Key.Undefined)


def has_own_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not _no_dispatch


def remove_forward_pre_hook(module: Any, hook: object) -> None:
    """Removes a hook whose handle is gone, as after unpickling."""
    hooks = module._forward_pre_hooks
    for key in [key for key, found in hooks.items() if found is hook]:
        del hooks[key]


def constant_when_compiled(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, which would load the compiler at import."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


# Unpadding

_HOOK_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_global_hooks = [_find(f"torch.nn.modules.module:_global_{k}", "unpad=True") for k in _HOOK_KINDS]
_hooks_of = operator.attrgetter(*(f"_{kind}" for kind in _HOOK_KINDS))


def has_hooks(state: dict[str, Any]) -> bool:
    """Whether the module with this `__dict__` has a forward or backward hook."""
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    )


def is_compiled(state: dict[str, Any]) -> bool:
    """Whether `Module.compile` was called on the module with this `__dict__`."""
    return state.get("_compiled_call_impl") is not None


def submodules(module: Any) -> list[Any]:
    """Every module below this one, in a fraction of the time of `modules()`, which names them."""
    found, seen = [module], {module, None}
    for parent in found:
        for child in parent._modules.values():
            if child not in seen:
                seen.add(child)
                found.append(child)
    return found[1:]


def module_hooks(module: object = None) -> list[object]:
    """The forward and backward hooks of a module, or with none, those set for all modules."""
    tables = _global_hooks if module is None else _hooks_of(module)
    return [hook for table in tables for hook in table.values()] if any(tables) else []


# transformers

is_fake_tensor = _find("torch._subclasses.fake_tensor:is_fake", "transformers' masks")
map_tensors = _find("torch.utils._pytree:tree_map_only", "transformers' masks")
no_torch_function = _find("torch._C:_disabled_torch_function_impl", "transformers' masks")
make_wrapper_subclass = _find("torch:Tensor._make_wrapper_subclass", "transformers' masks")
tensor_version = _find("torch:Tensor._version.__get__", "transformers' masks")
to_copy = _find("torch:ops.aten._to_copy.default", "transformers' masks")
assert_async = _find("torch:_assert_async", "cu_seq_lens_q under torch.compile")
operator_schema = _find("torch._C:_get_schema", "transformers' masks")
storage_address = _find("torch:UntypedStorage._cdata.__get__", "hf.Cache")
storage_use_count = _find("torch._C:_storage_Use_Count", "hf.Cache")
pytree_nodes = _find("torch.utils._pytree:SUPPORTED_NODES", "hf.Cache")
register_pytree_node = _find("torch.utils._pytree:register_pytree_node", "hf.Cache")
SequenceKey = _find("torch.utils._pytree:SequenceKey", "hf.Cache")
assert_on_device = _find("torch:_assert_async", "block masks on an accelerator")
_allocate_size = _find("torch._library.fake_impl:allocate_size", "block masks under torch.compile")


_FUNCTIONS = "mask and score functions"
_enter_vmap = _find("torch._C._functorch:_vmap_increment_nesting", _FUNCTIONS)
_leave_vmap = _find("torch._C._functorch:_vmap_decrement_nesting", _FUNCTIONS)


@contextlib.contextmanager
def idle_transform() -> Iterator[None]:
    """A level of vmap that maps nothing, at a twentieth of the cost of `torch.vmap`."""
    _enter_vmap(1, "error")
    try:
        yield
    finally:
        _leave_vmap()


_ForceKeys = _find("torch._C:_ForceDispatchKeyGuard", _FUNCTIONS)
_included_keys = _find("torch._C:_dispatch_tls_local_include_set", _FUNCTIONS)
_excluded_keys = _find("torch._C:_dispatch_tls_local_exclude_set", _FUNCTIONS)
_TRANSFORM_KEYS = ("DynamicLayerFrontMode", "DynamicLayerBackMode", "Batched", "GradWrapper")


def with_transforms() -> contextlib.AbstractContextManager[Any]:
    """Lets an operator's kernel use torch.func, which a dispatch mode around it switches off."""
    excluded = _excluded_keys()
    for name in _TRANSFORM_KEYS:
        excluded = excluded.remove(getattr(_Key, f"FuncTorch{name}"))
    return _ForceKeys(_included_keys(), excluded)


def new_dynamic_size(least: int) -> Any:
    """As `get_ctx().new_dynamic_size`, which breaks the graph unless `fullgraph=True` is given."""
    return _allocate_size(torch.library.get_ctx()._shape_env, least)


def dq_write_order(mask: Any, from_the_last: bool) -> Any:
    """What torch's `create_block_mask` adds with `compute_dq_write_order`, from torch 2.13."""
    from torch.nn.attention import flex_attention  # it loads torch's compiler

    name = "_compute_dq_write_order_from_block_mask"
    if not hasattr(flex_attention, name):
        Missing(f"torch.nn.attention.flex_attention:{name}", "compute_dq_write_order")()
    return getattr(flex_attention, name)(mask, from_the_last)


# Modules

_NESTED = "nested tensors in MultiheadAttention"
nested_sizes = _find("torch:Tensor._nested_tensor_size", _NESTED)
nested_strides = _find("torch:Tensor._nested_tensor_strides", _NESTED)
nested_view = _find("torch:_nested_view_from_buffer", _NESTED)
safe_softmax = _find("torch:ops.aten._safe_softmax.default", "attention weights")
reset_attention = _find("torch.nn:MultiheadAttention._reset_parameters", "num_kv_heads")
fused_encoder_layer = _find("torch:_transformer_encoder_layer_fwd", "a patched encoder on a GPU")
compiler_callback = _find("torch._C._dynamo.eval_frame:get_eval_frame_callback", "fused layers")
# A module's tables by name. They are read several times faster than its attributes.
children_of, parameters_of = operator.attrgetter("_modules"), operator.attrgetter("_parameters")
PART_TABLES = "_parameters", "_modules"
FORWARD_HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks"

# The encoder-decoder

foreach_add_ = _find("torch:_foreach_add_", "the Muon optimiser")
foreach_lerp = _find("torch:_foreach_lerp", "the Muon optimiser")
foreach_lerp_ = _find("torch:_foreach_lerp_", "the Muon optimiser")
foreach_mul_ = _find("torch:_foreach_mul_", "the Muon optimiser")

# The call path

_TRACERS = "telling eager calls from traced and transformed ones"
are_transforms_active = _find("torch._C:_are_functorch_transforms_active", _TRACERS)
dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", _TRACERS)
is_function_mode_enabled = _find("torch._C:_is_torch_function_mode_enabled", _TRACERS)
is_jit_tracing = _find("torch._C:_is_tracing", _TRACERS)
is_any_autocast_enabled = _find("torch._C:_is_any_autocast_enabled", "autocast")
is_profiler_enabled = _find("torch._C._autograd:_profiler_enabled", "the profiler's events")
_forward_level = _find("torch.autograd.forward_ad:_current_level", _TRACERS)


def is_dual_level_open() -> bool:
    """Whether forward mode is on, in which any tensor may carry a tangent."""
    if isinstance(_forward_level, Missing):
        _forward_level()
    return forward_ad._current_level >= 0


_OPERATORS = "gradients under torch.compile, torch.export and torch.func"
SingleLevelFunction = _find("torch.autograd.function:_SingleLevelFunction", _OPERATORS)
single_level_functions = _find(
    "torch._functorch.utils:enable_single_level_autograd_function", _OPERATORS
)
BelowAutograd = _find("torch._C:_AutoDispatchBelowAutograd", _OPERATORS)
KEYS_AFTER_AUTOGRAD = _find("torch._C:_after_autograd_keyset", _OPERATORS)
is_forward_grad_enabled = _find("torch._C:_is_fwd_grad_enabled", f"{_OPERATORS}, and {_SWITCH}")
set_forward_grad_enabled = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled", _OPERATORS)
transform_stack = _find("torch._C._functorch:get_interpreter_stack", _OPERATORS)
TransformType = _find("torch._C._functorch:TransformType", _OPERATORS)

# Importing it would take a second, and it cannot be in use before its package is loaded.
_PARALLEL = "torch.distributed.tensor.experimental._context_parallel._attention"
NAMES.paths += [
    f"{_PARALLEL}:DTensor._op_dispatcher._custom_op_handlers",
    f"{_PARALLEL}:existing_custom_ops",
]


def is_context_parallel() -> bool:
    """Whether this runs inside torch's `context_parallel`."""
    if "torch.distributed.tensor.experimental" not in sys.modules:
        return False
    try:
        module = sys.modules[_PARALLEL]
        return module.DTensor._op_dispatcher._custom_op_handlers is not module.existing_custom_ops
    except (KeyError, AttributeError):
        Missing(_PARALLEL, "refusing torch's context_parallel")()


def jagged_shape(nested: Any) -> tuple[int, int | None, int | None]:
    """A jagged tensor's ragged axis, and its shortest and longest sequence where it knows them."""
    try:
        return nested._ragged_idx, nested._maybe_min_seqlen, nested._maybe_max_seqlen
    except AttributeError as error:
        Missing(f"torch.nested:{error.name}", "jagged tensors")()


_disable_dynamo = _find("torch:_disable_dynamo", "ring attention")


def without_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, which would load the compiler at import."""
    return _disable_dynamo if isinstance(_disable_dynamo, Missing) else _disable_dynamo(function)
