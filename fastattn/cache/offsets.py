"""The offsets that an int8 cache takes out of its keys.

A channel that lies far from zero in every key, as Qwen2's biases put some, would take up all of a
row's 8 bits. Taking it out moves all the scores of a query alike, which softmax does not notice.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.core import checks
from fastattn.core.problem import MASKING_BIAS

# With a row's largest element below this, rounding moves a typical weight by less than 2%.
_LARGE = 8.0


def of_keys(k: Tensor, seen: Tensor | None = None) -> Tensor:
    """The offsets (B,Hk,1,D), in fp32, of the keys (B,Hk,n,D) that `seen` (B,n) marks. Most are 0.

    No marked key ends further from zero than it was.
    """
    low = high = k = k.float()
    if seen is not None:
        low, high = (k.where(seen[:, None, :, None], end) for end in (math.inf, -math.inf))
    low, high = low.amin(2, keepdim=True), high.amax(2, keepdim=True)
    middle = (low + high) / 2
    above = torch.minimum(middle, 2 * low).where(low > _LARGE, 0)
    below = torch.maximum(middle, 2 * high).where(high < -_LARGE, 0)
    return (above + below).nan_to_num(0, 0, 0)


def are_possible(k: Tensor) -> bool:
    """Whether any subset of these keys could have an offset."""
    return bool((k.abs() > _LARGE).any())


def seen_keys(mask: Any, bias: Any, like: Tensor) -> Tensor:
    """Which of the keys `like` (B,Hk,n,D) a rank-4 mask and bias show to any query, as (B,n)."""
    batch, _, count, _ = like.shape
    seen = torch.ones(batch, count, dtype=torch.bool, device=like.device)
    for table in (mask, None if bias is None else bias > MASKING_BIAS):
        if isinstance(table, Tensor):
            shown = table.bool().any(2).any(1)
            seen &= shown if shown.shape[1] == 1 else F.pad(shown, (0, count - shown.shape[1]))
    return seen


def need_whole_keys(options: Mapping[str, Any]) -> bool:
    """Whether the result would change if all of a row's scores were shifted alike."""
    return options.get("softcap") is not None or options.get("score_mod") is not None


def attend(
    run: Callable[[dict[str, Any]], Any], q: Tensor, offsets: Tensor, options: dict[str, Any]
) -> Any:
    """Attends as if the keys had their offsets. `run` takes options, and attends without."""
    sinks, with_lse = options.get("sinks"), options.get("return_lse", False)
    if sinks is None and with_lse is False:
        return run(options)
    checks.flag("return_lse", with_lse)
    out, lse = run(options | {"sinks": None, "return_lse": True})
    scale = q.shape[3] ** -0.5 if options.get("scale") is None else options["scale"]
    groups = q.to(out.dtype).to(lse.dtype).unflatten(1, (offsets.shape[1], -1))
    shifts = (groups * offsets[:, :, None]).sum(-1).flatten(1, 2) * scale
    lse = torch.where(lse.isneginf(), lse, lse + shifts)
    if sinks is not None:
        checks.float_tensor("sinks", sinks, q)
        checks.shape("sinks", sinks, [(q.shape[1],)])
        total = torch.logaddexp(lse, sinks[:, None].to(lse.dtype))
        kept = (lse - total).exp().where(~lse.isneginf(), 0)
        out, lse = (out * kept[..., None]).to(out.dtype), total
    return (out, lse) if with_lse else out
