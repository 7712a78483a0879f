"""Reads one of transformers' layers into a description, by its row in the table of families."""

import sys
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import activations
from transformers.pytorch_utils import Conv1D

from fastattn.core.problem import MAX_HEAD_DIM
from fastattn.hf._transformers import hub_kernels, implementation
from fastattn.hf.names import backend_of
from fastattn.host import families, marks, stock
from fastattn.host.families import Family
from fastattn.layers.description import Activation, Block, Layer, Norm, Projection, Weight
from fastattn.layers.parts import NotFused, Parts, is_from_a_host

ROTATION = "apply_rotary_pos_emb"  # the function in a family's source
_ACTIVATIONS = {
    activations.AccurateGELUActivation: Activation.GELU_TANH,
    activations.FastGELUActivation: Activation.GELU_TANH,
    activations.NewGELUActivation: Activation.GELU_TANH,
    activations.QuickGELUActivation: Activation.QUICK_GELU,
    activations.SiLUActivation: Activation.SILU,
}


class Heads(NamedTuple):
    """How one of a layer's attention modules attends."""

    module: Any
    counts: tuple[int, int, int]  # of q, k and v
    dim: int
    scaling: float | None
    softcap: float | None
    backend: str | None
    layer_index: Any  # in the cache, if it has one
    kind: str  # equal for modules whose attention is the same problem, given the same call
    norms: tuple[Norm, Norm] | None = None
    memory: Projection | None = None  # makes cross-attention's keys and values


class Link:
    """What `speculation` has seen of the layer that the host calls after this one."""

    successor: "Link | None" = None  # that layer's, if it got this one's output and arguments
    has_missed = False  # once it has not, it is never run ahead again


class Description(NamedTuple):
    layer: Layer
    own: Heads
    cross: Heads | None
    rotation: Any  # the source's function for rotary positions, if the layer applies them
    link: Link | None  # None for a layer that must not be run ahead of its call


def describe(layer: nn.Module, family: Family) -> Description:
    layout, parts = family.layout, _FamilyParts(layer, family)
    blocks = [parts.block(layout.attention)]
    own = parts.heads(layout.attention_module, blocks[0].inner.weights)
    if layout.qk_norms:
        q_norm, k_norm = map(parts.norm, layout.qk_norms)
        own = own._replace(norms=(q_norm, k_norm))
    cross = None
    if layout.cross_attention:
        inner, outer = parts.block(layout.cross_attention)
        cross = parts.heads(layout.cross_attention.output.rpartition(".")[0], inner.weights)
        cross = cross._replace(memory=Projection(inner.weights[1:]))
        blocks.append(Block(inner._replace(weights=inner.weights[:1]), outer))
    options = {"activation": parts.activation(layout.activation), "is_gated": layout.is_gated}
    blocks.append(parts.block(layout.feed_forward, **options))
    parts.nothing_else()

    rotates = layout.rotates
    if isinstance(rotates, str):
        rotates = parts.attribute(layout.attention_module, rotates)
    rotation = vars(sys.modules[family.source]).get(ROTATION) if rotates else None
    if rotates and not is_from_a_host(rotation):
        raise NotFused(f"its {ROTATION} has been replaced")
    # A hook or a wrapper on the layer could change what the layers after it compute.
    is_watched = stock.why_not_stock(layer, type(layer), hooks_from=stock.SHAPE_BLIND_HOOKS)
    return Description(tuple(blocks), own, cross, rotation, None if is_watched or cross else Link())


class _FamilyParts(Parts):
    def __init__(self, layer: nn.Module, family: Family) -> None:
        config = getattr(families.part_at(layer, family.layout.attention_module), "config", None)
        # The hooks that collect hidden states do nothing inside a layer.
        super().__init__(layer, config, stock.SHAPE_BLIND_HOOKS)
        self._family, self._read = family, set[int]()
        self.own_methods(family.class_named(family.layer))
        for path, part in layer.named_modules():
            kind = type(part)
            if part.training:
                raise NotFused("it is in training mode")
            is_known = kind.__module__ in (family.source, activations.__name__) or kind is Conv1D
            if not (is_known or kind.__module__.startswith("torch.nn.modules.")):
                raise NotFused(f"its {path} is a {kind.__name__}, which we do not know")
            if path:
                self.stock(path, kind)
        self._read.clear()
        if family.layout.clamps_fp16 and next(layer.parameters()).dtype is torch.float16:
            raise NotFused("it clamps its output in fp16")

    def at(self, path: str) -> Any:
        part = super().at(path)
        self._read.add(id(part))
        return part

    def nothing_else(self) -> None:
        """Checks that each part which the description leaves out does nothing in eval."""
        for path, part in self.layer.named_modules():
            is_idle = type(part) in (nn.Dropout, nn.Identity) or type(part).__name__.endswith(
                "DropPath"
            )
            if not (is_idle or id(part) in self._read or list(part.children())):
                raise NotFused(f"its {path} is not in the table")

    def block(self, paths: families.BlockPaths, **inner: Any) -> Block:
        before, after, of_sum = (
            None if path is None or type(self.at(path)) is nn.Identity else self.norm(path)
            for path in (paths.norm_before, paths.norm_after, paths.norm_of_sum)
        )
        output, gain = self.linear(paths.output), self._gain(paths.gain) if paths.gain else None
        if isinstance(gain, int | float):
            gain = torch.full(output.matrix.shape[:1], gain, dtype=torch.float32, device="cpu")
        return Block(
            Projection(tuple(map(self.linear, paths.inputs)), before, **inner),
            Projection((output,), gain=gain, norm_after=after, norm_of_sum=of_sum),
        )

    def heads(self, path: str, weights: tuple[Weight, ...]) -> Heads:
        family, layout = self._family, self._family.layout
        module = self.at(path)
        if type(module).__name__ != family.attention or not self._is_the_familys(module):
            raise NotFused(f"its {path} is not a plain {family.attention}")
        state = vars(module)
        name = implementation(self.attribute(path, "config")) if layout.has_interface else None
        if layout.has_interface and name not in backend_of:
            raise NotFused(f"its attention implementation is {name!r}")
        if any("forward" in vars(swapped) for swapped in hub_kernels(module)):
            raise NotFused("its attention has kernels from the hub")
        dim = self.attribute(path, "head_dim", "attention_head_size")
        if dim > MAX_HEAD_DIM:
            raise NotFused(f"its head dim is over {MAX_HEAD_DIM}")
        total = sum(len(weight.matrix) for weight in weights) // dim
        kv_heads = len(weights[1].matrix) // dim if len(weights) == 3 else None
        kv_heads = kv_heads or state.get("num_key_value_heads") or total // 3
        scaling, softcap = (
            self.attribute(path, key) if key else None for key in (layout.scale, layout.softcap)
        )
        counts = total - 2 * kv_heads, kv_heads, kv_heads
        backend = backend_of.get(name or "")
        settings = counts, dim, scaling, softcap, backend
        # Interned, so that comparing two layers' kinds reads neither.
        kind = sys.intern(repr((*settings, marks.precision_of(module), state.get("is_causal"))))
        return Heads(module, *settings, state.get("layer_idx"), kind)

    def linear(self, path: str, kind: type = nn.Linear) -> Weight:
        if type(self.at(path)) is Conv1D:
            return self.weight(path, is_transposed=True)
        return super().linear(path, kind)

    def norm(self, path: str) -> Norm:
        module = self.at(path)
        if not (type(module).__name__.endswith("RMSNorm") and self._is_the_familys(module)):
            return super().norm(path)
        eps = self.attribute(path, "variance_epsilon", "eps")
        offset = self._family.layout.norm_weight_offset
        return Norm(self.parameter(path, "weight"), None, eps, False, offset)

    def activation(self, path: str) -> Activation:
        kind = type(self.at(path))
        if kind in (activations.GELUActivation, activations.GELUTanh):
            return super().activation(f"{path}.act")
        return _ACTIVATIONS.get(kind) or super().activation(path)

    def _is_the_familys(self, module: Any) -> bool:
        return type(module).__module__ == self._family.source

    def _gain(self, path: str) -> Any:
        owner, _, name = path.rpartition(".")
        if owner and not self._is_the_familys(self.at(owner)):
            raise NotFused(f"its {owner} is not the family's own")
        if (gain := self.parameter(owner, name) if owner else self.at(path)) is None:
            raise NotFused(f"it has no {path}")
        return gain
