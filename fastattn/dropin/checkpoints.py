"""Makes `torch.utils.checkpoint` recompute a function under the switches of its forward pass.

Otherwise the replay could run another kernel, which saves other tensors and drops other entries.
"""

from collections.abc import Callable
from typing import Any

from torch.utils.checkpoint import CheckpointFunction

from fastattn import _torch
from fastattn.dropin import compiling, hook
from fastattn.host import changes, route, scope
from fastattn.host.scope import CheckpointPass, Scope


class _Replayable:
    """A function that always runs under the switches that are in force now."""

    def __init__(self, function: Callable[..., Any], why_torch: str | None) -> None:
        self.function, self.dropouts = function, -1
        here = scope.current()
        self.precision, self.is_patch = (here.precision, here.is_patch) if here else (None, False)
        if mode := compiling.active_mode():  # it is met in eager code after a graph break
            self.precision, why_torch = mode.precision, None
        self.why_torch, self.enabled_precision = why_torch, route.enabled_precision(here)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        this_pass = CheckpointPass(self.enabled_precision)
        brings_hook_back = not (self.why_torch or hook.CHANGE.is_made)
        if not self.why_torch:
            hook.CHANGE.hold(this_pass)
            CHANGE.hold(this_pass)
        try:
            with Scope(self.precision, self.is_patch, self.why_torch, this_pass):
                result = self.function(*args, **kwargs)
        finally:
            changes.release(this_pass)
            if brings_hook_back:
                changes.undo_unused()
        if self.dropouts not in (-1, this_pass.dropouts):
            raise RuntimeError(
                "a checkpointed module was patched or unpatched between its forward and backward "
                "passes, so its attention dropout cannot be replayed"
            )
        self.dropouts = this_pass.dropouts
        return result


def _install(change: changes.Change) -> None:
    frame: Any = _torch.CheckpointFrame
    initialise, apply = frame.__init__, CheckpointFunction.apply
    backward = CheckpointFunction.backward

    def initialise_frame(self: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
        why_torch = route.why_not_switched(scope.current())
        initialise(self, _Replayable(recompute, why_torch), *args, **kwargs)

    def apply_reentrant(function: Any, *args: Any) -> Any:
        why_torch = route.why_not_switched(scope.current(), may_drop=True)
        return apply(_Replayable(function, why_torch), *args)

    def backward_reentrant(ctx: Any, *gradients: Any) -> Any:
        if not isinstance(ctx.run_function, _Replayable):  # it began before any switch or patch
            ctx.run_function = _Replayable(ctx.run_function, "its forward pass ran on torch")
            ctx.run_function.dropouts = 0
        return backward(ctx, *gradients)

    change.set_attribute(frame, "__init__", initialise_frame)
    change.set_attribute(CheckpointFunction, "apply", staticmethod(apply_reentrant))
    change.set_attribute(CheckpointFunction, "backward", staticmethod(backward_reentrant))


CHANGE = changes.Change("checkpoints", _install)
