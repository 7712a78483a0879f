"""Runs attention on DTensors that are sharded by batch or by head, and refuses others."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fastattn import _torch
from fastattn.core.eager import is_dtensor
from fastattn.core.problem import FIELDS, TENSORS, Problem

_USE_THE_RING = "use fastattn.distributed.ring_attention for a sequence split among processes"

Outputs = Tensor | tuple[Tensor, Tensor]


def refuse_context_parallel() -> None:
    """Raises inside torch's `context_parallel`. Plain tensors hold only a part of the sequence
    there, and only torch's kernels fetch the rest."""
    if _torch.is_context_parallel():
        raise RuntimeError(
            "inside torch's context_parallel, fastattn would see only this rank's keys: "
            + _USE_THE_RING
        )


def run(problem: Problem, run_locally: Callable[[Problem], Outputs]) -> Outputs:
    """Run this rank's shard. A plain tensor stands for the whole, the same on every rank."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not all(is_dtensor(tensor) for tensor in problem[:3]):
        raise TypeError("q, k and v must all be DTensors when any argument is one")
    if problem.score_program is not None:
        raise TypeError(
            "a score_mod would see each shard's own batch and heads: pass local tensors"
        )
    q: Any = problem.q
    mesh, splits = q.device_mesh, _splits(problem)
    everywhere = [Replicate()] * mesh.ndim

    def to_local(name: str, tensor: Any) -> Tensor:
        if not is_dtensor(tensor):
            tensor = DTensor.from_local(tensor, mesh, everywhere, run_check=False)
        if tensor.device_mesh != mesh:
            raise ValueError(f"{name} is on {tensor.device_mesh}, but q is on {mesh}")
        placements: list[Any] = []
        of_gradient: list[Any] = []
        for split in splits:
            axis = None if split is None else FIELDS[name].axis("BH"[split])
            shared = axis is None or tensor.shape[axis] == 1 != q.shape[split]
            placements.append(Replicate() if shared else Shard(axis or 0))
            of_gradient.append(Partial() if shared and split is not None else placements[-1])
        return tensor.redistribute(mesh, placements).to_local(grad_placements=of_gradient)

    present = [name for name in TENSORS if getattr(problem, name) is not None and name != "seed"]
    local: dict[str, Any] = {name: to_local(name, getattr(problem, name)) for name in present}
    for name in present:
        if FIELDS[name].kind in ("table", "indices", "words"):
            local[name] = local[name].contiguous()
    if 0 in splits:
        local["batch"] = local["q"].shape[0]
    if problem.seed is not None:
        # Replicas must drop the same scores, and different shards different ones.
        seed = DTensor.from_local(problem.seed, mesh, everywhere, run_check=True).to_local()
        shard = 0
        for dim, split in enumerate(splits):
            if split is not None:
                shard = shard * mesh.size(dim) + mesh.get_local_rank(dim)
        local["seed"] = seed + shard

    def to_global(tensor: Tensor) -> Tensor:
        shape = q.shape[:3] + tensor.shape[3:]
        stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        placements = [Replicate() if split is None else Shard(split) for split in splits]
        return DTensor.from_local(tensor.contiguous(), mesh, placements, shape=shape, stride=stride)

    result = run_locally(problem._replace(**local))
    if isinstance(result, Tensor):
        return to_global(result)
    return to_global(result[0]), to_global(result[1])


def _splits(problem: Problem) -> list[int | None]:
    """The axis of q that each dimension of the mesh divides: batch, heads or neither."""
    tensors: tuple[Any, ...] = problem[:3]
    for name, tensor in zip("qkv", tensors, strict=True):
        for placement in tensor.placements:
            whole = placement.is_replicate() or placement.is_partial()
            if not (whole or placement.is_shard(0) or placement.is_shard(1)):
                raise ValueError(
                    f"{name} is placed as {placement!r}, but only its batch and heads may be "
                    f"sharded: {_USE_THE_RING}"
                )
    q = tensors[0]
    splits = [placement.dim if placement.is_shard() else None for placement in q.placements]
    if 0 in splits and (problem.is_packed or problem.is_paged):
        raise ValueError("a packed or paged batch can be sharded only by head")
    ways = math.prod([q.device_mesh.size(dim) for dim, split in enumerate(splits) if split == 1])
    if problem.kv_heads not in (1, problem.heads) and problem.kv_heads % ways:
        raise ValueError(f"the {problem.kv_heads} heads of k do not divide among {ways} ranks")
    return splits
