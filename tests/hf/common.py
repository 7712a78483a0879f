import torch
import transformers
from packaging.version import Version
from transformers import AutoConfig, AutoModelForCausalLM

IS_BEFORE_5_27 = Version(transformers.__version__) < Version("5.27")
VOCABULARY = 96
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # large enough for attention to be far from uniform
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 32}
_SETTINGS = {
    "llama": _GROUPED,
    "gemma2": {**_GROUPED, "sliding_window": 5, "attn_logit_softcapping": 0.5},
    "gpt_oss": {**_GROUPED, "sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": {
        **_GROUPED,
        "attention_chunk_size": 6,
        "moe_layers": [],
        "intermediate_size_mlp": 32,
    },
    "minimax_m3_vl_text": {
        **_GROUPED,
        **dict.fromkeys(("dense_intermediate_size", "shared_intermediate_size"), 32),
        "mlp_layer_types": ["dense", "dense"],
        "rotary_dim": 8,
        "index_n_heads": 2,
        "index_head_dim": 8,
        "index_block_size": 32,
        "index_topk_blocks": 2,
        "sparse_attention_config": {"sparse_attention_freq": [1, 0]},
    },
    "doge": _GROUPED,
    "gpt2": {},
    "bloom": {},
}


def tiny(kind, auto=AutoModelForCausalLM, **settings):
    """A small random model on `eager`, and its twin on fastattn."""
    models = []
    for implementation in ("eager", "fastattn"):
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, **_SIZES | _SETTINGS.get(kind, {}) | settings)
        models.append(auto.from_config(config, attn_implementation=implementation).eval())
    return models


def batch(padding, length=14):
    ids = torch.randint(2, VOCABULARY, (3, length), generator=torch.Generator().manual_seed(1))
    lengths = torch.tensor([length] * 3 if padding == "none" else [length, length - 4, 3])
    mask = (torch.arange(length) < lengths[:, None]).long()
    return {"input_ids": ids, "attention_mask": mask.flip(1) if padding == "left" else mask}


def assert_agree(found, expected, scale=None):
    """Whole models in fp32: a wrong mask moves results by their own size, and rounding by 1e-6."""
    scale = expected.abs().max().item() if scale is None else scale
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * scale)


def logits_and_gradients(model, inputs, real):
    """Of the `real` tokens. `eager` lets a padding token that sees nothing attend to everything."""
    model.zero_grad()
    logits = model(**inputs)[0][real.bool()]
    logits.logsumexp(-1).mean().backward()
    gradients = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    return logits.detach(), gradients


def assert_same_results(found, expected):
    assert_agree(found[0], expected[0])
    assert found[1].keys() == expected[1].keys()
    # Some gradients, as that of a bias on the keys, are zero but for rounding.
    floor = 1e-2 * max(
        gradient.abs().max().item() for gradient in expected[1].values() if gradient.numel()
    )
    for name, gradient in expected[1].items():
        if gradient.numel():
            assert_agree(found[1][name], gradient, max(floor, gradient.abs().max().item()))


def assert_twins_agree(eager, ours, inputs, real=None):
    real = inputs["attention_mask"] if real is None else real
    expected = logits_and_gradients(eager, inputs, real)
    assert_same_results(logits_and_gradients(ours, inputs, real), expected)


def is_linear(problem):
    """Whether the call came with nothing of size L x S."""
    return problem.bias is None and (problem.mask is None or problem.mask.shape[2] == 1)


def tiny_whisper():
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sides.items()}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "decoder_start_token_id"), 1)
    config = transformers.WhisperConfig(
        vocab_size=16, d_model=8, max_source_positions=20, eos_token_id=2, **sizes, **tokens
    )
    config.begin_suppress_tokens = None
    return transformers.WhisperForConditionalGeneration(config).eval()
