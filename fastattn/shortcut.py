"""The short way to the CPU kernels, for a call that has no tensor among its options.

Generation makes such a call for each token and layer, and its kernel takes about as long as the
general way's Python. Whatever is in doubt here, an error included, is left to that way.
"""

from math import sqrt

from torch import Tensor
from torch._C import _is_any_autocast_enabled, is_grad_enabled

from fastattn import backends
from fastattn.autograd import dtensor, function, operators
from fastattn.core import checks
from fastattn.core.arguments import Window, reach
from fastattn.core.problem import MAX_LENGTH, Problem

_NO_TENSORS = (None,) * (function.TENSORS - 3)
_SETTINGS = operators.Settings("cpu", deterministic=False)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    window: Window | None,
    q_offset: object,
    scale: object,
    dropout_p: object,
    backend: object,
    grouped: bool,
) -> Tensor | None:
    """The output, or None for a call that must go the general way."""
    if not (
        type(q) is type(k) is type(v) is Tensor
        and q.is_cpu
        and function.are_plain((q, k, v), function.NOT_OF_THE_CPU)
        and not _is_any_autocast_enabled()
        and q.dtype is k.dtype is v.dtype in checks.FLOAT_DTYPES
        and backend in (None, "cpu")
        and (type(dropout_p) in (float, int) and dropout_p == 0)
        and (q_offset is None or (type(q_offset) is int and abs(q_offset) <= MAX_LENGTH))
        and (scale is None or (type(scale) is float and abs(scale) <= checks.LARGEST_FLOAT))
    ):
        return None
    try:
        batch, heads, kv_heads, queries, keys, head_dim = checks.sizes(q, k, v, False, True)
        left, right = reach(window, causal)
    except (TypeError, ValueError):
        return None
    if not (batch and heads and queries and keys and (grouped or heads == kv_heads)):
        return None
    dtensor.refuse_context_parallel()
    scale = 1 / sqrt(head_dim) if scale is None else scale
    numbers = (batch, queries, keys, q_offset, left, right, scale, 0.0, 0.0, 0, 0)
    problem = tuple.__new__(Problem, (q, k, v) + _NO_TENSORS + numbers)  # noqa: RUF005
    if (q.requires_grad or k.requires_grad or v.requires_grad) and is_grad_enabled():
        return function.record(problem, _SETTINGS, False)[0]
    return backends.working("cpu").forward(problem, False).out
