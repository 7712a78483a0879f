"""What `patch` leaves on each module of a model. Pickled models have these attributes."""

from collections.abc import Iterable
from typing import Any

from torch.nn import Module

from fastattn.host.changes import Hold

_PRECISION, _HOLD = "_fastattn_precision", "_fastattn_hold"
_WEIGHTS = "_fastattn_weights"


def mark(
    modules: Iterable[Module], hold: Hold, precision: str | None = None, weights: str | None = None
) -> None:
    marks = {_HOLD: hold, _PRECISION: precision, _WEIGHTS: weights}
    for module in modules:
        unmark([module])
        vars(module).update({name: value for name, value in marks.items() if value})


def unmark(modules: Iterable[Module]) -> None:
    for module in modules:
        for name in (_HOLD, _PRECISION, _WEIGHTS):
            vars(module).pop(name, None)


def is_marked(module: Any) -> bool:
    return _HOLD in vars(module)


def precision_of(module: Any) -> str | None:
    # `getattr` would go through the slow `Module.__getattr__` for a module that has none.
    return module.__dict__.get(_PRECISION)


def weights_of(module: Any) -> str | None:
    """Gives "exact" or "int8" where our kernel may read the module's weights, and else None."""
    return module.__dict__.get(_WEIGHTS)
