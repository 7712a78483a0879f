"""The switch for a whole process."""

import sys
import threading

import torch
from torch.nn import attention

from fastattn.dropin import hook, varlen

_lock = threading.Lock()


def enable() -> None:
    """Run every `F.scaled_dot_product_attention` of this process on our kernels, until `disable`.

    Calls that torch runs faster stay with it, and torch's `varlen_attn` starts to work on a CPU.
    Functions under `torch.compile` are compiled again at their next call.
    """
    _set(True)


def disable() -> None:
    """Undo `enable`. Models that `patch` converted stay converted."""
    _set(False)


def _set(enabled: bool) -> None:
    with _lock:
        if enabled:
            hook.install()
            varlen.install()
        if hook.enabled != enabled:
            config = torch.compiler.config
            tag = config.cache_key_tag.removesuffix(hook.cache_tag())
            hook.enabled = enabled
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
