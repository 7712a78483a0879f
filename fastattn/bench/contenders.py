"""The ways to run a workload. Each takes its inputs and returns a function that attends once."""

import functools
import importlib
import math
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastattn
from fastattn import backends
from fastattn.bench import machine, sides
from fastattn.bench.inputs import Inputs, make_inputs
from fastattn.bench.results import ROUNDED
from fastattn.bench.runner import Absent, Unable, optional_imports
from fastattn.bench.workloads import Workload
from fastattn.core.arguments import build_problem

Attend = Callable[[], Tensor]

BASELINE = "torch"
TORCH_KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# Each is a module of fastattn.bench.peers, imported only when it is asked for.
OPTIONAL = ("flex", "onnx", "onnx-gqa", "openvino", "openvino-int8", "zentorch")
PEERS = (*TORCH_KERNELS, *OPTIONAL, "naive")
GPU_PEERS = (*TORCH_KERNELS, "flex", "naive")
# The process that each of these runs in.
_WITH_OWN_THREADS = {n: n.split("-")[0] for n in OPTIONAL if n.startswith(("onnx", "openvino"))}


def prepare(name: str, inputs: Inputs) -> Callable[[], list[Tensor]]:
    """A function that gives the output, and the gradients where the inputs ask for them."""
    if name in _WITH_OWN_THREADS:
        _require_fp32_inference(inputs)
        _module_of(name)  # so that an absent peer starts no process
        process = _WITH_OWN_THREADS[name]
        return sides.remote(process, _in_own_process, name, inputs.workload, key=name)
    attend = _attend(name, inputs)
    if inputs.d_out is None:
        return lambda: [attend()]
    trained = list(inputs.trained.values())

    def step() -> list[Tensor]:
        out = attend()
        return [out.detach(), *torch.autograd.grad(out, trained, inputs.d_out)]

    return step


def _attend(name: str, inputs: Inputs) -> Attend:
    if name in backends.NAMES:
        return _ours(name, inputs)
    if name in ROUNDED:
        return _rounded(name, inputs)
    if name in TORCH_KERNELS:
        return _torch_kernel(name, inputs)
    if name not in OPTIONAL:
        return {BASELINE: _torch, "naive": _naive}[name](inputs)
    return _module_of(name).prepare(inputs)


def _module_of(peer: str) -> ModuleType:
    with optional_imports():
        return importlib.import_module(f"fastattn.bench.peers.{peer.replace('-', '_')}")


def _in_own_process(name: str, workload: Workload) -> Callable[[], list[Tensor]]:
    """Draws the same inputs again, from their seed."""
    attend = _attend(name, make_inputs(workload, torch.device("cpu"), backward=False))
    return lambda: [attend()]


def _ours(backend: str, x: Inputs) -> Attend:
    module = backends.load(backend)
    if reason := module.unavailable():
        raise Absent(reason)
    if reason := module.unsupported(build_problem(x.q, x.k, x.v, **x.options)):
        raise Unable(reason)
    return functools.partial(
        fastattn.attention, x.q, x.k, x.v, backend=backend, precision="exact", **x.options
    )


def _rounded(precision: str, x: Inputs) -> Attend:
    """The back end that a call chooses by itself, if it really runs at this precision."""
    if precision == "int8" and x.d_out is not None:
        raise Unable("it has no backward pass")
    options: dict[str, Any] = {**x.options, "precision": precision}
    if (ran := fastattn.explain(x.q, x.k, x.v, **options).precision) != precision:
        raise Unable(f"the call would not gain from it here, and runs as {ran}")
    return functools.partial(fastattn.attention, x.q, x.k, x.v, **options)


def _torch(x: Inputs) -> Attend:
    w = x.workload
    if x.q.is_cpu and (w.dropout or w.bias or w.value_dim):
        _require_room_for_scores(x, torch.float32)  # torch has no fused kernel for these
    mask = x.mask
    if w.causal and mask is not None:  # torch takes only one of the two
        mask = mask.expand(-1, -1, w.queries, -1).tril()
    attend = functools.partial(
        F.scaled_dot_product_attention,
        x.q,
        x.k,
        x.v,
        dropout_p=w.dropout,
        is_causal=w.causal and mask is None,
        enable_gqa=w.group > 1,
    )
    if x.table is not None:
        return lambda: attend(dense_bias(x))
    return functools.partial(attend, mask if x.bias is None else x.bias)


def _torch_kernel(name: str, x: Inputs) -> Attend:
    unrestricted = _torch(x)

    def attend() -> Tensor:
        with sdpa_kernel(TORCH_KERNELS[name]):
            return unrestricted()

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # one for each kernel that was ruled out
            attend()
    except RuntimeError as error:
        if "No available kernel" in str(error) or "No viable backend" in str(error):
            raise Unable("torch does not offer this kernel for the call") from error
        raise
    return attend


def _naive(x: Inputs) -> Attend:
    w = x.workload
    _require_room_for_scores(x, x.q.dtype)

    def attend() -> Tensor:
        grouped = (w.batch, w.heads // w.group, w.group * w.queries, -1)
        scores = (x.q * w.head_dim**-0.5).reshape(grouped) @ x.k.mT
        scores = scores.view(w.batch, w.heads, w.queries, w.keys)
        if w.bias:
            scores = scores + dense_bias(x)
        if x.mask is not None:
            scores = torch.where(x.mask, scores, -math.inf)
        if w.causal:
            visible = scores.new_ones(w.queries, w.keys, dtype=torch.bool).tril()
            scores = torch.where(visible, scores, -math.inf)
        weights = F.dropout(scores.softmax(-1), w.dropout)
        return (weights.view(grouped) @ x.v).view(w.batch, w.heads, w.queries, -1)

    return attend


def _require_fp32_inference(x: Inputs) -> None:
    if x.d_out is not None or x.workload.dropout:
        raise Unable("it runs inference only")
    if not x.q.is_cpu or x.q.dtype != torch.float32:
        raise Unable("it is run in fp32 on the CPU only")


def dense_bias(x: Inputs) -> Tensor:
    """The (1,H,L,S) bias, for those who take no table."""
    if x.table is None:
        assert x.bias is not None
        return x.bias
    w, radius = x.workload, x.table.shape[1] // 2
    # Sliding over one row of distances is far cheaper to differentiate than an (L,S) gather.
    distances = torch.arange(1 - w.queries, w.keys, device=x.q.device)
    row = x.table[:, distances.clamp(-radius, radius) + radius]
    return row.unfold(1, w.keys, 1).to(x.q.dtype).flip(1).contiguous()[None]


def _require_room_for_scores(x: Inputs, dtype: torch.dtype) -> None:
    w = x.workload
    copies = (3 if x.d_out is None else 5) + (2 if w.dropout else 0)
    needed = copies * w.batch * w.heads * w.queries * w.keys * dtype.itemsize
    if needed > machine.free_memory(x.q.device) // 2:
        raise Unable(f"its scores would take {needed / 1e9:.1f} GB, over half the free memory")
