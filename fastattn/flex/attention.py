"""`flex_attention`, with the signature and meaning of torch's."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from fastattn.autograd import function, operators
from fastattn.core import arguments, checks, indices
from fastattn.core.errors import ArgumentTypeError, ArgumentValueError
from fastattn.core.mods import block_masks, score_functions
from fastattn.core.mods.score_functions import ScoreMod
from fastattn.core.plans import BoundCall, CallOnViews, PlanCache
from fastattn.core.problem import Problem

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: "BlockMask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: "AuxRequest | None" = None,
    backend: str | None = None,
    precision: str | None = None,
) -> Any:
    """Attention under a block mask and a score function, fused and with no compile step.

    Args:
        query: (B,H,L,D).
        key: (B,Hk,S,D). A batch of 1 is shared by every sequence.
        value: (B,Hk,S,Dv).
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` gives a scaled score's new value. The
            tensors that it captures get their gradients.
        block_mask: torch's `BlockMask`, from either `create_block_mask` or from lists of blocks.
        scale: by default 1/sqrt(D).
        enable_gqa: lets Hk be a divisor of H.
        return_lse: also return each row's natural log-sum-exp, (B,H,L).
        kernel_options: tunes torch's kernels, and has no effect on ours.
        return_aux: torch's `AuxRequest`, for the log-sum-exp or each row's largest score.
        backend: "cpu", "triton", "cuda" or "reference". None chooses.
        precision: as for `attention`.

    Returns:
        The (B,H,L,Dv) output, with the log-sum-exp or an `AuxOutput` if that was asked for.
    """
    given = query, key, value, score_mod, block_mask, scale, enable_gqa, backend, precision
    if return_aux is None:
        return _FLEX.call((*given, return_lse, False), {})
    if return_lse:
        raise ArgumentValueError("give return_lse or return_aux, not both")
    out, lse, *row_max = _FLEX.call((*given, True, return_aux.max_scores), {})
    return out, _aux_output()(lse if return_aux.lse else None, *row_max)


def with_score_mod(p: Problem, score_mod: ScoreMod) -> tuple[Problem, str | None]:
    """The problem with a function of plain indices, and what of that cannot be fused."""
    added = score_functions.added_to(p._replace(q_offset=0, q_offsets=None), score_mod)
    added = added._replace(q_offset=p.q_offset, q_offsets=p.q_offsets)
    return indices.with_checked_values(added), score_functions.obstacle_of(added)


def _validate(q: Tensor, k: Tensor, v: Tensor, /, *rest: Any) -> BoundCall | CallOnViews:
    score_mod, mask, scale, enable_gqa, backend, precision, with_lse, with_max = rest
    checks.operands(q, k, v)
    if not checks.flag("enable_gqa", enable_gqa) and q.shape[1] != k.shape[1]:
        raise ArgumentValueError(
            f"query has {q.shape[1]} heads and key has {k.shape[1]}: pass enable_gqa=True"
        )
    if mask is not None and not block_masks.is_block_mask(mask):
        raise ArgumentTypeError(f"block_mask must be a BlockMask, not {type(mask).__name__}")
    is_shared = k.shape[0] == v.shape[0] == 1 != q.shape[0]
    if is_shared:
        k, v = _for_each_sequence(k, q), _for_each_sequence(v, q)
    options = {"score_mod": score_mod, "mask": mask, "scale": scale, "q_offset": 0}
    problem = arguments.from_options(
        q, k, v, options | {"backend": backend, "precision": precision}
    )
    call = BoundCall(problem, _with_row_maxima) if with_max else function.call(problem, with_lse)
    return CallOnViews(call, dict.fromkeys("kv", _for_each_sequence)) if is_shared else call


def _for_each_sequence(shared: Tensor, q: Tensor) -> Tensor:
    return arguments.autocast(shared).expand(q.shape[0], -1, -1, -1)


def _with_row_maxima(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, stats = operators.forward(*indices.with_checked_values(problem))
    return out, lse, stats[0].detach()


def _aux_output() -> Any:
    # Importing it loads torch's compiler, which a caller with an `AuxRequest` has done already.
    from torch.nn.attention.flex_attention import AuxOutput

    return AuxOutput


_OPTIONS = ("score_mod", "mask", "scale", "enable_gqa", "backend", "precision")
_FLEX = PlanCache(_validate, ("q", "k", "v", *_OPTIONS, "return_lse", "return_max"))
