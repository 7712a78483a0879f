"""Caches a block mask's cells between the calls that share it.

A tensor's version says nothing of its values: compiled code, CUDA graphs and NumPy all write behind
it. So on the CPU, cells are reused after comparing the values that they came from. Elsewhere that
would wait for the device, so each call makes its cells anew, and only their number is reused.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from fastattn import _torch
from fastattn.core import eager
from fastattn.core.mods import cells
from fastattn.core.mods.cells import BlockLists, Cells

Make = Callable[[int | None], Cells]  # takes the `room` of `cells.from_blocks`


class _Prepared(NamedTuple):
    description: Any
    snapshot: bytes
    cells: Cells


class _Created(NamedTuple):
    state: list[Any]
    others: list[Tensor | None]  # kept alive, so that no other tensor takes their addresses
    rooms: dict[Any, int]


# Both by the memory of a mask's `kv_indices`, for as long as that lives.
_prepared: WeakKeyDictionary[UntypedStorage, _Prepared] = WeakKeyDictionary()
_created: WeakKeyDictionary[UntypedStorage, _Created] = WeakKeyDictionary()


def is_compared(lists: BlockLists) -> bool:
    return lists.kv_indices.is_cpu


def find(kv_indices: Tensor, description: Any, tensors: list[Any]) -> Cells | None:
    """The cells of the mask's last call, if that had this description and these values."""
    known = _prepared.get(kv_indices.untyped_storage())
    if known is None or known.description != description:
        return None
    return known.cells if eager.extension.match_snapshot(tensors, known.snapshot) else None


def remembered(make: Make, kv_indices: Tensor, description: Any, tensors: list[Any]) -> Cells:
    """The cells that `find` gives, or else new ones, which are kept for the next call."""
    if not eager.extension.hold_their_values(tuple(tensors)):
        return make(None)
    if (found := find(kv_indices, description, tensors)) is None:
        # Outside inference mode, so that a later call can keep the cells for its backward pass.
        with torch.inference_mode(False), torch.no_grad():
            snapshot, found = eager.extension.snapshot(tensors), make(None)
        _prepared[kv_indices.untyped_storage()] = _Prepared(description, snapshot, found)
    return found


def note_created(lists: BlockLists) -> None:
    """Records lists that we have just allocated, which no compiled code or CUDA graph writes to."""
    if not is_compared(lists) and not eager.is_capturing(lists.kv_indices.device):
        others = [x for x in lists if x is not lists.kv_indices]
        _created[lists.kv_indices.untyped_storage()] = _Created(_state_of(lists), others, {})


def without_waiting(
    make: Make,
    lists: BlockLists,
    block_size: tuple[int, int],
    shape: Sequence[int],
    has_function: bool,
) -> Cells:
    """Makes cells without waiting for the device. Only the first call on lists that we created
    waits, to count the cells that need bits."""
    most = cells.most_with_bits(block_size, shape, has_function)
    key = (block_size, *shape, has_function)
    created = _created.get(lists.kv_indices.untyped_storage()) if most else None
    if created is None or created.state != _state_of(lists):
        return make(most)
    if key in created.rooms or eager.is_capturing(lists.kv_indices.device):
        return make(created.rooms.get(key, most))
    made = make(None)
    created.rooms[key] = len(made.bits)
    return made


def _state_of(lists: BlockLists) -> list[Any]:
    return [
        None if x is None or x.is_inference() else (x.data_ptr(), _torch.tensor_version(x))
        for x in lists
    ]
