"""The registry of every process-wide change to torch and transformers, each with its undo.

A change is made when something first holds it: `enable`, an open block, a converted module. Holders
are referred to weakly. `undo_unused` takes back the changes that nothing holds.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, MutableMapping
from types import FrameType
from typing import Any

import torch

from fastattn import _torch

_ABSENT = object()
# Where a thread of Python's library sleeps.
_WAITS = {
    "threading": ("wait", "join", "_wait_for_tstate_lock"),
    "selectors": ("select",),
    "concurrent.futures.thread": ("_worker",),
}

lock = threading.RLock()
_changes: dict[str, "Change"] = {}


class Change:
    """One change, which `make` makes through the methods of this class.

    Args:
        name: pickled models hold the change by this name.
        make: takes the `Change`.
        is_in_use: whether anything but a holder still needs it.
    """

    def __init__(
        self, name: str, make: Callable[["Change"], None], is_in_use: Callable[[], bool] = bool
    ) -> None:
        self.name, self.is_made = name, False
        self._make, self._is_in_use = make, is_in_use
        self._holders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._undo, self._has_kernels = contextlib.ExitStack(), False
        _changes[name] = self

    def hold(self, holder: object) -> None:
        """Makes the change, and keeps it until `holder` is released or freed."""
        with lock:
            self._holders[id(holder)] = holder
            if not self.is_made:
                with contextlib.ExitStack() as self._undo:  # takes back a change that fails halfway
                    self._make(self)
                    self._undo, self.is_made = self._undo.pop_all(), True

    def on_undo(self, function: Callable[..., object], *arguments: Any) -> None:
        self._undo.callback(function, *arguments)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        """Sets an attribute until the undo, which leaves alone another library's replacement."""
        before = vars(owner).get(name, _ABSENT)

        def undo() -> None:
            if vars(owner).get(name) is value:
                delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)

        setattr(owner, name, value)
        self.on_undo(undo)

    def add_item(self, table: MutableMapping[str, Any], key: str, value: Any) -> None:
        if key not in table:
            table[key] = value
            self.on_undo(table.pop, key, None)

    def aten_library(self) -> torch.library.Library:
        """A library for kernels of torch's own operators, which the undo destroys."""
        library, self._has_kernels = torch.library.Library("aten", "IMPL"), True
        self.on_undo(_torch.destroy_library, library)
        return library

    def _undo_if_unused(self) -> None:
        if not self.is_made or self._holders or self._is_in_use():
            return
        # The dispatcher has no lock, and would free a kernel under a thread that calls it.
        if not self._has_kernels or other_threads_sleep():
            self.is_made = False
            self._undo.close()


class Hold:
    """Holds changes for as long as it lives. Copied or unpickled with a module, it holds them anew.

    Pickled models refer to this class, so it must keep its name and place.
    """

    def __init__(self, *names: str) -> None:
        self.names = names
        for name in names:
            _changes[name].hold(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hold, self.names


def release(holder: object) -> None:
    with lock:
        for change in _changes.values():
            change._holders.pop(id(holder), None)


def undo_unused() -> None:
    with lock:
        for change in _changes.values():
            change._undo_if_unused()


def other_threads_sleep() -> bool:
    def sleeps(frame: FrameType) -> bool:
        return frame.f_code.co_name in _WAITS.get(frame.f_globals.get("__name__", ""), ())

    own = threading.get_ident()
    return all(thread == own or sleeps(frame) for thread, frame in sys._current_frames().items())
