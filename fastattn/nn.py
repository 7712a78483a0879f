"""torch's `MultiheadAttention` on our kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from fastattn import _torch
from fastattn.core import checks, torch_masks
from fastattn.core.arguments import Packing
from fastattn.host import marks, route
from fastattn.layers import product
from fastattn.layers.description import Weight

# The key padding mask, the attention mask, and whether that is the causal one.
Masks = tuple[Tensor | None, Tensor | None, bool]


class MultiheadAttention(torch.nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`, with its arguments, conventions and state dict.

    `num_kv_heads` gives keys and values fewer heads than the queries. Pass `need_weights=False`
    unless you read the weights, which take quadratic memory.
    """

    num_kv_heads: int
    # Set by `patch`: a converted module leaves to torch the calls that torch runs faster.
    _was_converted = False

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        num_kv_heads: int | None = None,
    ) -> None:
        super().__init__(
            embed_dim,
            num_heads,
            dropout,
            bias,
            add_bias_kv,
            add_zero_attn,
            kdim,
            vdim,
            batch_first,
            device,
            dtype,
        )
        kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        if num_heads % checks.integer("num_kv_heads", kv_heads, 1):
            raise ValueError(f"num_kv_heads ({kv_heads}) must divide num_heads ({num_heads})")
        self._set_up(kv_heads)
        if kv_heads != num_heads:
            self._narrow_key_and_value_weights()

    def _set_up(self, num_kv_heads: int) -> None:
        self.num_kv_heads = num_kv_heads
        self.register_forward_pre_hook(_stay_in_use)

    def _narrow_key_and_value_weights(self) -> None:
        width = self.num_kv_heads * self.head_dim
        stacked = self.embed_dim + 2 * width
        shapes = {
            "in_proj_weight": (stacked, self.embed_dim),
            "in_proj_bias": (stacked,),
            "k_proj_weight": (width, self.kdim),
            "v_proj_weight": (width, self.vdim),
            "bias_k": (1, 1, width),
            "bias_v": (1, 1, width),
        }
        for name, shape in shapes.items():
            if getattr(self, name) is not None:
                setattr(self, name, Parameter(getattr(self, name).new_empty(shape)))
        _torch.reset_attention(self)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Attends as torch's module does: a true mask entry is blocked, and `is_causal` says what
        `attn_mask` holds."""
        if not isinstance(self, MultiheadAttention):  # a hook has kept this method since `unpatch`
            masks = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            return torch.nn.MultiheadAttention.forward(self, query, key, value, *masks)
        inputs, given = (query, key, value), (key_padding_mask, attn_mask, is_causal)
        out, weights = _forward(self, inputs, given, need_weights, average_attn_weights)
        return out, weights

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        """Projects to (...,heads,head dim) views of q, k and v, in as few products as possible."""
        if self.in_proj_weight is not None and query is key and key is value:
            return self._split(_linear(self, "in_proj_weight", query, self.in_proj_bias))
        if self.in_proj_weight is not None and key is value:
            return self._project_part(query, "q"), *self._project_memory(key)
        return [self._project_part(x, part) for x, part in ((query, "q"), (key, "k"), (value, "v"))]

    def _project_memory(self, memory: Tensor) -> Sequence[Tensor]:
        return self._project_part(memory, "kv").chunk(2, -2)

    def _project_part(self, x: Tensor, part: str) -> Tensor:
        keys, values = self.embed_dim, self.embed_dim + self.num_kv_heads * self.head_dim
        bounds = {"q": (0, keys), "k": (keys, values), "v": (values, None), "kv": (keys, None)}
        rows, bias = slice(*bounds[part]), self.in_proj_bias
        if self.in_proj_weight is not None:
            return self._heads(_linear(self, "in_proj_weight", x, bias, rows))
        bias = None if bias is None else bias[rows]
        return self._heads(_linear(self, f"{part}_proj_weight", x, bias))

    def _heads(self, features: Tensor) -> Tensor:
        return torch.unflatten(features, -1, (-1, self.head_dim))

    def _split(self, stacked: Tensor) -> Sequence[Tensor]:
        heads = self.num_heads, self.num_kv_heads, self.num_kv_heads
        return self._heads(stacked).split_with_sizes(heads, -2)

    def _with_extra_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        def extended(tensor: Tensor, learnt: Tensor | None) -> Tensor:
            if learnt is not None:
                row = learnt.view(1, -1, 1, self.head_dim).expand(tensor.shape[0], -1, -1, -1)
                tensor = torch.cat([tensor, row.to(tensor.dtype)], 2)
            return F.pad(tensor, (0, 0, 0, 1)) if self.add_zero_attn else tensor

        return extended(k, self.bias_k), extended(v, self.bias_v)

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        if query.dim() not in (2, 3):
            raise ValueError(f"query must have rank 2 or 3, not shape {tuple(query.shape)}")
        if query is key is value and query.size(-1) == self.embed_dim == self.kdim == self.vdim:
            return
        checks.shape("query", query, [(*query.shape[:-1], self.embed_dim)])
        leading: checks.Shape = (None,)
        if query.dim() == 3:
            leading = (query.shape[0], None) if self.batch_first else (None, query.shape[1])
        checks.shape("key", key, [(*leading, self.kdim)])
        checks.shape("value", value, [(*key.shape[:-1], self.vdim)])


def _stay_in_use(module: torch.nn.Module, args: Any) -> None:
    """A hook that does nothing. In eval, torch's encoder layer calls its attention module only if
    one is attached.

    Stored pickles name this function.
    """


@torch.fx.wrap  # torch.fx takes torch's module as a leaf, and so must take this
def _forward(
    module: MultiheadAttention,
    inputs: tuple[Tensor, Tensor, Tensor],
    masks: Masks,
    need_weights: bool,
    average_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    query, key, value = inputs
    if query.is_nested or key.is_nested or value.is_nested:
        return _forward_nested(module, inputs, masks, need_weights, average_weights)
    module._check_inputs(query, key, value)
    qkv = module._project(query, key, value)
    out, weights = attend_heads(module, qkv, masks, need_weights, average_weights)
    return project_output(module, out), weights


def attend_heads(
    module: Any,
    qkv: Sequence[Tensor],
    masks: Masks,
    need_weights: bool = False,
    average_weights: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Attends over the results of `_project`. Gives the input of `out_proj`, and any weights."""
    q, k, v = qkv
    is_batched = q.dim() == 4
    length_first = is_batched and not module.batch_first
    if not is_batched:
        q, k, v = q[None], k[None], v[None]
    if length_first:
        q, k, v = q.permute(1, 2, 0, 3), k.permute(1, 2, 0, 3), v.permute(1, 2, 0, 3)
    else:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    mask, bias, causal = torch_masks.translate(*masks, q, k.size(2), is_batched, need_weights)
    extra_keys = (module.bias_k is not None) + module.add_zero_attn
    if extra_keys:
        k, v = module._with_extra_keys(k, v)
        mask = None if mask is None else F.pad(mask, (0, extra_keys), value=True)
        bias = None if bias is None else F.pad(bias, (0, extra_keys))
    options: dict[str, Any] = {"mask": mask, "bias": bias, "causal": causal, "q_offset": 0}
    options["dropout_p"] = module.dropout if module.training else 0.0
    weights, is_converted = None, module._was_converted
    if need_weights:
        out, weights = route.attend_with_weights(
            module, q, k, v, options, average_weights, is_converted
        )
        weights = weights if is_batched else weights[0]
    else:
        out = route.attend(module, q, k, v, options, is_converted=is_converted)
    out = (out.permute(2, 0, 1, 3) if length_first else out.transpose(1, 2)).flatten(2)
    return out if is_batched else out[0], weights


def project_output(module: Any, out: Tensor) -> Tensor:
    projection = module.out_proj
    return _linear(module, "weight", out, projection.bias, owner=projection)


def _linear(
    module: Any,
    name: str,
    x: Tensor,
    bias: Tensor | None,
    rows: slice | None = None,
    owner: Any = None,
) -> Tensor:
    owner = module if owner is None else owner
    weight = getattr(owner, name)
    if not module._was_converted or marks.weights_of(module):
        return product.of_module(owner, name, x, weight, bias, rows)
    if rows is None:
        return F.linear(x, weight, bias)
    return F.linear(x, *Weight(weight, bias).rows(rows)[:2])


def _forward_nested(
    module: MultiheadAttention,
    inputs: tuple[Any, Any, Any],
    masks: Masks,
    need_weights: bool,
    average_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """Runs the nested tensor that `nn.TransformerEncoder` makes in eval, as a packed batch."""
    nested = inputs[0]
    if (
        any(tensor is not nested for tensor in inputs)
        or masks != (None, None, False)
        or nested.layout != torch.strided
        or nested.dim() != 3
        or not module.batch_first
        or module.bias_k is not None
        or module.add_zero_attn
    ):
        raise ValueError(
            "a nested query must be strided (batch, length, width) and be the key and value too, "
            "with batch_first and no masks or added keys"
        )

    def attend(tokens: Tensor, packing: Packing) -> Tensor | None:
        q, k, v = module._project(tokens, tokens, tokens)
        if route.why_torch(q, k, v, "unfused"):
            return None
        return project_output(module, attend_packed(module, (q, k, v), packing))

    out = None if need_weights else on_nested_tokens(nested, attend)
    if out is not None:
        return out, None
    return torch.nn.MultiheadAttention.forward(
        module, nested, nested, nested, None, need_weights, None, average_weights
    )


def on_nested_tokens(
    nested: Any, function: Callable[[Tensor, Packing], Tensor | None]
) -> Tensor | None:
    """Applies a function of packed (T,width) tokens to a strided nested tensor. None stays None."""
    nested = nested.contiguous()
    sizes, width = _torch.nested_sizes(nested), nested.size(2)
    edges, longest = F.pad(sizes[:, 0].cumsum(0), (1, 0)), int(sizes[:, 0].max())
    out = function(nested.values().view(-1, width), Packing(edges, edges, longest, longest))
    if out is None:
        return None
    strides, offsets = _torch.nested_strides(nested), edges[:-1] * width
    return _torch.nested_view(out.flatten(), sizes, strides, offsets)


def attend_packed(
    module: Any, qkv: Sequence[Tensor], packing: Packing, causal: bool = False
) -> Tensor:
    """As `attend_heads`, for the (T,H,D) heads of a packed batch."""
    q, k, v = (x.transpose(0, 1)[None] for x in qkv)
    options = {"causal": causal, "dropout_p": module.dropout if module.training else 0.0}
    out = route.attend(module, q, k, v, options, packing, module._was_converted)
    return out[0].transpose(0, 1).flatten(1)
