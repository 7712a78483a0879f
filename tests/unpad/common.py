import contextlib
import copy
from unittest import mock

import torch
import torch.nn.functional as F
import transformers

import fastattn
from fastattn.backends import cpu, events
from fastattn.dropin.unpad import chunks

WIDTH, INNER, VOCABULARY = 32, 48, 96
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # large enough for attention to be far from uniform
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_DECODER = {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
_WINDOWED = _DECODER | {"sliding_window": 4}
_MIXED = _WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}
SETTINGS = {
    "bert": {},
    "roberta": {},
    "xlm-roberta": {},
    "camembert": {},
    "distilbert": {"hidden_dim": INNER},
    "electra": {"embedding_size": 16},
    "modernbert": {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
    "llama": _DECODER,
    "mistral": _WINDOWED,
    "qwen2": _MIXED | {"use_sliding_window": True},
    "qwen3": _DECODER,
    "gemma": _DECODER,
    "gemma2": _MIXED | {"attn_logit_softcapping": 0.5},
    "gemma3_text": _MIXED,
    "granite": _DECODER,
    "olmo2": _DECODER,
    "phi3": _DECODER,
    "smollm3": _DECODER,
}
MASKS = {
    "right": ["111111111111", "111111100000", "110000000000", "100000000000"],
    "left": ["111111111111", "000001111111", "000000000011", "000111111000"],
    "holes": ["111111111111", "110001111000", "101010101011", "100000000001"],
    "empty": ["111111111110", "000000000000", "111000000000", "000000000000"],
}


def twins(kind, auto="AutoModel", **settings):
    """A small random model on `eager`, and its unpadded copy."""
    config = transformers.AutoConfig.for_model(kind, **_SIZES | SETTINGS.get(kind, {}) | settings)
    stock = getattr(transformers, auto).from_config(config, attn_implementation="eager").eval()
    return stock, fastattn.patch(copy.deepcopy(stock), unpad=True)


def mask_of(padding):
    return torch.tensor([[int(bit) for bit in row] for row in MASKS[padding]])


def batch(padding="right"):
    mask = mask_of(padding) if isinstance(padding, str) else padding
    return {"input_ids": torch.randint(3, VOCABULARY, mask.shape) * mask, "attention_mask": mask}


@contextlib.contextmanager
def tokens_seen():
    """How many tokens each feed-forward block gets. A hook would make the model run padded."""
    counts, linear, run_layers = [], F.linear, cpu.run_layers

    def count(x):
        if not events._is_muted.get():  # as it is for the comparison at a layer's first use
            counts.append(x.shape[:-1].numel())

    def spy(x, weight, bias=None):
        if weight.shape == (WIDTH, INNER):
            count(x)
        return linear(x, weight, bias)

    def fused_spy(x, steps):
        for _ in steps:
            count(x)
        return run_layers(x, steps)

    with mock.patch.object(F, "linear", spy), mock.patch.object(cpu, "run_layers", fused_spy):
        yield counts


@contextlib.contextmanager
def runs(mask, packed):
    """Asserts that every layer in the block saw the real tokens alone, or else the whole batch."""
    with tokens_seen() as counts:
        yield
    assert set(counts) == {int((mask != 0).sum()) if packed else mask.numel()}


def chunks_of(tokens):
    return mock.patch.multiple(chunks, _FEWEST_TOKENS=tokens, _CACHE_BYTES_A_THREAD=0)
