"""Redirects calls of torch's `scaled_dot_product_attention` to ours."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import checkpoint

from fastattn import sdpa
from fastattn.backends import handover


class override_sdpa(TorchFunctionMode):
    """Within `with override_sdpa():`, this thread's `F.scaled_dot_product_attention` is ours.

    A function that `torch.utils.checkpoint` first ran in the block is recomputed as it was run,
    even when the backward pass comes after the block.
    """

    def __enter__(self) -> "override_sdpa":
        if not torch.compiler.is_compiling():
            _follow_into_checkpoints()
            self._entered_in_function = _in_autograd_function()
        return super().__enter__()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch._C._nn.scaled_dot_product_attention and self._takes(*args, **kwargs):
            func = sdpa.scaled_dot_product_attention
        return func(*args, **kwargs)

    def _takes(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **_: Any,
    ) -> bool:
        if query.is_nested and query.layout != torch.jagged:
            return False
        if dropout_p and self._may_be_recomputed_without_us():
            return False
        if sdpa.is_causal_bias(attn_mask):
            attn_mask, is_causal = None, True
        work = handover.work_of(attn_mask, is_causal)
        return not handover.why_torch(query, key, value, work, dropout_p)

    def _may_be_recomputed_without_us(self) -> bool:
        """Another library's checkpoint would replay the call on torch, with another mask."""
        if torch.compiler.is_compiling():
            return False
        return _in_autograd_function() and not self._entered_in_function


def _in_autograd_function() -> bool:
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _as_overridden_now(function: Callable[..., Any]) -> Callable[..., Any]:
    if not any(isinstance(mode, override_sdpa) for mode in _get_current_function_mode_stack()):
        return function

    def overridden(*args: Any, **kwargs: Any) -> Any:
        with override_sdpa():
            return function(*args, **kwargs)

    return overridden


@functools.cache
def _follow_into_checkpoints() -> None:
    """Checkpoints restore autocast but no mode. Outside a block, these wrappers change nothing."""
    frame: Any = checkpoint._CheckpointFrame
    reentrant: Any = checkpoint.CheckpointFunction
    initialise, apply = frame.__init__, reentrant.apply

    def initialise_frame(self: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, _as_overridden_now(recompute), *args, **kwargs)

    def apply_reentrant(function: Any, *args: Any) -> Any:
        return apply(_as_overridden_now(function), *args)

    frame.__init__, reentrant.apply = initialise_frame, staticmethod(apply_reentrant)
