"""A scope for code that is being compiled, which cannot read a `ContextVar`."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fastattn import _torch, sdpa
from fastattn.dropin import hook
from fastattn.host import route, scope


class CompiledScope(TorchFunctionMode):
    """Diverts torch's function in compiled code, where the compiler traces a mode and guards on it.
    In eager code a mode would slow every operator."""

    def __init__(self, precision: str | None = None) -> None:
        super().__init__()
        self.precision = precision

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is _torch.torch_sdpa and not hook.why_torch(*args, **kwargs):
            asked = self.precision or scope.enabled_precision
            allowed = route.usable(asked, (*args, *kwargs.values()))
            return sdpa.scaled_dot_product_attention(*args, **kwargs, precision=allowed)
        if getattr(func, "__name__", None) == "unflatten":
            func = torch.unflatten  # under a mode, the compiler stops at the method's `super()`
        return func(*args, **kwargs)


def active_mode() -> CompiledScope | None:
    modes = [mode for mode in _torch.function_modes() if isinstance(mode, CompiledScope)]
    return modes[-1] if modes else None
