"""Checks each kernel variant at its first use on a card, and remembers how that went."""

import contextlib
import threading
import warnings

import torch

from fastattn import backends
from fastattn.backends import cards, isolation, selfcheck, tuning
from fastattn.backends.cards import Card
from fastattn.backends.verdict_files import VerdictFile
from fastattn.core.eager import is_capturing
from fastattn.core.variants import Variant

_Key = tuple[str, Variant, tuning.Tuning | None]
_refusals: dict[_Key, str | None] = {}
_postponed: dict[_Key, str] = {}  # refusals that hold only during graph capture
_warned: set[tuple[str, Card]] = set()
_lock = threading.Lock()


def refusal(backend: str, card: Card, variant: Variant) -> str | None:
    """Why this GPU back end must not run the variant, or None."""
    key = backend, variant, tuning.for_card(card)  # other tiles are other code
    try:
        return _refusals[key]
    except KeyError:
        pass
    with _lock:
        if key in _refusals:
            return _refusals[key]
        if key in _postponed and is_capturing(variant.device):
            return _postponed[key]
        try:
            fault = _stored_or_new_fault(backend, card, variant)
        except selfcheck.Declined as declined:
            _refusals[key] = str(declined)
        except isolation.ProcessFailed as failure:
            _postponed[key] = (
                f"its kernel ({variant}) is first used while a CUDA graph is being captured, and "
                f"another process could not check it ({failure}). Make the call once before capture"
            )
            message = f"fastattn keeps its {backend} back end out of a graph: {_postponed[key]}"
            warnings.warn(message, stacklevel=2)
            return _postponed[key]
        else:
            _refusals[key] = fault and f"its kernel ({variant}) failed its check: {fault}"
            if fault and (backend, card) not in _warned:
                _warned.add((backend, card))
                warnings.warn(
                    f"fastattn will not use its {backend} back end for some calls on the "
                    f"{card.name}, since {_refusals[key]}. fastattn.explain names the others",
                    stacklevel=2,
                )
    return _refusals[key]


def may_have_changed() -> bool:
    """Whether `refusal` can have given two answers for one variant in this process."""
    return bool(_postponed)


def _stored_or_new_fault(backend: str, card: Card, variant: Variant) -> str | None:
    if reason := backends.load(backend).unavailable():
        raise selfcheck.Declined(reason)
    tuned = tuning.for_card(card)
    if tuned and tuned.found_wrong(backend, tuning.kind_of_variant(variant)):
        return "fastattn tune found it wrong"
    file = VerdictFile(backend, card, variant)
    with contextlib.suppress(LookupError):
        return file.read()
    # A check allocates and waits for the device. In any thread, that could end a capture.
    in_capture = is_capturing(variant.device)
    if not in_capture:
        isolation.in_new_thread(_wait_for, variant.device, limited=False)  # for the caller's work
    with file.attempt() as was_abandoned:
        fault: str | None
        if in_capture:
            fault, is_lasting = _check_elsewhere(backend, card, variant)
        elif was_abandoned:
            try:
                fault, is_lasting = _check_elsewhere(backend, card, variant)
            except isolation.ProcessFailed as failure:
                return f"an earlier check never ended, and a new process failed ({failure})"
        else:
            fault, is_lasting = _check_here(backend, card, variant)
        if is_lasting:
            file.write(fault)
    return fault


def _check_here(backend: str, card: Card, variant: Variant) -> tuple[str | None, bool]:
    """Runs `_check` in this process. The caller's other streams can spoil it, so a fault lasts only
    if a new process confirms it."""
    try:
        fault, is_lasting = isolation.in_new_thread(_check, backend, variant)
    except isolation.Stuck as stuck:
        fault, is_lasting = str(stuck), True
    if fault is None or not is_lasting:
        return fault, is_lasting
    try:
        confirmed, is_lasting = _check_elsewhere(backend, card, variant)
    except isolation.ProcessFailed:
        return fault, False
    if confirmed is None:
        return f"{fault}. It passes in a new process, so look for the cause in this program", False
    return confirmed, is_lasting


def _check_elsewhere(backend: str, card: Card, variant: Variant) -> tuple[str | None, bool]:
    tuned = tuning.for_card(card)
    try:
        return isolation.in_new_process(_set_up_and_check, backend, card, variant, tuned)
    except isolation.Stuck as stuck:
        return str(stuck), True


def _check(backend: str, variant: Variant) -> tuple[str | None, bool]:
    """Runs the self-check. Gives any fault, and whether the next process will find the same."""
    try:
        return selfcheck.find_fault(backend, variant), True
    except (selfcheck.Declined, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        fault = " ".join(f"{type(error).__name__}: {error}".split())[:400]
    try:
        _wait_for(variant.device)
    except RuntimeError:
        return f"it left the GPU unusable until the program restarts ({fault})", True
    return fault, False  # such as a compiler that is missing, or a full disk


def _set_up_and_check(
    backend: str, card: Card, variant: Variant, tuned: tuning.Tuning | None
) -> tuple[str | None, bool]:
    """Runs `_check` in a new process, with the settings that select the caller's code."""
    if cards.at(variant.device) not in (card, None):
        raise RuntimeError(f"{variant.device} is another card there")
    torch.backends.cuda.matmul.fp32_precision = "tf32" if variant.tf32 else "ieee"
    tuning.use(card, tuned)
    _wait_for(variant.device)  # a card that this process cannot use is not the kernel's fault
    return _check(backend, variant)


def _wait_for(device: torch.device) -> None:
    torch.ones(1, device=device).item()
