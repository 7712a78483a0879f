"""Attention that runs inside a layer's one native call.

The weights push the interpreter out of the processor's caches, so between two products each line of
Python costs several times what it does alone. The layers of a stack attend alike. So their problem
is validated once, on stand-ins, and the native call puts each layer's q, k and v in their place.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn.backends import cpu
from fastattn.core import eager, indices
from fastattn.core.arguments import OPTION_FIELDS, OPTIONS, Packing, from_options
from fastattn.core.plans import BoundCall, PlanCache
from fastattn.core.problem import Problem
from fastattn.layers.description import Norm
from fastattn.layers.heads import Destination, Rotary


class Attention(NamedTuple):
    """A block's attention, whose queries are the first features of its inner projection."""

    problem: Problem | None  # from `plan`
    # Buffers of keys and values, and the row of the first to attend to. None for the projected ones
    stored: tuple[Tensor, Tensor, int] | None = None
    # As for `prepare_heads`.
    rotary: Rotary | None = None
    norms: tuple[Norm, Norm] | None = None
    destination: Destination | None = None


def plan(
    q: Tensor, k: Tensor, options: Mapping[str, Any], packing: Packing | None = None
) -> Problem | None:
    """Validates attention for queries like q and keys like k. None if a layer cannot run it."""
    if (
        eager.is_observed()
        or options.get("dropout_p")
        or options.get("backend") not in (None, "cpu")
    ):
        return None
    if packing is None:
        return _DENSE.call((q, k, k), options)
    return _PACKED.call((q, k, k, *packing), options)


@functools.lru_cache(64)
def stand_in(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Makes a tensor of this shape and dtype that holds a single element."""
    with torch.inference_mode(False):
        return torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device="cpu")


def _validate(q: Tensor, k: Tensor, v: Tensor, /, *packing: Any, **options: Any) -> BoundCall:
    return BoundCall(
        from_options(q, k, v, options, Packing(*packing) if packing else None), _checked
    )


def _checked(problem: Problem) -> Problem | None:
    if indices.are_present(problem):
        problem = indices.with_checked_values(problem)
    return None if problem.is_empty else cpu.for_kernels(problem)


_DENSE = PlanCache(_validate, ("q", "k", "v"), OPTIONS, OPTION_FIELDS)
_PACKED = PlanCache(_validate, ("q", "k", "v", *Packing._fields), OPTIONS, OPTION_FIELDS, "")
