"""The switch for a whole process."""

import sys
import threading

import torch
from torch.nn import attention

from fastattn.core import checks
from fastattn.core.problem import PRECISIONS
from fastattn.dropin import hook, varlen

_lock = threading.Lock()


def enable(precision: str | None = None) -> None:
    """Run every `F.scaled_dot_product_attention` of this process on our kernels, until `disable`.

    Calls that torch runs faster stay with it, and torch's `varlen_attn` starts to work on a CPU.
    Functions under `torch.compile` are compiled again at their next call. `precision` is that of
    `fastattn.attention`. At "int8", calls that need gradients take the default.
    """
    _set(True, checks.choice("precision", precision, PRECISIONS))


def disable() -> None:
    """Undo `enable`. Models that `patch` converted stay converted."""
    _set(False, None)


def _set(enabled: bool, precision: str | None) -> None:
    with _lock:
        if enabled:
            hook.install()
            varlen.install()
        if (hook.enabled, hook.precision) != (enabled, precision):
            config = torch.compiler.config
            tag = config.cache_key_tag.removesuffix(hook.cache_tag())
            hook.enabled, hook.precision = enabled, precision
            config.cache_key_tag = tag + hook.cache_tag() if enabled else tag
            if "torch._dynamo" in sys.modules:
                torch.compiler.reset()  # its guards cannot see the switch
        hook.remove_if_idle()


class _Handle:
    def remove(self) -> None:
        disable()


def _activate() -> _Handle:
    enable()
    return _Handle()


attention.register_flash_attention_impl("fastattn", register_fn=_activate)
