"""Checks of types, shapes and devices. Each error names the argument at fault."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor, strided

from fastattn.core import eager
from fastattn.core.errors import ArgumentTypeError, ArgumentValueError
from fastattn.core.problem import FIELDS, LARGEST_FLOAT, MAX_HEAD_DIM, MAX_LENGTH, TENSORS, Problem

Shape = tuple[int | None, ...]  # None stands for any size

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
SMALLEST_FLOAT = torch.finfo(torch.float32).tiny
_NUMBERS = (float, int, torch.SymFloat, numbers.Real)


def operands(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, value in (("q", q), ("k", k), ("v", v)):
        dense_tensor(name, value, q)
        if value.ndim != 4:
            raise ArgumentValueError(
                f"{name} must be (batch, heads, length, head dim), not {tuple(value.shape)}"
            )


def sizes(q: Tensor, k: Tensor, v: Tensor, paged: bool, with_limits: bool) -> tuple[int, ...]:
    """Checks the shapes of q, k and v, and gives B, H, L and S (the page size, if paged)."""
    batch, heads, queries, head_dim = q.shape
    k_batch, kv_heads, keys, k_dim = k.shape
    v_batch, v_heads, values, value_dim = v.shape
    if k_batch != v_batch or kv_heads != v_heads or keys != values:
        raise ArgumentValueError(f"{_pair('k', k, 'v', v)} must agree in batch, heads and length")
    if head_dim != k_dim or (not paged and batch != k_batch):
        raise ArgumentValueError(f"{_pair('q', q, 'k', k)} must agree in batch and head dim")
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise ArgumentValueError(f"{_pair('q', q, 'k', k)}: the heads of k must divide those of q")
    if not (0 < head_dim <= MAX_HEAD_DIM and 0 < value_dim <= MAX_HEAD_DIM):
        raise ArgumentValueError(
            f"{_pair('q', q, 'v', v)} must have head dims from 1 to {MAX_HEAD_DIM}"
        )
    if with_limits and (batch * heads > MAX_LENGTH or queries > MAX_LENGTH or keys > MAX_LENGTH):
        raise ArgumentValueError(
            f"{_pair('q', q, 'k', k)}: lengths and batch x heads are at most {MAX_LENGTH}"
        )
    if paged and not is_page_size(keys):
        raise ArgumentValueError(f"the page size of k must be a power of two from 16, not {keys}")
    return batch, heads, queries, keys


def is_page_size(tokens: int) -> bool:
    return tokens >= 16 and tokens & (tokens - 1) == 0


def dtypes(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not (q.dtype is k.dtype is v.dtype in FLOAT_DTYPES):
        raise ArgumentTypeError(
            "q, k and v must share one dtype among float32, bfloat16, float16 and float64, "
            f"not {q.dtype}, {k.dtype} and {v.dtype}"
        )


def quantized(name: str, values: Tensor, scales: Any, q: Tensor) -> None:
    dense_tensor(f"{name}_scales", scales, q)
    if (values.dtype, scales.dtype) != (torch.int8, torch.float32) or q.dtype not in FLOAT_DTYPES:
        raise ArgumentTypeError(
            f"with scales, {name} must be int8, {name}_scales float32 and q a float, "
            f"not {values.dtype}, {scales.dtype} and {q.dtype}"
        )
    shape(f"{name}_scales", scales, [(*values.shape[:3], 1)])


def dense_tensor(name: str, value: Any, q: Tensor) -> None:
    """Checks that `value` is a strided tensor with storage, on the device of q."""
    if not isinstance(value, Tensor):
        raise ArgumentTypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout != strided or value.is_nested:
        raise ArgumentTypeError(f"{name} must be a dense tensor, not sparse or nested")
    if value is not q and not (value.is_cpu and q.is_cpu) and value.device != q.device:
        raise ArgumentValueError(f"{name} is on {value.device}, but q is on {q.device}")
    if not eager.is_traced():
        storage(name, value)


def storage(name: str, value: Tensor) -> None:
    if eager.extension.lacks_storage(value):
        raise ArgumentValueError(
            f"{name} {tuple(value.shape)} needs more than the {value.untyped_storage().nbytes()} "
            "bytes of its storage, which was freed or resized, as FSDP and offloading do"
        )


def mask(name: str, value: Any, q: Tensor) -> None:
    dense_tensor(name, value, q)
    if value.is_floating_point() or value.is_complex():
        raise ArgumentTypeError(
            f"{name} must be bool or integer (nonzero = attend), not {value.dtype}. "
            "Pass values to add to the scores, such as 0 and -inf, as bias"
        )


def float_tensor(name: str, value: Any, q: Tensor) -> None:
    dense_tensor(name, value, q)
    if not value.is_floating_point():
        raise ArgumentTypeError(f"{name} must have a float dtype, not {value.dtype}")


def shape(name: str, value: Tensor, allowed: list[Shape]) -> None:
    for sizes in allowed:
        if value.dim() == len(sizes) and all(
            size is None or size == found for size, found in zip(sizes, value.shape, strict=True)
        ):
            return
    expected = " or ".join(dict.fromkeys(str(sizes).replace("None", "any") for sizes in allowed))
    raise ArgumentValueError(f"{name} must have shape {expected}, not {tuple(value.shape)}")


def broadcasts(name: str, value: Tensor, scores_shape: Shape) -> None:
    sizes = value.shape
    if len(sizes) != 4:
        raise ArgumentValueError(
            f"{name} must have rank 4, not shape {tuple(sizes)}. Write "
            f"{name}[:, None, None, :] for (batch, keys) or {name}[None, None] for (queries, keys)"
        )
    for axis in (0, 1, 2, 3):
        size = sizes[axis]
        if size != 1 and size != scores_shape[axis]:
            raise ArgumentValueError(
                f"{name} {tuple(sizes)} does not broadcast to "
                f"(batch, heads, queries, keys) = {scores_shape}"
            )


def flag(name: str, value: Any) -> bool:
    if value is False or value is True:
        return value
    if not isinstance(value, torch.SymBool):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def integer(name: str, value: Any, low: float, high: float = math.inf) -> int:
    if type(value) is not int and not isinstance(value, (int, torch.SymInt)):
        if not isinstance(value, numbers.Integral):
            raise ArgumentTypeError(f"{name} must be an integer, not {value!r}")
        value = int(value)
    if value < low or (high != math.inf and value > high):
        raise ArgumentValueError(f"{name} must be from {low} to {high}, not {value}")
    return value


def number(
    name: str, value: Any, low: float = -LARGEST_FLOAT, high: float = LARGEST_FLOAT
) -> float:
    if not isinstance(value, _NUMBERS):
        raise ArgumentTypeError(f"{name} must be a number, not {type(value).__name__}")
    value = float(value)
    if not low <= value <= high:
        raise ArgumentValueError(f"{name} must be from {low:g} to {high:g}, not {value}")
    return value


def choice(name: str, value: Any, choices: tuple[str, ...]) -> Any:
    if value is not None and value not in choices:
        raise ArgumentValueError(f"{name} must be None or one of {choices}, not {value!r}")
    return value


def gradients_exist(problem: Problem) -> None:
    """Refuses a tensor that needs a gradient which no kernel gives."""
    if not torch.is_grad_enabled():
        return
    for name in TENSORS:
        tensor = getattr(problem, name)
        if tensor is None or not tensor.requires_grad:
            continue
        if not FIELDS[name].gradient:
            advice = ", or train a relative_bias" if name == "alibi_slopes" else ""
            raise ArgumentValueError(f"{name} has no gradient: detach it{advice}")
        has_derivatives(problem, f"{name} requires a gradient")
        if problem.is_paged:
            raise ArgumentValueError(
                f"{name} requires a gradient, but attention over pages has no backward: "
                "call it under torch.no_grad()"
            )


def has_derivatives(problem: Problem, cause: str = "a derivative was asked for") -> None:
    if problem.is_quantized:
        raise ArgumentValueError(
            f"{cause}, but int8 keys have no backward: call it under torch.no_grad()"
        )
    if problem.precision == "int8":
        raise ArgumentValueError(
            f'{cause}, but precision="int8" has no backward: '
            'call it under torch.no_grad(), or use "high"'
        )


def _pair(first_name: str, first: Tensor, second_name: str, second: Tensor) -> str:
    return f"{first_name} {tuple(first.shape)} and {second_name} {tuple(second.shape)}"
