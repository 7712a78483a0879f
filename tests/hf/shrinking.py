"""Makes a tiny random model of any transformers architecture, and inputs for it."""

import copy
import inspect
import re

import torch
import torch.nn.functional as F
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY, WIDTH, HEADS, LAYERS, IMAGE = 128, 32, 4, 2, 32
LENGTH, TARGET_LENGTH = 11, 5  # unlike every other size, so that a token axis can be recognised
END = VOCABULARY - 17  # the highest token of any text, and its last: text encoders pool there
MOST_PARAMETERS = 16_000_000

_SIZES = {  # the first pattern that matches a whole key gives its new value
    r".*vocab_size(_per_layer_input)?": VOCABULARY,
    r".*(key_value_heads|kv_heads)": HEADS // 2,
    r"(linear|mamba)_.*heads": HEADS,
    r".*(attention_heads|num_heads|n_heads?)": HEADS,
    r".*(head_dim|head_size|d_head|d_kv|kv_channels)|rotary_dim": WIDTH // HEADS,
    r".*(hidden_size|hidden_dim|d_model|n_embd|embed_dim|embedding_size|embedding_dim)": WIDTH,
    r"dim|d_embed|emb_dim|projection_dim|projection_size|hidden_size_per_layer_input": WIDTH,
    r".*(intermediate_size.*|intermediate_dim|ffn_dim|d_ff|n_inner|d_inner|mlp_dim|dff)": WIDTH,
    r".*lora_rank|.*state_size|.*d_state|.*chunk_size": 8,
    r".*(hidden_layers|num_layers|n_layers?|(en|de)coder_layers)|depth": LAYERS,
    r".*(experts_per_tok.*|top_k_experts|moe_topk|moe_k|selected_experts)|top_k": 2,
    r".*(num_experts|local_experts|routed_experts)": 4,
    r"n_group|topk_group|n_groups|mamba_n_groups|first_k_dense_replace": 1,
    r"sliding_window(_size)?|local_attention|attention_window|index_topk": 4,
    r"expand|mamba_expand": 1,
    r"mamba_d_ssm|mamba_ssm_size": WIDTH,
    r"max_length": 32,
    r"image_size|crop_size": IMAGE,
    r"frames_per_clip|num_frames|num_detection_tokens|upsample_groups": 2,
    r"patch_size": 8,
    r"max_source_positions": 24,
    r"num_conv_pos_embedding(s|_groups)": 4,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
_UNSET = {  # some defaults leave these to the checkpoint
    "head_dim": WIDTH // HEADS,
    "num_key_value_heads": HEADS,
    "vocab_size": VOCABULARY,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "vocabulary_map": {"<image>": VOCABULARY - 1},
}
_HEADS = ["CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT"]


class CannotShrink(Exception):
    """The architecture does not run on `eager` with these settings or inputs."""


def architectures():
    """The name of each architecture's class: one that generates, where it has one."""
    names = dict(modeling_auto.MODEL_MAPPING_NAMES)
    for head in _HEADS:
        names |= getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")
    # The others wrap models that they would download.
    names = {kind: name for kind, name in sorted(names.items()) if not kind.startswith("timm")}
    return {kind: name if isinstance(name, str) else name[0] for kind, name in names.items()}


def tiny_configs(cls):
    """Candidates, from the most thorough test to the most likely to run."""
    default = cls.config_class()
    for keep in (
        "",
        "grouped heads",
        r".*(head_dim|rotary_dim)",
        r".*(layers?|depth)",
        r"(image|patch)_size|.*chunk_size",
        r".*(hidden_size|head_dim|_dim|embedding_size|attention_heads|num_heads|d_model)",
    ):
        yield lambda keep=keep: _shrunk(default, keep)


def _shrunk(default, keep):
    config = copy.deepcopy(default)
    settings = vars(config)
    layers = getattr(config, "num_hidden_layers", None)
    for key, value in list(settings.items()):
        if isinstance(value, transformers.PreTrainedConfig):
            settings[key] = _shrunk(value, keep)
        elif keep == "grouped heads" and re.search("key_value_heads|kv_heads", key):
            settings[key] = HEADS
        elif re.fullmatch(keep, key):
            continue
        elif key == "speech_encoder_chunk_size":
            settings[key] = None  # chunks make a bool mask, which `eager` adds to the scores
        elif type(value) is int:
            settings[key] = _shrunk_number(key, value)
        elif value is None and key in _UNSET:
            settings[key] = _UNSET[key]
        elif key == "image_size" and isinstance(value, list | tuple):
            settings[key] = [IMAGE] * len(value)
        elif key == "num_heads" and isinstance(value, list | tuple):  # one for each stage
            settings[key] = [HEADS] * len(value)
        elif key in ("attn_layer_indices", "cross_attention_layers"):
            settings[key] = [1]
        elif key == "conv_dim":
            settings[key] = [8] * len(value)
        elif key.endswith("token_id") and isinstance(value, list):
            settings[key] = 2
    if layers != getattr(config, "num_hidden_layers", None):
        for key, value in settings.items():
            if isinstance(value, list | tuple) and len(value) == layers:
                # One layer of each kind, and the last kind is the likeliest to attend.
                other = next((kind for kind in reversed(value) if kind != value[0]), value[0])
                settings[key] = type(value)([value[0], other])
    _fit_rotary_sections(config)
    if "qk_head_dim" in settings:
        settings["qk_head_dim"] = config.qk_rope_head_dim + config.qk_nope_head_dim
    return config


def _shrunk_number(key, value):
    if re.search("token_(id|index)$|^(pad|bos|eos)_index", key):
        special = {"pad": 0, "bos": 1, "dec": 1, "eos": END}
        return special.get(key[:3], VOCABULARY - 1 - value % 16) if value > 2 else value
    matches = (size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key))
    return next(matches, value) if value > 1 else value


def _fit_rotary_sections(config):
    rope = vars(config).get("rope_parameters")
    if isinstance(rope, dict) and "rope_theta" in rope:
        head_dim = vars(config).get("head_dim") or WIDTH // HEADS
        pairs = int(head_dim * (rope.get("partial_rotary_factor") or 1)) // 2
        if re.search("vl|omni|4v|ocr|image|qwen3_5", config.model_type):
            rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
        for key in ("short_factor", "long_factor"):
            if key in rope:
                rope[key] = rope[key][:pairs]


def build(cls, config, implementation):
    torch.manual_seed(0)
    return cls._from_config(
        copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32
    ).eval()


def tiny_model(name):
    """A model on `eager`, its config as it was before building, and inputs that it runs on."""
    errors = []
    try:
        cls = getattr(transformers, name)
        candidates = list(tiny_configs(cls))
    except Exception as error:
        raise CannotShrink(repr(error)) from error
    for candidate in candidates:
        try:
            config = candidate()
            with torch.device("meta"):
                parameters = build(cls, config, "eager").num_parameters()
            if parameters > MOST_PARAMETERS:
                errors.append(f"{parameters} parameters")
                break
            model = with_sharp_attention(build(cls, config, "eager"))
            inputs = _inputs(model)
            with torch.no_grad():
                copy.deepcopy(model)(**inputs)  # some models keep what they computed
            return model, config, inputs
        except Exception as error:
            errors.append(repr(error)[:200])
    raise CannotShrink(errors[0])


def with_sharp_attention(model):
    """Under the usual small weights, every query would attend evenly and a wrong key not show."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 2 and weight.is_floating_point():
                weight.normal_(std=weight.shape[1] ** -0.5)
            elif weight.is_floating_point():
                weight.nan_to_num_()
    return model


def _setting(config, keys, default):
    """The first of `keys` in the config, or in one inside it."""
    inner = [v for v in vars(config).values() if isinstance(v, transformers.PreTrainedConfig)]
    found = (getattr(part, key, None) for key in keys.split() for part in (config, *inner))
    return next((value for value in found if value), default)


def _inputs(model):
    config, takes = model.config, inspect.signature(model.forward).parameters
    main = model.main_input_name if isinstance(model.main_input_name, str) else "input_ids"
    inputs = {}
    if "input_ids" in takes:
        inputs["input_ids"] = F.pad(torch.randint(3, END, (2, LENGTH - 1)), (0, 1), value=END)
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.randint(3, END, (2, TARGET_LENGTH))
    if inputs.keys() >= {"input_ids"} and model.can_generate() and main == "input_ids":
        return inputs  # `image_inputs` reaches its vision tower
    if grid := next((name for name in takes if name.endswith("grid_thw")), None):
        if "input_ids" not in takes:
            return dict(zip((next(iter(takes)), grid), _patches(config), strict=True))
    elif "pixel_values" in takes:
        inputs["pixel_values"] = _images(config)
    elif "pixel_values_videos" in takes:
        inputs["pixel_values_videos"] = _images(config)
    if "input_features" in takes:
        inputs["input_features"] = _spectrograms(config)
    elif "input_values" in takes:
        is_codec = hasattr(config, "codebook_size") or hasattr(config, "dac_config")
        shape = (1, 4000) if is_codec else (4000,)
        if hasattr(config, "max_length") and hasattr(config, "num_mel_bins"):
            shape = (config.max_length, config.num_mel_bins)
        inputs["input_values"] = torch.randn(2, *shape)
    if "past_values" in takes:
        shape = (_setting(config, "context_length", 64), _setting(config, "num_input_channels", 1))
        inputs["past_values"] = torch.randn(2, *shape)
    return inputs


def _images(config):
    size = _setting(config, "image_size", 2 * IMAGE)
    size = (size, size) if isinstance(size, int) else size
    frames = _setting(config, "num_frames frames_per_clip", None)
    return torch.randn(2, *[frames] * bool(frames), _setting(config, "num_channels", 3), *size)


def _patches(config):
    """Two images as one list of patches, and their grids."""
    size = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
    return torch.randn(24, size), torch.tensor([[1, 4, 4], [1, 2, 4]])


def _spectrograms(config):
    bins = _setting(config, "num_mel_bins input_feat_per_channel feature_projection_input_dim", 80)
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return torch.randn(2, bins, 2 * config.max_source_positions)
    return torch.randn(2, 64, bins)


def image_inputs(model):
    """The arguments of `get_image_features`."""
    config = getattr(model.config, "vision_config", model.config)
    takes = inspect.signature(model.get_image_features).parameters
    if "image_grid_thw" in takes:
        return dict(zip(("pixel_values", "image_grid_thw"), _patches(config), strict=True))
    images = _images(config)
    if "image_sizes" in takes:
        return {"pixel_values": images, "image_sizes": torch.tensor([images.shape[-2:]] * 2)}
    return {"pixel_values": images}
