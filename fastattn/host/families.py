"""The table of the transformers architectures that we know: which submodule plays which part.

Their layers can run fused, and most can be unpadded. It does not import transformers.
"""

import functools
import sys
from typing import Any, NamedTuple

from torch.nn import Module, ModuleList

from fastattn._torch import children_of
from fastattn.host.subclasses import original_of


class BlockPaths(NamedTuple):
    """Attention or the feed-forward network, with its residual sum. These are paths in a layer."""

    inputs: tuple[str, ...]  # linear layers: q, k and v, or gate and up. One may stack them all
    output: str
    norm_before: str | None = None
    norm_after: str | None = None  # of the block's result
    norm_of_sum: str | None = None
    gain: str | None = None  # a number or a parameter that multiplies the block's result


class Layout(NamedTuple):
    """Where the parts of a layer are."""

    attention_module: str  # it calls the attention function
    attention: BlockPaths
    feed_forward: BlockPaths
    activation: str
    is_gated: bool = False
    qk_norms: tuple[str, ...] = ()
    cross_attention: BlockPaths | None = None
    # These three name attributes of the attention module.
    rotates: bool | str = False  # whether it applies rotary positions
    scale: str | None = "scaling"  # None for 1 / sqrt(head dim)
    softcap: str | None = None
    norm_weight_offset: float = 0.0  # of its RMSNorm
    has_interface: bool = True  # whether it looks its attention function up by name
    returns_tuple: bool = False
    clamps_fp16: bool = False


class Family(NamedTuple):
    """One architecture. The classes are named as in its `modeling_` file."""

    package: str
    # The base model, if it can be unpadded: only attention mixes its tokens, and only position ids
    # say where one stands.
    stack: str | None
    layer: str
    attention: str
    layers: str  # the path of the stack's list of layers
    layout: Layout
    is_decoder: bool = False

    @property
    def source(self) -> str:
        return f"transformers.models.{self.package}.modeling_{self.package}"

    def class_named(self, name: str) -> Any:
        return getattr(sys.modules[self.source], name)

    def layers_of(self, stack: Any) -> list[Any]:
        """Gives the layers that a call of the stack runs."""
        layers = list(part_at(stack, self.layers) or ())
        return layers[: stack.config.num_hidden_layers] if self.is_decoder else layers


def _paths(parent: str, names: str) -> tuple[str, ...]:
    return tuple(f"{parent}.{name}" for name in names.split())


_BERT = Layout(
    "attention.self",
    BlockPaths(
        _paths("attention.self", "query key value"),
        "attention.output.dense",
        norm_of_sum="attention.output.LayerNorm",
    ),
    BlockPaths(("intermediate.dense",), "output.dense", norm_of_sum="output.LayerNorm"),
    "intermediate.intermediate_act_fn",
)
_DISTILBERT = Layout(
    "attention",
    BlockPaths(
        _paths("attention", "q_lin k_lin v_lin"), "attention.out_lin", norm_of_sum="sa_layer_norm"
    ),
    BlockPaths(("ffn.lin1",), "ffn.lin2", norm_of_sum="output_layer_norm"),
    "ffn.activation",
)
_MODERNBERT = Layout(
    "attn",
    BlockPaths(("attn.Wqkv",), "attn.Wo", "attn_norm"),
    BlockPaths(("mlp.Wi",), "mlp.Wo", "mlp_norm"),
    "mlp.act",
    is_gated=True,
    rotates=True,
    scale=None,
)

_QKV = _paths("self_attn", "q_proj k_proj v_proj"), "self_attn.o_proj"
_MLP = _paths("mlp", "gate_proj up_proj"), "mlp.down_proj"
_QK_NORMS = _paths("self_attn", "q_norm k_norm")
_LLAMA = Layout(
    "self_attn",
    BlockPaths(*_QKV, "input_layernorm"),
    BlockPaths(*_MLP, "post_attention_layernorm"),
    "mlp.act_fn",
    is_gated=True,
    rotates=True,
)
_GRANITE = _LLAMA._replace(
    attention=_LLAMA.attention._replace(gain="residual_multiplier"),
    feed_forward=_LLAMA.feed_forward._replace(gain="residual_multiplier"),
)
_GEMMA = _LLAMA._replace(norm_weight_offset=1.0)
_GEMMA2 = _GEMMA._replace(
    attention=BlockPaths(*_QKV, "input_layernorm", "post_attention_layernorm"),
    feed_forward=BlockPaths(*_MLP, "pre_feedforward_layernorm", "post_feedforward_layernorm"),
)
_OLMO2 = _LLAMA._replace(
    attention=BlockPaths(*_QKV, norm_after="post_attention_layernorm"),
    feed_forward=BlockPaths(*_MLP, norm_after="post_feedforward_layernorm"),
    qk_norms=_QK_NORMS,
)
_PHI3 = _LLAMA._replace(
    attention=_LLAMA.attention._replace(inputs=("self_attn.qkv_proj",)),
    feed_forward=_LLAMA.feed_forward._replace(inputs=("mlp.gate_up_proj",)),
    activation="mlp.activation_fn",
)


def _attention(module: str, output: str, norm: str, gain: str | None = None) -> BlockPaths:
    return BlockPaths(_paths(module, "q_proj k_proj v_proj"), f"{module}.{output}", norm, gain=gain)


_MPNET = _BERT._replace(
    attention_module="attention.attn",
    attention=BlockPaths(
        _paths("attention.attn", "q k v"), "attention.attn.o", norm_of_sum="attention.LayerNorm"
    ),
    scale=None,
    has_interface=False,
    returns_tuple=True,
)
_GPT2 = Layout(
    "attn",
    BlockPaths(("attn.c_attn",), "attn.c_proj", "ln_1"),
    BlockPaths(("mlp.c_fc",), "mlp.c_proj", "ln_2"),
    "mlp.act",
)
_WHISPER = Layout(
    "self_attn",
    _attention("self_attn", "out_proj", "self_attn_layer_norm"),
    BlockPaths(("fc1",), "fc2", "final_layer_norm"),
    "activation_fn",
)
_WHISPER_ENCODER = _WHISPER._replace(clamps_fp16=True)
_WHISPER_DECODER = _WHISPER._replace(
    cross_attention=_attention("encoder_attn", "out_proj", "encoder_attn_layer_norm")
)
_FC = ("mlp.fc1",), "mlp.fc2"
_VIT = Layout(
    "attention",
    _attention("attention", "o_proj", "layernorm_before"),
    BlockPaths(*_FC, "layernorm_after"),
    "mlp.activation_fn",
)
_CLIP = _VIT._replace(
    attention_module="self_attn",
    attention=_attention("self_attn", "out_proj", "layer_norm1"),
    feed_forward=BlockPaths(*_FC, "layer_norm2"),
    scale="scale",
)
_DINOV2 = _VIT._replace(
    attention=_attention("attention", "o_proj", "norm1", "layer_scale1.lambda1"),
    feed_forward=BlockPaths(*_FC, "norm2", gain="layer_scale2.lambda1"),
)


def _like_bert(package: str, name: str) -> Family:
    classes = f"{name}Model", f"{name}Layer", f"{name}SelfAttention"
    return Family(package, *classes, "encoder.layer", _BERT)


def _like_llama(package: str, name: str, layout: Layout = _LLAMA, stack: str = "Model") -> Family:
    classes = f"{name}{stack}", f"{name}DecoderLayer", f"{name}Attention"
    return Family(package, *classes, "layers", layout, is_decoder=True)


FAMILIES = (
    _like_bert("bert", "Bert"),
    _like_bert("camembert", "Camembert"),
    _like_bert("electra", "Electra"),
    _like_bert("roberta", "Roberta"),
    _like_bert("xlm_roberta", "XLMRoberta"),
    Family(
        "distilbert",
        "DistilBertModel",
        "TransformerBlock",
        "DistilBertSelfAttention",
        "transformer.layer",
        _DISTILBERT,
    ),
    Family(
        "modernbert",
        "ModernBertModel",
        "ModernBertEncoderLayer",
        "ModernBertAttention",
        "layers",
        _MODERNBERT,
    ),
    _like_llama("gemma", "Gemma", _GEMMA),
    _like_llama("gemma2", "Gemma2", _GEMMA2._replace(softcap="attn_logit_softcapping")),
    _like_llama("gemma3", "Gemma3", _GEMMA2._replace(qk_norms=_QK_NORMS), "TextModel"),
    _like_llama("granite", "Granite", _GRANITE),
    _like_llama("llama", "Llama"),
    _like_llama("mistral", "Mistral"),
    _like_llama("olmo2", "Olmo2", _OLMO2),
    _like_llama("phi3", "Phi3", _PHI3),
    _like_llama("qwen2", "Qwen2"),
    _like_llama("qwen3", "Qwen3", _LLAMA._replace(qk_norms=_QK_NORMS)),
    _like_llama("smollm3", "SmolLM3", _LLAMA._replace(rotates="use_rope")),
    Family("clip", None, "CLIPEncoderLayer", "CLIPAttention", "", _CLIP),
    Family("dinov2", None, "Dinov2Layer", "Dinov2Attention", "", _DINOV2),
    Family("gpt2", None, "GPT2Block", "GPT2Attention", "", _GPT2),
    Family("mpnet", None, "MPNetLayer", "MPNetSelfAttention", "", _MPNET),
    Family("vit", None, "ViTLayer", "ViTAttention", "", _VIT),
    Family("whisper", None, "WhisperEncoderLayer", "WhisperAttention", "", _WHISPER_ENCODER),
    Family("whisper", None, "WhisperDecoderLayer", "WhisperAttention", "", _WHISPER_DECODER),
)
UNPADDED = tuple(family for family in FAMILIES if family.stack)
_BY_STACK = {(family.source, family.stack): family for family in UNPADDED}
_BY_LAYER = {(family.source, family.layer): family for family in FAMILIES}


def family_of_layer(kind: type) -> Family | None:
    return _BY_LAYER.get((kind.__module__, kind.__name__))


def loops_over_layers(module: Module) -> bool:
    """Whether this is a family's own module that holds a list of its layers."""
    source = original_of(type(module)).__module__
    lists = (child for child in children_of(module).values() if type(child) is ModuleList)
    kinds = (original_of(type(layer)) for layers in lists for layer in layers)
    return any(kind.__module__ == source and family_of_layer(kind) for kind in kinds)


@functools.lru_cache(1024)
def family_of(kind: Any) -> Family | None:
    """Finds the family of a base model's class, or of a subclass of one."""
    found = (_BY_STACK.get((base.__module__, base.__name__)) for base in kind.__mro__)
    return next(filter(None, found), None)


def part_at(module: Any, path: str) -> Any:
    """The submodule or other attribute at a dotted path, or None."""
    for name in path.split("."):
        if not isinstance(module, Module):
            return None
        module = module.__dict__.get(name, children_of(module).get(name))
    return module
