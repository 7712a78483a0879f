"""Keeps the verdicts of the check at first use on disk, for later processes."""

import contextlib
import hashlib
import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from fastattn import files
from fastattn.backends import cards, tuning
from fastattn.backends.cards import Card
from fastattn.core.variants import Variant

_CODE = {"triton": "fastattn.kernels", "cuda": "fastattn._cuda"}


class VerdictFile:
    """The stored verdict on one variant. An unwritable folder keeps nothing, in silence."""

    def __init__(self, backend: str, card: Card, variant: Variant) -> None:
        self._subject = _subject(backend, card, variant)
        digest = hashlib.sha256(json.dumps(self._subject).encode()).hexdigest()
        self._path = cards.folder(card) / "verdicts" / f"{backend}-{digest[:24]}.json"

    def read(self) -> str | None:
        """The fault, or None for a sound kernel. Raises LookupError if there is no verdict."""
        try:
            return json.loads(self._path.read_bytes())["fault"]
        except (OSError, ValueError, TypeError) as error:
            raise LookupError(self._path) from error

    def write(self, fault: str | None) -> None:
        content = json.dumps(self._subject | {"fault": fault}, indent=1).encode()
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            files.write_whole(self._path, content)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[bool]:
        """Marks a check as begun. Gives whether an earlier one began and never ended.

        The mark outlives a process that is killed or interrupted. The lock tells such a mark from
        that of a check which is still running, as on another rank.
        """
        mark, is_ours, was_abandoned = self._path.with_suffix(".begun"), False, False
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):  # `filelock.Timeout` is one
                mark.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(mark.with_suffix(".lock"), timeout=0))
                was_abandoned = mark.exists()
                mark.touch()
                is_ours = True
            try:
                yield was_abandoned
            except (KeyboardInterrupt, SystemExit):
                is_ours = False
                raise
            finally:
                if is_ours:
                    mark.unlink(missing_ok=True)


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
