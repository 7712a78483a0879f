"""`flex_attention`, with the signature and meaning of torch's."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fastattn.autograd import function, operators
from fastattn.core import checks, indices
from fastattn.core.arguments import from_options
from fastattn.core.mods import block_masks, lowering, tracing
from fastattn.core.problem import Problem
from fastattn.flex import unfused

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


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

    Returns:
        The (B,H,L,Dv) output, with the log-sum-exp or an `AuxOutput` if that was asked for.
    """
    if return_lse and return_aux is not None:
        raise ValueError("give return_lse or return_aux, not both")
    problem = _without_score_mod(query, key, value, block_mask, scale, enable_gqa, backend)
    problem, obstacle = (problem, None) if score_mod is None else with_score_mod(problem, score_mod)
    with_max = return_aux is not None and return_aux.max_scores
    with_lse = checks.flag("return_lse", return_lse) or (return_aux is not None and return_aux.lse)

    if obstacle is not None:
        out, lse, stats = unfused.attend(problem, score_mod, obstacle)
    elif with_max:
        out, lse, stats = operators.forward(*problem)
    elif with_lse:
        out, lse = function.run(problem, with_lse=True)
    else:
        out = function.run(problem)
    if return_aux is None:
        return (out, lse) if with_lse else out
    return out, _aux_output()(lse if with_lse else None, stats[0].detach() if with_max else None)


def with_score_mod(p: Problem, score_mod: ScoreMod) -> tuple[Problem, str | None]:
    """The problem with the function's program, or as it was with what cannot be fused."""
    if p.is_empty:
        return p, None
    traced = tracing.trace(score_mod, p.q.device, p.score_dtype)
    text, obstacle = lowering.lower(traced, is_mask=False)
    if text is None:
        return p, obstacle
    captured = traced.tensors, traced.integers, traced.floats
    constants, floats, integers = lowering.tables_of(*captured, p.score_dtype, p.q.device)
    p = p._replace(
        score_program=text, score_constants=constants, score_floats=floats, score_integers=integers
    )
    return indices.with_checked_values(p), None


def _without_score_mod(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: Any, enable_gqa: bool, backend: str | None
) -> Problem:
    checks.operands(q, k, v)
    if not checks.flag("enable_gqa", enable_gqa) and q.shape[1] != k.shape[1]:
        raise ValueError(
            f"query has {q.shape[1]} heads and key has {k.shape[1]}: pass enable_gqa=True"
        )
    if k.shape[0] == v.shape[0] == 1 != q.shape[0]:
        k, v = k.expand(q.shape[0], -1, -1, -1), v.expand(q.shape[0], -1, -1, -1)
    problem = from_options(q, k, v, {"scale": scale, "backend": backend})
    if mask is None:
        return problem
    if not block_masks.is_block_mask(mask):
        raise TypeError(f"block_mask must be a BlockMask, not {type(mask).__name__}")
    return block_masks.added_to(problem, "block_mask", mask)


def _aux_output() -> Any:
    # Importing it loads torch's compiler, which a caller with an `AuxRequest` has done already.
    from torch.nn.attention.flex_attention import AuxOutput

    return AuxOutput
