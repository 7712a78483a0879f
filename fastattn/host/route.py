"""The one route from a host to a kernel. It decides the precision, whether the call is ours or
torch's, and what is reported.

An adapter translates its host's arguments into the options of `fastattn.attention` and calls
`attend`. One that sits under a function of torch's calls `divert`.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from fastattn import _torch
from fastattn.backends import events, handover
from fastattn.backends.handover import Work
from fastattn.core import eager
from fastattn.core.arguments import Packing, build_problem, fields_in_use
from fastattn.core.errors import Refusal
from fastattn.functional import attend_packed, attention
from fastattn.host import marks, on_torch, scope
from fastattn.host.on_torch import Options
from fastattn.host.scope import Scope
from fastattn.inspection import attention_with_weights
from fastattn.reference import formula

T = TypeVar("T")

_NOT_CONVERTED = "its caller is not converted: see fastattn.patch and fastattn.enable"


def attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    packing: Packing | None = None,
    is_converted: bool = True,
) -> Any:
    """The attention of one of a host's modules, on rank-4 tensors.

    Args:
        module: it has the precision that `patch` gave.
        options: those of `fastattn.attention`, but for `precision`.
        packing: makes the call that of a packed batch, whose tensors are (1,H,T,D).
        is_converted: false for a module that is ours by birth, whose calls never go to torch.
    """
    if is_converted and packing is None and options.get("backend") is None:
        work, dropout_p = _work_of(options, q, k), options.get("dropout_p", 0.0)
        if reason := why_torch(q, k, v, work, dropout_p):
            if _torch_serves(q, k, v, options):
                return run_on_torch(reason, lambda: on_torch.attend(q, k, v, options, work))
            if handover.is_for_another_runtime() and "return_lse" not in options:
                problem = build_problem(q, k, v, **options)
                return formula.attend(problem, problem.score_dtype)[0].to(q.dtype)
    options = _for_our_kernels(module, (q, k, v), options, is_converted)
    if packing is None:
        return attention(q, k, v, **options)
    return attend_packed(q, k, v, packing, False, options)


def attend_with_weights(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    averaged: bool = False,
    is_converted: bool = True,
) -> tuple[Tensor, Tensor]:
    """As `attend`, with the probabilities, or their mean over the heads."""
    tensors = q, k, v, options.get("mask"), options.get("bias")
    is_fused = q.is_cpu and eager.is_plain_eager(tensors) and not why_torch(q, k, v, "unfused")
    if not is_fused and _torch_serves(q, k, v, options):
        why = "the weights were asked for, and no kernel of ours writes them here"
        run = lambda: on_torch.attend_with_weights(q, k, v, options, averaged)  # noqa: E731
        return reported("softmax", why, (q, k, v), run)
    options = _for_our_kernels(module, (q, k, v), options, is_converted)
    return attention_with_weights(q, k, v, averaged, **options)


def divert(
    kernel: str,
    ours: Callable[..., T],
    theirs: Callable[..., T],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    reason: str | None,
    dropout_p: float = 0.0,
) -> T:
    """Runs a call of one of torch's functions, whose `args` start with q, k and v.

    Args:
        kernel: the function's name.
        ours: takes the same arguments, and `precision`.
        theirs: torch's own.
        reason: why these arguments are better left to torch, if they are.
    """
    here = scope.current()
    if here is not None and here.why_torch:
        reason = here.why_torch
    reason = reason or why_not_switched(here, dropout_p > 0) or _why_not_for_subclass(args)
    if reason is None:
        # Compiled code is shared by every caller, so only the precision of `enable` may be in it.
        is_shared = type(args[0]) is not Tensor and _torch.tracing_context()
        own = here.precision if here else None
        asked = scope.enabled_precision if is_shared else own or enabled_precision(here)
        allowed = asked and usable(asked, (*args, *kwargs.values()))
        try:
            out = ours(*args, **kwargs, precision=allowed)
        except Refusal as refusal:
            reason = f"we refuse it: {refusal}"  # torch runs it, or raises as its callers expect
        else:
            if dropout_p and here and here.is_patch and here.checkpoint and not is_shared:
                here.checkpoint.dropouts += 1
            return out
    if not events.listeners:
        return theirs(*args, **kwargs)
    return reported(kernel, reason, args[:3], lambda: theirs(*args, **kwargs))


def why_torch(q: Tensor, k: Tensor, v: Tensor, work: Work, dropout_p: float = 0.0) -> str | None:
    """Why torch is the better choice for a converted model's call, or None."""
    return handover.why_torch(q, k, v, work, dropout_p)


def why_not_switched(here: Scope | None, may_drop: bool = False) -> str | None:
    """Why the switches leave a call of torch's function to torch, or None."""
    if here is None:
        if not scope.enabled:
            return _NOT_CONVERTED
        if _torch.current_graph_task() != -1:
            return "a backward pass replays it, and its forward pass may have run on torch"
    elif here.why_torch:
        return here.why_torch
    if may_drop and scope.in_autograd_function() and not (here and here.in_autograd_function):
        return "another library's checkpoint may replay it on torch, with other dropout"
    return None


def precision(module: Any, tensors: Iterable[Any], is_converted: bool = True) -> str | None:
    """The precision of a module's call: the one from `patch`, or else from `enable`."""
    asked = marks.precision_of(module)
    if is_converted and not asked:
        asked = enabled_precision(None if is_compiling() else scope.current())
    return asked and usable(asked, tensors)


def enabled_precision(here: Scope | None) -> str | None:
    """The precision of `enable`, or in a checkpoint, what that was when the checkpoint began."""
    return (
        here.checkpoint.enabled_precision if here and here.checkpoint else scope.enabled_precision
    )


def usable(asked: str | None, tensors: Iterable[Any]) -> str | None:
    """The precision that a call can use: training takes the default in place of int8."""
    if asked != "int8":
        return asked
    if is_grad_enabled():
        is_trained = any([isinstance(x, Tensor) and x.requires_grad for x in tensors])  # noqa: C419
        return None if is_trained else asked
    # A reentrant checkpoint first runs its function without gradients.
    return None if not is_compiling() and scope.in_autograd_function() else asked


def run_on_torch(reason: str, function: Callable[[], T]) -> T:
    """Runs code whose calls of torch's attention stay there, and are reported with `reason`."""
    if is_compiling():
        return function()
    with Scope(why_torch=reason):
        return function()


def reported(kernel: str, reason: str, qkv: Any, function: Callable[[], T]) -> T:
    """Runs attention that is torch's, and tells `report`."""
    if is_compiling() or not events.listeners:
        return function()
    if len(qkv) < 3 or type(qkv[0]) is not Tensor or eager.is_capturing(qkv[0].device):
        return function()
    out, seconds = events.timed(function, qkv[0])
    events.publish("torch", kernel, "forward", qkv, seconds, 0.0, reason)
    return out


def note(module: Any, feature: str, why_not: str | None) -> None:
    """Tells `report` that a layer or stack ran as `feature`, such as "unpadded", or why not."""
    if not is_compiling() and events.listeners:
        events.tell(events.LayerRecord(module, feature, why_not))


def _for_our_kernels(module: Any, qkv: Any, options: Options, is_converted: bool) -> Options:
    if options.get("dropout_p") and not is_compiling() and marks.is_marked(module):
        here = scope.current()
        if here and here.checkpoint:
            here.checkpoint.dropouts += 1
    allowed = precision(module, (*qkv, *options.values()), is_converted)
    return options | {"precision": allowed} if allowed else options


def _torch_serves(q: Tensor, k: Tensor, v: Tensor, options: Options) -> bool:
    return "return_lse" not in options and fields_in_use(q, k, v, options) <= on_torch.FIELDS


def _work_of(options: Options, q: Tensor, k: Tensor) -> Work:
    left, right = options.get("window") or (None, None)
    offset = options.get("q_offset")
    if options.get("mask") is not None or left is not None:
        return "masked"
    if isinstance(offset, torch.Tensor) and offset.dim() > 0:  # a traced size has no axis
        return "masked"
    if options.get("bias") is not None:
        return handover.work_of(options["bias"])
    right = 0 if options.get("causal") else right
    if right is None:
        return "dense"
    offset = k.shape[2] - q.shape[2] if offset is None else offset
    if offset == 0 and right == 0:
        return "causal"
    return "dense" if offset >= k.shape[2] - 1 else "masked"


def _why_not_for_subclass(args: tuple[Any, ...]) -> str | None:
    if type(args[0]) is type(args[1]) is type(args[2]) is Tensor:
        return None
    for kind in map(type, args[:3]):
        if _torch.has_own_dispatch(kind) and not kind.__module__.startswith("torch."):
            return f"{kind.__name__} may not know our operator"
    return None
