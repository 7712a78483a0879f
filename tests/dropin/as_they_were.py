"""Compares torch and transformers before and after every switch. It needs a new process."""

import copy
import gc
import importlib

import torch
import transformers
from torch.nn.attention import varlen
from torch.utils import checkpoint
from transformers.models.data2vec import modeling_data2vec_vision as vision
from transformers.models.opt import modeling_opt as opt
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

import fastattn
from tests.dropin.test_patch import Mixer
from tests.hf.common import tiny_whisper

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
OWNERS = (
    checkpoint.CheckpointFunction,
    checkpoint._CheckpointFrame,
    type(torch.compiler.config),
    importlib.import_module("torch.nested._internal.ops"),
    transformers.PreTrainedModel,
    transformers.PreTrainedConfig,
    transformers.GenerationMixin,
    transformers.ContinuousBatchingManager,
    WhisperGenerationMixin,
    opt.OPTAttention,
)


def state():
    operators = "scaled_dot_product_attention", "_flash_attention_forward"
    return (
        [{n: x for n, x in vars(owner).items() if hasattr(x, "__get__")} for owner in OWNERS],
        [sorted(torch._C._dispatch_dump(f"aten::{name}").splitlines()) for name in operators],
        [
            list(table())
            for table in (transformers.AttentionInterface, transformers.AttentionMaskInterface)
        ],
        [dict(table) for name, table in vars(vision).items() if name.endswith("ATTENTION_CLASSES")],
    )


def main():
    config = transformers.OPTConfig(**SIZES, vocab_size=8, ffn_dim=8)
    images = transformers.Data2VecVisionConfig(**SIZES, intermediate_size=8)
    models = [opt.OPTModel(config), opt.OPTModel(config), tiny_whisper(), Mixer()]
    x, edges = torch.randn(5, 2, 8, requires_grad=True), torch.tensor([0, 5], dtype=torch.int32)
    varlen.varlen_attn(*[x.to("meta")] * 3, *[edges.to("meta")] * 2, 5, 5)  # loads the compiler
    before = state()

    fastattn.enable()
    for model in models:
        fastattn.patch(model)
    twin = copy.deepcopy(models[0])
    built = transformers.AutoModel.from_config(images, attn_implementation="fastattn")
    with fastattn.override_sdpa(), fastattn.report():
        out = varlen.varlen_attn(x, x, x, edges, edges, 5, 5)
    assert all(now != then for now, then in zip(state(), before, strict=True))
    fastattn.disable()
    out.sum().backward()
    for model in models:
        fastattn.unpatch(model)
    with fastattn.report() as report:  # a copy holds what it needs
        twin(torch.ones(1, 3, dtype=torch.long))
    assert [call.backend for call in report.calls] == ["cpu"]

    del out, built, images
    gc.collect()
    fastattn.unpatch(twin)
    for now, then in zip(state(), before, strict=True):
        assert now == then, (now, then)
