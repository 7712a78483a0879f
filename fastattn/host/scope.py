"""The switches in force: `enable` for the process, and scopes for one thread or asyncio task."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import is_inference_mode_enabled

from fastattn._torch import current_graph_task, is_forward_grad_enabled

enabled = False
enabled_precision: str | None = None

_innermost: ContextVar["Scope | None"] = ContextVar("fastattn_scope", default=None)


@dataclass
class CheckpointPass:
    """One run of a checkpointed function, be it the first or a recomputation."""

    enabled_precision: str | None  # as it was when the checkpoint began
    dropouts: int = 0  # the calls in which a patched module has drawn our dropout


class Scope:
    """A `with` block whose calls of torch's attention functions are ours. Scopes end in any order.

    Args:
        precision: that of the patched module whose method this is.
        is_patch: whether it is such a method.
        why_torch: turns the scope round: its calls are torch's, for this reason.
        checkpoint: by default, that of the scope around it.
    """

    is_open = False

    def __init__(
        self,
        precision: str | None = None,
        is_patch: bool = False,
        why_torch: str | None = None,
        checkpoint: CheckpointPass | None = None,
    ) -> None:
        self.precision, self.is_patch = precision, is_patch
        self.why_torch, self.checkpoint = why_torch, checkpoint

    def __enter__(self) -> "Scope":
        self.outer = outer = _first_open(_innermost.get())
        self.graph_task, self.in_autograd_function = current_graph_task(), in_autograd_function()
        if outer is not None and self.checkpoint is None and outer.graph_task == self.graph_task:
            self.checkpoint = outer.checkpoint
        self.is_open = True
        _innermost.set(self)
        return self

    def __exit__(self, *error: Any) -> None:
        self.is_open = False
        _innermost.set(_first_open(_innermost.get()))


def current() -> Scope | None:
    """The innermost open scope. A backward pass sees none from outside it, since it replays calls
    that may have had none."""
    found = _innermost.get()
    if found is not None and not found.is_open:
        found = _first_open(found)
    return found if found is not None and found.graph_task == current_graph_task() else None


def open_scopes() -> list[Scope]:
    """The open scopes of this thread or task, from the innermost."""
    found, scope = [], _innermost.get()
    while (scope := _first_open(scope)) is not None:
        found.append(scope)
        scope = scope.outer
    return found


def in_autograd_function() -> bool:
    return not is_forward_grad_enabled() and not is_inference_mode_enabled()


def _first_open(scope: Scope | None) -> Scope | None:
    while scope is not None and not scope.is_open:
        scope = scope.outer
    return scope
