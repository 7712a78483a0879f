"""What `patch` leaves on each module of a model. Pickled models have these attributes."""

from collections.abc import Iterable
from typing import Any

from torch.nn import Module

from fastattn.host.changes import Hold

_PRECISION, _HOLD = "_fastattn_precision", "_fastattn_hold"


def mark(modules: Iterable[Module], hold: Hold, precision: str | None = None) -> None:
    for module in modules:
        unmark([module])
        vars(module).update({_HOLD: hold, _PRECISION: precision} if precision else {_HOLD: hold})


def unmark(modules: Iterable[Module]) -> None:
    for module in modules:
        vars(module).pop(_HOLD, None)
        vars(module).pop(_PRECISION, None)


def is_marked(module: Any) -> bool:
    return _HOLD in vars(module)


def precision_of(module: Any) -> str | None:
    # `getattr` would go through the slow `Module.__getattr__` for a module that has none.
    return module.__dict__.get(_PRECISION)
