"""Puts our kernels under torch's `scaled_dot_product_attention`, through torch's dispatcher.

So it is reached however it was imported, and no other operator pays.
"""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastattn import _torch, sdpa
from fastattn.backends import events, handover
from fastattn.host import route, scope
from fastattn.host.changes import Change

_NAME = "scaled_dot_product_attention"
# vmap has a kernel of its own, which would go round the others.
_KEYS = ("AutogradCPU", "CPU", "AutogradCUDA", "CUDA", "FuncTorchVmapMode")


def why_torch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: Any,
) -> str | None:
    """Why a converted call of torch's function stays with torch, or None."""
    if query.is_nested and query.layout != torch.jagged:
        return "we take jagged nested tensors, not strided ones"
    if query.dim() < 2 or key.dim() < 2 or value.dim() < 2:
        return "it has no length axis"
    if attn_mask is not None and sdpa.is_causal_bias(attn_mask):
        attn_mask, is_causal = None, True
    work = "masked" if query.is_nested else handover.work_of(attn_mask, is_causal)
    return route.why_torch(query, key, value, work, dropout_p)


def _kernel(theirs: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if not (scope.enabled or events.listeners or scope.current()):
        return theirs(*args, **kwargs)
    dropout_p = args[4] if len(args) > 4 else kwargs.get("dropout_p", 0.0)
    ours, reason = sdpa.scaled_dot_product_attention, why_torch(*args, **kwargs)
    return route.divert(_NAME, ours, theirs, args, kwargs, reason, dropout_p)


def _cache_key_tag(config: Any) -> str:
    """Marks the compiler's caches on disk, whose keys cannot show that the function is ours.

    It is worked out when it is read, since a stored tag would outlive its switch in other threads.
    """
    tag = config.__getattr__("cache_key_tag")
    if route.why_not_switched(scope.current()):
        return tag
    return f"{tag}+fastattn-{scope.enabled_precision or 'default'}"


def _install(change: Change) -> None:
    change.set_attribute(type(torch.compiler.config), "cache_key_tag", property(_cache_key_tag))
    originals = {key: torch.library.get_kernel(f"aten::{_NAME}", key) for key in _KEYS}
    library = change.aten_library()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key, original in originals.items():
            theirs = functools.partial(original.call_boxed, _torch.no_dispatch_keys())
            library.impl(_NAME, functools.partial(_kernel, theirs), key)
    # Jagged tensors answer torch's function in Python, and never reach the dispatcher.
    jagged, name = importlib.import_module(_torch.JAGGED_OPERATORS), f"jagged_{_NAME}"
    change.set_attribute(jagged, name, functools.partial(_kernel, getattr(jagged, name)))


CHANGE = Change("sdpa", _install)
