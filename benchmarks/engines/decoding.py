"""SmolLM2-135M, greedy. llama.cpp's setting is its flash attention, and ours the cache's dtype."""

import ctypes
import functools
import tempfile
import time
from typing import Any, NamedTuple

import numpy
import torch
import transformers

import fastattn
import fastattn.hf
from benchmarks.whole_models import SMOLLM

_NEW_TOKENS = 32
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


class Work(NamedTuple):
    title: str
    weights: str
    past: int
    decodes: bool = True  # or else it reads the past as a prompt
    engine_settings: tuple[bool, ...] = (False, True)
    our_settings: tuple[str | None, ...] = (None,)

    @property
    def tolerance(self) -> float:
        """Of the first logits. llama.cpp keeps its cache in fp16."""
        return 1e-2 if self.weights == "fp32" else 0.2


WORK = [
    Work(f"a token after {past}, {weights}", weights, past, our_settings=caches)
    for weights in ("fp32", "16-bit", "8-bit")
    for past, caches in ((16, (None,)), (2048, (None, "int8") if weights == "8-bit" else (None,)))
]
WORK.insert(2, Work("a prompt of 2048, fp32", "fp32", 2048, decodes=False))


def _token_ids(lines: list[str]) -> list[int]:
    return transformers.AutoTokenizer.from_pretrained(SMOLLM)(
        " ".join(lines[:400]), verbose=False
    ).input_ids


class Ours:
    def __init__(self, lines: list[str]) -> None:
        self.ids = torch.tensor([_token_ids(lines)])

    @torch.inference_mode()
    def __call__(self, work: Work, quantize: str | None) -> tuple[float, Any]:
        model, ids = _patched(work.weights), self.ids[:, : work.past + work.decodes]
        options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None}
        options |= {"return_dict_in_generate": True, "output_logits": True}
        count = _NEW_TOKENS if work.decodes else 1
        if work.decodes:
            options["past_key_values"] = cache = _filled(model, self.ids, work.past, quantize)
        start = time.perf_counter()
        out = model.generate(ids, max_new_tokens=count, **options)
        seconds = (time.perf_counter() - start) / count
        assert len(out.logits) == count
        if work.decodes:
            cache.crop(-count)
        return seconds, out.logits[0][0].numpy()


@functools.lru_cache(1)
def _patched(weights: str) -> Any:
    dtype = torch.bfloat16 if weights == "16-bit" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype)
    return fastattn.patch(model, weights="int8" if weights == "8-bit" else None)


@functools.lru_cache(2)
def _filled(model: Any, ids: torch.Tensor, past: int, quantize: str | None) -> Any:
    cache = fastattn.hf.Cache(model.config, quantize=quantize)
    model(ids[:, :past], past_key_values=cache, logits_to_keep=1)
    return cache


class Engine:
    def __init__(self, lines: list[str]) -> None:
        self.ids, self.filled = _token_ids(lines), {}

    def __call__(self, work: Work, is_flash: bool) -> tuple[float, Any]:
        import llama_cpp as llama

        context, vocabulary = _context(work.weights, is_flash)

        def decode(ids: list[int]) -> Any:
            tokens = (llama.llama_token * len(ids))(*ids)
            assert llama.llama_decode(context, llama.llama_batch_get_one(tokens, len(ids))) == 0
            return numpy.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (vocabulary,))

        is_filled = work.decodes and self.filled.get((work.weights, is_flash)) == work.past
        self.filled[work.weights, is_flash] = work.past
        llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, work.past * is_filled, -1)
        start = time.perf_counter()
        if not is_filled:
            logits = decode(self.ids[: work.past])
        if not work.decodes:
            return time.perf_counter() - start, logits.copy()
        start = time.perf_counter()
        logits = first = decode([self.ids[work.past]]).copy()
        for _ in range(_NEW_TOKENS - 1):
            logits = decode([int(logits.argmax())])
        return (time.perf_counter() - start) / _NEW_TOKENS, first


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
