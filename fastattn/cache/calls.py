"""The validator and the plans of a cache's `attend`."""

from typing import Any

from torch import Tensor

from fastattn.autograd import function
from fastattn.core import checks
from fastattn.core.arguments import OPTION_FIELDS, OPTIONS, from_options
from fastattn.core.plans import BoundCall, PlanCache
from fastattn.functional import without_casting_keys


def check_batch(q: Any, batch: int) -> None:
    if isinstance(q, Tensor) and q.dim() == 4 and q.shape[0] != batch:
        raise ValueError(f"q {tuple(q.shape)} must have the cache's batch of {batch}")


def _validate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
    lengths: Tensor | None,
    return_lse: bool,
    /,
    **options: Any,
) -> Any:
    check_batch(q, (k if table is None else table).shape[0])

    def attend(q: Tensor) -> BoundCall:
        given = options | {"kv_lengths": lengths}
        problem = from_options(q, k, v, given, None, table, cast=False, aligns_ends=True)
        if problem.q_lengths is not None or problem.q_offsets is not None:
            return function.call(problem, return_lse)
        # The cache's own lengths and pages need no check.
        return BoundCall(problem, function.runner(problem, checks.flag("return_lse", return_lse)))

    return without_casting_keys(q, k, attend)


_ARGUMENTS = ("q", "k", "v", "page_table", "kv_lengths", "return_lse")
_KEYWORDS = tuple(name for name in OPTIONS if name not in _ARGUMENTS)
CONTIGUOUS = PlanCache(_validate, _ARGUMENTS, _KEYWORDS, OPTION_FIELDS)
PAGED = PlanCache(_validate, _ARGUMENTS, _KEYWORDS, OPTION_FIELDS, free="L")
