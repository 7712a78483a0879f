"""Puts our kernels under torch's `scaled_dot_product_attention`, through torch's dispatcher.

So it is reached however it was imported, and no other operator pays. A call is ours if fastattn is
enabled, or if its thread is in a scope. Any other goes on to torch's kernel.
"""

import functools
import importlib
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn import _torch, sdpa
from fastattn.backends import events, handover

_NAME = "scaled_dot_product_attention"
# vmap has a kernel of its own, which would go round the others.
_KEYS = ("AutogradCPU", "CPU", "AutogradCUDA", "CUDA", "FuncTorchVmapMode")
_NOT_CONVERTED = "its caller is not converted: see fastattn.patch and fastattn.enable"


class Scope(NamedTuple):
    """A stretch of one thread's code whose calls are ours."""

    # A backward pass that starts in the scope replays calls that may have been made outside it.
    graph_task: int
    in_autograd_function: bool
    precision: str | None


class _Thread(threading.local):
    scope: Scope | None = None


thread = _Thread()
enabled = False
precision: str | None = None  # of `enable`
_installed: tuple[torch.library.Library, Any] | None = None  # with torch's jagged function
_lock = threading.Lock()


def new_scope(precision: str | None = None) -> Scope:
    if _installed is None:
        install()
    return Scope(_torch.current_graph_task(), _in_autograd_function(), precision)


def current_scope() -> Scope | None:
    scope = thread.scope
    return scope if scope and scope.graph_task == _torch.current_graph_task() else None


def install() -> None:
    global _installed
    with _lock, warnings.catch_warnings():
        if _installed is not None:
            return
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library = torch.library.Library("aten", "IMPL")
        originals = {key: torch.library.get_kernel(f"aten::{_NAME}", key) for key in _KEYS}
        for key, original in originals.items():
            on_torch = functools.partial(original.call_boxed, _torch.no_dispatch_keys())
            library.impl(_NAME, functools.partial(_kernel, on_torch), key)
        # Jagged tensors answer torch's function in Python, and never reach the dispatcher.
        jagged = importlib.import_module(_torch.JAGGED_OPERATORS)
        _installed = library, jagged.jagged_scaled_dot_product_attention
        vars(jagged)[f"jagged_{_NAME}"] = functools.partial(_kernel, _installed[1])


def remove_if_idle() -> None:
    """The next scope installs it again."""
    global _installed
    # The dispatcher would free the kernel under another thread that is about to call it.
    is_idle = not (enabled or thread.scope or events.listeners) and threading.active_count() == 1
    if _installed is not None and is_idle:
        (library, jagged), _installed = _installed, None
        vars(importlib.import_module(_torch.JAGGED_OPERATORS))[f"jagged_{_NAME}"] = jagged
        _torch.destroy_library(library)


def cache_tag() -> str:
    """Marks the compiler's caches on disk, whose keys cannot show that the function is ours."""
    return f"+fastattn-{precision}" if precision else "+fastattn"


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
    if min(query.dim(), key.dim(), value.dim()) < 2:
        return "it has no length axis"
    if sdpa.is_causal_bias(attn_mask):
        attn_mask, is_causal = None, True
    work = "masked" if query.is_nested else handover.work_of(attn_mask, is_causal)
    return handover.why_torch(query, key, value, work, dropout_p)


def attend(asked: str | None, *args: Any, **kwargs: Any) -> Tensor:
    """Our function, at the precision that a module `asked` for, or else at that of `enable`."""
    allowed = asked or precision
    if allowed == "int8" and torch.is_grad_enabled():
        # It has no backward. Torch's kernel would not do: a replay must drop the same entries.
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        allowed = None if any([x.requires_grad for x in tensors]) else allowed  # noqa: C419
    return sdpa.scaled_dot_product_attention(*args, **kwargs, precision=allowed)


def _kernel(on_torch: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if not (enabled or thread.scope or events.listeners):
        return on_torch(*args, **kwargs)
    reason = why_torch(*args, **kwargs) or _why_not_here(*args, **kwargs)
    if reason is None:
        # The cache tag names the precision of `enable` alone, so no other may be compiled in.
        asked = thread.scope and thread.scope.precision
        asked = asked if asked and not _torch.tracing_context() else None
        try:
            return attend(asked, *args, **kwargs)
        except (TypeError, ValueError) as error:
            reason = f"we refuse it: {error}"  # torch runs it, or raises as its callers expect
    if not (events.listeners and args and type(args[0]) is Tensor and events.can_time(args[0])):
        return on_torch(*args, **kwargs)
    q, k, v = args[:3]
    out, seconds = events.timed(lambda: on_torch(*args, **kwargs), q)
    events.publish("torch", _NAME, "forward", (q, k, v), seconds, 0.0, reason)
    return out


def _why_not_here(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *_: Any,
    **__: Any,
) -> str | None:
    if not enabled:
        scope = current_scope()
        if scope is None:
            return _NOT_CONVERTED
        if dropout_p and _in_autograd_function() and not scope.in_autograd_function:
            return "another library's checkpoint may replay it on torch, with other dropout"
    if type(query) is type(key) is type(value) is Tensor:
        return None
    for kind in map(type, (query, key, value)):
        if _torch.has_own_dispatch(kind) and not kind.__module__.startswith("torch."):
            return f"{kind.__name__} may not know our operator"
    if _torch.tracing_context() and not torch.compiler.config.cache_key_tag.endswith(cache_tag()):
        return "a program without fastattn could load the compiled code"
    return None


def _in_autograd_function() -> bool:
    return not _torch.is_forward_grad_enabled() and not torch.is_inference_mode_enabled()
