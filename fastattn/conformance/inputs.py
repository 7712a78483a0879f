"""Makes the tensors of a case. Padding holds NaN, so that reading it shows."""

import math
import random
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fastattn.conformance.cases import Case
from fastattn.conformance.compare import CaseInputs
from fastattn.core.arguments import Packing
from fastattn.core.problem import ceil_div


def make_call(case: Case, device: torch.device | str = "cpu") -> CaseInputs:
    """Makes a case's inputs, with the same values on every device."""
    return _InputMaker(case, torch.device(device)).call()


class _InputMaker:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.kind = dict(case.features).get
        self.rng = random.Random(case.seed)
        self.generator = torch.Generator().manual_seed(case.seed)
        self.device = device
        self.page_size = self.rng.choice((16, 32, 64, 256))
        self.valid_keys = case.keys
        if self.kind("layout") == "paged":
            case = replace(case, keys=ceil_div(case.keys, self.page_size) * self.page_size)
        self.case = case
        self.q_extents, self.k_extents = [case.queries] * case.batch, [case.keys] * case.batch
        if self.kind("layout") == "packed":
            self.q_extents = self.up_to(self.q_extents)
            self.k_extents = self.up_to(self.k_extents)

    def call(self) -> CaseInputs:
        c, layout = self.case, self.kind("layout")
        options = self.options()
        q = self.normal(c.batch, c.heads, c.queries, c.head_dim)
        k = self.normal(c.batch, c.kv_heads, c.keys, c.head_dim)
        v = self.normal(c.batch, c.kv_heads, c.keys, c.value_dim)
        if self.kind("strides") != "shared":
            self.poison(q, k, v, options)
        packing = page_table = None
        if layout == "packed":
            q, k, v = _pack(q, self.q_extents), _pack(k, self.k_extents), _pack(v, self.k_extents)
            cu_q, cu_k = (
                torch.tensor([0, *accumulate(extents)], dtype=torch.int32, device=self.device)
                for extents in (self.q_extents, self.k_extents)
            )
            packing = Packing(cu_q, cu_k, c.queries, c.keys)
        elif layout == "paged":
            k, v, page_table = self.paginate(k, v, options["kv_lengths"])

        d_out = self.strided(self.normal(*q.shape[:3], c.value_dim))
        q, k, v = self.strided(q), self.strided(k), self.strided(v)
        options = {n: x.to(self.device) if torch.is_tensor(x) else x for n, x in options.items()}
        frozen = "all" if layout == "paged" else self.kind("frozen", "")
        if frozen != "all":
            for name, tensor in (("q", q), ("k", k), ("v", v)):
                tensor.requires_grad_(name not in frozen)
            for name in ("bias", "relative_bias", "sinks"):
                if name in options and (name != "bias" or self.bias_trains()):
                    options[name].requires_grad_()
        return CaseInputs(
            q, k, v, options, packing, page_table, self.kind("lse") is not None, d_out
        )

    def options(self) -> dict[str, Any]:
        c, rng = self.case, self.rng
        makers: dict[str, Any] = {
            "mask": self.mask,
            "bias": self.bias,
            "causal": lambda _: True,
            "window": lambda kind: (
                None if kind == "right" else rng.randint(0, c.keys // 2),
                None if kind == "left" else rng.randint(0, c.keys // 2),
            ),
            "q_offset": lambda kind: (
                rng.randint(-c.queries // 2, c.keys)
                if kind == "int"
                else torch.tensor([rng.randint(-c.queries // 2, c.keys) for _ in range(c.batch)])
            ),
            "q_lengths": lambda _: torch.tensor(self.up_to(self.q_extents)),
            "kv_lengths": lambda _: torch.tensor(self.up_to(self.k_extents)),
            "scale": lambda kind: {"small": 0.3, "negative": -1, "zero": 0}[kind] / c.head_dim**0.5,
            "softcap": lambda _: rng.choice((1.5, 30.0)),
            "alibi_slopes": lambda kind: (
                0.1 * self.uniform(*([c.batch] if kind == "batch" else []), c.heads)
            ),
            "relative_bias": lambda kind: self.normal(
                c.heads, 2 * (rng.randint(0, 20) if kind == "near" else c.keys) + 1
            ),
            "sinks": lambda _: 2 * self.normal(c.heads),
            "dropout_p": lambda _: rng.choice((0.1, 0.5)),
        }
        options = {name: makers[name](kind) for name, kind in c.features if name in makers}
        if self.kind("layout") == "paged":
            options.setdefault("kv_lengths", torch.full((c.batch,), self.valid_keys))
        return options

    def mask(self, kind: str) -> Tensor:
        c = self.case
        i, j = torch.arange(c.queries)[:, None], torch.arange(c.keys)
        if kind == "keys":
            ends = torch.tensor(self.up_to([c.keys] * c.batch))[:, None]
            padding = (j < ends) if self.rng.random() < 0.5 else (j >= c.keys - ends)
            holes = self.uniform(c.batch, c.keys) < self.rng.choice((0, 0.1))
            return (padding & ~holes)[:, None, None, :].long()
        if kind == "queries":
            return self.uniform(c.batch, 1, c.queries, 1) < 0.7
        if kind == "random":
            return self.uniform(c.batch, c.heads, c.queries, c.keys) < 0.6
        if kind == "band":
            centre = i + c.keys - c.queries
            return ((j <= centre) & (j >= centre - c.keys // 3))[None, None]
        side = self.rng.choice((40, 64, 128))
        blocks = self.uniform(c.batch, 1, c.queries // side + 1, c.keys // side + 1) < 0.6
        return blocks[:, :, i // side, j // side]

    def bias(self, kind: str) -> Tensor:
        c = self.case
        dtype = self.rng.choice((c.dtype, torch.float32))
        if kind in ("-inf", "min", "-1e9"):
            if kind == "-1e9" and dtype == torch.float16:
                dtype = torch.float32
            hidden = {"-inf": -math.inf, "min": torch.finfo(dtype).min, "-1e9": -1e9}[kind]
            visible = self.mask(self.rng.choice(("keys", "blocks", "band"))).bool()
            if c.dtype == torch.float64 and kind != "-inf":
                visible[:] |= ~visible.any(-1, keepdim=True)  # fp64 has no finer judge of such rows
            return torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, hidden)
        if kind == "t5":
            return self.normal(1, c.queries, c.keys, c.heads).to(dtype).permute(0, 3, 1, 2)
        shape = {
            "full": (c.batch, c.heads, c.queries, c.keys),
            "shared": (1, c.heads, c.queries, c.keys),
            "heads": (c.batch, 1, c.queries, c.keys),
            "keys": (c.batch, 1, 1, c.keys),
            "queries": (1, c.heads, c.queries, 1),
        }[kind]
        return self.normal(*shape).to(dtype)

    def bias_trains(self) -> bool:
        is_mask = self.kind("bias") in ("-inf", "min", "-1e9")
        return not is_mask or self.rng.random() < 0.3

    def poison(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> None:
        for b in range(self.case.batch):
            if "q_lengths" in options:
                q[b, :, options["q_lengths"][b] :] = math.nan
            for tensor in (k, v):
                if "kv_lengths" in options:
                    tensor[b, :, options["kv_lengths"][b] :] = math.nan
                if self.kind("mask") == "keys":
                    tensor[b, :, options["mask"][b, 0, 0] == 0] = math.nan

    def paginate(self, k: Tensor, v: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        slots = self.case.keys // self.page_size
        order = torch.randperm(self.case.batch * slots, generator=self.generator)
        k, v = (
            t.unflatten(2, (slots, -1)).transpose(1, 2).flatten(0, 1)[order.argsort()]
            for t in (k, v)
        )
        unused = torch.arange(slots) * self.page_size >= lengths[:, None]
        return k, v, order.view(-1, slots).masked_fill(unused, -1).to(self.device)

    def strided(self, tensor: Tensor) -> Tensor:
        tensor, kind = tensor.to(self.device, self.case.dtype), self.kind("strides")
        if kind == "blhd":
            return tensor.transpose(1, 2).contiguous().transpose(1, 2)
        if kind == "transposed":
            return tensor.mT.contiguous().mT
        if kind == "offset":
            return torch.nn.functional.pad(tensor, (1, 2), value=math.nan)[..., 1:-2]
        if kind == "shared":
            return tensor[:1, :1].expand_as(tensor)
        return tensor

    def up_to(self, highs: list[int]) -> list[int]:
        """A random length under each bound. The first is long, so that no case is all padding."""
        rng = self.rng
        rest = [rng.choice((0, high, *[rng.randint(0, high)] * 4)) for high in highs[1:]]
        return [rng.randint((highs[0] + 1) // 2, highs[0]), *rest]

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator)


def _pack(padded: Tensor, extents: list[int]) -> Tensor:
    tokens = torch.cat([padded[b, :, :n].transpose(0, 1) for b, n in enumerate(extents)])
    return tokens.transpose(0, 1)[None]
