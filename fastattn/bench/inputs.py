"""The random tensors of a workload, and how much work they hold."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fastattn.bench.workloads import Workload

RELATIVE_RADIUS = 128


@dataclass(frozen=True)
class Inputs:
    workload: Workload
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    bias: Tensor | None
    table: Tensor | None  # of the relative bias
    d_out: Tensor | None  # present when the backward pass is timed too

    @property
    def trained(self) -> dict[str, Tensor]:
        tensors = {name: getattr(self, name) for name in ("q", "k", "v", "bias", "table")}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    @property
    def options(self) -> dict[str, Any]:
        """For `fastattn.attention`."""
        w = self.workload
        options = {
            "mask": self.mask,
            "bias": self.bias,
            "relative_bias": self.table,
            "causal": w.causal or None,
            "q_offset": 0 if w.causal and w.queries != w.keys else None,  # as torch aligns them
            "dropout_p": w.dropout or None,
        }
        return {name: value for name, value in options.items() if value is not None}

    def requiring_grad(self) -> "Inputs":
        leaves: dict[str, Any] = {n: t.detach().requires_grad_() for n, t in self.trained.items()}
        return replace(self, **leaves)

    def flops(self) -> float:
        """Of the matrix products on visible scores: two going forward, five going back."""
        w = self.workload
        visible = float(w.batch * w.heads * w.queries * w.keys)
        if self.mask is not None:
            mask = self.mask.expand(-1, -1, w.queries, -1).tril() if w.causal else self.mask
            visible *= int(mask.count_nonzero()) / mask.numel()
        elif w.causal:
            side = min(w.queries, w.keys)
            visible *= 1 - side * (w.keys - (side + 1) / 2) / (w.queries * w.keys)
        dim, value_dim = self.q.shape[3], self.v.shape[3]
        return 2 * visible * (dim + value_dim if self.d_out is None else 4 * dim + 3 * value_dim)

    def traffic(self) -> int:
        """Bytes, with each input read once and each result written once."""
        moved = sum(tensor.nbytes for tensor in self.trained.values())
        moved += self.q.nbytes // self.q.shape[3] * self.v.shape[3]
        moved += 0 if self.mask is None else self.mask.nbytes
        return moved if self.d_out is None else 3 * moved


def make_inputs(w: Workload, device: torch.device, backward: bool) -> Inputs:
    generator = torch.Generator(device).manual_seed(0)
    dtype, value_dim = getattr(torch, w.dtype), w.value_dim or w.head_dim

    def normal(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    def heads(count: int, length: int, dim: int) -> Tensor:
        if w.token_major:
            return normal(w.batch, length, count, dim).transpose(1, 2)
        return normal(w.batch, count, length, dim)

    table_shape = (w.heads, 2 * RELATIVE_RADIUS + 1)
    inputs = Inputs(
        w,
        heads(w.heads, w.queries, w.head_dim),
        heads(w.heads // w.group, w.keys, w.head_dim),
        heads(w.heads // w.group, w.keys, value_dim),
        None if w.mask is None else _mask(w, generator),
        normal(1, w.heads, w.queries, w.keys) if w.bias == "dense" else None,
        normal(*table_shape, dtype=torch.float32) if w.bias == "relative" else None,
        heads(w.heads, w.queries, value_dim) if backward else None,
    )
    return inputs.requiring_grad() if backward else inputs


def _mask(w: Workload, generator: torch.Generator) -> Tensor:
    device = generator.device
    i, j = torch.arange(w.queries, device=device)[:, None], torch.arange(w.keys, device=device)
    i = ((i + 1) * w.keys - 1) // w.queries  # the queries are spread evenly over the keys
    if w.mask == "padding":
        lengths = torch.linspace(w.keys, max(1, w.keys // 8), w.batch, device=device).round()
        return (j < lengths[:, None])[:, None, None, :]
    if w.mask == "window":
        return ((j <= i) & (j > i - max(1, w.keys // 16)))[None, None]
    if w.mask == "prefix":
        return ((j <= i) | (j < w.keys // 4))[None, None]
    if w.mask == "documents":
        # Eight a sequence, cut at random. The CPU draws the cuts, so every device has the same.
        cuts = torch.randint(w.keys, (w.batch, 7, 1), generator=torch.Generator().manual_seed(0))
        document = (j >= cuts.to(device)).sum(1)
        return document[:, None, i] == document[:, None, None, :]
    scattered = torch.rand(1, 1, w.queries, w.keys, generator=generator, device=device) < 0.5
    return scattered | (j == 0)
