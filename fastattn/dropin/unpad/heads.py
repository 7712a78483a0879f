"""Finds the calls in which a task head, or another holder of a stack, reads it at padding.

Zeros there would change the head's loss or scores, so the stack runs such a call padded.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.dropin.unpad import chunks
from fastattn.dropin.unpad.safeguards import warn_of_padding
from fastattn.hf.switching import transformers_models
from fastattn.host.stock import is_from

Arguments = dict[str, Any]

_IGNORED_LABEL = -100

_EXPANSION = "its query expansion reads the hidden states at padding"

padding_is_read: ContextVar[str | None] = ContextVar("padding_is_read", default=None)  # and why


def why_padding_is_always_read(holder: Any) -> str | None:
    if is_from(type(holder), "diffusers.pipelines.") and transformers_models(holder):
        return "diffusion pipelines read their text encoder's hidden states at padding"
    expansion = getattr(holder, "query_expansion", None) if _is_sentence_model(holder) else None
    return _EXPANSION if expansion and not expansion.get("attend") else None


def runner_for(holder: Any) -> Any:
    """The runner for a holder, other than a transformers head, that may read padding."""
    if isinstance(holder, torch.nn.Transformer):
        return run_torch_transformer
    return run_sentence_model if _is_sentence_model(holder) else None


def run_sentence_model(model: Any, arguments: Arguments, forward: Callable[..., Any]) -> Any:
    """Runs a sentence model, padded if ColBERT's query expansion reads the padding. That may be
    turned on after the patch."""
    features = arguments.get("features", {})
    positions, mask = features.get("query_expansion_positions"), features.get("attention_mask")
    is_read = mask is not None and _hits_padding(positions, mask)
    return _run(model, _EXPANSION if is_read else None, forward)


def run_hf_head(head: Any, arguments: Arguments, forward: Callable[..., Any]) -> Any:
    mask = arguments.get("attention_mask")
    if not isinstance(mask, Tensor) or not chunks.is_dense_tensor(mask):
        return forward()
    out = _run(head, _why_hf_head_reads_padding(head, arguments, mask), forward)
    answers = "start_positions" not in arguments and _has_task(head, "ForQuestionAnswering")
    if answers and not mask.all():
        _rule_out_answers_in_padding(out, mask)
    return out


def run_torch_transformer(model: Any, arguments: Arguments, forward: Callable[..., Any]) -> Any:
    """Runs an `nn.Transformer`, padded if its decoder is not told to skip the source's padding."""
    source, memory = (arguments.get(f"{name}_key_padding_mask") for name in ("src", "memory"))
    is_skipped = source is None or memory is source
    if not is_skipped and isinstance(source, Tensor) and isinstance(memory, Tensor):
        is_skipped = memory.dtype == source.dtype and torch.equal(source, memory)
    reason = None if is_skipped else "memory_key_padding_mask differs from src_key_padding_mask"
    return _run(model, reason, forward)


def _run(head: Any, reason: str | None, forward: Callable[..., Any]) -> Any:
    if reason is None:
        return forward()
    warn_of_padding(head, reason)
    token = padding_is_read.set(reason)
    try:
        return forward()
    finally:
        padding_is_read.reset(token)


def _why_hf_head_reads_padding(head: Any, arguments: Arguments, mask: Tensor) -> str | None:
    if _has_task(head, "ForMultipleChoice"):
        summary = getattr(head.config, "summary_type", "first")
        return None if summary == "first" else f"its summary_type is {summary!r}"
    if mask.dim() != 2:
        return None
    if "start_positions" in arguments and not mask.all():
        return "its loss takes a softmax over the padding too"
    if _hits_padding(_positions_in_loss(head, arguments, mask), mask):
        return "its loss counts positions in the padding. Give them the label -100"
    if _hits_padding(_positions_in_scores(head, arguments, mask), mask):
        return "it scores a position in the padding"
    return None


def _hits_padding(positions: Tensor | None, mask: Tensor) -> bool:
    return positions is not None and bool((positions.to(mask.device) & (mask == 0)).any())


def _positions_in_loss(head: Any, arguments: Arguments, mask: Tensor) -> Tensor | None:
    labels = arguments.get("shift_labels", arguments.get("labels"))
    if not isinstance(labels, Tensor) or labels.shape != mask.shape:
        return None
    if _has_task(head, "ElectraForPreTraining", "ForSequenceClassification"):
        return None  # The first applies the mask to its loss, and the second labels whole rows.
    counted = labels != _IGNORED_LABEL
    predicts_next_token = hasattr(head, "generate") and "shift_labels" not in arguments
    return F.pad(counted[:, 1:], (0, 1)) if predicts_next_token else counted


def _positions_in_scores(head: Any, arguments: Arguments, mask: Tensor) -> Tensor | None:
    """The positions that the head scores. A decoder generates from its last column, and classifies
    by its last token that is not padding."""
    kept = arguments.get("logits_to_keep", 0)
    is_classifier = _has_task(head, "GenericForSequenceClassification")
    if not is_classifier and not (isinstance(kept, int) and kept):
        return None
    columns = torch.arange(mask.shape[1], device=mask.device)
    ids, pad_id = arguments.get("input_ids"), head.config.pad_token_id
    if is_classifier and pad_id is not None and getattr(ids, "shape", None) == mask.shape:
        return columns == (columns * (ids != pad_id).to(mask.device)).argmax(1, keepdim=True)
    return columns >= mask.shape[1] - (1 if is_classifier else kept)


def _rule_out_answers_in_padding(out: Any, mask: Tensor) -> None:
    """Masks the answer logits at padding. A trained head scores padding low, but it may score a
    state of zeros above every token."""
    logits = out[:2] if isinstance(out, tuple) else [out.get("start_logits"), out.get("end_logits")]
    for scores in logits:
        if getattr(scores, "shape", None) == mask.shape:
            scores.masked_fill_(mask.to(scores.device) == 0, torch.finfo(scores.dtype).min)


def _has_task(head: Any, *suffixes: str) -> bool:
    return any(
        kind.__name__.endswith(suffixes) and is_from(kind, "transformers.")
        for kind in type(head).__mro__
    )


def _is_sentence_model(module: Any) -> bool:
    """Whether it is the module through which sentence-transformers calls transformers."""
    return any(
        kind.__name__ == "Transformer" and is_from(kind, "sentence_transformers.")
        for kind in type(module).__mro__
    )
