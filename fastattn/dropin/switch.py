"""The switches: `enable` for a whole process, and `override_sdpa` for a block."""

import contextlib
import sys
from typing import Any

import torch
from torch.nn import attention

from fastattn.core import checks
from fastattn.core.problem import PRECISIONS
from fastattn.dropin import checkpoints, flex, hook, varlen
from fastattn.dropin.compiling import CompiledScope
from fastattn.host import changes, scope

# What a scope needs, to make torch's functions ours.
CHANGES = (hook.CHANGE, flex.CHANGE, checkpoints.CHANGE)


def enable(precision: str | None = None) -> None:
    """Run every `F.scaled_dot_product_attention` of this process on our kernels, until `disable`.

    Calls that torch runs faster stay with it, and on a CPU torch's `varlen_attn` and
    `flex_attention` become ours too. Functions under `torch.compile` are compiled again at their
    next call. `precision` is that of `fastattn.attention`, and also serves patched models that have
    none of their own.
    """
    _set(True, checks.choice("precision", precision, PRECISIONS))


def disable() -> None:
    """Undo `enable`. Models that `patch` converted stay converted."""
    _set(False, None)


def override_sdpa() -> contextlib.AbstractContextManager[Any]:
    """Within `with override_sdpa():`, `F.scaled_dot_product_attention` is ours.

    So is torch's `flex_attention`, on a CPU.

    That holds for this thread or asyncio task. A function that `torch.utils.checkpoint` first ran
    in the block is recomputed as it was run, even when the backward pass comes after the block.
    """
    return CompiledScope() if torch.compiler.is_compiling() else _Block()


def _set(enabled: bool, precision: str | None) -> None:
    with changes.lock:
        if enabled:
            for change in (*CHANGES, varlen.CHANGE):
                change.hold(enable)
        is_new = (scope.enabled, scope.enabled_precision) != (enabled, precision)
        scope.enabled, scope.enabled_precision = enabled, precision
        if not enabled:
            changes.release(enable)
            changes.undo_unused()
    if is_new and "torch._dynamo" in sys.modules:
        torch.compiler.reset()  # its guards cannot see the switch


class _Block:
    """The context manager of `override_sdpa`. It is reentrant, also across threads and tasks."""

    def __init__(self) -> None:
        self._open: list[scope.Scope] = []

    def __enter__(self) -> "_Block":
        opened = scope.Scope()
        for change in CHANGES:
            change.hold(opened)
        self._open.append(opened.__enter__())
        return self

    def __exit__(self, *error: Any) -> None:
        # A generator may end in another thread or task than it began in.
        own = next((each for each in scope.open_scopes() if each in self._open), self._open[-1])
        self._open.remove(own)
        own.__exit__()
        changes.release(own)


class _Handle:
    def remove(self) -> None:
        disable()


def _activate() -> _Handle:
    enable()
    return _Handle()


attention.register_flash_attention_impl("fastattn", register_fn=_activate)
