"""Causal ring attention on two ranks of one thread, beside one such process that does it all."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

import fastattn
from benchmarks.contest import Contest, Texts, duel, operands
from fastattn.bench import machine
from fastattn.bench.sides import remote
from fastattn.bench.timing import Function
from fastattn.distributed import ring_attention, shard

RANKS, SHAPE = 2, (1, 2, 16384, 16384, 64)


def causal(_: Texts) -> Iterator[Contest]:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(RANKS) as pool:

        def start(rank: int, backward: bool) -> Function:
            return remote(f"rank {rank}", _rank, rank, f"{folder}/store", backward)

        for title, backward in (("two ranks", False), ("two ranks, with backward", True)):
            with machine.threads(1):
                alone = remote("alone", _alone, backward)
                ranks = list(pool.map(start, range(RANKS), [backward] * RANKS))

            def ring(ranks: list[Function] = ranks) -> list[Tensor]:
                first, *_ = pool.map(lambda rank: rank(), ranks)
                return first

            yield duel(title, SHAPE, "one rank's thread alone", alone, ring, backward)


def _inputs() -> list[Tensor]:
    torch.manual_seed(0)
    return operands(SHAPE)


def _step(attend: Callable[..., Tensor], inputs: list[Tensor], backward: bool) -> list[Tensor]:
    """Gives the first tokens' results, which are the first rank's."""
    inputs = [tensor.requires_grad_(backward) for tensor in inputs]
    out = attend(*inputs, causal=True)
    results = [out.detach(), *(torch.autograd.grad(out, inputs, out) if backward else ())]
    return [result[:, :, :256].clone() for result in results]


def _alone(backward: bool) -> Function:
    return partial(_step, fastattn.attention, _inputs(), backward)


def _rank(rank: int, store: str, backward: bool) -> Function:
    torch.set_num_threads(1)
    if not dist.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group("gloo", store=dist.FileStore(store), rank=rank, world_size=RANKS)
    return partial(_step, ring_attention, [shard(tensor, 2) for tensor in _inputs()], backward)


PARTS = (causal,)
