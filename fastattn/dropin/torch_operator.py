"""Runs an encoder layer on torch's fused operator.

On a GPU, attention with no mask is torch's anyway, and the operator saves launches.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastattn import _torch
from fastattn.core import eager
from fastattn.dropin.torch_descriptions import describe
from fastattn.host import marks, route, stock
from fastattn.layers import fusing
from fastattn.layers.description import Activation
from fastattn.layers.parts import NotFused


def run(layer: Any, x: Tensor) -> Tensor | None:
    """The layer's output for a call with no mask, or None if the operator cannot give it."""
    if marks.weights_of(layer) == "int8" or not eager.is_plain_eager((x,)):
        return None
    found = fusing.remembered(layer, x, _arguments)
    is_served = (
        found is not None
        and (x.dim() == 3 and x.size(2) == found[0] and x.numel() > 0)
        and not (torch.is_grad_enabled() and any(t.requires_grad for t in (x, *layer.parameters())))
        and not (_torch.is_any_autocast_enabled() or stock.has_global_hooks())
        and torch.backends.mha.get_fastpath_enabled()
    )
    if found is None or not is_served:
        return None
    q = x.unflatten(2, (found[1], -1)).transpose(1, 2)
    why = "torch's fused layer is faster here; the time is the whole layer's"
    run_operator = partial(_torch.fused_encoder_layer, x, *found)
    return route.reported("encoder layer", why, (q, q, q), run_operator)


def _arguments(layer: Any, _: Tensor) -> tuple[Any, ...]:
    """The operator's arguments after the input."""
    module, blocks = layer.self_attn, describe(layer)
    weights = [projection.weights[0] for each in blocks for projection in each]
    norms: Any = [inner.norm_before or outer.norm_of_sum for inner, outer in blocks]
    tensors = [t for part in (*weights[:2], *norms, *weights[2:]) for t in part[:2]]
    activation, eps = blocks[1].inner.activation, norms[0].eps
    if not (
        module.batch_first
        and not module.training
        and (module.num_kv_heads == module.num_heads and module.num_heads % 2 == 0)
        and activation in (Activation.RELU, Activation.GELU)
        and all(norm.centres and norm.eps == eps for norm in norms)
        and all(t is not None for t in tensors)
    ):
        raise NotFused("torch's operator does not compute this layer")
    settings = activation is Activation.GELU, layer.norm_first, eps
    return module.embed_dim, module.num_heads, *tensors[:4], *settings, *tensors[4:], None, None
