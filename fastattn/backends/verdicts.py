"""Checks each kernel variant at its first use on a card, and remembers how that went."""

import contextlib
import hashlib
import importlib.util
import json
import threading
import warnings
from pathlib import Path
from typing import Any

import torch

from fastattn import backends, files
from fastattn.backends import cards, isolation, selfcheck, tuning
from fastattn.backends.cards import Card
from fastattn.backends.variants import Variant

_CODE = {"triton": "fastattn.kernels", "cuda": "fastattn._cuda"}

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
        if key in _postponed and _is_capturing(variant.device):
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


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _stored_or_new_fault(backend: str, card: Card, variant: Variant) -> str | None:
    if reason := backends.load(backend).unavailable():
        raise selfcheck.Declined(reason)
    tuned = tuning.for_card(card)
    if tuned and tuned.found_wrong(backend, tuning.kind_of_variant(variant)):
        return "fastattn tune found it wrong"
    subject = _subject(backend, card, variant)
    digest = hashlib.sha256(json.dumps(subject).encode()).hexdigest()
    path = cards.folder(card) / "verdicts" / f"{backend}-{digest[:24]}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(path.read_bytes())["fault"]
    if _is_capturing(variant.device):
        # A check allocates and waits for the device. In any thread, that could end the capture.
        fault, is_lasting = isolation.in_new_process(
            _set_up_and_check, backend, card, variant, tuned
        )
    else:
        fault, is_lasting = isolation.in_new_thread(_check, backend, variant)
    if is_lasting:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            files.write_whole(path, json.dumps(subject | {"fault": fault}, indent=1).encode())
    return fault


def _check(backend: str, variant: Variant) -> tuple[str | None, bool]:
    """The fault, and whether it is the kernel's own and will be there in the next process too."""
    _wait_for(variant.device)  # an error of the caller's earlier work is not the kernel's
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
    """`_check` in a new process, which must first be told all that selects the caller's code."""
    if cards.at(variant.device) not in (card, None):
        raise RuntimeError(f"{variant.device} is another card there")
    torch.backends.cuda.matmul.fp32_precision = "tf32" if variant.tf32 else "ieee"
    tuning.use(card, tuned)
    return _check(backend, variant)


def _wait_for(device: torch.device) -> None:
    torch.ones(1, device=device).item()


def _subject(backend: str, card: Card, variant: Variant) -> dict[str, Any]:
    """All that a verdict depends on. The kernels' files tell builds of one version apart."""
    spec = importlib.util.find_spec(_CODE[backend])
    code = Path(spec.origin) if spec and spec.origin else None
    paths = [] if code is None else code.parent.glob("*.py") if code.suffix == ".py" else [code]
    tuned = tuning.for_card(card)
    return {
        "card": card._asdict(),
        "backend": backend,
        "versions": tuning.versions(),
        "code": sorted(f"{p.name} {p.stat().st_size} {p.stat().st_mtime_ns}" for p in paths),
        "tiles": tuned.tiles if tuned and backend == "triton" else [],
        "variant": {name: str(x) for name, x in variant._asdict().items() if name != "device"},
    }
