"""Communication between ranks: agreeing on a call, and passing tensors round the ring."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None


def rank_and_size(group: Group) -> tuple[int, int]:
    if not dist.is_initialized():
        raise RuntimeError(
            "torch.distributed is not set up: start with torchrun and call init_process_group"
        )
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("this process is not a member of group")
    return rank, dist.get_world_size(group)


@dataclass
class Statement:
    """What one rank says of a call."""

    common: dict[str, Any] = field(default_factory=dict)  # must be the same on every rank
    own: Any = None
    everyone: list[Any] = field(default_factory=list)  # afterwards, each rank's `own`


@contextlib.contextmanager
def agreement(group: Group, device: torch.device) -> Iterator[Statement]:
    """Check arguments in the block. An error there, or a difference, is raised on every rank."""
    _, size = rank_and_size(group)
    statement, failure = Statement(), None
    try:
        yield statement
    except (TypeError, ValueError, RuntimeError) as error:
        failure = error
    said: list[Any] = [None] * size
    message = (statement.common, statement.own, None if failure is None else str(failure))
    # NCCL gathers objects on the current device.
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        dist.all_gather_object(said, message, group)
    if failure is not None:
        raise failure
    for rank, (_, _, complaint) in enumerate(said):
        if complaint is not None:
            raise ValueError(f"rank {rank} refused its arguments: {complaint}")
    for rank, (common, _, _) in enumerate(said):
        for name, value in said[0][0].items():
            if common.get(name) != value:
                raise ValueError(
                    f"the ranks disagree on {name}: rank 0 has {value}, "
                    f"but rank {rank} has {common.get(name)}"
                )
    statement.everyone = [own for _, own, _ in said]


class Transfer:
    """Starts sending tensors to the next rank and receiving their like from the one before."""

    def __init__(self, group: Group, outgoing: Sequence[Tensor], rows: int, tag: int) -> None:
        """The incoming tensors have `rows` on axis 2. Concurrent transfers must differ in `tag`."""
        rank, size = rank_and_size(group)
        self._outgoing = [tensor.contiguous() for tensor in outgoing]
        self._incoming = [t.new_empty(*t.shape[:2], rows, t.shape[3]) for t in outgoing]
        directions = [(dist.irecv, self._incoming, -1), (dist.isend, self._outgoing, 1)]
        operations = [
            dist.P2POp(start, tensor, group=group, group_peer=(rank + way) % size, tag=tag + index)
            for start, tensors, way in directions
            for index, tensor in enumerate(tensors)
            if tensor.numel()
        ]
        self._requests = dist.batch_isend_irecv(operations) if operations else []

    def wait(self) -> list[Tensor]:
        for request in self._requests:
            request.wait()
        incoming = self._incoming
        self._requests, self._outgoing, self._incoming = [], [], []
        return incoming
