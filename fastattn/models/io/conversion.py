"""T5 and BART, as transformers stores them, in the terms of our config and our parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastattn.models.config import TransformerConfig, check_choice

Weights = dict[str, Tensor]
Converter = Callable[[dict[str, Any], Weights], tuple[TransformerConfig, Weights]]

_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}
# T5's positions set no limit. This one only turns absurd input away.
_T5_MAX_LENGTH = 16384
_BART_POSITION_OFFSET = 2


def t5(theirs: dict[str, Any], weights: Weights) -> tuple[TransformerConfig, Weights]:
    projection = theirs.get("feed_forward_proj", "relu")
    activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    dropout = theirs.get("dropout_rate", 0.1)
    # Newer files always claim tied embeddings, and state the scaling on its own.
    claims_tied = theirs.get("tie_word_embeddings", True)
    ours = _embeddings(weights, claims_tied)
    config = TransformerConfig(
        vocab_size=theirs["vocab_size"],
        start_id=theirs.get("decoder_start_token_id", 0),
        end_id=theirs.get("eos_token_id", 1),
        max_length=_T5_MAX_LENGTH,
        encoder_layers=theirs["num_layers"],
        decoder_layers=theirs.get("num_decoder_layers") or theirs["num_layers"],
        width=theirs["d_model"],
        heads=theirs["num_heads"],
        head_dim=theirs["d_kv"],
        attention_scale=1.0,
        feed_forward=theirs["d_ff"],
        activation=_activation(theirs.get("dense_act_fn", activation)),
        gated=projection.startswith("gated-"),
        bias=False,
        norm="rms",
        norm_first=True,
        norm_eps=theirs.get("layer_norm_epsilon", 1e-6),
        positions="relative",
        relative_buckets=theirs.get("relative_attention_num_buckets", 32),
        relative_max_distance=theirs.get("relative_attention_max_distance", 128),
        tie_embeddings="output_weight" not in ours,
        scale_embeddings=False,
        scale_output=theirs.get("scale_decoder_outputs", claims_tied),
        dropout=dropout,
        attention_dropout=dropout,
        activation_dropout=dropout,
    )
    up = ["wi_0", "wi_1"] if config.gated else ["wi"]
    for stack, depth in (("encoder", config.encoder_layers), ("decoder", config.decoder_layers)):
        last = "layer.2" if stack == "decoder" else "layer.1"
        modules = {
            "self_attention.qkv": [f"layer.0.SelfAttention.{part}" for part in "qkv"],
            "self_attention.out": ["layer.0.SelfAttention.o"],
            "self_attention_norm": ["layer.0.layer_norm"],
            "cross_attention.q": ["layer.1.EncDecAttention.q"],
            "cross_attention.kv": [f"layer.1.EncDecAttention.{part}" for part in "kv"],
            "cross_attention.out": ["layer.1.EncDecAttention.o"],
            "cross_attention_norm": ["layer.1.layer_norm"],
            "feed_forward.up": [f"{last}.DenseReluDense.{part}" for part in up],
            "feed_forward.down": [f"{last}.DenseReluDense.wo"],
            "feed_forward_norm": [f"{last}.layer_norm"],
        }
        ours |= _layers(weights, stack, "block", depth, modules, ["weight"])
        ours[f"{stack}.final_norm.weight"] = weights[f"{stack}.final_layer_norm.weight"]
        table = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        ours[f"{stack}.relative_positions"] = weights[table]
    return config, ours


def bart(theirs: dict[str, Any], weights: Weights) -> tuple[TransformerConfig, Weights]:
    for size in ("attention_heads", "ffn_dim"):
        if theirs[f"encoder_{size}"] != theirs[f"decoder_{size}"]:
            raise ValueError(f"encoder_{size} and decoder_{size} differ, which is not supported")
    weights = {name.removeprefix("model."): tensor for name, tensor in weights.items()}
    ours = _embeddings(weights, theirs.get("tie_word_embeddings", True))
    if "final_logits_bias" in weights and weights["final_logits_bias"].any():
        ours["output_bias"] = weights["final_logits_bias"].flatten()
    config = TransformerConfig(
        vocab_size=theirs["vocab_size"],
        start_id=theirs.get("decoder_start_token_id", 2),
        end_id=theirs.get("eos_token_id", 2),
        max_length=theirs["max_position_embeddings"],
        encoder_layers=theirs["encoder_layers"],
        decoder_layers=theirs["decoder_layers"],
        width=theirs["d_model"],
        heads=theirs["encoder_attention_heads"],
        feed_forward=theirs["encoder_ffn_dim"],
        activation=_activation(theirs.get("activation_function", "gelu")),
        positions="learned",
        tie_embeddings="output_weight" not in ours,
        scale_embeddings=theirs.get("scale_embedding", False),
        embedding_norm=True,
        output_bias="output_bias" in ours,
        dropout=theirs.get("dropout", 0.1),
        attention_dropout=theirs.get("attention_dropout", 0.0),
        activation_dropout=theirs.get("activation_dropout", 0.0),
    )
    modules = {
        "self_attention.qkv": [f"self_attn.{part}_proj" for part in "qkv"],
        "self_attention.out": ["self_attn.out_proj"],
        "self_attention_norm": ["self_attn_layer_norm"],
        "cross_attention.q": ["encoder_attn.q_proj"],
        "cross_attention.kv": [f"encoder_attn.{part}_proj" for part in "kv"],
        "cross_attention.out": ["encoder_attn.out_proj"],
        "cross_attention_norm": ["encoder_attn_layer_norm"],
        "feed_forward.up": ["fc1"],
        "feed_forward.down": ["fc2"],
        "feed_forward_norm": ["final_layer_norm"],
    }
    for stack, depth in (("encoder", config.encoder_layers), ("decoder", config.decoder_layers)):
        ours |= _layers(weights, stack, "layers", depth, modules, ["weight", "bias"])
        table = weights[f"{stack}.embed_positions.weight"]
        ours[f"{stack}.learned_positions"] = table[_BART_POSITION_OFFSET:]
        for kind in ("weight", "bias"):
            ours[f"{stack}.embedding_norm.{kind}"] = weights[f"{stack}.layernorm_embedding.{kind}"]
    return config, ours


CONVERTERS: dict[str, Converter] = {"t5": t5, "bart": bart}


def _embeddings(weights: Weights, claims_tied: bool) -> Weights:
    """A tied table is stored under any of its names."""
    names = ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"]
    table, *copies = [weights[name] for name in names if name in weights] or [weights[names[0]]]
    if not all(torch.equal(table, copy) for copy in copies):
        raise ValueError("the encoder and decoder have separate embeddings, which is not supported")
    output = weights.get("lm_head.weight", table) if claims_tied else weights["lm_head.weight"]
    tied = output is table or torch.equal(output, table)
    return {"encoder.embedding.weight": table} | ({} if tied else {"output_weight": output})


def _layers(
    weights: Weights,
    stack: str,
    their_list: str,
    depth: int,
    modules: dict[str, list[str]],
    kinds: list[str],
) -> Weights:
    """`modules` gives, for each of ours, those of theirs whose rows it joins."""
    if any(name.startswith(f"{stack}.{their_list}.{depth}.") for name in weights):
        raise ValueError(f"the weights hold more than the config's {depth} {stack} layers")
    found = {}
    for index in range(depth):
        for module, parts in modules.items():
            for kind in kinds if stack == "decoder" or not module.startswith("cross") else []:
                rows = [weights[f"{stack}.{their_list}.{index}.{part}.{kind}"] for part in parts]
                joined = torch.cat(rows) if len(rows) > 1 else rows[0]
                found[f"{stack}.layers.{index}.{module}.{kind}"] = joined
    return found


def _activation(name: str) -> str:
    check_choice("the activation", name, _ACTIVATIONS)
    return _ACTIVATIONS[name]
