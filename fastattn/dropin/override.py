"""Makes torch's `scaled_dot_product_attention` ours for a block, or for the calls of a function."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from fastattn import _torch
from fastattn.core.arguments import precision_of
from fastattn.dropin import hook


def override_sdpa() -> contextlib.AbstractContextManager[Any]:
    """Within `with override_sdpa():`, this thread's `F.scaled_dot_product_attention` is ours.

    A function that `torch.utils.checkpoint` first ran in the block is recomputed as it was run,
    even when the backward pass comes after the block.
    """
    return _WhileCompiling() if is_compiling() else _Block()


def overridden(function: Callable[..., Any], precision: str | None = None) -> Callable[..., Any]:
    """`function`, with its calls of torch's function ours. A method has its module's precision."""
    _follow_into_checkpoints()

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        allowed = precision or (precision_of(args[0]) if args else None)
        if is_compiling():
            with _WhileCompiling(allowed):
                return function(*args, **kwargs)
        thread = hook.thread
        outer, thread.scope = thread.scope, hook.new_scope(allowed)
        try:
            return function(*args, **kwargs)
        finally:
            thread.scope = outer

    return run


class _Block:
    """Unlike a generator's context manager, it can be entered again."""

    def __init__(self) -> None:
        self._open: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> "_Block":
        self._open.append(_scope())
        self._open[-1].__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._open.pop().__exit__(None, None, None)


@contextlib.contextmanager
def _scope() -> Iterator[None]:
    _follow_into_checkpoints()
    config = torch.compiler.config
    outer, tag = hook.thread.scope, config.cache_key_tag
    hook.thread.scope = hook.new_scope()
    if not tag.endswith(hook.cache_tag()):
        config.cache_key_tag = tag + hook.cache_tag()
    try:
        yield
    finally:
        hook.thread.scope = outer
        if not hook.enabled:
            config.cache_key_tag = tag


class _WhileCompiling(TorchFunctionMode):
    """The compiler traces a mode and guards on it. In eager code it would slow every operator."""

    def __init__(self, precision: str | None = None) -> None:
        super().__init__()
        self.precision = precision

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is _torch.torch_sdpa and not hook.why_torch(*args, **kwargs):
            return hook.attend(self.precision, *args, **kwargs)
        if getattr(func, "__name__", None) == "unflatten":
            func = torch.unflatten  # under a mode, the compiler stops at the method's `super()`
        return func(*args, **kwargs)


def _as_overridden_now(function: Callable[..., Any]) -> Callable[..., Any]:
    # A mode is met in eager code after a graph break.
    modes = [mode for mode in _torch.function_modes() if isinstance(mode, _WhileCompiling)]
    scope = modes[-1] if modes else hook.current_scope()
    return function if scope is None else overridden(function, scope.precision)


@functools.cache
def _follow_into_checkpoints() -> None:
    """Checkpoints restore autocast but no scope. Outside one, these wrappers change nothing."""
    frame: Any = _torch.CheckpointFrame
    reentrant: Any = checkpoint.CheckpointFunction
    initialise, apply = frame.__init__, reentrant.apply

    def initialise_frame(self: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, _as_overridden_now(recompute), *args, **kwargs)

    def apply_reentrant(function: Any, *args: Any) -> Any:
        return apply(_as_overridden_now(function), *args)

    frame.__init__, reentrant.apply = initialise_frame, staticmethod(apply_reentrant)
