"""Every private name of transformers that fastattn uses, with the feature that needs it."""

import functools
import inspect
from typing import Any

from fastattn._private import PrivateNames
from fastattn.core import eager

NAMES = PrivateNames()
_find = NAMES.find

active_collector = _find(
    "transformers.utils.output_capturing:_active_collector", "telling when weights are wanted"
)
_is_tracing = _find("transformers.utils.import_utils:is_tracing", "compiled transformers models")
_IMPLEMENTATION = _find(
    "transformers:PreTrainedConfig._attn_implementation", "switching transformers models"
)
_CAN_SWITCH = _find(
    "transformers:PreTrainedModel._can_set_attn_implementation", "switching transformers models"
)
_UPDATE_PAGED_CACHE = _find(
    "transformers.generation.continuous_batching.cache:PagedAttentionCache.update", "generate_batch"
)
NAMES.paths.append("transformers:PreTrainedModel._supports_sdpa")

_INTERFACES = [
    _find(f"transformers:{name}._global_mapping", "unpatch")
    for name in ("AttentionInterface", "AttentionMaskInterface")
]

# The methods that `hooks` wraps, with their classes.
WRAPPED = (
    ("PreTrainedModel", "get_correct_attn_implementation"),
    ("GenerationMixin", "_prepare_cache_for_generation"),
    ("ContinuousBatchingManager", "switch_to_cb_friendly_attn"),
)
_, prepare_cache, _ = (_find("transformers:{}.{}".format(*x), "generate") for x in WRAPPED)


def is_tracing(tensor: Any) -> bool:
    """transformers' `is_tracing`, with a shortcut on the CPU. Its own test asks the CUDA driver,
    which is slow to say that it is absent."""
    return not (tensor.is_cpu and eager.is_plain_eager((tensor,))) and _is_tracing(tensor)


def implementation(config: Any) -> str | None:
    return _IMPLEMENTATION.fget(config)


def set_implementation(config: Any, name: str | None) -> None:
    """Sets the attention implementation of this config alone, and not of those inside it."""
    _IMPLEMENTATION.fset(config, {"": name})


def can_switch(model: Any) -> bool:
    """Whether the model's own layers look their attention function up by name."""
    return bool(_CAN_SWITCH) and model._can_set_attn_implementation()


def supports_sdpa(model_class: Any) -> bool:
    return model_class._supports_sdpa


@functools.cache
def layers_update_the_paged_cache() -> bool:
    """Whether layers update the paged cache. Older releases leave that to attention functions of
    their own, and take no other."""
    return "kwargs" in inspect.signature(_UPDATE_PAGED_CACHE).parameters


def update_cache(cache: Any, k: Any, v: Any, index: int | None, keywords: dict[str, Any]) -> Any:
    """Updates a cache as a layer does. Newer releases pass the paged cache their keywords."""
    if layers_update_the_paged_cache():
        return cache.update(k, v, index, kwargs=keywords)
    return cache.update(k, v, index)


def hub_kernels(module: Any) -> Any:
    """The functions of a module that `kernelize` may swap, as modules."""
    return vars(module).get("_kernel_funcs", {}).values()


def dropped_mask_length(generation_config: Any) -> int | None:
    """The length of the all-ones attention mask that newer releases of `generate` drop, or None."""
    return getattr(generation_config, "_mask_length", None)


def unregister(name: str) -> None:
    for functions in _INTERFACES:
        functions.pop(name, None)
