"""SmolLM2-135M on llama.cpp, from a GGUF file that is written here from the same weights."""

import ctypes
import functools
import tempfile
from typing import Any

import numpy
import torch
import transformers

from benchmarks.contest import SMOLLM, quiet_transformers
from fastattn.bench.timing import Function

# transformers' names for the weights, and GGUF's.
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def prepare(weights: str, is_flash: bool, ids: list[int], new_tokens: int) -> Function:
    """Decodes from the last of `ids` after the others. With no new tokens, all are a prompt."""
    import llama_cpp as llama

    context, vocabulary = _context(weights, is_flash)

    def decode(tokens: list[int], after: int | None = None) -> Any:
        if after is not None:
            llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, after, -1)
        array = (llama.llama_token * len(tokens))(*tokens)
        assert llama.llama_decode(context, llama.llama_batch_get_one(array, len(tokens))) == 0
        return numpy.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (vocabulary,))

    def generate() -> torch.Tensor:
        logits = first = decode(ids[-1:], after=len(ids) - 1).copy()
        for _ in range(new_tokens - 1):
            logits = decode([int(logits.argmax())])
        return torch.from_numpy(first)

    if not new_tokens:
        return lambda: torch.from_numpy(decode(ids, after=0).copy())
    decode(ids[:-1], after=0)
    return generate


@functools.cache
def _context(weights: str, is_flash: bool) -> tuple[Any, int]:
    import llama_cpp as llama

    model, options = _engine_model(weights), llama.llama_context_default_params()
    options.n_ctx, options.flash_attn_type = 2304, int(is_flash)
    options.n_threads = options.n_threads_batch = torch.get_num_threads()
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    return llama.llama_init_from_model(model, options), vocabulary


@functools.cache
def _engine_model(weights: str) -> Any:
    import llama_cpp as llama

    llama.llama_log_set(_silence(), ctypes.c_void_p())
    llama.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(f"{folder}/model.gguf", weights)
        return llama.llama_model_load_from_file(
            f"{folder}/model.gguf".encode(), llama.llama_model_default_params()
        )


@functools.cache
def _silence() -> Any:
    import llama_cpp as llama

    return llama.llama_log_callback(lambda *_: None)


def _write_gguf(path: str, weights: str) -> None:
    import gguf

    quiet_transformers()
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    kinds = gguf.GGMLQuantizationType
    kind = {"fp32": kinds.F32, "16-bit": kinds.F16, "8-bit": kinds.Q8_0}[weights]
    for name, parameter in model.named_parameters():
        tensor = parameter.detach()
        if "q_proj" in name or "k_proj" in name:  # it rotates neighbours, not halves
            tensor = (
                tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        for theirs, its in _NAMES.items():
            name = name.replace(theirs, its)
        stored = kind if tensor.dim() == 2 else kinds.F32
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
